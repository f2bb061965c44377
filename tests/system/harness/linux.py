"""A Linux guest that runs shell commands for a test.

It boots into an initramfs with BusyBox, so every device is the test's: the first drive is /dev/vda. Commands and
their output cross the serial port at an exit for each byte, so keep both short and hash bulk data in the guest.
"""

import functools
import os
import stat
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .config import BUILD, GUEST, make_config
from .host import TIMEOUT
from .vmm import Vmm

LINUX_ARGS = "console=ttyS0 reboot=k panic=-1 loglevel=1 i8042.noaux i8042.nomux i8042.dumbkbd"

INIT = b"""#!/bin/sh
export PATH=/bin
busybox mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
stty raw -echo
echo @@ready
while read -r _line; do
    eval "_command=$_line"
    command eval "$_command" </dev/null 2>&1
    echo "@@status $?"
done
"""


def cpio(entries: dict[str, tuple[int, bytes]]) -> bytes:
    """An archive in the "newc" format, from each name's mode and content."""
    archive = bytearray()
    for inode, (name, (mode, data)) in enumerate({**entries, "TRAILER!!!": (0, b"")}.items()):
        fields = (inode, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0)
        for part in (("070701" + "".join(f"{field:08x}" for field in fields) + name + "\0").encode(), data):
            archive += part
            archive += bytes(-len(archive) % 4)
    return bytes(archive)


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="vmm-initrd-")


@functools.cache
def initrd(programs: tuple[str | Path, ...] = ()) -> Path:
    entries = {name: (stat.S_IFDIR | 0o755, b"") for name in ("bin", "dev", "etc", "mnt", "proc", "sys", "tmp")}
    entries["init"] = (stat.S_IFREG | 0o755, INIT)
    entries["bin/sh"] = (stat.S_IFLNK | 0o777, b"busybox")
    for program in ("/bin/busybox", *programs):
        path = BUILD / "tests/guests/linux" / program
        entries[f"bin/{path.name}"] = (stat.S_IFREG | 0o755, path.read_bytes())
    descriptor, name = tempfile.mkstemp(dir=_scratch().name)
    with os.fdopen(descriptor, "wb") as archive:
        os.fchmod(descriptor, 0o644)
        archive.write(cpio(entries))
    return Path(name)


def linux_config(args: str = "", programs: Sequence[str | Path] = (), kernel: Path = GUEST / "vmlinux", **more) -> dict:
    """`programs` appear in the guest's /bin: NAME for tests/guests/linux/NAME.c, or the absolute path of any file.

    `args` follow LINUX_ARGS. See make_config for `more`.
    """
    boot = {"kernel_image_path": str(kernel), "initrd_path": str(initrd(tuple(programs)))}
    return make_config(boot | {"boot_args": f"{LINUX_ARGS} {args}".strip()}, **more)


class Linux(Vmm):
    """Given a linux_config(), it is ready for commands.

    Without one, either configure and start it by its API and call wait_ready(), or restore a snapshot of another.
    """

    def __init__(self, config: dict | None = None, *arguments, **options) -> None:
        super().__init__(config, *arguments, **options)
        if config and "boot-source" in config:
            self.wait_ready()

    def wait_ready(self) -> None:
        self.expect_or_close("@@ready\n", 3 * TIMEOUT)

    def start(self, command: str) -> None:
        """Begins a command in the guest's one shell, which keeps variables and background jobs. See result()."""
        quoted = command.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n")
        self.send(f"$'{quoted}'\n")

    def result(self, timeout: float = TIMEOUT) -> tuple[int, str]:
        """The status, and stdout with stderr, stripped."""
        start = self._position
        match = self.expect(r"@@status (\d+)\n", timeout)
        return int(match[1]), match.string[start : match.start()].strip()

    def attempt(self, command: str, timeout: float = TIMEOUT) -> tuple[int, str]:
        self.start(command)
        return self.result(timeout)

    def run(self, command: str, timeout: float = TIMEOUT) -> str:
        """The output of a command that must succeed."""
        status, output = self.attempt(command, timeout)
        assert status == 0, f"{command!r} ended with {status}: {output}\n--- stderr\n{self.stderr[-2000:]}"
        return output
