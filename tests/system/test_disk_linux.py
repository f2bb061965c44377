"""virtio-block under Linux's own driver."""

import hashlib
import os
import re
from pathlib import Path

import pytest
from harness import GUEST, drive, linux_config, sh, wait_until

pytestmark = pytest.mark.linux


def md5(data: bytes) -> str:
    return hashlib.md5(data).hexdigest()


def numbered_drives(folder: Path, count: int) -> list[dict]:
    for number in range(count):
        (folder / f"disk{number}").write_bytes(f"{number}\n".encode().ljust(4096, b"\0"))
    return [drive(folder / f"disk{number}", f"d{number}", is_read_only=True) for number in range(count)]


@pytest.mark.parametrize("engine", ["Async", "Sync"])
@pytest.mark.parallel
def test_filesystem_survives_kill_9_after_sync(boot_linux, tmp_path, engine):
    image = tmp_path / "image"
    sh("mkfs.ext4", "-q", "-b", 4096, image, "32M")
    data = drive(image, "data_1", cache_type="Writeback", io_engine=engine)
    guest = boot_linux(linux_config(vcpus=2, drives=[data, drive(GUEST / "rootfs.img", is_read_only=True)]))
    facts = guest.run("cd /sys/block; cat vda/serial; echo; cat vda/queue/write_cache vda/ro vdb/ro").splitlines()
    assert facts == ["data_1", "write back", "0", "1"]
    assert int(guest.run("cat vda/queue/max_segments")) >= 128

    guest.run("mount /dev/vda /mnt && dd if=/dev/zero of=/mnt/freed bs=1M count=8 conv=fsync && rm /mnt/freed && sync")
    full = image.stat().st_blocks
    guest.run("fstrim /mnt")
    assert image.stat().st_blocks <= full - 8 * 2048

    guest.run("for n in 1 2 3 4; do cat /bin/busybox >/mnt/$n & done; wait; sync")
    guest.process.kill()
    guest.wait()
    sh("e2fsck", "-p", image)
    sh("debugfs", "-R", f"rdump / {tmp_path}", image)
    assert {(tmp_path / name).read_bytes() for name in "1234"} == {Path("/bin/busybox").read_bytes()}


@pytest.mark.parallel
def test_unbind_and_rebind_with_io_in_flight(boot_linux, tmp_path):
    data = os.urandom(1 << 20)
    (tmp_path / "image").write_bytes(data * 16)
    guest = boot_linux(linux_config(drives=[drive(tmp_path / "image")]))
    guest.run("cd /sys/bus/virtio/drivers/virtio_blk")
    for _ in range(3):
        guest.run("""
            for n in 1 2; do while dd if=/dev/vda of=/dev/null bs=512k iflag=direct; do :; done 2>/dev/null & done
            until [ "$(cut -c1-8 /sys/block/vda/stat)" -gt 10 ]; do :; done
            echo virtio0 >unbind; wait; echo virtio0 >bind""")
        assert guest.run("dd if=/dev/vda bs=1M skip=15 2>/dev/null | md5sum").split()[0] == md5(data)


def test_patch_from_a_zero_length_file(boot_linux, tmp_path):
    def patch(path: Path, size: int) -> None:
        data = os.urandom(size)
        path.write_bytes(data)
        guest.api.patch("/drives/disk", {"drive_id": "disk", "path_on_host": path})
        wait_until(lambda: guest.run("cat /sys/block/vda/size") == str(size // 512), "the new size")
        assert guest.run("md5sum /dev/vda").split()[0] == md5(data)

    (tmp_path / "first").touch()
    guest = boot_linux(linux_config(drives=[drive(tmp_path / "first")]))
    assert guest.run("cat /sys/block/vda/size") == "0"
    patch(tmp_path / "first", 64 * 1024)
    (tmp_path / "first").unlink()
    patch(tmp_path / "first", 128 * 1024)
    patch(tmp_path / "second", 8 * 1024)


@pytest.mark.parametrize("args, controller, lines", [("", "IO-APIC", 19), ("noapic", "XT-PIC", 11)])
def test_19_devices_share_the_lines_that_there_are(boot_linux, tmp_path, args, controller, lines):
    guest = boot_linux(linux_config(args, drives=numbered_drives(tmp_path, 19)))
    assert guest.run("head -qn1 /dev/vd?").split() == [str(number) for number in range(19)]
    assert guest.run(f"grep -c '{controller}.*virtio' /proc/interrupts") == str(lines)


def test_a_20th_device_is_refused(spawn, tmp_path):
    vm = spawn(linux_config(drives=numbered_drives(tmp_path, 20)))
    assert vm.wait() == 1
    assert re.search(r"\b19 .*devices", vm.stderr)


def test_root_by_partuuid_is_vda_whatever_the_order(spawn, tmp_path):
    filesystem = (GUEST / "rootfs.img").read_bytes()
    table = bytearray(1 << 20)
    table[440:444] = (0x1234ABCD).to_bytes(4, "little")
    table[450] = 0x83
    table[454:462] = (2048).to_bytes(4, "little") + (len(filesystem) // 512).to_bytes(4, "little")
    table[510:512] = b"\x55\xaa"
    (tmp_path / "root").write_bytes(table + filesystem)
    root = drive(tmp_path / "root", "root", is_root_device=True, partuuid="1234abcd-01")
    config = linux_config('init=/bin/sh -- -c "ls /dev/vd*; reboot -f"', drives=[*numbered_drives(tmp_path, 1), root])
    del config["boot-source"]["initrd_path"]
    vm = spawn(config)
    assert vm.wait() == 0
    assert "vda1" in vm.console and "vdb" in vm.console
