"""Forking a running guest that has written 32 MiB, beside a peer's Diff snapshot, merge and load on tmpfs.

The guest has been forked, or snapshotted, once before it writes them. So the peer has a base to merge into, and does
that in the two ways that it can: in place, which spoils any earlier child, or into a sparse copy.
"""

import contextlib
import os
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from harness import small_config
from harness.api import restore_body
from snapshots import overlay

from .core import Benchmark, Subject, Timed, host_memory_kib

LOG = ("--log-path", "stderr")


def flags(subject: Subject) -> tuple[str, ...]:
    return (*LOG, "--allow-fork") if subject.name == "vmm" else LOG


def ask(vm: Timed, key: str, marker: bytes = b"OK") -> str:
    vm.seen = b""
    vm.send(key)
    vm.until(marker)
    while not vm.seen.endswith(b"\n"):
        vm.seen += os.read(vm.process.stdout.fileno(), 4096)
    return vm.console


class Parent:
    def __init__(self, subject: Subject, vm: Timed, folder: Path) -> None:
        self.is_ours, self.vm, self.folder = subject.name == "vmm", vm, folder

    def capture(self, name: str = "diff") -> None:
        """The parent's part alone."""
        if self.is_ours:
            assert self.vm.api.call("POST", "/fork")[0] == 100
            assert self.vm.api.receive() == (204, None)
        else:
            self.vm.api.snapshot(self.folder / "state", self.folder / name, snapshot_type="Diff")
            self.vm.api.resume()

    def prepare_load(self, in_place: bool) -> dict:
        if self.is_ours:
            return {"from": self.vm.api.path, "resume_vm": True}
        self.capture()
        merged = self.folder / ("base" if in_place else "merged")
        if not in_place:
            overlay(self.folder / "base", merged)
        overlay(self.folder / "diff", merged)
        return restore_body(self.folder / "state", merged)


@contextlib.contextmanager
def written_parent(subject: Subject, memory: int = 1024, writes_again: bool = True) -> Iterator[Parent]:
    config = small_config("fork", "mib=32", memory=memory, machine={"track_dirty_pages": subject.name != "vmm"})
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, Timed(subject.binary, config, flags(subject)) as vm:
        vm.until(b"UP\n")
        parent = Parent(subject, vm, Path(folder))
        ask(vm, "w")
        parent.capture("base")
        if writes_again:
            ask(vm, "w")
        yield parent


def pause_ms(subject: Subject, memory: int) -> float:
    """All the time that a spinning guest loses, by its own clock."""
    with written_parent(subject, memory) as parent:
        ask(parent.vm, "g", b"SPINNING")
        began = time.perf_counter()
        parent.capture()
        time.sleep(0.05)
        window = time.perf_counter() - began
        cycles, lost = map(int, re.search(r"STALLS (\d+) (\d+)", ask(parent.vm, "x")).groups())
    return lost / cycles * window * 1000


def fork_pause(subject: Subject) -> dict:
    return {f"fork_pause_{gib}g_ms": pause_ms(subject, gib * 1024) for gib in (1, 8)}


def start_child(subject: Subject, load: dict) -> Timed:
    child = Timed(subject.binary, None, flags(subject))
    child.connect()
    child.api.send("PUT", "/snapshot/load", load)
    child.send("x")
    child.until(b"O")
    return child


def child_ms(subject: Subject, in_place: bool, writes_again: bool = True) -> float:
    """From the wish for a child, which has no process yet, to its guest's first output."""
    with written_parent(subject, writes_again=writes_again) as parent:
        began = time.perf_counter()
        with start_child(subject, parent.prepare_load(in_place)) as child:
            took = (time.perf_counter() - began) * 1000
            child.until(b"\n")
            ask(child, "v")
    return took


def fork_child(subject: Subject) -> dict:
    return {
        "fork_child_ms": child_ms(subject, in_place=False),
        "fork_child_in_place_ms": child_ms(subject, in_place=True),
        "fork_further_child_ms": child_ms(subject, in_place=False, writes_again=False),
    }


def fork_children(subject: Subject) -> dict:
    """Ours are 100 separate forks. The peer's all come from one merged file."""
    with written_parent(subject) as parent, contextlib.ExitStack() as running:
        load = parent.prepare_load(in_place=False)
        running.enter_context(start_child(subject, load))
        before = host_memory_kib()
        children = [running.enter_context(start_child(subject, load)) for _ in range(100)]
        return {
            "fork_child_own_kib_each": sum(child.anonymous_kib() for child in children) / len(children),
            "fork_child_host_kib_each": (before - host_memory_kib()) / len(children),
        }


def fork_depth(subject: Subject) -> dict:
    """A line of 50, each of which changes 256 pages at random."""
    times = []
    with written_parent(subject) as parent, contextlib.ExitStack() as running:
        vm = parent.vm
        for _ in range(51):
            ask(vm, "b")
            began = time.perf_counter()
            vm = running.enter_context(start_child(subject, {"from": vm.api.path, "resume_vm": True}))
            times.append((time.perf_counter() - began) * 1000)
            vm.until(b"\n")
        ask(vm, "v")
    return {f"fork_depth_{first}_to_{first + 9}_ms": sum(times[first : first + 10]) / 10 for first in (1, 21, 41)}


BENCHMARKS = [
    Benchmark("fork_pause", fork_pause, 11),
    Benchmark("fork_child", fork_child, 11),
    Benchmark("fork_children", fork_children, 3),
    Benchmark("fork_depth", fork_depth, 3, subjects=("vmm",)),
]
