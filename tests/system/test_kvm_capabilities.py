"""vmm asks KVM for a capability before it relies on it. strace lists the ioctls, and answers as a poorer host."""

import re
from pathlib import Path

import pytest
from harness import Vmm, drive, small_config

pytestmark = pytest.mark.kvm

# From Documentation/virt/kvm/api.rst, with no "KVM_", "GET_" or "SET_".
BASIC = "CHECK_EXTENSION CREATE_VM CREATE_VCPU VCPU_MMAP_SIZE MSR_INDEX_LIST MSRS REGS SREGS DIRTY_LOG"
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
    **{name: name for name in ("IRQCHIP", "IRQFD", "MP_STATE", "VCPU_EVENTS", "DEBUGREGS", "XSAVE", "XCRS")},
}
# These may fail; test_fail_each.py shows that they can.
TRIED = "TSC_KHZ KVMCLOCK_CTRL"


def traced(spawn, log: Path, config: dict, *injection: str) -> Vmm:
    """With -D, the VMM is the process that we started, and strace ends with it."""
    return spawn(config, prefix=["strace", "-D", "-o", log, "-e", "trace=ioctl", *injection])


def live(spawn, log: Path, config: dict, *injection: str) -> list[str]:
    """Starts a VM and saves it beside the log. Returns its main thread's ioctls; a question is its capability."""
    vm = traced(spawn, log, config, *injection)
    vm.send("e1")
    vm.expect("OK")
    vm.api.snapshot(log.with_suffix(".state"), log.with_suffix(".memory"))
    vm.close()
    return re.findall(r"^ioctl\(\d+, (?:KVM_CHECK_EXTENSION, )?(\w+)", log.read_text(), re.MULTILINE)


def restore_config(log: Path) -> dict:
    files = {"snapshot_path": log.with_suffix(".state"), "mem_file_path": log.with_suffix(".memory")}
    return {"snapshot": files | {"resume_vm": True}}


def denial(calls: list[str], capability: str) -> list[str]:
    return ["-e", f"inject=ioctl:retval=0:syscall=getpid:when={calls.index(capability) + 1}"]


def test_each_ioctl_follows_the_question_for_it(spawn, tmp_path):
    (tmp_path / "disk").write_bytes(bytes(4096))
    boot = live(spawn, tmp_path / "boot", small_config("pages", "", memory=32, drives=[drive(tmp_path / "disk")]))
    restore = live(spawn, tmp_path / "restore", restore_config(tmp_path / "boot"))
    for calls in boot, restore:
        assert "KVM_GET_XSAVE" in calls
        for at, call in enumerate(calls):
            name = re.sub("^KVM_([GS]ET_)?", "", call)
            if re.match("KVM_(?!CAP_)", call) and name not in f"{BASIC} {TRIED}".split():
                assert f"KVM_CAP_{NEEDS[name]}" in calls[:at], call


def test_a_host_that_lacks_a_capability_does_without_or_names_it(spawn, tmp_path):
    config = small_config("pages", "", memory=32)
    boot = live(spawn, tmp_path / "boot", config)
    for capability, message in (
        ("KVM_CAP_DEBUGREGS", "lacks KVM_CAP_DEBUGREGS"),
        ("KVM_CAP_PIT2", "CONFIG_KVM_IOAPIC=y"),
    ):
        vm = traced(spawn, tmp_path / capability, config, *denial(boot, capability))
        assert vm.wait() == 1 and message in vm.stderr

    again = restore_config(tmp_path / "boot")
    restore = live(spawn, tmp_path / "restore", again)
    assert "KVM_SET_XCRS" in restore
    assert "KVM_SET_XCRS" not in live(spawn, tmp_path / "poor", again, *denial(restore, "KVM_CAP_XCRS"))
    assert "KVM_GET_XCRS" not in live(spawn, tmp_path / "poor", config, *denial(boot, "KVM_CAP_XCRS"))
