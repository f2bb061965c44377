"""`vmm run` with real guests. Most tests share one template, or one detached clone of it."""

import fcntl
import os
import pty
import random
import signal
import socket
import stat
import struct
import termios
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest
from harness import GUEST, TIMEOUT, mounted, wait_until
from harness.process import open_files, status, threads
from harness.run import call, output, private_names, read_until, refusal, started

pytestmark = pytest.mark.linux

WARMUP = """
echo warm > /work/warmed; head -c 300000 /dev/urandom > /big; md5sum /big > /big.md5
(while sleep 1; do echo noise; done) & echo $! > /daemon.pid
"""


@pytest.fixture(scope="module")
def clone(tmp_path_factory) -> list[object]:
    template = tmp_path_factory.mktemp("run") / "template"
    output("template", "--memory", "128M", "--disk-size", "64M", "-e", "KEPT=yes", template, "--", "sh", "-c", WARMUP)
    return ["run", "--template", template]


@pytest.fixture(scope="module")
def warm(clone) -> Iterator[list[object]]:
    with private_names():
        assert output(*clone, "--detach", "--name", "warm") == "warm\n"
        yield ["exec", "warm"]


def test_a_cold_run_with_no_options(tmp_path):
    script = "echo out; echo err >&2; cat; pwd; ls /sys/class/net; env | sort | cut -d= -f1 | xargs; exit 7"
    done = call("run", "--", "sh", "-c", script, input=b"in\n", env={"SECRET": "x", "TMPDIR": tmp_path})
    assert (done.returncode, done.stderr) == (7, b"err\n")
    assert done.stdout == b"out\nin\n/work\nlo\nHOME LOGNAME PATH PWD SHLVL USER\n"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.also_on("amd-6.1")
def test_the_scratch_disk_can_lie_on_a_containers_overlay(tmp_path):
    layers = [tmp_path / name for name in ("lowerdir", "upperdir", "workdir")]
    for layer in layers:
        layer.mkdir()
    options = ",".join(f"{layer.name}={layer}" for layer in layers)
    with mounted(tmp_path / "overlay", "-t", "overlay", "-o", options, "overlay") as overlay:
        script = "echo kept >file; sync; echo 3 >/proc/sys/vm/drop_caches; cat file"
        assert output("run", "--memory", "64M", "sh", "-c", script, env={"TMPDIR": overlay}) == "kept\n"
        assert list(overlay.iterdir()) == []


def test_input_that_breaks_off_is_a_failure(warm):
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.send(b"unread, so that closing resets the connection")
        ours.close()
        assert "cannot read the command's input" in refusal(*warm, "cat", stdin=theirs, input=None)


def test_a_client_that_leaves_its_connection_is_a_reader_that_has_gone(warm):
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.send(b"unread")
        ours.close()
        done = call(*warm, "sh", "-c", "cat; exit 7", stdin=theirs, stdout=theirs, input=None)
    assert (done.returncode, done.stderr) == (7, b"")


def test_the_machines_size_and_a_root_on_a_block_device():
    script = "nproc; awk '/MemTotal/ {print $2}' /proc/meminfo; df -k / | awk 'END {print $2}'; ls /sys/block | xargs"
    options = ["--cpus", 2, "--memory", "96M", "--disk-size", "20G", "--root-device", "block"]
    cpus, memory, disk, devices = output("run", *options, "sh", "-c", script).splitlines()
    assert (cpus, devices) == ("2", "vda vdb")
    assert 64 << 10 < int(memory) < 96 << 10 and 19 << 20 < int(disk) <= 20 << 20


def test_an_image_that_the_guest_cannot_mount(tmp_path):
    (tmp_path / "broken.img").write_bytes((GUEST / "rootfs.img").read_bytes()[:4096].ljust(2 << 20, b"\0"))
    assert "the guest cannot mount" in refusal("run", "--root", tmp_path / "broken.img", "--memory", "64M", "true")


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        (["sh", "-c", "exit 255"], 255, ""),
        (["sh", "-c", "kill -SEGV $$"], 139, ""),
        (["absent"], 127, "vmm: absent: command not found in the guest\n"),
        (["/etc/passwd"], 126, "vmm: /etc/passwd: Permission denied\n"),
        (["--user", "absent", "true"], 125, 'vmm: --user: the image\'s /etc/passwd has no "absent"; give a number\n'),
        (["sh", "-c", "sleep 1000 & exit 3"], 3, ""),
    ],
)
def test_statuses(warm, command, status, message):
    done = call(*warm, *command)
    assert (done.returncode, done.stderr.decode()) == (status, message)


