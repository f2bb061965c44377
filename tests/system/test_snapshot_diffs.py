"""Diffs after copies that change their holes, other tools' view of them, and the diffs of release 1."""

import os
import shutil
import tarfile
from pathlib import Path

import pytest
from harness import VMM, Vmm, make_tap, mounted, sh
from manual import example
from snapshots import (
    MARK_OFFSET,
    MIB,
    StateFile,
    assert_same_memory,
    create_request,
    data_bytes,
    extents,
    obey,
    overlay,
    pages_config,
    refused_merge,
)

# Release 1 took these on the emulated host, of tests/guests/pages.c with an ephemeral drive, the drive "disk" and one
# of each other device: base after "w1 w2 w3 p1", first after "w4 p2", second and full after "z2 w5 p3". The archive
# keeps the holes exactly. Never make them again with a later release.
RELEASE_1 = Path(__file__).parent / "diffs-v1/snapshots.tar.xz"


def merge(*arguments: object) -> None:
    sh(VMM, "snapshot", "merge", *arguments)


def copy(source: Path, folder: Path, sparse: str) -> Path:
    """With "never" all holes are filled, and with "always" all zeros become holes."""
    sh("cp", f"--sparse={sparse}", "--reflink=never", source, folder)
    return folder / source.name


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


@pytest.fixture
def old(tmp_path) -> Path:
    with tarfile.open(RELEASE_1) as archive:
        archive.extractall(tmp_path / "old")
    return tmp_path / "old"


def test_diffs_of_release_1_merge(old):
    merge("-o", old / "out", old / "base.mem", old / "first.mem", old / "second.mem")
    assert_same_memory(old / "out", old / "full.mem")
    merge(old / "first.mem", old / "second.mem")
    sh("fallocate", "--dig-holes", old / "first.mem")  # which has a list now
    merge(old / "base.mem", old / "first.mem")
    assert_same_memory(old / "base.mem", old / "full.mem")


def test_a_diff_of_release_1_with_filled_holes_is_refused(old, tmp_path):
    base, before = old / "base.mem", (old / "base.mem").read_bytes()
    filled = copy(old / "first.mem", tmp_path, "never")
    assert "holes seem to have been filled" in refused_merge(base, filled)
    assert "holes seem to have been filled" in refused_merge(filled, old / "second.mem")
    assert base.read_bytes() == before


def test_a_diff_of_release_1_with_rounded_holes_merges_where_they_hide_nothing(old):
    """Every run of data is extended to multiples of 8 KiB. That is harmless only where the base has zeros."""
    base, diff = old / "base.mem", old / "first.mem"
    with open(diff, "r+b") as file:
        for start, end in list(extents(diff)):
            first, last = start & ~8191, (end + 8191) & ~8191
            os.pwrite(file.fileno(), os.pread(file.fileno(), last - first, first), first)
    assert all(start % 8192 == end % 8192 == 0 for start, end in extents(diff))
    assert "--trust-holes" in refused_merge(base, diff)

    merge("--trust-holes", "-o", old / "trusted", base, diff)
    overlay(diff, shutil.copy(base, old / "by-holes"))
    assert (old / "trusted").read_bytes()[MIB:] == (old / "by-holes").read_bytes()[MIB:]

    with open(base, "r+b") as file:
        mark = os.pread(file.fileno(), 40, MARK_OFFSET)
        for start, end in extents(diff):
            os.pwrite(file.fileno(), bytes(end - start), start)
        os.pwrite(file.fileno(), mark, MARK_OFFSET)
    merge(base, diff)
    assert_same_memory(base, old / "trusted")


@pytest.mark.emulated
def test_a_diff_of_release_1_restores_and_goes_on(spawn, network, old):
    here = spawn(pages_config())
    here.api.snapshot(old / "s", old / "m")
    file = StateFile(old / "second.state")
    for rate in file.fields("vcpu/state/tsc_khz"):  # the emulated processor's TSC runs at its host's rate
        rate[:] = StateFile(old / "s").field("vcpu/state/tsc_khz")
    merge("-o", old / "merged", old / "base.mem", old / "first.mem", old / "second.mem")
    make_tap()
    vm = spawn()
    (vm.dir / "pmem").write_bytes(bytes(2 * MIB))
    (vm.dir / "disk").write_bytes(bytes(65536))
    vm.api.restore(file.save(old / "second.state"), old / "merged", track_dirty_pages=True)
    obey(vm, "h1 e2 h3 h4 h5 g3 z1 p4")
    assert all(vm.api.get("/vm/config")[key] for key in ("network-interfaces", "pmem", "vsock", "entropy", "balloon"))

    vm.api.pause()
    vm.api.put("/snapshot/create", create_request(old / "s", old / "second.mem", "Diff"))
    vm.api.put("/snapshot/create", create_request(old / "s", old / "m"))
    merge(old / "base.mem", old / "first.mem", old / "second.mem")
    assert_same_memory(old / "base.mem", old / "m")
