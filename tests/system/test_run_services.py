"""Named VMs: logs, wait, cp, ps and stop, and what they do when the VM is stuck or has failed."""

import os
import signal
import socket
from collections.abc import Callable
from pathlib import Path

import pytest
from harness import TIMEOUT, VMM, sh, wait_until
from harness.run import call, output, read_until, refusal, started
from manual import example
from sandboxes import files_below, freeze, listed, plain_template

pytestmark = pytest.mark.linux


@pytest.fixture
def detach(sockets, tmp_path_factory) -> Callable[..., None]:
    """Starts a clone that is named web."""

    def start(*arguments: object) -> None:
        template = plain_template(tmp_path_factory)
        assert output("run", "--template", template, "--detach", "--name", "web", *arguments) == "web\n"

    return start


def test_logs_follow_a_command_and_wait_gives_its_status(detach, sockets):
    detach("sh", "-c", "mkfifo go; echo out; echo err >&2; read line <go; echo $line; exit 3")
    with started("logs", "-f", "web") as follower, started("wait", "web") as waiter:
        assert read_until(follower.stdout.fileno(), b"\n") == b"out\n"
        vm = listed()["web"]
        assert (vm["state"], vm["status"], vm["cause"], vm["cpus"], vm["memory_mib"]) == ("running", None, None, 1, 96)
        assert b"--detach" in Path(f"/proc/{vm['pid']}/cmdline").read_bytes()
        assert waiter.poll() is None
        output("exec", "web", "sh", "-c", "echo last >go")
        assert follower.communicate(timeout=TIMEOUT) == (b"last\n", b"err\n") and follower.returncode == 0
        assert waiter.communicate(timeout=TIMEOUT) == (b"3\n", b"") and waiter.returncode == 3
    assert output("ps").splitlines()[1].endswith("exited (3)")
    done = call("logs", "web")
    assert (done.returncode, done.stdout, done.stderr) == (0, b"out\nlast\n", b"err\n")
    assert output("exec", "web", "ls") == "go\n"
    output("stop", "web")
    assert listed("-a") == {} and os.listdir(sockets) == []


def test_with_rm_a_detached_vm_ends_with_its_command(detach, sockets):
    detach("--rm", "sh", "-c", "mkfifo go; echo up; read line <go; exit 3")
    with started("logs", "-f", "web") as follower:
        assert read_until(follower.stdout.fileno(), b"\n") == b"up\n"
        call("exec", "web", "sh", "-c", "echo >go")
        assert follower.wait(TIMEOUT) == 0
    wait_until(lambda: os.listdir(sockets) == [], "the VM to end")


def test_the_log_keeps_its_last_megabyte(detach, sockets):
    detach("sh", "-c", "echo first; dd if=/dev/zero bs=64k count=40 2>/dev/null; echo last")
    assert output("wait", "web") == "0\n"
    done = call("logs", "web")
    assert done.stdout.lstrip(b"\0") == b"last\n" and 900_000 < len(done.stdout) <= 1 << 20
    assert b"the log keeps only its last megabyte" in done.stderr
    assert (sockets / ".web").stat().st_size < 1_100_000


def test_cp_copies_as_cp_does(detach, tmp_path):
    def cp(*arguments: str) -> None:
        output("cp", *arguments, cwd=tmp_path)

    (tmp_path / "tree").mkdir()
    for name in "a:b", "tree/leaf", "tree/skip.o":
        (tmp_path / name).write_text(name)
    detach("-u", 1000)
    cp("./a:b", "web:")
    cp("./a:b", "web:renamed")
    cp("--exclude", "*.o", "tree", "web:/work")
    cp("tree/.", "web:other")
    found = output("exec", "web", "find", ".", "-type", "f", "-user", 1000).split()
    assert sorted(found) == ["./a:b", "./other/leaf", "./other/skip.o", "./renamed", "./tree/leaf"]

    cp("web:renamed", ".")
    cp("web:/work/other", "new")
    cp("--mirror", "web:tree/.", "tree")
    assert files_below(tmp_path) == ["a:b", "new", "new/leaf", "new/skip.o", "renamed", "tree", "tree/leaf"]
    assert (tmp_path / "renamed").read_text() == "a:b"
    message = refusal("cp", "web:absent", ".", cwd=tmp_path)
    assert message == 'vmm: cp: in the guest: cannot read "absent": No such file or directory\n'


def test_stop_sends_sigterm_to_every_process_and_waits(detach):
    daemon = "trap 'sleep 0.5; echo daemon done; echo >fifo; exit' TERM; echo ready; while :; do sleep 1; done 2>&-"
    script = "mkfifo fifo; trap 'read line <fifo; echo main done; exit 5' TERM; setsid sh -c \"$0\" & wait"
    detach("--grace", TIMEOUT, "sh", "-c", script, daemon)
    with started("logs", "-f", "web") as follower, started("exec", "web", "sh", "-c", "echo; read x") as other:
        read_until(follower.stdout.fileno(), b"ready\n")
        read_until(other.stdout.fileno(), b"\n")
        output("stop", "web")
        assert follower.communicate(timeout=TIMEOUT) == (b"daemon done\nmain done\n", b"")
        assert (other.wait(TIMEOUT), other.stderr.read()) == (125, b"vmm: the VM was stopped\n")


