"""Rate limiters under Linux, and changing them while it runs.

A busy machine only makes things slower, so these check that work waits, and the benchmarks measure the rates.
"""

import time
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import Linux, cpu_seconds, drive, linux_config, wait_until

from devices import AWAIT_PMEM, MIB, counters

pytestmark = pytest.mark.linux

HOUR = 3_600_000
OFF = {"size": 0, "refill_time": 0}
ENTROPY_RATE = 8192
READ = "dd if=/dev/vda of=/dev/null iflag=direct"


@pytest.fixture(scope="module")
def metrics(tmp_path_factory: pytest.TempPathFactory) -> Path:
    path = tmp_path_factory.mktemp("limits") / "metrics"
    path.touch()
    return path


@pytest.fixture(scope="module")
def guest(metrics: Path) -> Iterator[Linux]:
    for name in "disk", "pmem":
        metrics.with_name(name).write_bytes(bytes(4 * MIB))
    config = linux_config(
        drives=[drive(metrics.with_name("disk"))],
        pmem=[{"id": "a", "path_on_host": metrics.with_name("pmem")}],
        entropy={"rate_limiter": {"bandwidth": {"size": ENTROPY_RATE // 10, "refill_time": 100}}},
        metrics={"metrics_path": metrics},
    )
    with Linux(config) as guest:
        yield guest


def limit_disk(guest: Linux, ops: dict = OFF, bandwidth: dict = OFF) -> None:
    guest.api.patch("/drives/disk", {"drive_id": "disk", "rate_limiter": {"ops": ops, "bandwidth": bandwidth}})


def seconds_for(guest: Linux, command: str) -> float:
    start = time.monotonic()
    guest.run(command)
    return time.monotonic() - start


def test_entropy_is_random_and_keeps_to_its_rate(guest: Linux, metrics: Path) -> None:
    assert guest.run("cat /sys/class/misc/hw_random/rng_current").startswith("virtio_rng")
    assert seconds_for(guest, f"head -c {2 * ENTROPY_RATE} /dev/hwrng >/tmp/random") > 1.8
    assert int(guest.run("gzip </tmp/random | wc -c")) > 2 * ENTROPY_RATE
    assert counters(guest, metrics, "entropy")["entropy_bytes"] >= 2 * ENTROPY_RATE


def test_a_disk_stops_after_its_burst_and_goes_on_when_zeros_turn_the_limit_off(guest: Linux, metrics: Path) -> None:
    def done(name: str) -> int:
        return counters(guest, metrics, "block_disk")[name] - before[name]

    before = counters(guest, metrics, "block_disk")
    limit_disk(guest, ops={"size": 2, "one_time_burst": 5, "refill_time": HOUR})
    guest.start(f"{READ} bs=4096 count=20")
    wait_until(lambda: done("rate_limiter_throttled_events"), "the limiter")
    busy = cpu_seconds(guest.pid)
    time.sleep(1)
    assert cpu_seconds(guest.pid) - busy < 0.5
    assert done("read_count") == 7
    limit_disk(guest)
    assert guest.result()[0] == 0
    assert done("read_count") == 20


def test_a_request_larger_than_the_bucket_passes_and_pays_in_waiting(guest: Linux) -> None:
    limit_disk(guest, bandwidth={"size": 256, "refill_time": 1})
    assert seconds_for(guest, f"{READ} bs=64000 count=5") > 0.99
    limit_disk(guest)


def test_pmem_flushes_wait(guest: Linux, metrics: Path) -> None:
    def limit(ops: dict) -> None:
        guest.api.patch("/pmem/a", {"id": "a", "rate_limiter": {"ops": ops}})

    guest.run(AWAIT_PMEM)
    limit({"size": 1, "refill_time": HOUR})
    guest.start("for i in 1 2 3; do echo $i | dd of=/dev/pmem0 conv=fsync; done")
    wait_until(lambda: counters(guest, metrics, "pmem_a")["rate_limiter_throttled_events"], "the limiter")
    assert counters(guest, metrics, "pmem_a")["queue_event_count"] <= 1
    limit(OFF)
    assert guest.result()[0] == 0
    assert metrics.with_name("pmem").read_bytes().startswith(b"3\n")


def test_the_console_slows_down_and_loses_nothing(guest: Linux) -> None:
    guest.api.patch("/serial", {"rate_limiter": {"size": 10, "refill_time": 25}})
    start = time.monotonic()
    assert guest.run("seq 100 199").split() == [str(number) for number in range(100, 200)]
    assert time.monotonic() - start > 0.9
    guest.api.patch("/serial", {"rate_limiter": OFF})
