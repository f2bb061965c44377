"""Disk IO from the benchmark guest, beside fio on the same file."""

import functools
import itertools
import json
import mmap
import os
from dataclasses import dataclass
from pathlib import Path

from harness import drive, sh

from .core import Benchmark, Subject, io_guest, rate, timed_io

BLOCK = 4096
SCATTERED = 1000003
marks = itertools.count(1)


@functools.cache
def numbered_image(scratch: Path, scale: float) -> Path:
    """1 GiB at full scale. Each block starts with its own number."""
    with open(scratch / "numbered.img", "wb") as image:
        for block in range(int(8192 * scale) * 32):
            image.write(block.to_bytes(8, "little") + b"\xa5" * (BLOCK - 8))
        image.flush()
        os.fsync(image.fileno())
    return scratch / "numbered.img"


@dataclass(frozen=True)
class Load:
    name: str
    op: str
    size: int
    depth: int
    count: int
    cold: bool = False
    direct: bool = False
    stride: int = SCATTERED

    def prepare(self, image: Path) -> Path:
        with open(image, "rb", buffering=0) as file:
            os.fsync(file.fileno())
            if self.cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            else:
                buffer = bytearray(1 << 22)
                while file.readinto(buffer):
                    pass
        return image

    def verify(self, image: Path, count: int, mark: int) -> None:
        with open(image, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            for request in range(count):
                first = request * self.stride % (len(data) // self.size) * self.size
                for at in range(first, first + self.size, BLOCK):
                    expected = (at // BLOCK).to_bytes(8, "little") + mark.to_bytes(8, "little")
                    assert data[at : at + 16] == expected, f"the write at {at} is missing"

    def in_guest(self, subject: Subject, **options) -> dict:
        image, count, mark = numbered_image(subject.scratch, subject.scale), subject.scaled(self.count), next(marks)
        options |= {"io_engine": subject.io_engine} if subject.io_engine else {}
        options |= {"direct": True} if self.direct else {}
        disk = drive(self.prepare(image), cache_type="Writeback", **options)
        arguments = f"device=disk op={self.op} size={self.size} depth={self.depth} count={count} mark={mark}"
        with io_guest(subject, f"{arguments} stride={self.stride}", drives=[disk]) as vm:
            vm.until(b"READY\n")
            result = timed_io(vm, self.name, count, self.size)
        if self.op != "read":
            self.verify(image, count, mark)
        return result

    def in_fio(self, subject: Subject) -> dict:
        """Writes go to a copy, since fio would not keep the numbers."""
        image, direction = numbered_image(subject.scratch, subject.scale), "read" if self.op == "read" else "write"
        if direction == "write":
            sh("cp", "--update", image, image := image.with_name("fio.img"))
        options = {
            "name": self.name,
            "filename": self.prepare(image),
            "ioengine": "io_uring" if self.depth > 1 else "psync",
            "rw": f"rand{direction}" if self.stride == SCATTERED else direction,
            "bs": self.size,
            "iodepth": self.depth,
            "iodepth_batch": self.depth,
            "iodepth_batch_complete_max": self.depth,
            "io_size": subject.scaled(self.count) * self.size,
            "direct": int(self.cold),
            "fdatasync": int(self.op == "flush"),
            "invalidate": 0,
            "norandommap": 1,
            "output-format": "json",
        }
        [job] = json.loads(sh("fio", "--thread", *(f"--{name}={value}" for name, value in options.items())))["jobs"]
        return rate(self.name, job[direction]["iops"], self.size)


LOADS = [
    Load("disk_warm_qd1", "read", BLOCK, 1, 40_000),
    Load("disk_warm_qd32", "read", BLOCK, 32, 200_000),
    Load("disk_cold_qd32", "read", BLOCK, 32, 10_000, cold=True),
    Load("disk_direct_qd32", "read", BLOCK, 32, 50_000, cold=True, direct=True),
    Load("disk_read_128k", "read", 32 * BLOCK, 8, 16_000),
    Load("disk_write_qd1", "write", BLOCK, 1, 10_000),
    Load("disk_write", "write", BLOCK, 32, 50_000),
    Load("disk_write_sequential", "write", BLOCK, 32, 50_000, stride=1),
    Load("disk_write_128k", "write", 32 * BLOCK, 8, 4_000),
    Load("disk_flush", "flush", BLOCK, 1, 1_000),
    Load("disk_flush_qd8", "flush", BLOCK, 8, 2_000),
]

BENCHMARKS = [
    Benchmark(
        load.name, load.in_guest, 9, load.in_fio, ("vmm",) if load.direct else ("vmm", "peer", "peer_uring"), "io"
    )
    for load in LOADS
]
