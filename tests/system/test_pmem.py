"""Persistent memory against Linux's driver."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import GUEST, Linux, linux_config, mounted, sh, small_config, wait_until

from devices import AWAIT_PMEM, MIB, counters, memory_bytes

SHARED = 4 * MIB


def pmem(path: Path, name: str = "a", **more) -> dict:
    return {"id": name, "path_on_host": str(path), **more}


def md5(path: Path) -> str:
    return hashlib.md5(path.read_bytes()).hexdigest()


@pytest.fixture(scope="module")
def folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Holds `image`, a filesystem with one large file that is also at files/data."""
    folder = tmp_path_factory.mktemp("pmem")
    (folder / "files").mkdir()
    (folder / "files/data").write_bytes(os.urandom(SHARED))
    sh("mke2fs", "-q", "-t", "ext4", "-b", 4096, "-O", "^has_journal", "-d", folder / "files", folder / "image", "7M")
    return folder


@pytest.fixture(scope="module")
def reader(folder: Path) -> Iterator[Linux]:
    with Linux(linux_config(pmem=[pmem(folder / "image", read_only=True)])) as guest:
        guest.run(f"{AWAIT_PMEM}; mount -t ext4 -o ro,dax /dev/pmem0 /mnt && grep dax /proc/mounts")
        yield guest


@pytest.mark.linux
def test_a_writable_root_with_dax_reaches_its_image(spawn, tmp_path: Path) -> None:
    image, metrics = Path(shutil.copy(GUEST / "rootfs.img", tmp_path)), tmp_path / "metrics"
    metrics.touch()
    config = linux_config("rootflags=dax", pmem=[pmem(image, root_device=True)], metrics={"metrics_path": metrics})
    del config["boot-source"]["initrd_path"]
    guest = spawn(config)
    guest.expect("# ")
    guest.send("grep ' / ' /proc/mounts; seq 1000 >/kept; sync; echo SYNCED-$?\n")
    guest.expect(r"ext4 rw,\S*dax")
    guest.expect("SYNCED-0")
    flushes = counters(guest, metrics, "pmem_a")
    assert flushes["queue_event_count"] > 0 and flushes["event_fails"] == 0
    guest.send("reboot\n")
    assert guest.wait() == 0
    sh("e2fsck", "-fn", image)
    assert sh("debugfs", "-R", "cat /kept", image).split() == [str(number + 1) for number in range(1000)]


def image_memory(guest: Linux, image: Path) -> tuple[int, int]:
    """How much of the image the process has mapped, and its fair share of that."""
    maps = Path(f"/proc/{guest.pid}/smaps").read_text()
    sizes = re.search(rf"{re.escape(str(image))}\n.*?Rss:\s*(\d+).*?Pss:\s*(\d+)", maps, re.DOTALL)
    return 1024 * int(sizes[1]), 1024 * int(sizes[2])


@pytest.mark.linux
def test_ten_guests_share_one_copy_of_an_image(reader: Linux, folder: Path, boot_linux, tmp_path: Path) -> None:
    reader.api.snapshot(tmp_path / "state", tmp_path / "memory")
    reader.api.resume()
    guests = [boot_linux() for _ in range(10)]
    for guest in guests:
        guest.api.restore(tmp_path / "state", tmp_path / "memory")
        guest.run("true")
        before = memory_bytes(guest)
        guest.run("dd if=/mnt/data of=/dev/null bs=64k")
        assert memory_bytes(guest) - before < SHARED // 2
    mapped, shares = zip(*(image_memory(guest, folder / "image") for guest in guests), strict=True)
    assert min(mapped) >= SHARED
    assert sum(shares) < 1.1 * max(mapped)


@pytest.mark.linux
def test_a_write_to_a_read_only_image_changes_nothing(reader: Linux, folder: Path) -> None:
    before = md5(folder / "image")
    reader.run("umount /mnt && dd if=/bin/busybox of=/dev/pmem0 bs=4096 count=2 conv=fsync")
    assert md5(folder / "image") == before
    assert md5(folder / "files/data") in reader.run("mount -t ext4 -o ro,dax /dev/pmem0 /mnt && md5sum /mnt/data")


@pytest.mark.linux
def test_the_driver_gets_its_queue_back_when_it_is_unbound(reader: Linux, folder: Path) -> None:
    """It frees the ring before it resets the device, and warns if QueueReady does not read as 0 by then."""
    driver = "/sys/bus/virtio/drivers/virtio_pmem"
    reader.run("umount /mnt && dmesg -c >/dev/null")
    reader.run(f"echo virtio0 >{driver}/unbind && [ ! -e /dev/pmem0 ] && ! dmesg | grep WARNING")
    reader.run(f"echo virtio0 >{driver}/bind && {AWAIT_PMEM}")
    assert md5(folder / "files/data") in reader.run("mount -t ext4 -o ro,dax /dev/pmem0 /mnt && md5sum /mnt/data")


@pytest.mark.linux
def test_a_full_disk_under_a_sparse_image_holds_the_guest_until_there_is_room(tmp_path: Path) -> None:
    with mounted(tmp_path / "small", "-t", "tmpfs", "-o", "size=32k", "tmpfs") as folder:
        (image := folder / "image").touch()
        os.truncate(image, 4 * MIB)
        with Linux(linux_config(pmem=[pmem(image)])) as guest:
            guest.run(AWAIT_PMEM)
            guest.start("dd if=/bin/busybox of=/dev/pmem0 bs=64k count=4 conv=fsync")
            wait_until(lambda: not os.statvfs(folder).f_bavail, "a full disk")
            guest.api.pause()
            guest.api.resume()
            assert "records out" not in guest.console
            sh("mount", "-o", "remount,size=8m", folder)
            assert guest.result()[0] == 0
        assert image.read_bytes()[: MIB // 4] == Path("/bin/busybox").read_bytes()[: MIB // 4]


@pytest.mark.kvm
def test_a_writable_image_has_one_owner_and_keeps_its_size(spawn, tmp_path: Path) -> None:
    image, state, memory = tmp_path / "image", tmp_path / "state", tmp_path / "memory"
    image.write_bytes(bytes(5000))
    owner = spawn(small_config(pmem=[pmem(image)]))
    owner.api.snapshot(state, memory)
    load = {"snapshot_path": state, "mem_backend": {"backend_type": "File", "backend_path": memory}}
    second = spawn()
    assert "is locked" in second.api.refused("PUT", "/snapshot/load", load | {"resume_vm": True})
    paused = spawn()
    paused.api.put("/snapshot/load", load)
    assert "is locked" in paused.api.refused("PATCH", "/vm", {"state": "Resumed"})
    owner.close()

    os.truncate(image, 6000)
    assert "size has changed" in second.api.refused("PUT", "/snapshot/load", load)
    os.truncate(image, 5000)
    second.api.put("/snapshot/load", load)


@pytest.mark.kvm
def test_a_failed_start_lets_go_of_the_image(spawn, tmp_path: Path) -> None:
    image = tmp_path / "image"
    image.write_bytes(bytes(5000))
    vm = spawn()
    vm.api.put("/boot-source", small_config()["boot-source"])
    vm.api.put("/pmem/a", pmem(image))
    vm.api.put("/pmem/b", pmem(tmp_path / "absent", "b"))
    assert "absent" in vm.api.refused("PUT", "/actions", {"action_type": "InstanceStart"})
    assert spawn(small_config(pmem=[pmem(image)])).api.get("/")["state"] == "Running"
