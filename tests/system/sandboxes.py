"""What the tests of `vmm run` and its relatives share."""

import json
import os
import signal
from pathlib import Path

import pytest
from harness import sh, wait_until
from harness.run import output

SMALL = ["--memory", "96M", "--disk-size", "64M"]


def plain_template(factory: pytest.TempPathFactory) -> Path:
    """A template with no warm-up, made once for all modules."""
    template = factory.getbasetemp() / "plain-template"
    if not template.exists():
        output("template", *SMALL, template)
    return template


def listed(*options: str) -> dict[str, dict]:
    """The VMs that `vmm ps` knows, by name."""
    return {vm["name"]: vm for vm in json.loads(output("ps", "--json", *options))}


def freeze(pid: int) -> None:
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: "State:\tT" in Path(f"/proc/{pid}/status").read_text(), "the process to stop")


def files_below(top: Path) -> list[str]:
    return sorted(sh("find", top, "-mindepth", 1, "-printf", "%P\n").splitlines())
