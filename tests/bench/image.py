"""usage: scripts/bench image [MIB [ROUNDS]]

How long a conversion takes beside `podman load`, and its memory.

The image has that many MiB (1024) of this machine's own files from /usr, in eight layers. The last deletes the first
file, which makes the builder move all the others. Both programs write to /var/tmp, and read a cached archive.
"""

import gzip
import io
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from harness import VMM, sh
from images import docker_save, oci, tar

LAYERS = 8
MIB = 1 << 20


def system_files() -> Iterator[Path]:
    for folder, folders, files in os.walk("/usr"):
        folders.sort()
        yield from (Path(folder, name) for name in sorted(files))


def write_archives(folder: Path, mib: int) -> None:
    files, layers, entries = system_files(), [], 0
    for _ in range(LAYERS - 1):
        stream = io.BytesIO()
        with tarfile.open(fileobj=stream, mode="w") as archive:
            while stream.tell() + sum(map(len, layers)) < mib * MIB * (len(layers) + 1) // (LAYERS - 1):
                archive.add(next(files))
                entries += 1
        layers.append(stream.getvalue())
    first = next(path for path in system_files() if not path.is_symlink() and path.stat().st_size)
    layers.append(tar({f"{first.parent}/.wh.{first.name}": b""}))
    (folder / "plain").write_bytes(tar(docker_save(layers)))
    (folder / "gzip").write_bytes(tar(oci(layers, pack=lambda data: gzip.compress(data, 1))))
    print(f"{sum(map(len, layers)) // MIB} MiB in {entries} entries")


def measure(*command: object) -> tuple[float, float, float]:
    """Seconds, processor seconds and the largest process's MiB."""
    os.sync()
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def compare(archive: Path, rounds: int) -> None:
    work = archive.with_name("work")
    # Its store is a mount point, which so goes away with it.
    podman = [
        "unshare",
        "--mount",
        "podman",
        "--root",
        work / "root",
        "--runroot",
        work / "run",
        "--storage-driver",
        "overlay",
    ]
    commands = {
        "vmm image build": [VMM, "image", "build", "-q", archive, work / "root.img"],
        "podman load": [*podman, "load", "-qi", archive],
    }
    results = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            work.mkdir()
            results[name].append(measure(*command))
            shutil.rmtree(work)
    for name, rows in results.items():
        seconds, processor, memory = map(statistics.median, zip(*rows, strict=True))
        print(f"{archive.name:6}{name:17}{seconds:6.2f} s {processor:6.2f} s of processor {memory:6.0f} MiB")


def main() -> None:
    if sys.argv[1:2] == ["--write"]:
        write_archives(Path(sys.argv[2]), int(sys.argv[3]))
        return
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        # In a process of its own, since a child's peak memory starts at its parent's.
        print(sh(sys.executable, __file__, "--write", folder, (sys.argv[1:] or [1024])[0]), end="")
        for name in "plain", "gzip":
            compare(Path(folder, name), int((sys.argv[2:] or [3])[0]))


if __name__ == "__main__":
    main()
