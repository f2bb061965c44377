"""Whatever is about to wake a vCPU still does so after a snapshot."""

from pathlib import Path

import pytest
from harness import small_config
from snapshots import StateFile

pytestmark = pytest.mark.kvm

TICK_REQUESTED = 0x220  # the word of the local APIC's IRR that holds the guest's vector


def saved(spawn, folder: Path, arguments: str, **more) -> tuple[Path, Path]:
    vm = spawn(small_config("wakeups", arguments, memory=32, **more))
    vm.expect("ready\n")
    vm.api.snapshot(folder / "state", folder / "memory")
    vm.close()
    return folder / "state", folder / "memory"


@pytest.mark.also_on("amd-smp", "amd-6.1", "amd-5.10", "intel")
@pytest.mark.parametrize("async_faults", [0, 1])
def test_a_kick_that_comes_before_the_halt_survives_a_snapshot(spawn, clone, tmp_path, async_faults):
    vm = clone(*saved(spawn, tmp_path, f"test=kick async={async_faults}", vcpus=2))
    vm.send("x")
    assert vm.finish() == "woken\n"


def test_the_timer_ticks_on_after_a_restore_that_takes_longer_than_its_period(spawn, tmp_path):
    state, memory = saved(spawn, tmp_path, "test=timer")
    file = StateFile(state)
    file.field("vcpu/state/lapic")[TICK_REQUESTED] = 0  # as between two ticks
    slowly = ["strace", "-Df", "-o", "/dev/null", "-e", "trace=ioctl", "-e", "inject=ioctl:delay_exit=5000"]
    vm = spawn(prefix=slowly)
    vm.api.restore(file.save(state), memory)
    vm.send("x")
    assert vm.finish() == "woken\n"
