"""The devices under a driver that runs at the same time as they do, which one emulated processor cannot show.

These are the benchmarks' own runs on the stand-in for KVM, which check every byte. No time is looked at.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import BUILD
from suite import disk, traffic
from suite.core import Subject

BENCHMARKS = {each.name: each for each in (*disk.BENCHMARKS, *traffic.BENCHMARKS)}


@pytest.fixture(scope="module")
def subject() -> Iterator[Subject]:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:  # a real disk, for O_DIRECT
        yield Subject("vmm", BUILD / "tests/bench/bench_vmm", Path(scratch), 0.02, stand_in=True)


@pytest.mark.parametrize("name", BENCHMARKS)
def test_all_data_arrives(subject, name):
    assert BENCHMARKS[name].measure(subject)[f"{name}_cpu_us"] > 0
