"""Diffs after copies that change their holes, and other tools' view of them."""

import os
import shutil
from pathlib import Path

import pytest
from harness import VMM, Vmm, mounted, sh
from manual import example
from snapshots import (
    MARK_OFFSET,
    MIB,
    assert_same_memory,
    copy,
    data_bytes,
    merge,
    obey,
    overlay,
    pages_config,
    refused_merge,
)


def take_series(folder: Path, memory: int = 32) -> Path:
    with Vmm(pages_config(track=True, memory=memory)) as vm:
        for name, commands in ("base", "w1 w2 w3"), ("first", "w4 z1"), ("second", "z2 w5"):
            vm.api.resume()
            obey(vm, commands)
            vm.api.snapshot(folder / "state", folder / name, snapshot_type="Diff")
        vm.api.snapshot(folder / "state", folder / "full")
    return folder


@pytest.fixture(scope="module")
def series(tmp_path_factory) -> Path:
    """A folder with base, the diffs first and second, and the state and full memory that they add up to."""
    return take_series(tmp_path_factory.mktemp("series"))


@pytest.mark.kvm
@pytest.mark.parametrize("sparse", ["never", "always"])
def test_a_diff_survives_a_copy_that_changes_its_holes(series, tmp_path, sparse):
    first, second = (copy(series / name, tmp_path, sparse) for name in ("first", "second"))
    merge("-o", tmp_path / "out", series / "base", first, second)
    assert_same_memory(tmp_path / "out", series / "full")
    assert data_bytes(tmp_path / "out") <= data_bytes(series / "full")

    merge(first, second)
    (tmp_path / "again").mkdir()
    merge("-o", tmp_path / "out", series / "base", copy(first, tmp_path / "again", sparse))
    assert_same_memory(tmp_path / "out", series / "full")


@pytest.mark.emulated
def test_a_diff_merges_where_holes_are_coarse(tmp_path):
    with mounted(tmp_path / "huge", "-t", "tmpfs", "-o", "size=100m,huge=always", "tmpfs") as folder:
        take_series(folder)
        assert data_bytes(folder / "second") > 4 * MIB
        merge(folder / "base", folder / "first", folder / "second")
        assert_same_memory(folder / "base", folder / "full")


@pytest.mark.kvm
def test_a_memory_too_large_for_a_bit_a_page_still_merges(tmp_path):
    take_series(tmp_path, memory=10 << 10)
    with open(tmp_path / "second", "rb") as diff:
        assert os.pread(diff.fileno(), 1, MARK_OFFSET + 52) == b"\1"
    assert data_bytes(tmp_path / "second") < 2 * MIB
    for name in "first", "second":
        sh("fallocate", "--dig-holes", tmp_path / name)
    merge(tmp_path / "first", tmp_path / "second")
    merge(tmp_path / "base", tmp_path / "first")
    assert_same_memory(tmp_path / "base", tmp_path / "full")


@pytest.mark.kvm
def test_a_vm_adds_to_its_latest_diff(spawn, clone, tmp_path):
    state, base, diff = tmp_path / "s", tmp_path / "base", tmp_path / "diff"
    vm = spawn(pages_config(track=True))
    for commands, memory in ("w1 w2 w3", base), ("z1 z2", diff), ("w2 z3", diff):
        vm.api.resume()
        obey(vm, commands)
        vm.api.snapshot(state, memory, snapshot_type="Diff")
        sh("fallocate", "--dig-holes", memory)
    merge(base, diff)
    obey(clone(state, base), "e1 h2 e3")


@pytest.mark.kvm
def test_a_tool_that_goes_by_the_holes_still_merges(series, clone, tmp_path):
    memory = Path(shutil.copy(series / "base", tmp_path))
    for name in "first", "second":
        assert (series / name).stat().st_size == 32 * MIB  # as page-fault handlers demand
        overlay(series / name, memory)
    obey(clone(series / "state", memory), "e1 e2 h3 h4 h5")


@pytest.mark.kvm
def test_the_manuals_example(series, tmp_path):
    for name in "base", "first", "second":
        shutil.copy(series / name, tmp_path / f"{name}.mem")
    sh("sh", "-ec", example("merge"), cwd=tmp_path, env={"PATH": f"{VMM.parent}:{os.defpath}"})
    assert_same_memory(tmp_path / "base.mem", series / "full")


@pytest.mark.kvm
def test_a_merge_that_cannot_finish_changes_nothing(series, tmp_path):
    base, first, second = (Path(shutil.copy(series / name, tmp_path)) for name in ("base", "first", "second"))
    os.link(second, tmp_path / "link")
    assert "in use as the diff" in refused_merge("-o", tmp_path / "link", base, first, second)
    assert_same_memory(second, series / "second")
    assert "does not follow" in refused_merge(base, first, first)
    with open(second, "r+b") as file:
        os.pwrite(file.fileno(), b"\1", MARK_OFFSET + 100)
    assert "checksum of its list" in refused_merge(base, first, second)
    assert_same_memory(base, series / "base")
    assert sorted(os.listdir(tmp_path)) == ["base", "first", "link", "second"]
