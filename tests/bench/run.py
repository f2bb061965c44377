"""usage: scripts/bench run [ROUNDS] [--peer PATH]

`vmm run -- true` cold and from a template, and `vmm exec`, beside a bare boot; then the memory of each of 20 idle
clones. The peer is another build of vmm, such as an earlier release.

The bare boot has the same kernel, memory, page size and image. It mounts the image from a drive and runs `reboot -f`
as init. Times are from spawn to reaped, cases take turns, and figures are medians.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

BUILD = Path(__file__).resolve().parents[2] / "build"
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
# Each with how often it runs in a round. {} is the executable's name.
CASES = {
    "bare boot": ("--no-api --config-file bare.json", 1),
    "cold run": ("run -- true", 1),
    "cold run, --root-device block": ("run --root-device block -- true", 1),
    "run --template": ("run --template {}.template -- true", 3),
    "exec": ("exec {} -- true", 15),
}
TARGETS_MS = {"run --template": 22, "exec": 4}  # counted


def call(program: str, line: str) -> str:
    command = [f"./{program}", *line.format(program).split()]
    return subprocess.run(command, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True).stdout


def milliseconds(program: str, line: str) -> float:
    command = [f"./{program}", *line.format(program).split()]
    silence = [(os.POSIX_SPAWN_OPEN, fd, "/dev/null", os.O_RDWR, 0) for fd in (0, 1)]
    environment = dict(os.environ)
    start = time.monotonic()
    status = os.waitpid(os.posix_spawn(command[0], command, environment, file_actions=silence), 0)[1]
    elapsed = time.monotonic() - start
    assert status == 0, command
    time.sleep(0.02)  # so that what one case leaves to do is not counted for the next
    return 1000 * elapsed


def measure_times(programs: list[str], rounds: int) -> None:
    times = {(name, program): [] for name in CASES for program in programs}
    for _ in range(rounds):
        for (name, program), samples in times.items():
            line, count = CASES[name]
            samples += [milliseconds(program, line) for _ in range(count)]
    medians = {key: statistics.median(samples) for key, samples in times.items()}
    for (name, program), samples in times.items():
        notes = [f"{min(samples):.1f} to {max(samples):.1f}"]
        if program == "vmm" and "peer" in programs:
            notes.append(f"{medians[name, 'vmm'] / medians[name, 'peer']:.2f} times the peer's")
        if program == "vmm" and name in TARGETS_MS:
            notes.append(f"target, counted: {TARGETS_MS[name]}")
        print(f"{name:32}{program:5}{medians[name, program]:8.2f} ms  ({'; '.join(notes)})")
    bare, cold, clone = (medians[name, "vmm"] for name in ("bare boot", "cold run", "run --template"))
    print(f"a cold run takes {cold / bare:.2f} times a bare boot (target: at most 1.3)")
    print(f"a template is {cold / clone:.1f} times faster than a cold run (target: at least 5)")


def measure_memory(program: str) -> None:
    try:
        for _ in range(CLONES):
            call(program, "run --template {}.template --detach")
        pids = [line.split()[1] for line in call(program, "ps").splitlines()[1:]]
        rollups = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids]
    finally:
        call(program, "stop " + call(program, "ps --quiet"))
    for field, meaning in ("Anonymous", "each one's own"), ("Pss", "with its part of what is shared"):
        sizes = [int(re.search(rf"(?m)^{field}: +(\d+)", rollup)[1]) for rollup in rollups]
        figures = f"{statistics.median(sizes):.0f} KiB ({min(sizes)} to {max(sizes)})"
        print(f"{len(sizes)} idle clones of {program}, {meaning}: {figures}")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__.removeprefix("usage: "))
    parser.add_argument("rounds", type=int, nargs="?", default=3)
    parser.add_argument("--peer", type=Path)
    parser.add_argument("--times-only", action="store_true", help="leave out the idle clones")
    options = parser.parse_args()
    programs = {"vmm": BUILD / "vmm"} | ({"peer": options.peer.resolve()} if options.peer else {})

    with tempfile.TemporaryDirectory(prefix="vmm-bench-") as folder:
        os.chdir(folder)
        os.environ["XDG_RUNTIME_DIR"] = f"{folder}/guest"
        shutil.copytree(BUILD / "guest", "guest", ignore=lambda _, names: set(names) - {"vmlinux", "rootfs.img"})
        Path("bare.json").write_text(json.dumps(BARE))
        for program, path in programs.items():
            shutil.copy(path, program)
            call(program, "template {}.template")
            call(program, "run --template {0}.template --detach --name {0}")
        try:
            measure_times(list(programs), options.rounds)
        finally:
            for program in programs:
                call(program, "stop {}")
        for program in [] if options.times_only else programs:
            measure_memory(program)


main()
