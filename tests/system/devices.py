"""What the tests of the devices share."""

import json
import re
import socket
import sys
from collections import Counter
from pathlib import Path

from harness import TIMEOUT, Vmm
from harness.process import status

MIB = 1 << 20

# Linux finds pmem devices in the background.
AWAIT_PMEM = "until [ -e /dev/pmem0 ]; do usleep 50000; done"


def memory_bytes(vm: Vmm, kind: str = "RssAnon") -> int:
    """One of the sizes in /proc/PID/status."""
    return 1024 * int(status(vm.pid)[kind][0])


def own_kib(vm: Vmm) -> int:
    """The VMM's memory without the guest's, which is told by being kept out of core dumps."""
    mappings = re.findall(r"(?ms)^Anonymous: +(\d+).*?^VmFlags:(.*?)$", Path(f"/proc/{vm.pid}/smaps").read_text())
    return sum(int(used) for used, flags in mappings if "dd" not in flags.split())


def descriptors(vm: Vmm) -> int:
    return len(list(Path(f"/proc/{vm.pid}/fd").iterdir()))


def counters(vm: Vmm, metrics: Path, group: str) -> Counter:
    """One group's totals since the start."""
    vm.api.action("FlushMetrics")
    total = Counter()
    for line in metrics.read_text().splitlines():
        total.update(json.loads(line).get(group, {}))
    return total


def share(path: Path, name: str = "a", **more) -> dict:
    return {"id": name, "path_on_host": str(path), **more}


def receive(connection: socket.socket, length: int = sys.maxsize) -> bytes:
    """That many bytes, or up to the end."""
    data = bytearray()
    while len(data) < length and (more := connection.recv(min(length - len(data), MIB))):
        data += more
    return bytes(data)


def vsock_dial(path: Path, port: int, early: bytes = b"") -> socket.socket:
    """Asks for a port of the guest's, and does not wait for the answer."""
    client = socket.socket(socket.AF_UNIX)
    client.connect(str(path))
    client.settimeout(TIMEOUT)
    client.sendall(b"CONNECT %d\n%s" % (port, early))
    return client


def confirmed(client: socket.socket) -> socket.socket:
    """Takes the answer to vsock_dial, which must be yes."""
    line = receive(client, len("OK 1073741824\n"))
    assert line.startswith(b"OK ") and line.endswith(b"\n"), line
    return client
