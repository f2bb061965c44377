"""What the tests of the devices share."""

import json
from collections import Counter
from pathlib import Path

from harness import Vmm
from harness.process import status

MIB = 1 << 20

# Linux finds pmem devices in the background.
AWAIT_PMEM = "until [ -e /dev/pmem0 ]; do usleep 50000; done"


def memory_bytes(vm: Vmm, kind: str = "RssAnon") -> int:
    """One of the sizes in /proc/PID/status."""
    return 1024 * int(status(vm.pid)[kind][0])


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
