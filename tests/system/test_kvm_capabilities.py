"""vmm asks KVM for a capability before it relies on it. strace lists the ioctls, and answers as a poorer host."""

import re
from pathlib import Path

import pytest
from harness import Vmm, drive, small_config, wait_until

pytestmark = pytest.mark.kvm

# From Documentation/virt/kvm/api.rst, with no "KVM_", "GET_" or "SET_".
BASIC = "CHECK_EXTENSION CREATE_VM CREATE_VCPU VCPU_MMAP_SIZE MSR_INDEX_LIST MSRS REGS SREGS DIRTY_LOG RUN"
NEEDS = {
    "USER_MEMORY_REGION": "USER_MEMORY",
    "TSS_ADDR": "SET_TSS_ADDR",
    "SUPPORTED_CPUID": "EXT_CPUID",
    "CPUID2": "EXT_CPUID",
    "CREATE_IRQCHIP": "IRQCHIP",
    "LAPIC": "IRQCHIP",
    "CREATE_PIT2": "PIT2",
    "PIT2": "PIT_STATE2",
    "CLOCK": "ADJUST_CLOCK",
    "IOEVENTFD": "IOEVENTFD_ANY_LENGTH",
    "REGISTER_COALESCED_MMIO": "COALESCED_MMIO",
    "ENABLE_CAP": "PMU_CAPABILITY",
    "SIGNAL_MSI": "SIGNAL_MSI",
    **{name: name for name in ("IRQCHIP", "IRQFD", "MP_STATE", "VCPU_EVENTS", "DEBUGREGS", "XSAVE", "XCRS")},
}
# These may fail; test_fail_each.py shows that they can.
TRIED = "TSC_KHZ KVMCLOCK_CTRL"


def traced(spawn, log: Path, config: dict, *injection: str) -> Vmm:
    """With -D, the VMM is the process that we started, and strace ends with it."""
    return spawn(config, prefix=["strace", "-D", "-o", log, "-e", "trace=ioctl", *(injection or ["-f"])])


def logged(log: Path) -> list[tuple[str, str]]:
    """Each ioctl with its thread. The main thread makes the first."""
    return re.findall(r"^(\d*) *ioctl\(\d+, (?:KVM_CHECK_EXTENSION, )?(\w+)", log.read_text(), re.MULTILINE)


def live(spawn, log: Path, config: dict, *injection: str) -> list[str]:
    """Starts a VM and saves it beside the log. Returns its ioctls; a question is its capability."""
    vm = traced(spawn, log, config, *injection)
    vm.send("e1")
    vm.expect("OK")
    vm.api.snapshot(log.with_suffix(".state"), log.with_suffix(".memory"))
    vm.close()
    return [name for _, name in logged(log)]


def restore_config(log: Path) -> dict:
    files = {"snapshot_path": log.with_suffix(".state"), "mem_file_path": log.with_suffix(".memory")}
    return {"snapshot": files | {"resume_vm": True}}


def denial(log: Path, capability: str) -> list[str]:
    """strace follows the other threads only if it has to, since their calls come in no fixed order."""
    calls = logged(log)
    asker = next(thread for thread, name in calls if name == capability)
    number = [name for thread, name in calls if thread == asker].index(capability) + 1
    return ["-e", f"inject=ioctl:retval=0:syscall=getpid:when={number}", *([] if asker == calls[0][0] else ["-f"])]


def test_each_ioctl_follows_the_question_for_it(spawn, tmp_path):
    (tmp_path / "disk").write_bytes(bytes(4096))
    config = small_config("pages", "", vcpus=2, memory=32, drives=[drive(tmp_path / "disk")])
    boot = live(spawn, tmp_path / "boot", config)
    restore = live(spawn, tmp_path / "restore", restore_config(tmp_path / "boot"))
    assert "KVM_SIGNAL_MSI" in restore
    for calls in boot, restore:
        assert "KVM_GET_XSAVE" in calls
        for at, call in enumerate(calls):
            name = re.sub("^KVM_([GS]ET_)?", "", call)
            if re.match("KVM_(?!CAP_)", call) and name not in f"{BASIC} {TRIED}".split():
                assert f"KVM_CAP_{NEEDS[name]}" in calls[:at], call


def test_a_host_that_lacks_a_capability_does_without_or_names_it(spawn, tmp_path):
    config = small_config("pages", "", memory=32)
    boot, restore = tmp_path / "boot", tmp_path / "restore"
    live(spawn, boot, config)
    vm = traced(spawn, tmp_path / "no-pit", config, *denial(boot, "KVM_CAP_PIT2"))
    assert vm.wait() == 1 and "CONFIG_KVM_IOAPIC=y" in vm.stderr
    # The main thread asks again when another has failed, and is then denied a neighbour that is as essential.
    vm = traced(spawn, log := tmp_path / "essential", config, *denial(boot, "KVM_CAP_DEBUGREGS"))
    assert vm.wait() == 1
    (named,) = re.findall(r"lacks (KVM_CAP_\w+);", vm.stderr)
    wait_until(lambda: f"{named}) = 0 (INJECTED)" in log.read_text(), log.read_text)

    again = restore_config(boot)
    assert "KVM_SET_XCRS" in live(spawn, restore, again)
    assert "KVM_SET_XCRS" not in live(spawn, tmp_path / "poor", again, *denial(restore, "KVM_CAP_XCRS"))
    assert "KVM_GET_XCRS" not in live(spawn, tmp_path / "poor", config, *denial(boot, "KVM_CAP_XCRS"))
