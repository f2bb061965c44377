"""Shares against Linux's driver."""

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import VMM, Linux, drive, linux_config, mounted, sh, wait_until
from harness.host import NOBODY, nobody_with_kvm
from harness.process import status, threads

from devices import MIB, share

pytestmark = pytest.mark.linux

LIMIT = ["prlimit", "--nofile=160"]


@pytest.fixture(scope="module")
def folder() -> Iterator[Path]:
    """On ext4, since tmpfs has no attributes of users before Linux 6.6."""
    with contextlib.ExitStack() as stack:
        name = stack.enter_context(tempfile.TemporaryDirectory())
        sh("mke2fs", "-q", "-t", "ext4", "-b", 4096, "-N", 16384, "-O", "^has_journal", Path(name, "image"), "512M")
        folder = stack.enter_context(mounted(Path(name, "ext4"), "-o", "loop", Path(name, "image")))
        for part in "rw", "ro", "nobody":
            (folder / part).mkdir()
        (folder / "ro/kept").write_text("kept")
        (folder / "single").write_text("single")
        os.chown(folder / "nobody", NOBODY, NOBODY)
        os.chmod(name, 0o755)
        yield folder


@pytest.fixture(scope="module")
def guest(folder: Path) -> Iterator[Linux]:
    shares = [share(folder / "rw", "rw"), share(folder / "ro", "ro", read_only=True), share(folder / "single", "one")]
    with Linux(linux_config(programs=["files"], shares=shares), prefix=LIMIT) as guest:
        guest.run("for tag in rw ro one; do mkdir /$tag && mount -t virtiofs $tag /$tag; done")
        yield guest


def test_it_is_a_posix_filesystem(guest: Linux, folder: Path) -> None:
    guest.run("mkdir /rw/posix && (cd /rw/posix && files)")
    made = folder / "rw/posix"
    assert (made / "mapped").read_text() == "cccppp"
    assert (made / "sparse").stat().st_blocks * 512 < MIB
    assert os.getxattr(made / "marked", "user.a") == b"b"
    assert ((made / "marked").stat().st_uid, (made / "group/new").stat().st_mode) == (7, 0o100755)
    guest.run("rm -r /rw/posix")
    assert not made.exists()


def test_a_vmm_that_is_not_root_keeps_owners_in_attributes(boot_linux, folder: Path) -> None:
    config = linux_config(programs=["files"], shares=[share(folder / "nobody")])
    source = config["boot-source"]
    for key in "kernel_image_path", "initrd_path":
        source[key] = shutil.copy(source[key], folder)
    (folder / "vm.json").write_text(json.dumps(config))
    user = nobody_with_kvm() | {"cwd": folder}
    flags = ["--config-file", folder / "vm.json"]
    guest = boot_linux(None, flags, api=False, binary=shutil.copy(VMM, folder), prefix=LIMIT, **user)
    guest.wait_ready()
    guest.run("mount -t virtiofs a /mnt && (cd /mnt && files && chmod 4755 marked)")
    guest.run("umount /mnt && mount -t virtiofs a /mnt")
    assert guest.run("stat -c '%u:%g %a' /mnt/mapped /mnt/marked") == "0:0 644\n7:8 4755"
    assert {path.lstat().st_uid for path in (folder / "nobody").rglob("*")} == {NOBODY}
    assert (folder / "nobody/marked").stat().st_mode == 0o100755


def test_an_fsync_is_the_hosts(boot_linux, tmp_path: Path) -> None:
    trace = tmp_path / "trace"
    tracing = ["strace", "-fy", "--seccomp-bpf", "-e", "trace=fsync", "-o", trace]
    guest = boot_linux(linux_config(shares=[share(tmp_path)]), prefix=tracing)
    guest.run("mount -t virtiofs a /mnt && echo written >/mnt/file")
    assert "fsync(" not in trace.read_text()
    guest.run("dd if=/dev/zero of=/mnt/file count=1 conv=fsync")
    assert f"<{tmp_path}/file>" in trace.read_text()


def test_large_files_go_both_ways(guest: Linux, folder: Path) -> None:
    data = os.urandom(3 * MIB + 5)
    (folder / "rw/large").write_bytes(data)
    guest.run("cd /rw; dd if=large of=direct bs=2M iflag=direct conv=fsync; cp large copy; cd /")
    assert guest.run("md5sum </rw/large").split()[0] == hashlib.md5(data).hexdigest()
    assert (folder / "rw/direct").read_bytes() == (folder / "rw/copy").read_bytes() == data


