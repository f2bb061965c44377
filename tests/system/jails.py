"""Starts VMMs in jails."""

import contextlib
import ctypes
import os
import select
import signal
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness import VMM, Api, Linux, Vmm, attempt, sh, wait_until
from harness.process import status, threads

UID, GID = 61001, 61002
CLONE_NEWNS = 0x20000


def jail_flags(base: Path, vm_id: str = "one") -> list[object]:
    return ["--id", vm_id, "--uid", UID, "--gid", GID, "--chroot-base-dir", base]


def refused(*flags: object, **options) -> str:
    """The message of a `vmm jail` that must fail."""
    done = attempt(VMM, "jail", *flags, **options)
    assert done.returncode == 1, done
    return done.stderr


class Jailed(Vmm):
    """A VMM that answers on its API inside `root`. `pid` is its own, and `process` is the jailer's."""

    def __init__(
        self,
        base: Path,
        *flags: object,
        vm_id: str = "one",
        name: str = "vmm",
        jailer: Sequence[object] = (VMM, "jail"),
        **options,
    ) -> None:
        super().__init__(prefix=[*jailer, *jail_flags(base, vm_id), *flags], binary="--", api=None, **options)
        self.root = base / name / vm_id / "root"
        self.api = Api(self.root / "run/firecracker.socket")
        self._pidfd = None
        try:
            if {"--daemonize", "--new-pid-ns"} & set(flags):
                assert self.wait() == 0, self.report()
                self.pid = int((self.root / f"{name}.pid").read_text())
            self._pidfd = os.pidfd_open(self.pid)
            assert wait_until(lambda: self.api.connect() or self.ended(), self.report) and not self.ended()
        except BaseException:
            self.close()
            raise

    def ended(self) -> bool:
        return bool(select.select([self._pidfd], [], [], 0)[0])

    def end(self, number: int = signal.SIGKILL) -> None:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._pidfd, number)
        wait_until(self.ended, "the jailed VMM to end")

    def give(self, name: str, content: bytes | Path) -> str:
        """Puts a file in the jail, as a client does after the start."""
        (self.root / name).write_bytes(content if isinstance(content, bytes) else content.read_bytes())
        os.chown(self.root / name, UID, GID)
        return name

    def close(self) -> None:
        if self._pidfd is not None:
            self.end()
            os.close(self._pidfd)
        self._pidfd = None
        super().close()


class JailedLinux(Jailed, Linux):
    pass


@contextlib.contextmanager
def private_mounts() -> Iterator[None]:
    """Moves this process, which has one thread, into a mount namespace that tells the host nothing."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/self/ns/mnt") as outer, contextlib.chdir("."):
        assert libc.unshare(CLONE_NEWNS) == 0, f"cannot make a mount namespace: {os.strerror(ctypes.get_errno())}"
        try:
            sh("mount", "--make-rprivate", "/")
            yield
        finally:
            assert libc.setns(outer.fileno(), CLONE_NEWNS) == 0, os.strerror(ctypes.get_errno())


@contextlib.contextmanager
def jail_base() -> Iterator[Path]:
    """A base folder on a shared mount of its own, which like many a host's /run does not allow devices."""
    with tempfile.TemporaryDirectory(prefix="jails-") as folder, private_mounts():
        sh("mount", "--make-shared", "-t", "tmpfs", "-o", "nodev,nosuid", "jails", folder)
        yield Path(folder)


def assert_unprivileged(pid: int) -> None:
    for tid, name in threads(pid).items():
        seen = status(tid)
        assert (seen["Uid"], seen["Gid"], seen["Groups"]) == ([str(UID)] * 4, [str(GID)] * 4, []), name
        for kind in ("CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"):
            assert int(seen[kind][0], 16) == 0, (name, kind)
        assert (seen["NoNewPrivs"], seen["Seccomp"]) == (["1"], ["2"]), name
