"""Linux: the same kernel, initramfs and arguments under each VMM."""

import json
import shutil
import time

from harness import GUEST, LINUX_ARGS, Linux, drive, linux_config
from harness.config import make_config

from .core import Benchmark, Subject, Timed, meminfo_kib

EXITS = ("exit_io_in", "exit_io_out", "exit_mmio_read", "exit_mmio_write")


def boot(subject: Subject) -> dict:
    return timed_boot(subject, "linux", linux_config(), b"@@ready\n")


def boot_from_disk(subject: Subject) -> dict:
    """Until a program from the root drive has written a line."""
    root = drive(shutil.copy(GUEST / "rootfs.img", subject.scratch), is_root_device=True, is_read_only=True)
    source = {"kernel_image_path": GUEST / "vmlinux", "boot_args": f"{LINUX_ARGS} init=/bin/cat -- /etc/hosts -"}
    return timed_boot(subject, "linux_disk", make_config(source, drives=[root]), b"localhost")


def timed_boot(subject: Subject, name: str, config: dict, marker: bytes) -> dict:
    metrics = subject.scratch / "metrics"
    metrics.write_text("")
    with Timed(subject.binary, config | {"metrics": {"metrics_path": metrics}}) as vm:
        took = vm.until(marker)
        vm.api.action("FlushMetrics")
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    return {f"{name}_init_ms": took, f"{name}_exits": sum(line["vcpu"][kind] for line in lines for kind in EXITS)}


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


BENCHMARKS = [
    Benchmark("linux_boot", boot, 11, guest="linux"),
    Benchmark("linux_disk_boot", boot_from_disk, 11, guest="linux"),
    Benchmark("linux_clone", clone, 3, guest="linux"),
]
