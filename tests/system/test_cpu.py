"""CPU templates, as a Linux guest sees them."""

from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import Linux, linux_config, small_config

APIC_BASE = "0x1b"
X2APIC_ALREADY_ON = "x2apic: enabled by BIOS"


def bitmap(width: int, bits: dict[int, int]) -> str:
    return "0b" + "".join(str(bits.get(bit, "x")) for bit in reversed(range(width)))


def cpuid(leaf: int, register: str, bits: dict[int, int]) -> dict:
    modifier = {"register": register, "bitmap": bitmap(32, bits)}
    return {"leaf": hex(leaf), "subleaf": "0x0", "flags": 0, "modifiers": [modifier]}


def flags(guest: Linux) -> list[set[str]]:
    return [set(line.split()) for line in guest.run("grep ^flags /proc/cpuinfo").splitlines()]


@pytest.fixture(scope="module")
def plain() -> Iterator[Linux]:
    with Linux(linux_config()) as guest:
        yield guest


@pytest.fixture(scope="module")
def modified() -> Iterator[Linux]:
    template = {
        "cpuid_modifiers": [cpuid(1, "ecx", {22: 0})],  # MOVBE
        "msr_modifiers": [{"addr": APIC_BASE, "bitmap": bitmap(64, {10: 1})}],  # x2APIC mode
        "kvm_capabilities": ["0", "!9999"],
    }
    with Linux(linux_config(vcpus=2, cpu_config=template)) as guest:
        yield guest


@pytest.mark.linux
def test_the_default_processor_is_the_hosts_without_what_a_snapshot_cannot_hold(plain):
    (offered,) = flags(plain)
    assert {"hypervisor", "x2apic", "tsc_deadline_timer"} <= offered
    assert not {"vmx", "svm", "arch_perfmon", "perfctr_core", "monitor"} & offered
    assert plain.run("grep 'model name' /proc/cpuinfo") in Path("/proc/cpuinfo").read_text().splitlines()


@pytest.mark.linux
def test_linux_loses_a_masked_feature_on_every_vcpu(plain, modified):
    (offered,) = flags(plain)
    assert [offered - seen for seen in flags(modified)] == [{"movbe"}] * 2


@pytest.mark.linux
def test_linux_finds_an_msr_as_the_template_left_it(plain, modified):
    assert X2APIC_ALREADY_ON in modified.run("dmesg | grep x2apic")
    assert X2APIC_ALREADY_ON not in plain.run("dmesg | grep x2apic")


@pytest.mark.kvm
@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ({"cpuid_modifiers": [cpuid(0x1234, "eax", {0: 0})]}, "no CPUID leaf 0x1234"),
        ({"cpuid_modifiers": [cpuid(1, "ecx", {5: 1})]}, "lacks processor features: CPUID 0x1.0 ecx bit 5"),
        ({"msr_modifiers": [{"addr": "0x12345678", "bitmap": "0b1"}]}, "no MSR 0x12345678"),
        ({"msr_modifiers": [{"addr": "0xc0000080", "bitmap": "0b1" + "x" * 40}]}, "for MSR 0xc0000080"),
        ({"kvm_capabilities": ["9999"]}, "lacks capability 9999"),
    ],
)
def test_a_template_that_the_host_cannot_honour_is_refused(spawn, template, cause):
    vm = spawn(small_config(cpu_config=template))
    assert vm.wait() == 1 and cause in vm.stderr and vm.console == ""
