"""The host's side of a test: commands, programs, waiting, mounts and private networks."""

import contextlib
import ctypes
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

# Only ever bounds a hang.
TIMEOUT = float(os.environ.get("VMM_TEST_TIMEOUT", 120))
HOST_KERNEL = tuple(int(number) for number in re.findall(r"\d+", os.uname().release)[:2])
CLONE_NEWNET = 0x40000000
NOBODY = 65534
T = TypeVar("T")


def attempt(*command: object, **options) -> subprocess.CompletedProcess:
    """Runs a command to its end, and keeps its output as text. Its input is an empty pipe, unless one is given."""
    defaults = {"capture_output": True, "text": True, "input": "", "timeout": TIMEOUT}
    return subprocess.run([str(word) for word in command], **defaults | options)


def sh(*command: object, **options) -> str:
    """Runs a command that must succeed, and returns its output."""
    done = attempt(*command, **{"input": None} | options)
    assert done.returncode == 0, f"{command} ended with {done.returncode}: {done.stdout}{done.stderr}"
    return done.stdout


def write_script(path: Path, text: str) -> Path:
    """Makes a program for sh, and its folder if need be."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def libraries(*programs: object) -> list[str]:
    """The shared libraries that they load, the loader included."""
    return sorted(set(re.findall(r"(/\S+) \(0x", attempt("ldd", *programs).stdout)))


def nobody_with_kvm() -> dict:
    """Options for subprocess: an ordinary user who may open /dev/kvm."""
    return {"user": NOBODY, "group": NOBODY, "extra_groups": [os.stat("/dev/kvm").st_gid]}


def wait_until(condition: Callable[[], T], what: str | Callable[[], str], timeout: float = TIMEOUT) -> T:
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what() if callable(what) else what}"
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    return value


def cpu_seconds(pid: int) -> float:
    """The processor time that all threads of a process have used, its guest's included."""
    return time.clock_gettime((~pid << 3) | 2)  # as clock_getcpuclockid(3) makes it


@contextlib.contextmanager
def mounted(folder: Path, *arguments: object) -> Iterator[Path]:
    """Runs `mount ARGUMENTS FOLDER`, and unmounts afterwards."""
    folder.mkdir(exist_ok=True)
    sh("mount", *arguments, folder)
    try:
        yield folder
    finally:
        sh("umount", "--lazy", folder)


@contextlib.contextmanager
def private_network() -> Iterator[None]:
    """Moves this thread into a new network namespace with no route out. New sockets, threads and children follow."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as outer:
        assert libc.unshare(CLONE_NEWNET) == 0, f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}"
        try:
            sh("ip", "link", "set", "lo", "up")
            yield
        finally:
            assert libc.setns(outer.fileno(), CLONE_NEWNET) == 0


@contextlib.contextmanager
def in_network(namespace: Path | str) -> Iterator[None]:
    """Moves this thread into the network namespace at that path. A socket that it makes there stays there."""
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as outer, open(namespace) as inner:
        assert libc.setns(inner.fileno(), CLONE_NEWNET) == 0
        try:
            yield
        finally:
            assert libc.setns(outer.fileno(), CLONE_NEWNET) == 0


def ip(*commands: str, inside: Path | str | None = None) -> None:
    """Runs them all in one ip(8), here or in the network namespace at that path."""
    sh(*(["nsenter", f"--net={inside}"] if inside else []), "ip", "-batch", "-", input="\n".join(commands) + "\n")


def make_tap(name: str = "tap0", address: str | None = "192.0.2.1/24") -> str:
    """For use inside private_network()."""
    commands = [f"tuntap add {name} mode tap", f"link set {name} up"]
    if address:
        commands.append(f"address add {address} dev {name}")
    ip(*commands)
    return name


@contextlib.contextmanager
def more_huge_pages(count: int) -> Iterator[None]:
    setting = Path("/proc/sys/vm/nr_hugepages")
    before = setting.read_text()
    setting.write_text(str(int(before) + count))
    try:
        yield
    finally:
        setting.write_text(before)
