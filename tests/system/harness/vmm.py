"""One VMM process."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from .api import Api
from .config import VMM
from .host import TIMEOUT, wait_until


class Vmm:
    """Boots from `config`, or without one waits on its API. Seccomp is on. Use it in `with`, or by the spawn fixture.

    It runs in a folder of its own, `dir`. The console and stderr go to files there, and stdin is a pipe.
    `prefix` goes before the executable (strace, prlimit), and `popen` overrides subprocess.Popen's arguments.
    With `api=None` it gets neither --api-sock nor --no-api.
    """

    def __init__(
        self,
        config: dict | None = None,
        flags: Sequence[object] = (),
        *,
        api: bool | None = True,
        binary: Path = VMM,
        prefix: Sequence[object] = (),
        **popen,
    ) -> None:
        self.dir = Path(tempfile.mkdtemp(prefix="vmm-"))
        self.api = Api(self.dir / "api.sock")
        self._position = 0
        api_flags = {True: ["--api-sock", self.api.path], False: ["--no-api"], None: []}[api]
        command = [*prefix, binary, *api_flags, *flags]
        if config is not None:
            (self.dir / "vm.json").write_text(json.dumps(config, default=str))
            command += ["--config-file", self.dir / "vm.json"]
        with open(self.dir / "console", "wb") as console, open(self.dir / "stderr", "wb") as stderr:
            defaults = {"stdin": subprocess.PIPE, "stdout": console, "stderr": stderr, "cwd": self.dir}
            self.began = time.perf_counter()
            self.process = subprocess.Popen([str(word) for word in command], **defaults | popen)
        self.pid = self.process.pid

    @property
    def console(self) -> str:
        """All output so far, a character for each byte."""
        return (self.dir / "console").read_bytes().decode("latin-1")

    @property
    def stderr(self) -> str:
        return (self.dir / "stderr").read_text(errors="replace")

    def report(self) -> str:
        return f"status {self.process.poll()}\n--- console\n{self.console[-3000:]}\n--- stderr\n{self.stderr[-3000:]}"

    def send(self, data: str | bytes) -> None:
        self.process.stdin.write(data.encode() if isinstance(data, str) else data)
        self.process.stdin.flush()

    def expect(self, pattern: str, timeout: float = TIMEOUT) -> re.Match:
        """Waits for a regular expression on the console, after the previous match. Fails at once if the VMM ends."""

        def search() -> re.Match | None:
            ended = self.process.poll() is not None
            match = re.compile(pattern).search(self.console, self._position)
            assert match or not ended, f"the VMM ended without printing {pattern!r}: {self.report()}"
            return match

        match = wait_until(search, lambda: f"{pattern!r}: {self.report()}", timeout)
        self._position = match.end()
        return match

    def expect_or_close(self, pattern: str, timeout: float = TIMEOUT) -> None:
        """For a constructor, whose caller cannot close what it never got."""
        try:
            self.expect(pattern, timeout)
        except BaseException:
            self.close()
            raise

    def expect_log(self, pattern: str, timeout: float = TIMEOUT) -> re.Match:
        """Waits for a regular expression anywhere in stderr."""
        return wait_until(lambda: re.search(pattern, self.stderr), lambda: f"{pattern!r}: {self.report()}", timeout)

    def wait(self, timeout: float = TIMEOUT) -> int:
        """The exit status, or minus the signal."""
        wait_until(lambda: self.process.poll() is not None, lambda: f"the VMM to end: {self.report()}", timeout)
        return self.process.returncode

    def finish(self) -> str:
        """Waits for a small guest to end with none of its checks failed, and returns the console."""
        assert self.wait() == 0 and "FAILED" not in self.console, self.report()
        return self.console

    def close(self) -> None:
        if not self.dir.exists():
            return
        if "PYTEST_CURRENT_TEST" in os.environ:
            print(self.report())  # shown if the test failed
        self.process.kill()
        with contextlib.suppress(BrokenPipeError), self.process:  # closes the pipes and reaps
            self.api.close()
        shutil.rmtree(self.dir)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