def test_arguments_arrive_exactly(warm):
    arguments = [b"", b"a b", b"$HOME;'\"`\n", b"--", b"\xff\x01", b"x" * 131071]
    assert call(*warm, "--", "printf", "%s\\0", *arguments).stdout == b"\0".join(arguments) + b"\0"


def test_environment_user_and_directory(warm, tmp_path):
    (tmp_path / "env").write_text("# comment\n\nA=from file\r\nB=lost\nPASSED\n")
    options = ["--env-file", tmp_path / "env", "-e", "B=x=y", "-e", "UNSET", "-u", "nobody", "-w", "/new/place"]
    script = 'echo "$A,$B,$PASSED,${UNSET-none},$KEPT,$USER" > file; cat $PWD/file > /dev/stdout; id; pwd'
    assert output(*warm, *options, "sh", "-c", script, env=os.environ | {"PASSED": "on"}).splitlines() == [
        "from file,x=y,on,none,yes,nobody",
        "uid=65534(nobody) gid=65534(nogroup) groups=65534(nogroup)",
        "/new/place",
    ]
    assert output(*warm, "-u", "12:nogroup", "sh", "-c", "id -u; id -G; echo ${A-none}") == "12\n65534\nnone\n"


def test_the_userland_is_as_expected(warm):
    script = """orphan=$(sleep 0.1 & echo $!); while [ -e /proc/$orphan ]; do sleep 0.1; done  # init reaps it
        cut -d' ' -f2 /proc/mounts
        grep -E 'Sig(Ign|Blk)' /proc/self/status; ls /proc/self/fd | xargs"""
    lines = output(*warm, "sh", "-c", script).splitlines()
    assert {"/", "/dev", "/dev/pts", "/dev/shm", "/proc", "/sys", "/sys/fs/cgroup"} <= set(lines)
    assert {"SigIgn:\t0000000000000000", "SigBlk:\t0000000000000000", "0 1 2 3"} <= set(lines)


def test_streams_are_byte_exact(warm):
    data = random.randbytes(3 << 20)
    done = call(*warm, "tee", "/dev/stderr", input=data)
    assert done.returncode == 0 and done.stdout == data and done.stderr == data


def test_a_stalled_reader_holds_up_only_its_own_stream(warm):
    script = "(head -c 3000000 /dev/zero; touch /finished) & read line; sleep 1; ls /finished >&2; wait"
    with started(*warm, "sh", "-c", script) as process:
        assert process.stdout.read(1) == b"\0"
        process.stdin.write(b"go\n")
        read_until(process.stderr.fileno(), b"No such file")
        assert len(process.communicate(timeout=TIMEOUT)[0]) == 3000000 - 1 and process.returncode == 0


@pytest.mark.parametrize(
    "command", [["yes"], ["--grace", 0.2, "sh", "-c", "trap '' PIPE; while :; do echo y; done 2>&-"]]
)
def test_a_reader_that_leaves_ends_the_run(warm, command):
    with started(*warm, *command) as process:
        assert process.stdout.readline() == b"y\n"
        process.stdout.close()
        assert process.wait(TIMEOUT) == 141


def test_a_terminal_with_resize_and_ctrl_c(warm):
    def resize(rows: int, columns: int) -> None:
        fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    master, slave = pty.openpty()
    resize(30, 100)
    before = termios.tcgetattr(slave)
    script = "trap 'stty size' WINCH; tty; stty size; read line; echo got $line; while :; do sleep 0.1; done"
    terminal = {"stdin": slave, "stdout": slave, "stderr": slave, "start_new_session": True}
    with started(
        *warm, "-t", "sh", "-c", script, **terminal, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY)
    ) as process:
        assert read_until(master, b"30 100\r\n").startswith(b"/dev/pts/")
        os.write(master, b"keys\r")
        read_until(master, b"got keys")
        resize(40, 120)
        read_until(master, b"40 120")
        os.write(master, b"\3")
        assert process.wait(TIMEOUT) == 130
    assert termios.tcgetattr(slave) == before
    os.close(master)
    os.close(slave)


