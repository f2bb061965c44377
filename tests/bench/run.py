"""usage: [scripts/emulated-host] python3 tests/bench/run.py [ROUNDS]

`vmm run -- true` cold and from a template, beside a bare boot; then the memory of each of 20 idle clones.

The bare boot has the same kernel, memory, page size and image. It mounts the image from a drive and runs `reboot -f`
as init. Times are from spawn to reaped, cases take turns, and figures are medians.
"""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BUILD = Path(__file__).resolve().parents[2] / "build"
ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 5
CLONES = 20
BARE = {
    "boot-source": {
        "kernel_image_path": "guest/vmlinux",
        "boot_args": "console=ttyS0 quiet reboot=k swiotlb=noforce i8042.nokbd i8042.noaux percpu_alloc=page "
        "8250.skip_txen_test=1 init=/bin/reboot -- -nf",
    },
    "machine-config": {"vcpu_count": 1, "mem_size_mib": 512, "huge_pages": "Transparent"},
    "drives": [{"drive_id": "root", "path_on_host": "guest/rootfs.img", "is_root_device": True, "is_read_only": True}],
}
CASES = {
    "bare boot": "--no-api --config-file bare.json",
    "cold run": "run -- true",
    "cold run, --root-device block": "run --root-device block -- true",
    "run --template": "run --template template -- true",
}


def vmm(line: str) -> str:
    command = ["./vmm", *line.split()]
    return subprocess.run(command, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True).stdout


def seconds(line: str) -> float:
    start = time.monotonic()
    vmm(line)
    return time.monotonic() - start


def measure_times() -> None:
    rounds = [[seconds(line) for line in CASES.values()] for _ in range(ROUNDS)]
    for name, times in zip(CASES, zip(*rounds, strict=True), strict=True):
        print(
            f"{name:32}{1000 * statistics.median(times):8.0f} ms  ({1000 * min(times):.0f} to {1000 * max(times):.0f})"
        )
    bare, cold, _, clone = map(statistics.median, zip(*rounds, strict=True))
    print(f"a cold run takes {cold / bare:.2f} times a bare boot (target: at most 1.3)")
    print(f"a template is {cold / clone:.1f} times faster than a cold run (target: at least 5)")


def measure_memory() -> None:
    try:
        for _ in range(CLONES):
            vmm("run --template template --detach")
        pids = [line.split()[1] for line in vmm("ps").splitlines()[1:]]
        rollups = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids]
    finally:
        vmm("stop " + vmm("ps --quiet"))
    for field, meaning in ("Anonymous", "each one's own"), ("Pss", "with its part of what is shared"):
        sizes = [int(re.search(rf"(?m)^{field}: +(\d+)", rollup)[1]) for rollup in rollups]
        print(f"{len(sizes)} idle clones, {meaning}: {statistics.median(sizes):.0f} KiB ({min(sizes)} to {max(sizes)})")


with tempfile.TemporaryDirectory(prefix="vmm-bench-") as folder:
    os.chdir(folder)
    os.environ["XDG_RUNTIME_DIR"] = f"{folder}/guest"
    os.mkdir("guest")
    for file in "vmm", "guest/vmlinux", "guest/rootfs.img":
        shutil.copy(BUILD / file, file)
    Path("bare.json").write_text(json.dumps(BARE))
    vmm("template template")
    measure_times()
    measure_memory()
