"""A process as /proc shows it."""

import contextlib
import os
from pathlib import Path


def status(pid: int) -> dict[str, list[str]]:
    """Of a process or a thread."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {key: value.split() for key, _, value in (line.partition(":") for line in lines)}


def threads(pid: int) -> dict[int, str]:
    """The names of the threads that it made itself. KVM and io_uring add their own, which come and go."""
    names = {}
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            names[int(task.name)] = (task / "comm").read_text().strip()
    return {tid: name for tid, name in names.items() if not name.startswith(("kvm-", "iou-"))}


def thread_named(pid: int, name: str) -> int:
    return next(tid for tid, found in threads(pid).items() if found == name)


def open_files(pid: int) -> dict[Path, str]:
    """Each descriptor's link, and where it leads."""
    found = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found[link] = os.readlink(link)
    return found


def memory_layers(pid: int) -> list[Path]:
    """The links to the files in which a forked VM shares its guest's memory."""
    return [link for link, target in open_files(pid).items() if "guest's memory" in target]


def namespace(pid: int | str, kind: str) -> str:
    return os.readlink(f"/proc/{pid}/ns/{kind}")