def test_a_terminal_passes_on_the_end_of_a_pipe(warm):
    assert output(*warm, "-t", "wc", "-c", input=b"open line").endswith("9\r\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signals_reach_the_command_past_unread_input(warm, number):
    script = f"trap 'exit 42' {number:d}; echo ready; while :; do sleep 0.1; done"
    default = {"preexec_fn": lambda: signal.signal(number, signal.SIG_DFL)}
    with (
        open("/dev/zero") as endless,
        started(*warm, "--grace", TIMEOUT, "sh", "-c", script, stdin=endless, **default) as process,
    ):
        read_until(process.stdout.fileno(), b"ready")
        process.send_signal(number)
        assert process.wait(TIMEOUT) == 42


def test_a_command_that_outlasts_its_grace_is_killed_and_its_files_kept(warm, tmp_path):
    script = "trap '' TERM; echo partial > log; echo ready; sleep 1000"
    with started(*warm, "--grace", 3, "--copy-out", "log", "sh", "-c", script, cwd=tmp_path) as process:
        read_until(process.stdout.fileno(), b"ready")
        process.terminate()
        assert process.wait(TIMEOUT) == 143
    assert (tmp_path / "log").read_text() == "partial\n"


def test_a_killed_exec_takes_its_command_along(warm):
    with started(*warm, "sh", "-c", "echo $$; exec sleep 1000") as process:
        pid = int(read_until(process.stdout.fileno(), b"\n"))
    output(*warm, "sh", "-c", f"while [ -e /proc/{pid} ]; do sleep 0.1; done")


def survey(top: Path) -> dict[str, tuple]:
    def describe(path: Path) -> tuple:
        content = path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        return stat.filemode(path.lstat().st_mode), path.lstat().st_mtime_ns, content

    return {str(path.relative_to(top)): describe(path) for path in [top, *top.rglob("*")] if not path.is_fifo()}


def test_files_go_in_and_come_out_after_a_failure(warm, tmp_path):
    tree = tmp_path / "tree"
    (tree / "sub/empty").mkdir(0o700, parents=True)
    (tree / "sub/large").write_bytes(random.randbytes(700_000))
    (tree / os.fsdecode(b"odd \xff\nname")).touch(0o400)
    (tree / "tool").write_text("#!/bin/sh\nstat -c %U $0 tree/sub; exit 9\n")
    (tree / "tool").chmod(0o751)
    (tree / "dangling").symlink_to("/nowhere")
    (tree / "relative").symlink_to("sub/large")
    os.mkfifo(tree / "fifo")
    for number, path in enumerate([tree, *tree.rglob("*")]):
        os.utime(path, ns=(0, 10**18 + number), follow_symlinks=False)
    copies = ["--copy-in", tree, "--copy-out", "absent", "--copy-out", "tree:a/back", "--copy-out", "/etc/hostname:a/"]
    done = call(*warm, "-u", "nobody", "-w", "/copies", *copies, "tree/tool", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (9, b"nobody\nnobody\n")
    assert done.stderr == b'vmm: --copy-out: in the guest: cannot read "absent": No such file or directory\n'
    assert survey(tmp_path / "a/back") == survey(tree)
    assert (tmp_path / "a/hostname").read_text() == "warm\n"
    assert "absent" in refusal(*warm, "--copy-out", "absent", "true", cwd=tmp_path)


def test_a_full_disk_is_named(warm, tmp_path):
    (tmp_path / "file").write_bytes(bytes(1 << 20))
    output(*warm, "sh", "-c", "fallocate -l 100M /filler 2>&-; test -s /filler")
    assert "--disk-size is too small" in refusal(*warm, "--copy-in", tmp_path / "file", "true")
    output(*warm, "rm", "/filler")


def test_clones_are_fresh_and_apart(clone):
    script = """
        head -c 32 /dev/urandom | md5sum; hostname; date +%s; cat warmed; md5sum -c /big.md5; kill -0 $(cat /daemon.pid)
        hostname > /big; sync; echo written; read go; echo 3 > /proc/sys/vm/drop_caches; cat /big; hostname -i"""
    before = time.time()
    with ExitStack() as stack:
        runs = [stack.enter_context(started(*clone, "sh", "-ec", script)) for _ in range(3)]
        said = [read_until(run.stdout.fileno(), b"written\n").decode().splitlines() for run in runs]
        after = time.time()
        assert len({lines[0] for lines in said}) == len({lines[1] for lines in said}) == 3
        for run, (_, hostname, now, *rest) in zip(runs, said, strict=True):
            assert before - 1 <= int(now) <= after and rest == ["warm", "/big: OK", "written"]
            assert run.communicate(b"\n", TIMEOUT) == (f"{hostname}\n127.0.1.1\n".encode(), b"")


def test_a_template_from_a_template_and_a_failed_warm_up(clone, tmp_path):
    make = ["template", *clone[1:], tmp_path / "next", "--", "sh", "-c"]
    assert call(*make, "exit 4").returncode == 4 and not (tmp_path / "next").exists()
    output(*make, "echo again >> warmed")
    assert output("run", "--template", tmp_path / "next", "cat", "warmed") == "warm\nagain\n"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo c > /proc/sysrq-trigger", "vmm: console: "),
        ("reboot -f", "vmm: the guest rebooted"),
        ("poweroff -f", "vmm: the guest powered off"),
        ("kill -9 $PPID", "vmm: the agent in the guest has died"),
    ],
)
def test_a_guest_that_dies_never_gives_0(clone, script, message):
    said = refusal(*clone, "sh", "-c", script)
    assert message in said and ("sysrq" not in script or "Kernel panic" in said)


