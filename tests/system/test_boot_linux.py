"""Linux boots from each kind of kernel, finds its processors and memory, and ends in each way."""

import re
import shutil

import pytest
from harness import GUEST, TIMEOUT, drive, linux_config

pytestmark = pytest.mark.linux

COMPLAINTS = r"Firmware (Bug|Warn)|BIOS bug|APIC ?ID mismatch|WARNING|unchecked MSR"
# QEMU 7.2's processor misreports its XSAVE size, under any VMM.
EXCUSED = "fpu__init_system_xstate"


@pytest.mark.parametrize("vcpus, smt", [(1, False), (2, False), (2, True), (3, False), (4, False), (4, True)])
def test_topology(boot_linux, vcpus, smt):
    guest = boot_linux(linux_config(vcpus=vcpus, machine={"smt": smt}))
    threads = 2 if smt else 1
    cpuinfo = guest.run("grep -E '^(physical id|siblings|core id|cpu cores|apicid|initial apicid)' /proc/cpuinfo")
    assert [int(line.split()[-1]) for line in cpuinfo.splitlines()] == [
        value for cpu in range(vcpus) for value in (0, vcpus, cpu // threads, vcpus // threads, cpu, cpu)
    ]
    assert guest.run("cat /sys/devices/system/cpu/cpu0/topology/thread_siblings_list") == ("0-1" if smt else "0")
    assert guest.attempt(f"dmesg | grep -E '{COMPLAINTS}' | grep -v {EXCUSED}") == (1, "")
    assert guest.run(f"taskset {1 << vcpus - 1:x} cut -d' ' -f39 /proc/self/stat") == str(vcpus - 1)


def test_64_vcpus(boot_linux):
    # While Linux boots, every CPU that is up takes timer ticks, and 64 of those swamp an emulated host.
    guest = boot_linux(linux_config("maxcpus=1", vcpus=64, memory=256, machine={"smt": True}))
    guest.run("for cpu in /sys/devices/system/cpu/cpu*/online; do echo 1 >$cpu; done", 3 * TIMEOUT)
    assert guest.run("nproc") == "64"
    assert guest.run("cd /sys/devices/system/cpu/cpu63/topology; cat core_id core_siblings_list") == "31\n0-63"
    assert guest.run("taskset 8000000000000000 cut -d' ' -f39 /proc/self/stat") == "63"


@pytest.mark.parametrize("kind", ["pvh", "elf", "bzImage"])
def test_kernel_formats_with_memory_beyond_the_hole(boot_linux, tmp_path, kind):
    image = (GUEST / ("bzImage" if kind == "bzImage" else "vmlinux")).read_bytes()
    if kind == "elf":
        image, notes = re.subn(rb"\x12\0\0\0Xen\0", b"\x12\0\0\0Not\0", image)
        assert notes == 1
    (tmp_path / "kernel").write_bytes(image)
    guest = boot_linux(linux_config("-- a --b", kernel=tmp_path / "kernel", memory=3200))
    (tmp_path / "kernel").write_bytes(b"rebuilt")

    # Linux's PVH entry makes up boot parameters of its own, with the loader type of Xen's.
    loader = guest.run("od -An -tx1 -j $((0x210)) -N1 /sys/kernel/boot_params/data")
    assert (loader == "b0") == (kind == "pvh")
    assert guest.run('echo "$@"').endswith("a --b")
    assert guest.run("grep 'System RAM' /proc/iomem | tail -n 2 | cut -d' ' -f1").split() == [
        "00100000-bfffffff",
        "100000000-107ffffff",
    ]
    assert "kvm-clock" in guest.run("cat /sys/devices/system/clocksource/*/available_clocksource")


@pytest.mark.parametrize("command", ["reboot -f", "poweroff -f", "halt -f"])
def test_guest_that_shuts_down_gives_0(boot_linux, command):
    guest = boot_linux(linux_config(vcpus=2))
    guest.start(command)
    assert guest.wait() == 0
    assert not guest.api.path.exists()


@pytest.mark.parametrize("told_to_reset", [True, False])
def test_panic_gives_3_and_a_message(boot_linux, told_to_reset):
    config = linux_config(vcpus=2)
    if not told_to_reset:
        config["boot-source"]["boot_args"] = "console=ttyS0 loglevel=1 i8042.noaux i8042.nomux i8042.dumbkbd"
    guest = boot_linux(config)
    guest.start("echo c >/proc/sysrq-trigger")
    assert guest.wait() == 3
    assert "Kernel panic" in guest.console
    assert "panic" in guest.stderr


def test_default_arguments_reach_a_shell_on_the_root_image_and_ctrl_alt_del_ends_it(spawn, tmp_path):
    root = shutil.copy(GUEST / "rootfs.img", tmp_path)
    vm = spawn()
    vm.api.put("/boot-source", {"kernel_image_path": GUEST / "vmlinux"})
    vm.api.put("/drives/root", drive(root, "root", is_root_device=True, cache_type="Writeback"))
    vm.api.action("InstanceStart")
    vm.expect(r"# ", 3 * TIMEOUT)
    vm.send("echo kept-$((6 * 7)) | tee /root/note\n")
    vm.expect("kept-42")
    vm.api.action("SendCtrlAltDel")
    assert vm.wait() == 0
    assert b"kept-42\n" in (tmp_path / "rootfs.img").read_bytes()
