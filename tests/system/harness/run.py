"""`vmm run` and its relatives, as a script would call them."""

import contextlib
import os
import select
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from .config import VMM
from .host import TIMEOUT


def words(arguments: Sequence[object]) -> list[str | bytes]:
    return [word if isinstance(word, bytes) else str(word) for word in arguments]


def call(*arguments: object, prefix: Sequence[object] = (), **options) -> subprocess.CompletedProcess:
    """Runs vmm to its end. Its output is in bytes."""
    defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "input": b"", "timeout": TIMEOUT}
    return subprocess.run(words([*prefix, VMM, *arguments]), **defaults | options)


def output(*arguments: object, **options) -> str:
    """The same, for a call that must succeed with nothing on stderr."""
    done = call(*arguments, **options)
    assert (done.returncode, done.stderr.decode()) == (0, ""), done
    return done.stdout.decode()


def refusal(*arguments: object, **options) -> str:
    """The message of a call that must fail through no fault of the command's."""
    done = call(*arguments, **options)
    assert done.returncode == 125 and done.stderr.startswith(b"vmm: "), done
    return done.stderr.decode()


@contextlib.contextmanager
def started(*arguments: object, **options) -> Iterator[subprocess.Popen]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(words([VMM, *arguments]), **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(fd: int, marker: bytes) -> bytes:
    seen = b""
    while marker not in seen:
        assert select.select([fd], [], [], TIMEOUT)[0], f"waited for {marker!r} after {seen!r}"
        more = os.read(fd, 4096)
        assert more, f"the output ended without {marker!r}: {seen!r}"
        seen += more
    return seen


@contextlib.contextmanager
def private_names() -> Iterator[Path]:
    """Keeps detached VMs apart from the user's own, and stops those that are left. Yields the folder of sockets."""
    with tempfile.TemporaryDirectory(prefix="vmm-") as folder:
        earlier = os.environ.get("XDG_RUNTIME_DIR", "")
        os.environ["XDG_RUNTIME_DIR"] = folder
        sockets = Path(folder, "vmm")
        sockets.mkdir(0o700)
        try:
            yield sockets
        finally:
            if left := {name.removeprefix(".") for name in os.listdir(sockets)}:
                call("stop", "--grace", 0, *left)
            os.environ["XDG_RUNTIME_DIR"] = earlier
