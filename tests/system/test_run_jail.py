"""`vmm run` inside `vmm jail`."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import GUEST, TIMEOUT, VMM, sh, wait_until
from harness.process import namespace
from harness.run import call, output, read_until, started
from jails import GID, UID, assert_unprivileged, jail_base, jail_flags, refused
from manual import example
from sandboxes import SMALL

pytestmark = pytest.mark.linux


@pytest.fixture(scope="module")
def base() -> Iterator[Path]:
    with jail_base() as folder:
        folder.chmod(0o755)
        yield folder


@pytest.fixture(scope="module")
def root(base) -> Path:
    """A jail with a template that was made inside it."""
    root = base / "vmm/one/root"
    sh("install", "-D", "-t", root, GUEST / "vmlinux", GUEST / "rootfs.img")
    output("jail", *jail_flags(base), "--", "template", "--kernel", "vmlinux", "--root", "rootfs.img", *SMALL, "warm")
    return root


def test_a_run_has_its_streams_files_and_status_and_no_privilege(base, root):
    (root / "input").write_text("file\n")
    copies = ["--copy-in", "input", "--copy-out", "result"]
    command = ["sh", "-c", "echo ready; cat input - >result; exit 3"]
    with started(
        "jail", *jail_flags(base), "--new-net-ns", "--", "run", "--template", "warm", *copies, *command
    ) as run:
        read_until(run.stdout.fileno(), b"ready\n")
        assert_unprivileged(run.pid)
        assert Path(f"/proc/{run.pid}/root").samefile(root)
        assert run.communicate(b"stdin\n", TIMEOUT) == (b"", b"") and run.returncode == 3
    assert (root / "result").read_text() == "file\nstdin\n"
    assert ((root / "result").stat().st_uid, (root / "result").stat().st_gid) == (UID, GID)


def test_a_path_outside_the_jail_is_refused(base, root):
    done = call("jail", *jail_flags(base), "--", "run", "--template", "warm", "--copy-in", "/etc/passwd", "true")
    assert (done.returncode, done.stderr) == (
        125,
        b'vmm: --copy-in: cannot read "/etc/passwd": No such file or directory\n',
    )


def test_a_daemon_that_cannot_start_gives_its_cause(base, root):
    message = refused(*jail_flags(base), "--daemonize", "--", "run", "--detach", "--template", "warm", "absent")
    assert "absent: command not found" in message


def test_the_jailer_returns_while_a_run_goes_on_in_a_pid_namespace(base, root):
    arguments = ["--new-pid-ns", "--", "run", "--template", "warm", "--copy-out", "late", "sh", "-c", "head -1 >late"]
    with started("jail", *jail_flags(base), *arguments) as jailer:
        assert jailer.wait(TIMEOUT) == 0
        assert namespace(int((root / "vmm.pid").read_text()), "pid") != namespace("self", "pid")
        jailer.stdin.write(b"line\n")
        assert jailer.stdout.read() == b""
    wait_until((root / "late").exists, "the copy")
    assert (root / "late").read_text() == "line\n"


def test_the_manuals_example(base, tmp_path):
    script = example("jail-sandboxes").replace("sudo ", "").replace("/srv/jailer", str(base))
    script = script.replace("vmm jail", f"vmm jail --chroot-base-dir {base}")
    tools = base / "bin"
    tools.mkdir()
    shutil.copy(VMM, tools)
    printed = sh("sh", "-ec", script, cwd=GUEST, env={"PATH": f"{tools}:{os.defpath}"}, input="")
    assert printed == "Linux\nweb\n"
    assert os.listdir(base / "vmm/job/root/run/vmm") == []
