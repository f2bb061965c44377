"""Many clones, ten times the usual sizes, and a soak. These run only when they are named."""

import contextlib
import dataclasses
import itertools
import os
import statistics
import time

from harness import drive, small_config
from harness.disk import BURST, OK, T_FLUSH, DiskGuest, pattern
from harness.process import status, threads

from .core import Benchmark, Subject, Timed, host_memory_kib
from .disk import LOADS
from .start import restore, template

RESERVE = 0.15  # of the host's memory, which the clones leave alone


def clones(subject: Subject) -> dict:
    """Idle clones of one 128 MiB guest, started one after another until there are 2,500 or memory runs low."""
    files, times = template(subject, "idle"), []
    before, floor = host_memory_kib(), RESERVE * host_memory_kib("MemTotal")
    with contextlib.ExitStack() as running:
        vms = []
        while len(vms) < subject.scaled(2500) and host_memory_kib() > floor:
            vms.append(vm := running.enter_context(Timed(subject.binary)))
            vm.connect()
            vm.api.restore(*files)
            times.append(vm.elapsed_ms())
            for ours in (vm.api, vm.process.stdin, vm.process.stdout):  # or each later spawn would copy them
                ours.close()
        used = before - host_memory_kib()
        for vm in vms:
            assert vm.api.get("/")["state"] == "Running"
            vm.api.close()
            vm.process.kill()
    tenth = len(times) // 10
    return {
        "clones_running": len(times),
        "clones_per_s": len(times) / sum(times) * 1000,
        "clones_host_kib_each": used / len(times),
        "clones_first_tenth_ms": statistics.median(times[:tenth]),
        "clones_last_tenth_ms": statistics.median(times[-tenth:]),
    }


def tenfold(subject: Subject) -> dict:
    """Each figure is its cost at ten times the size over its usual cost: at most 10, and ideally 1."""

    def start(mib: int = 128, gib: int = 1) -> tuple[float, int]:
        with open(subject.scratch / "sparse.img", "wb") as image:
            image.truncate(gib << 30)
        with Timed(subject.binary, small_config(memory=mib, drives=[drive(image.name)])) as vm:
            return vm.until(b"UP\n"), vm.anonymous_kib()

    def restore_ms(mib: int) -> float:
        """On one processor, the first may be charged for the time that this program has just taken from others."""
        return statistics.median(restore(subject, mib)["restore_ms"] for _ in range(3))

    load = LOADS[1]
    usual, more = (dataclasses.replace(load, count=load.count * n).in_guest(subject) for n in (1, 10))
    base, large_guest, large_disk = start(), start(mib=1280), start(gib=10)
    return {
        "tenfold_guest_start_time": large_guest[0] / base[0],
        "tenfold_guest_memory": large_guest[1] / base[1],
        "tenfold_guest_restore_time": restore_ms(1280) / restore_ms(128),
        "tenfold_disk_start_time": large_disk[0] / base[0],
        "tenfold_disk_memory": large_disk[1] / base[1],
        "tenfold_requests_time": 10 * usual[f"{load.name}_per_s"] / more[f"{load.name}_per_s"],
    }


def resources(pid: int) -> tuple[int, int, int]:
    """Descriptors, threads of the VMM's own, and anonymous KiB."""
    return len(os.listdir(f"/proc/{pid}/fd")), len(threads(pid)), int(status(pid)["RssAnon"][0])


def soak_round(subject: Subject, veteran: DiskGuest, seed: int) -> None:
    """The veteran writes and is snapshotted. A new VM does the same and is killed, and so is its restored self."""
    image, files = subject.scratch / "soak.img", (subject.scratch / "soak.state", subject.scratch / "soak.memory")

    def write(guest: DiskGuest, seed: int) -> None:
        assert guest.do("burst", seed) == [0] and guest.do("raw", T_FLUSH) == [OK]

    write(veteran, seed)
    veteran.api.snapshot(*files)
    veteran.api.resume()
    assert veteran.do("read", 0, BURST, seed) == [OK, True]

    image.write_bytes(pattern(0xFFFF, 0, BURST))
    with DiskGuest(image, binary=subject.binary, io_engine=("Async", "Sync")[seed % 2]) as guest:
        write(guest, seed)
        guest.api.snapshot(*files)
    assert image.read_bytes() == pattern(seed, 0, BURST), "a flushed write was lost"
    with DiskGuest(None, binary=subject.binary) as guest:
        guest.api.restore(*files)
        assert guest.do("read", 0, BURST, seed) == [OK, True]
        write(guest, seed + 1)
        guest.send(f"load {seed + 1} {seed}\n")
        guest.answer()
    assert image.read_bytes() == pattern(seed + 1, 0, BURST), "a flushed write was lost"


def soak(subject: Subject) -> dict:
    """20 minutes at full scale."""
    seeds = itertools.cycle(range(1, 0xFF00))
    (subject.scratch / "veteran.img").write_bytes(pattern(1, 0, BURST))
    with DiskGuest(subject.scratch / "veteran.img", binary=subject.binary) as veteran:
        for _ in range(3):
            soak_round(subject, veteran, next(seeds))
        before, available, files = resources(veteran.pid), host_memory_kib(), set(subject.scratch.iterdir())
        deadline, rounds = time.monotonic() + 1200 * subject.scale, 0
        while time.monotonic() < deadline:
            soak_round(subject, veteran, next(seeds))
            rounds += 1
        after = resources(veteran.pid)
        assert after[:2] == before[:2], f"descriptors and threads went from {before[:2]} to {after[:2]}"
        assert set(subject.scratch.iterdir()) == files, "files were left behind"
        return {
            "soak_rounds": rounds,
            "soak_vmm_growth_kib": after[2] - before[2],
            "soak_host_growth_kib": available - host_memory_kib(),
        }


BENCHMARKS = [
    Benchmark("clones", clones, 1),
    Benchmark("tenfold", tenfold, 5, subjects=("vmm",)),
    Benchmark("soak", soak, 1, subjects=("vmm",)),
]
