"""Linux: the same kernel, initramfs and arguments under each VMM."""

import json
import time

from harness import GUEST, Linux, linux_config

from .core import Benchmark, Subject, Timed, meminfo_kib

EXITS = ("exit_io_in", "exit_io_out", "exit_mmio_read", "exit_mmio_write")


def boot(subject: Subject) -> dict:
    metrics = subject.scratch / "metrics"
    metrics.write_text("")
    with Timed(subject.binary, linux_config(metrics={"metrics_path": metrics})) as vm:
        took = vm.until(b"@@ready\n")
        vm.api.action("FlushMetrics")
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    return {"linux_init_ms": took, "linux_exits": sum(line["vcpu"][name] for line in lines for name in EXITS)}


def clone(subject: Subject) -> dict:
    files = subject.scratch / "linux.state", subject.scratch / "linux.memory"
    with Linux(linux_config(), binary=subject.binary, flags=["--log-path", "stderr"]) as guest:
        available = meminfo_kib(guest.run("grep MemAvailable /proc/meminfo"), "MemAvailable")
        guest.api.snapshot(*files)
    with Timed(subject.binary) as vm:
        vm.connect()
        vm.api.restore(*files)
        vm.send("true\n")
        took = vm.until(b"@@status 0")
        time.sleep(3)
        return {
            "linux_restore_ms": took,
            "linux_clone_kib": vm.anonymous_kib(),
            "linux_guest_used_kib": 128 * 1024 - available,
            "linux_kernel_kib": (GUEST / "vmlinux").stat().st_size / 1024,
        }


BENCHMARKS = [Benchmark("linux_boot", boot, 11, linux=True), Benchmark("linux_clone", clone, 3, linux=True)]
