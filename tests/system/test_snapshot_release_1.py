"""A snapshot and diffs that release 1 wrote."""

import json
import lzma
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
from harness import VMM, Vmm, make_tap, sh
from snapshots import (
    MARK_OFFSET,
    MIB,
    StateFile,
    assert_same_memory,
    copy,
    create_request,
    extents,
    merge,
    obey,
    overlay,
    pages_config,
    refused_merge,
)

FIXTURE = Path(__file__).parent / "snapshot-v1"

# Release 1 took these on the emulated host, of tests/guests/pages.c with an ephemeral drive, the drive "disk" and one
# of each other device: base after "w1 w2 w3 p1", first after "w4 p2", second and full after "z2 w5 p3". The archive
# keeps the holes exactly. Never make them again with a later release.
RELEASE_1 = Path(__file__).parent / "diffs-v1/snapshots.tar.xz"

SSB_NO = 1 << 26


def for_our_processor(state: Path) -> StateFile:
    """They were taken on the processor of QEMU 7.2. Its TSC runs at its host's rate, and it claims SSB_NO."""
    with Vmm(pages_config()) as vm:
        vm.api.snapshot(vm.dir / "state", vm.dir / "memory")
        ours = StateFile(vm.dir / "state").field("vcpu/state/tsc_khz")
    file = StateFile(state)
    for rate in file.fields("vcpu/state/tsc_khz"):
        rate[:] = ours
    for table in file.fields("vcpu/state/cpuid"):
        words = table.cast("I")  # ten for each leaf, of which the fifth is EBX
        words[10 * words[::10].tolist().index(0x80000008) + 4] &= ~SSB_NO
    return file


def unpack_fixture(folder: Path) -> tuple[Path, Path]:
    for name in "state", "memory":
        (folder / name).write_bytes(lzma.decompress((FIXTURE / f"{name}.xz").read_bytes()))
    return folder / "state", folder / "memory"


def test_version_1_can_be_inspected(tmp_path):
    state, memory = unpack_fixture(tmp_path)
    mark = memory.read_bytes()[MARK_OFFSET + 8 : MARK_OFFSET + 24].hex()
    assert mark in sh(VMM, "snapshot", "inspect", state)
    shown = json.loads(sh(VMM, "snapshot", "inspect", "--json", state))
    assert shown["id"] == mark
    assert shown["config"]["drives"][0]["ephemeral"]


def test_inspecting_prints_no_control_character(tmp_path):
    state, _ = unpack_fixture(tmp_path)
    file = StateFile(state)
    file.field("snapshot/written_by")[:4] = "\x1b\x9bJ".encode()
    shown = subprocess.run([VMM, "snapshot", "inspect", file.save(state)], check=True, capture_output=True).stdout
    assert "written by vmm ??\ufffdJ" in shown.decode(errors="replace")


@pytest.mark.emulated
def test_version_1_restores(spawn, network, tmp_path):
    """It has a device of every kind."""
    state, memory = unpack_fixture(tmp_path)
    file = for_our_processor(state)
    make_tap()
    vm = spawn()
    (vm.dir / "pmem").write_bytes(bytes(2 * MIB))
    vm.api.restore(file.save(state), memory)
    obey(vm, "h1 e2 g7 p8 g8")
    assert all(vm.api.get("/vm/config")[key] for key in ("pmem", "vsock", "entropy", "balloon", "mmds-config"))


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
    file = for_our_processor(old / "second.state")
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
