"""What every benchmark shares: the subjects, the table of figures and a VMM with a stopwatch."""

import functools
import os
import re
import select
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness import BUILD, TIMEOUT, Vmm, cpu_seconds, sh, small_config, small_guest
from harness.process import threads


@dataclass(frozen=True)
class Subject:
    """One column of the table."""

    name: str
    binary: Path
    scratch: Path  # a folder on a real disk
    scale: float  # multiplies the amount of work
    stand_in: bool  # for KVM
    io_engine: str | None = None

    def scaled(self, count: int) -> int:
        return max(32, int(count * self.scale))


# One run of a benchmark gives one or more named values. Names that end in _per_s are better when higher.
Measure = Callable[[Subject], dict[str, float]]


@dataclass
class Benchmark:
    name: str
    measure: Measure
    runs: int
    limit: Measure | None = None  # the same work by the host alone
    subjects: tuple[str, ...] = ("vmm", "peer")
    guest: str = "small"  # or "io" for io_guest(), or "linux"


class Timed(Vmm):
    """Its console is a pipe, so that output is seen the moment that it is written."""

    def __init__(self, binary: Path, config: dict | None = None, flags=("--log-path", "stderr"), **options) -> None:
        self.seen = b""
        super().__init__(config, flags, binary=binary, stdout=subprocess.PIPE, **options)

    @property
    def console(self) -> str:
        return self.seen.decode("latin-1")

    def elapsed_ms(self) -> float:
        return (time.perf_counter() - self.began) * 1000

    def until(self, marker: bytes) -> float:
        """Milliseconds from the spawn until the console shows the marker."""
        output = select.poll()
        output.register(self.process.stdout, select.POLLIN)
        while marker not in self.seen:
            chunk = os.read(self.process.stdout.fileno(), 65536) if output.poll(TIMEOUT * 1000) else b""
            assert chunk, f"no {marker!r} on the console: {self.report()}"
            self.seen += chunk
        return self.elapsed_ms()

    def connect(self) -> None:
        while not self.api.connect():
            assert self.process.poll() is None, self.report()
            time.sleep(0.00005)

    def host_cpu_seconds(self) -> float:
        """Of all threads but the vCPUs, whose time is the guest's."""
        vcpus = [Path(f"/proc/{self.pid}/task/{tid}") for tid, name in threads(self.pid).items() if "vcpu" in name]
        return cpu_seconds(self.pid) - sum(int((task / "schedstat").read_text().split()[0]) for task in vcpus) / 1e9

    def anonymous_kib(self, below_mib: float = float("inf")) -> int:
        """The memory that no other process can share, in the mappings smaller than that."""
        smaps = Path(f"/proc/{self.pid}/smaps").read_text()
        mappings = re.findall(r"^Size: +(\d+).*?^Anonymous: +(\d+)", smaps, re.M | re.S)
        return sum(int(used) for size, used in mappings if int(size) < below_mib * 1024)


def meminfo_kib(text: str, name: str) -> int:
    return int(re.search(rf"^{name}:\s+(\d+)", text, re.M)[1])


def host_memory_kib(name: str = "MemAvailable") -> int:
    return meminfo_kib(Path("/proc/meminfo").read_text(), name)


@functools.cache
def stand_in_environment() -> dict[str, str]:
    """See tests/bench/stand_in.c."""
    symbols = {words[2]: words[0] for words in map(str.split, sh("nm", small_guest("bench")).splitlines())}
    return {
        "LD_PRELOAD": str(BUILD / "tests/bench/libbench_stand_in.so"),
        "VMM_STAND_IN_GUEST": " ".join(symbols[name] for name in ("guest_enter", "guest_start_info", "user_stack")),
    }


def io_guest(subject: Subject, arguments: str, **devices) -> Timed:
    """The guest in tests/guests/bench. On a host with one CPU a spinning guest would starve its own devices."""
    wait = "halt" if len(os.sched_getaffinity(0)) == 1 and not subject.stand_in else "spin"
    config = small_config("bench", f"{arguments} wait={wait}", **devices)
    return Timed(subject.binary, config, env=stand_in_environment() if subject.stand_in else None)


def timed_io(vm: Timed, name: str, count: int, size: int, host_side: Callable[[], object] = lambda: None) -> dict:
    """Lets a ready io_guest() do its requests. Large ones count in MiB."""
    cpu, began = vm.host_cpu_seconds(), vm.elapsed_ms()
    vm.send("g")
    host_side()
    seconds = (vm.until(b"DONE\n") - began) / 1000
    return rate(name, count / seconds, size) | {f"{name}_cpu_us": (vm.host_cpu_seconds() - cpu) / count * 1e6}


def rate(name: str, requests_per_s: float, size: int) -> dict[str, float]:
    return {f"{name}_mib_per_s": requests_per_s * size / 2**20} if size > 4096 else {f"{name}_per_s": requests_per_s}