def test_every_wait_is_bounded_while_the_vms_process_is_stopped(detach, sockets, tmp_path):
    detach("--grace", 10 * TIMEOUT, "sh", "-c", "trap '' TERM; echo ready; sleep 1000")
    with started("logs", "-f", "web") as follower:
        read_until(follower.stdout.fileno(), b"ready")
    with started("exec", "--grace", 0.1, "web", "sh", "-c", "echo; sleep 1000") as running:
        read_until(running.stdout.fileno(), b"\n")
        freeze(listed()["web"]["pid"])
        running.terminate()
        assert running.wait(TIMEOUT) == 143
    assert output("ps", "-q") == "web\n" and output("logs", "web") == "ready\n"
    for arguments in ["exec", "web", "true"], ["cp", "web:/etc/hostname", tmp_path]:
        done = call(arguments[0], "--timeout", 0.2, *arguments[1:])
        assert (done.returncode, done.stderr) == (124, b"vmm: --timeout: the VM named web had not answered yet\n")
    # The command ignores SIGTERM, and the VM's own grace period would outlast the test.
    output("stop", "--grace", 0.2, "web")
    assert os.listdir(sockets) == [] and os.listdir(tmp_path) == []


def test_the_cause_of_a_panic_stays_until_it_is_removed(detach, sockets):
    detach("sh", "-c", "echo serving; sleep 1000")
    with started("logs", "-f", "web") as follower:
        read_until(follower.stdout.fileno(), b"serving")
        assert "Kernel panic" in refusal("exec", "web", "sh", "-c", "echo c >/proc/sysrq-trigger")
        assert b"Kernel panic" in follower.communicate(timeout=TIMEOUT)[1]
    wait_until(lambda: not listed(), "the VM to end")
    vm = listed("-a")["web"]
    assert (vm["state"], vm["status"]) == ("failed", 125) and "panic" in vm["cause"]
    assert "has failed" in refusal("exec", "web", "true")
    assert "Kernel panic" in refusal("wait", "web")
    assert call("logs", "web").stdout == b"serving\n"
    output("stop", "web")
    assert os.listdir(sockets) == []


def test_a_kill_for_memory_is_named(detach):
    # A cgroup's limit, since filling all of the guest's memory would take long.
    limit = "cd /sys/fs/cgroup; echo +memory >cgroup.subtree_control; mkdir -p c; cd c; echo 2M >memory.max"
    greedy = ["sh", "-ec", f"{limit}; echo $$ >cgroup.procs; exec dd if=/dev/zero of=/dev/null bs=8M"]
    detach(*greedy)
    for arguments in ["wait", "web"], ["exec", "web", *greedy]:
        done = call(*arguments)
        assert done.returncode == 137 and b"ran out of memory" in done.stderr
    assert "ran out of memory" in listed()["web"]["cause"]
    done = call("exec", "web", "sh", "-c", "kill -9 $$")
    assert (done.returncode, done.stderr) == (137, b"")


def test_a_named_run_in_the_foreground_is_reached(sockets, tmp_path_factory, tmp_path):
    options = ["--template", plain_template(tmp_path_factory), "--name", "front", "--copy-out", "result"]
    script = "trap 'cp note result; exit 6' TERM; echo ready; read line"
    with started("run", *options, "--grace", TIMEOUT, "sh", "-c", script, cwd=tmp_path) as run:
        read_until(run.stdout.fileno(), b"ready")
        assert listed()["front"]["pid"] == run.pid
        output("exec", "front", "sh", "-c", "hostname >note")
        assert "runs in the foreground" in refusal("logs", "front")
        output("stop", "front")
        assert run.wait(TIMEOUT) == 6
    assert (tmp_path / "result").read_text() == "front\n" and os.listdir(sockets) == []


def test_a_socket_that_is_no_longer_ours_is_left(detach, sockets):
    detach()
    pid = listed()["web"]["pid"]
    (sockets / "web").unlink()
    with socket.socket(socket.AF_UNIX) as successor:
        successor.bind(str(sockets / "web"))
        os.kill(pid, signal.SIGTERM)
        wait_until(lambda: not Path(f"/proc/{pid}/exe").exists(), "the VM's process to end")
        assert os.listdir(sockets) == ["web"]


def test_a_name_that_cannot_be_printed_is_reported(sockets, tmp_path_factory):
    with open("/dev/full", "wb") as full:
        said = refusal("run", "--template", plain_template(tmp_path_factory), "--detach", "--name", "web", stdout=full)
    assert "web is running" in said and "No space left" in said and "web" in listed()


def test_a_killed_vm_frees_its_name(detach, sockets):
    detach("sh", "-c", "echo ready; sleep 1000")
    with started("logs", "-f", "web") as follower:
        read_until(follower.stdout.fileno(), b"ready")
        os.kill(listed()["web"]["pid"], signal.SIGKILL)
        assert follower.communicate(timeout=TIMEOUT)[1] == b"vmm: the process of the VM named web was killed\n"
    wait_until(lambda: not listed("-a"), "the socket to close")
    assert os.listdir(sockets) == []


def test_the_manuals_example(sockets, tmp_path):
    script = example("services")
    printed = sh("sh", "-ec", script, cwd=tmp_path, env=os.environ | {"PATH": f"{VMM.parent}:{os.defpath}"}, input="")
    assert printed.startswith("web\nhello\nserving\nNAME ") and (tmp_path / "index.html").read_text() == "hello\n"
    assert os.listdir(sockets) == []
