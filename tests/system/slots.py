"""A sandbox for scripts/vmm-net-slots, for its tests and its benchmark."""

import contextlib
import subprocess
from collections.abc import Iterator

from harness import REPOSITORY, TIMEOUT, attempt, private_network

# The script's defaults.
GUEST_ADDRESS = "192.168.241.2"
GATEWAY = "192.168.241.1"
HOST_ADDRESS = "10.241.255.254"


class Slots:
    def __init__(self, holder: int) -> None:
        self.holder = holder
        self.folder = f"/proc/{holder}/root/run/netns"

    def command(self, *arguments: object) -> list[str]:
        script = REPOSITORY / "scripts/vmm-net-slots"
        return [str(word) for word in ("nsenter", "--target", self.holder, "--mount", script, *arguments)]

    def attempt(self, *arguments: object, **options) -> subprocess.CompletedProcess:
        return attempt(*self.command(*arguments), timeout=5 * TIMEOUT, **options)

    def run(self, *arguments: object) -> dict[str, str]:
        """Each namespace that the script printed, with its address."""
        done = self.attempt(*arguments)
        assert (done.returncode, done.stderr) == (0, ""), done
        return dict(line.split() for line in done.stdout.splitlines())

    def enter(self, slot: int) -> list[str]:
        """What goes before a command to run it in a slot."""
        return ["nsenter", f"--net={self.folder}/vmm-slot-{slot}"]


@contextlib.contextmanager
def private_slots() -> Iterator[Slots]:
    """The "host" is a private network, and the names of namespaces are in a private mount, so nothing outlives it."""
    script = "mkdir -p /run/netns && mount -t tmpfs slots /run/netns && echo ready && exec cat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with private_network(), subprocess.Popen(["unshare", "--mount", "sh", "-c", script], **pipes) as holder:
        assert holder.stdout.readline() == b"ready\n"
        yield Slots(holder.pid)
