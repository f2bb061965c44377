"""usage: scripts/bench jail start|pool [ROUNDS]

start  what a jail adds to one start
pool   a pool of cgroups against making one for each VM; it makes cgroups named vmm-bench-PID, and removes them

`start` times a small guest until its first output. `pool`, and `start` where there is no /dev/kvm, stop the clock when
the VMM waits on its API, since the jailer's work has ended by then.
Cases take turns, and figures are medians. VMM_BINARY names another executable than build/vmm.
"""

import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import VMM, small_guest

GUEST = small_guest("probe")
BOOTS = sys.argv[1:2] == ["start"] and os.access("/dev/kvm", os.R_OK | os.W_OK)
ROUNDS = int(sys.argv[2]) if len(sys.argv) > 2 else 5
CROWD = 200
CGROUPS = Path("/sys/fs/cgroup")
PARENT, POOL = f"vmm-bench-{os.getpid()}", f"vmm-bench-{os.getpid()}-pool"

if (CGROUPS / "cgroup.controllers").exists():
    LIMITS = ["memory.max=268435456", "cpu.weight=50", "pids.max=64"]
else:
    LIMITS = ["memory.limit_in_bytes=268435456", "cpu.shares=512", "pids.max=64"]
LIMITS.append("cpuset.cpus=" + ",".join(map(str, os.sched_getaffinity(0))))
SETTINGS = [word for limit in LIMITS for word in ("--cgroup", limit)]

CASES = {
    "no jail": None,
    "jail": [],
    "jail, --exec-file": ["--exec-file", VMM],
    "jail, --new-net-ns": ["--new-net-ns"],
    "jail, --new-pid-ns": ["--new-pid-ns"],
    "the same, a cgroup each": ["--new-pid-ns", "--parent-cgroup", PARENT, *SETTINGS],
    "the same, from a pool": ["--new-pid-ns", "--cgroup-pool", POOL],
}


def command(base: Path, number: int, flags: list | None) -> list[str]:
    if flags is None:
        words = [VMM, "--api-sock", base / f"{number}.sock"]
    else:
        words = [VMM, "jail", "--id", number, "--uid", 61001, "--gid", 61001, "--chroot-base-dir", base, *flags, "--"]
    if not BOOTS:
        return [str(word) for word in (*words, "--level", "Info")]
    root = base / VMM.name / str(number) / "root"
    root.mkdir(parents=True)
    seen_as = root if flags is None else Path("/")
    boot = {"kernel_image_path": str(seen_as / Path(shutil.copy(GUEST, root)).name), "boot_args": "mode=idle"}
    (root / "vm.json").write_text(json.dumps({"boot-source": boot}))
    return [str(word) for word in (*words, "--config-file", seen_as / "vm.json")]


def remove_cgroups() -> None:
    for parent in (*CGROUPS.glob(PARENT), *CGROUPS.glob(f"*/{PARENT}")):
        for folder, _, _ in os.walk(parent, topdown=False):
            while Path(folder, "cgroup.procs").read_text():
                time.sleep(0.001)
            os.rmdir(folder)


def start(count: int, flags: list | None) -> float:
    """Milliseconds until all of that many VMMs are ready."""
    base = Path(tempfile.mkdtemp(prefix="vmm-bench-"))
    commands = [command(base, number, flags) for number in range(count)]
    reader, writer = os.pipe()
    streams = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
    streams += [(os.POSIX_SPAWN_DUP2, writer, number) for number in (1, 2)]
    with open(reader) as log:
        began = time.perf_counter()
        pids = [os.posix_spawn(VMM, words, {}, file_actions=streams) for words in commands]
        os.close(writer)
        lines = [log.readline() for _ in range(count)]
        took = time.perf_counter() - began

        if "--new-pid-ns" in (flags or []):
            for pid in pids:
                os.waitpid(pid, 0)
            pids = [int(path.read_text()) for path in base.glob("*/*/root/*.pid")]
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        log.read()
    if "--new-pid-ns" not in (flags or []):
        for pid in pids:
            os.waitpid(pid, 0)
    remove_cgroups()
    shutil.rmtree(base)
    assert all(("UP\n" if BOOTS else "waiting for the API") in line for line in lines), set(lines)
    time.sleep(0.02 + count * 0.002)  # the kernel frees namespaces and cgroups in the background
    return took * 1000


def compare(names: list[str], count: int, rounds: int) -> None:
    samples = [{name: start(count, CASES[name]) for name in names} for _ in range(rounds)]
    medians = {name: statistics.median(sample[name] for sample in samples) for name in names}
    print(f"\n{count} at once, {rounds} rounds, until {'the guest prints' if BOOTS else 'the API is open'}")
    for name, median in medians.items():
        print(f"  {name:26}{median:9.2f} ms {median - medians[names[0]]:+9.2f}")


def compare_pool() -> None:
    size = CROWD + CROWD // 4
    subprocess.run([VMM, "jail", "--create-pool", POOL, "--pool-size", str(size), *SETTINGS], check=True)
    try:
        compare(list(CASES)[-3:], 1, 10 * ROUNDS)
        compare(list(CASES)[-3:], CROWD, ROUNDS)
    finally:
        subprocess.run([VMM, "jail", "--remove-pool", POOL], check=True)


match sys.argv[1:2]:
    case ["start"]:
        compare(list(CASES)[:-2], 1, 10 * ROUNDS)
    case ["pool"]:
        compare_pool()
    case _:
        sys.exit(__doc__)
