"""Linux in a jail, with a thread of every kind, and its move to another jail."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import GUEST, drive, linux_config, private_network, sh
from harness.process import namespace, status, threads
from jails import GID, UID, JailedLinux, assert_unprivileged, jail_base

METADATA = {"network_interfaces": ["net"], "ipv4_address": "169.254.77.77"}
NET = {"iface_id": "net", "host_dev_name": "tap0"}


@pytest.fixture
def base() -> Iterator[Path]:
    with jail_base() as folder, private_network():
        sh("ip", "tuntap", "add", "tap0", "mode", "tap", "user", UID, "group", GID)
        yield folder


def start_jailer(base: Path, vm_id: str) -> JailedLinux:
    return JailedLinux(base, "--netns", f"/proc/{os.getpid()}/ns/net", vm_id=vm_id)


@pytest.mark.linux
def test_linux_runs_is_patched_and_moves_to_another_jail(base):
    with start_jailer(base, "first") as vm:
        boot = linux_config()["boot-source"]
        files = {"kernel_image_path": vm.give("kernel", GUEST / "vmlinux")}
        files["initrd_path"] = vm.give("initrd", Path(boot["initrd_path"]))
        vm.api.put("/boot-source", boot | files)
        vm.api.put("/machine-config", {"vcpu_count": 2, "mem_size_mib": 128, "track_dirty_pages": True})
        vm.api.put("/drives/disk", drive(vm.give("old", b"o" * 4096)))
        vm.api.put("/drives/sync", drive(vm.give("sync", b"s" * 4096), "sync", io_engine="Sync"))
        vm.api.put("/network-interfaces/net", NET)
        vm.api.put("/mmds/config", METADATA)
        vm.api.put("/vsock", {"guest_cid": 3, "uds_path": "vsock"})
        vm.api.action("InstanceStart")
        vm.wait_ready()

        assert_unprivileged(vm.pid)
        seen = threads(vm.pid)
        assert set(seen.values()) == {"vmm", "fc_vcpu 0", "fc_vcpu 1", "vmm_io", "vmm_disk", "vmm_mmds"}
        inherited = int(status(os.getpid())["Seccomp_filters"][0])
        for tid, name in seen.items():
            assert int(status(tid)["Seccomp_filters"][0]) == inherited + 2, name
            assert Path(f"/proc/{tid}/root").samefile(vm.root), name
            assert namespace(tid, "mnt") == namespace(vm.pid, "mnt") != namespace("self", "mnt"), name

        assert vm.run("head -c 2 /dev/vda; head -c 2 /dev/vdb") == "ooss"
        vm.api.patch("/drives/disk", {"drive_id": "disk", "path_on_host": vm.give("new", b"n" * 8192)})
        vm.run("until [ $(cat /sys/block/vda/size) = 16 ]; do sleep 0.1; done")
        vm.api.snapshot("state", "memory")
        vm.api.resume()
        vm.run("word=remembered")
        vm.api.snapshot("state", "memory", snapshot_type="Diff")

    with start_jailer(base, "second") as clone:
        for name in ("state", "memory", "new", "sync"):
            shutil.move(vm.root / name, clone.root)
        clone.api.restore("state", "memory")
        assert clone.run("echo $word; tail -c 2 /dev/vda") == "remembered\nnn"
        assert_unprivileged(clone.pid)
        clone.start("reboot -f")
        assert clone.wait() == 0 and not (clone.root / "vsock").exists()