def test_the_timeout_ends_a_guest_whose_agent_hangs(clone):
    assert call(*clone, "--timeout", 3, "--grace", 0.1, "sh", "-c", "kill -STOP $PPID").returncode == 124


def test_running_out_of_memory_ends_only_the_command(clone):
    # A cgroup's limit, since filling all of the guest's memory would take long.
    limit = "cd /sys/fs/cgroup; echo +memory > cgroup.subtree_control; mkdir c; echo 4M > c/memory.max; cd c"
    script = f"{limit}; echo $PPID > cgroup.procs; echo $$ > cgroup.procs; exec dd if=/dev/zero of=/dev/null bs=8M"
    assert call(*clone, "sh", "-ec", script).returncode == 137


def test_nothing_is_left_after_kill_9(clone, tmp_path):
    with started(*clone, "sh", "-c", "echo ready; sleep 1000", cwd=tmp_path, env={"TMPDIR": tmp_path}) as process:
        read_until(process.stdout.fileno(), b"ready")
        assert any(name.startswith(str(tmp_path)) for name in open_files(process.pid).values())
        assert {status(tid)["Seccomp"][0] for tid in threads(process.pid)} == {"2"}
        assert Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text() == ""
    assert list(tmp_path.iterdir()) == []


def test_detached_vms_are_listed_and_stopped(clone, warm):
    output(*clone, "-d", "--name", "other", "-e", "A=1", "-w", "/tmp", "sh", "-c", "echo $$ > pid; exec sleep 1000")
    assert "already running" in refusal(*clone, "-d", "--name", "other")
    assert call(*clone, "-d", "--name", "failed", "absent").returncode == 127
    header, other, _ = (line.split() for line in output("ps").splitlines())
    assert (header[0], other[0], other[2:4]) == ("NAME", "other", ["1", "128M"])
    with started("exec", "other", "sh", "-c", "echo $A $PWD; sleep 1000") as process:
        assert read_until(process.stdout.fileno(), b"\n") == b"1 /tmp\n"
        assert output("exec", "other", "sh", "-c", "cat /proc/$(cat pid)/comm") == "sleep\n"
        output("stop", "other")
        assert process.wait(TIMEOUT) == 125
    assert output("ps", "-q") == "warm\n"
    wait_until(lambda: not Path(f"/proc/{other[1]}/exe").exists(), "the keeper to end")