def test_the_host_refuses_writes_after_a_remount(guest: Linux, folder: Path) -> None:
    guest.run("mount -o remount,rw /ro")
    for command in "echo >/ro/kept", "touch /ro/new", "rm /ro/kept", "chmod 0 /ro/kept", "mv /ro/kept /ro/new":
        status, said = guest.attempt(f"sh -c '{command}'")
        assert status and "Read-only file system" in said, command
    assert guest.run("cat /ro/*") == (folder / "ro/kept").read_text() == "kept"


def test_a_single_file_can_be_bound_anywhere(guest: Linux, folder: Path) -> None:
    guest.run("touch /etc/hosts && mount --bind /one/file /etc/hosts && echo more >>/etc/hosts")
    assert guest.run("ls /one") == "file"
    assert (folder / "single").read_text() == "singlemore\n"


def test_a_change_on_the_host_is_seen_within_a_second(guest: Linux, folder: Path) -> None:
    live = folder / "rw/live"
    live.mkdir()
    for name in "edited", "disguised", "replaced", "removed":
        (live / name).write_text("old\n")
    (live / "link").symlink_to("removed")
    time.sleep(0.1)
    assert guest.run("cd /rw/live; cat *; ls added; cd /").count("old") == 5

    (live / "edited").write_text("longer\n")
    times = (live / "disguised").stat()
    (live / "disguised").write_text("new\n")
    os.utime(live / "disguised", ns=(times.st_atime_ns, times.st_mtime_ns))
    (live / "added").write_text("added\n")
    (live / "next").write_text("other\n")
    (live / "next").rename(live / "replaced")
    (live / "removed").unlink()
    (live / "next").symlink_to("added")
    (live / "next").rename(live / "link")
    assert guest.run("sleep 1; cat /rw/live/*").split() == ["added", "new", "longer", "added", "other"]


def test_a_share_that_hangs_stalls_nothing_else(boot_linux, tmp_path: Path) -> None:
    sh("mke2fs", "-q", "-t", "ext4", tmp_path / "image", "8M")
    (tmp_path / "disk").write_bytes(b"disk".ljust(4096))
    (tmp_path / "quick").mkdir()
    with mounted(tmp_path / "slow", "-o", "loop", tmp_path / "image") as slow:
        shares = [share(slow, "slow"), share(tmp_path / "quick", "quick")]
        guest = boot_linux(linux_config(shares=shares, drives=[drive(tmp_path / "disk")]))
        guest.run("mount -t virtiofs slow /mnt && mount -t virtiofs quick /tmp && touch /mnt/large")
        sh("fsfreeze", "--freeze", slow)
        try:
            guest.run("dd if=/dev/zero bs=1M count=1 of=/mnt/large conv=notrunc 2>/dev/null &")
            wait_until(lambda: any(status(tid)["State"][0] == "D" for tid in threads(guest.pid)), "the write")
            assert guest.run("head -c 4 /dev/vda >/tmp/copy; cat /tmp/copy; ls /mnt/lost+found") == "disk"
        finally:
            subprocess.run(["fsfreeze", "--unfreeze", slow], check=True)
        guest.run("wait")
        assert (slow / "large").stat().st_size == MIB


def test_a_clone_goes_on_with_its_open_files_and_working_directory(boot_linux, tmp_path: Path) -> None:
    first, second, state, memory = (tmp_path / name for name in ("first", "second", "state", "memory"))
    (first / "work").mkdir(parents=True)
    guest = boot_linux(linux_config(shares=[share(first)], memory=64))
    guest.run("mount -t virtiofs a /mnt && cd /mnt/work && exec 3>log && echo before >&3 && echo first >name")
    guest.api.snapshot(state, memory)
    shutil.copytree(first, second)
    (second / "work/name").write_text("second")
    clone = boot_linux()
    clone.api.restore(state, memory, share_overrides=[share(second)])
    assert clone.run("echo after >&3; sleep 1; cat name; echo; /bin/busybox pwd") == "second\n/mnt/work"
    assert [(side / "work/log").read_text() for side in (first, second)] == ["before\n", "before\nafter\n"]
