"""What differs from one host's KVM to another's: clocks, MSRs and features across a snapshot, and halted vCPUs."""

import fcntl
import os
import select
import struct
import time
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import TIMEOUT, Vmm, small_config
from harness.process import status, thread_named
from snapshots import StateFile

pytestmark = pytest.mark.kvm

MSR = struct.Struct("<IIQ")
CPUID = struct.Struct("<7I12x")
TSC = 0x10


@pytest.fixture(scope="module")
def saved(tmp_path_factory) -> Path:
    folder = tmp_path_factory.mktemp("saved")
    with Vmm(small_config("pages", "", vcpus=2, memory=32)) as vm:
        vm.expect("UP")
        vm.api.snapshot(folder / "state", folder / "memory")
    return folder


def entries(array: memoryview, layout: struct.Struct) -> Iterator[memoryview]:
    return (array[at : at + layout.size] for at in range(0, len(array), layout.size))


def tscs(file: StateFile) -> list[memoryview]:
    """Each vCPU's, as an array of one number."""
    firsts = [msrs[: MSR.size] for msrs in file.fields("vcpu/state/msrs")]
    assert [MSR.unpack(first)[0] for first in firsts] == [TSC] * 2
    return [first[8:].cast("Q") for first in firsts]


def tsc_rate(file: StateFile) -> int:
    return file.field("vcpu/state/tsc_khz").cast("I")[0] * 1000


def saved_again(vm: Vmm, file: StateFile, saved: Path, **more) -> StateFile:
    vm.api.restore(file.save(vm.dir / "state"), saved / "memory", **more)
    vm.send("e1")
    vm.expect("OK")
    vm.api.snapshot(vm.dir / "again", vm.dir / "memory")
    return StateFile(vm.dir / "again")


@pytest.mark.emulated
def test_a_young_guests_tsc_does_not_run_back(spawn, saved):
    """Before Linux 6.7, KVM would start it again from the time at which the vCPU was made."""
    file = StateFile(saved / "state")
    young = tsc_rate(file) * 99 // 100
    for tsc in tscs(file):
        tsc[0] = young
    assert all(tsc[0] > young for tsc in tscs(saved_again(spawn(), file, saved)))


@pytest.mark.parametrize("catch_up", [False, True])
@pytest.mark.emulated
def test_clock_realtime_moves_the_tsc_and_kvm_clock_alike(spawn, saved, catch_up):
    file = StateFile(saved / "state")
    day = 86400
    file.field("chipset/realtime").cast("Q")[0] -= day * 10**9
    later = saved_again(spawn(), file, saved, clock_realtime=catch_up)
    seconds = [(new[0] - old[0]) / tsc_rate(file) for old, new in zip(tscs(file), tscs(later), strict=True)]
    seconds.append((later.field("chipset/clock").cast("Q")[0] - file.field("chipset/clock").cast("Q")[0]) / 1e9)
    assert [round(passed / day, 1) for passed in seconds] == [catch_up] * 3


@pytest.mark.parametrize("index", [0x9E, 0x345, 0xC0000104], ids=hex)
def test_an_msr_of_a_hidden_feature_is_neither_saved_nor_restored(spawn, saved, index):
    file = StateFile(saved / "state")
    for msrs in file.fields("vcpu/state/msrs"):
        assert index not in [entry[0] for entry in MSR.iter_unpack(msrs)]
        msrs[-MSR.size :] = MSR.pack(index, 0, (1 << 64) - 1)
    saved_again(spawn(), file, saved)


def test_a_guest_that_was_promised_more_address_bits_is_refused(spawn, saved, tmp_path):
    file = StateFile(saved / "state")
    (leaf,) = (
        entry for entry in entries(file.field("vcpu/state/cpuid"), CPUID) if CPUID.unpack(entry)[0] == 0x80000008
    )
    bits = leaf[12]
    leaf[12] = bits + 1
    request = {"snapshot_path": file.save(tmp_path / "state"), "mem_file_path": saved / "memory"}
    assert f"{bits + 1} physical address bits (it has {bits})" in spawn().api.refused("PUT", "/snapshot/load", request)


def test_the_power_off_check_does_not_start_itself_again(spawn):
    """The second vCPU waits for the console, so each check gives up on it, after 100 kicks with a sleep after each."""
    reader, writer = os.pipe()
    with open(reader, "rb") as console, open(writer, "wb") as output:
        fcntl.fcntl(output, fcntl.F_SETPIPE_SZ, 4096)
        vm = spawn(small_config("sleeper", "", vcpus=2), stdout=output)
        assert select.select([console], [], [], TIMEOUT)[0]
        first = thread_named(vm.pid, "fc_vcpu 0")
        time.sleep(2.5)
        sleeps = int(status(first)["voluntary_ctxt_switches"][0])
        assert vm.process.poll() is None and sleeps < 200 * (time.perf_counter() - vm.began)
