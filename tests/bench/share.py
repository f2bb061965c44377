"""Shared directories beside QEMU with virtiofsd: the same kernel, commands and host filesystem under each.

Run it as `scripts/bench share`, which first calls it with --prepare where the processor is not emulated.
"""

import argparse
import contextlib
import io
import os
import random
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import BUILD, Linux, linux_config, sh, wait_until
from harness.host import libraries

PREPARED = BUILD / "bench-share"
LOADER = "/bin/ld-linux-x86-64.so.2 --library-path /bin"
MEMORY_MIB = 256
LARGE_MIB = 32
PATIENCE = 3600


def prepare(files: int) -> None:
    """Makes a tarball of small files, and the .git of a checkout of them that does not depend on inode numbers."""
    shutil.rmtree(PREPARED, ignore_errors=True)
    PREPARED.mkdir()
    with tarfile.open(PREPARED / "tree.tar", "w") as archive:
        for number in range(files):
            data = random.Random(number).randbytes(200 + number % 10 * 200)
            member = tarfile.TarInfo(f"tree/{number // 500}/{number // 25}/file-{number}.c")
            member.size, member.mtime = len(data), 1_000_000_000
            archive.addfile(member, io.BytesIO(data))
    sh("tar", "-xf", "tree.tar", cwd=PREPARED)
    settings = {"core.checkStat": "minimal", "core.trustCtime": "false", "user.name": "a", "user.email": "a@a.invalid"}
    commands = [["init"], *(["config", *setting] for setting in settings.items()), ["add", "."]]
    for command in *commands, ["-c", "gc.auto=0", "commit", "-qm", "all"], ["gc", "-q"]:
        sh("git", *command, cwd=PREPARED / "tree")
    (PREPARED / "tree/.git").rename(PREPARED / "git")
    shutil.rmtree(PREPARED / "tree")


def guest_config(**more) -> dict:
    """With this machine's git and tar, and their libraries, in the initramfs."""
    programs = [shutil.which("git"), shutil.which("tar")]
    return linux_config(programs=[*programs, *libraries(*programs), PREPARED / "tree.tar"], memory=MEMORY_MIB, **more)


@contextlib.contextmanager
def under_vmm(folder: Path, _: argparse.Namespace) -> Iterator[Linux]:
    with Linux(guest_config(shares=[{"id": "a", "path_on_host": folder}])) as guest:
        yield guest


@contextlib.contextmanager
def under_qemu(folder: Path, options: argparse.Namespace) -> Iterator[Linux]:
    boot, socket = guest_config()["boot-source"], folder.with_suffix(".sock")
    daemon = [options.virtiofsd, f"--socket-path={socket}", "-o", f"source={folder},{options.virtiofsd_options}"]
    flags = [
        *f"-M microvm,acpi=off,memory-backend=ram -enable-kvm -cpu host -m {MEMORY_MIB} -nodefaults".split(),
        *["-display", "none", "-serial", "stdio", "-global", "virtio-mmio.force-legacy=false"],
        *("-object", f"memory-backend-memfd,id=ram,size={MEMORY_MIB}M,share=on"),
        *(
            "-chardev",
            f"socket,id=fs,path={socket}",
            "-device",
            "vhost-user-fs-device,chardev=fs,tag=a,queue-size=1024",
        ),
        *("-kernel", boot["kernel_image_path"], "-initrd", boot["initrd_path"], "-append", boot["boot_args"]),
    ]
    with subprocess.Popen(daemon, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(socket.exists, "virtiofsd")
            with Linux(None, flags, api=None, binary=options.qemu) as guest:
                guest.wait_ready()
                yield guest
        finally:
            process.kill()


def timed(guest: Linux, command: str) -> float:
    """In milliseconds, by the guest's clock. The command must be silent."""
    now = "adjtimex | awk '/tv_sec/ { s = $2 } /tv_usec/ { printf \"%d.%06d\\n\", s, $2 }'"
    start, end = guest.run(f"{now} && {command} && {now}", PATIENCE).split()
    took = (float(end) - float(start)) * 1000
    print(f"{took:8.0f} ms  {command.removeprefix(LOADER).strip()}", file=sys.stderr, flush=True)
    return took


def measure(guest: Linux, folder: Path) -> dict[str, float]:
    remount = "umount /mnt && mount -t virtiofs a /mnt"
    status = f"{LOADER} /bin/git -C /mnt/tree status --porcelain"
    # Both guests get all of their memory first, since the two VMMs back it differently.
    guest.run("dd if=/dev/zero of=/dev/null bs=150M count=1 2>&1; mount -t virtiofs a /mnt", PATIENCE)
    times = {"unpack": timed(guest, f"{LOADER} /bin/tar -C /mnt -xf /bin/tree.tar")}
    shutil.copytree(PREPARED / "git", folder / "tree/.git", copy_function=shutil.copy)
    guest.run(remount, PATIENCE)
    times["git status"] = timed(guest, status)
    guest.run("sleep 2")
    times["git status, again"] = timed(guest, status)
    times["large write"] = timed(guest, f"dd if=/dev/zero of=/mnt/large bs=1M count={LARGE_MIB} 2>/dev/null")
    guest.run(remount, PATIENCE)
    times["large read"] = timed(guest, "dd if=/mnt/large of=/dev/null bs=1M 2>/dev/null")
    assert (folder / "large").stat().st_size == LARGE_MIB << 20
    return times


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench share", description=__doc__)
    parser.add_argument("--prepare", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--qemu", default="qemu-system-x86_64", help="the peer, or `none`")
    parser.add_argument("--virtiofsd", default="/usr/lib/qemu/virtiofsd")
    parser.add_argument("--virtiofsd-options", default="cache=auto,xattr", help="by default, what vmm's server does")
    options = parser.parse_args()
    if options.prepare:
        prepare(options.files)
        return
    results = []
    for start in [under_vmm] if options.qemu == "none" else [under_vmm, under_qemu]:
        with tempfile.TemporaryDirectory(dir=os.environ.get("VMM_SCRATCH")) as scratch:
            folder = Path(scratch, "share")
            folder.mkdir()
            with start(folder, options) as guest:
                results.append(measure(guest, folder))
    print(f"{'ms':20}{'vmm':>10}{'peer':>10}{'peer/vmm':>10}")
    for name, ours in results[0].items():
        peer = f"{results[1][name]:10.0f}{results[1][name] / ours:10.2f}" if len(results) > 1 else ""
        print(f"{name:20}{ours:10.0f}{peer}")


if __name__ == "__main__":
    main()
