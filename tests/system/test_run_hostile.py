"""The host's side against an agent that lies. The test plays a detached VM for `vmm exec`, so it needs no KVM."""

import contextlib
import os
import signal
import socket
import stat
import struct
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from harness import TIMEOUT, wait_until
from harness.run import private_names, read_until, refusal, started

# As in src/agent/protocol.h.
HELLO, FAILURE, START, DATA, CREDIT, EXIT, COPY_OUT = 1, 2, 9, 10, 11, 16, 17
DIRECTORY, FILE, LINK, CONTENTS, HOLE, STARTED, TERMINATE = 19, 20, 21, 22, 24, 27, 28
FEATURES = 15


def frame(kind: int, value: int = 0, payload: bytes = b"") -> bytes:
    return struct.pack("<HHI", kind, value, len(payload)) + payload


END = frame(23)


def entry(kind: int, name: bytes, mode: int, rest: bytes = b"") -> bytes:
    return frame(kind, mode, struct.pack("<qQ", 1_000_000_000, 5) + name + b"\0" + rest)


def file(name: bytes, data: bytes = b"guest", mode: int = 0o644) -> bytes:
    return entry(FILE, name, mode) + frame(CONTENTS, 0, data) + END


def link(name: bytes, target: Path) -> bytes:
    return entry(LINK, name, 0o777, bytes(target) + b"\0")


def folder(name: bytes, *children: bytes, mode: int = 0o755) -> bytes:
    return entry(DIRECTORY, name, mode) + b"".join(children) + END


class Agent:
    def __init__(self, process: subprocess.Popen, connection: socket.socket) -> None:
        self.process, self.connection = process, connection
        self.stream = connection.makefile("rb")

    def send(self, data: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # the host may have heard enough
            self.connection.sendall(data)

    def frames(self) -> Iterator[tuple[int, int, bytes]]:
        while True:
            kind, value, length = struct.unpack("<HHI", self.stream.read(8))
            yield kind, value, self.stream.read(length)

    def await_frame(self, wanted: int) -> int:
        return next(value for kind, value, _ in self.frames() if kind == wanted)

    def finish(self) -> tuple[int, str]:
        return self.process.wait(TIMEOUT), self.process.stderr.read().decode()


@pytest.fixture
def agent(tmp_path: Path) -> Iterator[Callable[..., Agent]]:
    """Starts `vmm exec OPTIONS` in tmp_path/work, and leads it up to the command's start."""
    (tmp_path / "work").mkdir()

    def connect(*options: object, version: int = 1, **popen) -> Agent:
        process = stack.enter_context(started("exec", *options, "fake", "--", "true", cwd=tmp_path / "work", **popen))
        ours, theirs = socket.socketpair()
        stack.enter_context(ours).settimeout(TIMEOUT)
        with listener.accept()[0] as client, theirs:
            client.recv(1)
            socket.send_fds(client, [bytes(24)], [theirs.fileno()])
        fake = Agent(process, ours)
        stack.enter_context(fake.stream)
        fake.send(frame(HELLO, version, struct.pack("<Q", FEATURES)))
        return fake

    with private_names() as sockets, socket.socket(socket.AF_UNIX) as listener, contextlib.ExitStack() as stack:
        listener.bind(str(sockets / "fake"))
        listener.listen()
        listener.settimeout(TIMEOUT)
        yield connect
        (sockets / "fake").unlink()  # or the test's own process would be stopped as its VM


@pytest.fixture
def outside(tmp_path: Path) -> Iterator[Path]:
    """A folder beside the destination, which no test may change."""

    def survey() -> list:
        return sorted((path.name, path.lstat().st_mode, path.lstat().st_mtime_ns) for path in [place, *place.iterdir()])

    place = tmp_path / "outside"
    place.mkdir()
    (place / "victim").write_text("host")
    before = survey()
    yield place
    assert survey() == before and (place / "victim").read_text() == "host"
    assert sorted(os.listdir(tmp_path)) == ["outside", "work"]


def copy_out(agent: Callable[..., Agent], trees: bytes, *options: object) -> tuple[int, str]:
    fake = agent("--copy-out", "out", *options)
    fake.await_frame(START)
    fake.send(frame(EXIT))
    fake.await_frame(COPY_OUT)
    fake.send(trees)
    fake.connection.shutdown(socket.SHUT_WR)
    return fake.finish()


@pytest.mark.parametrize("name", [b"..", b".", b"", b"../../outside/new", b"/new", b"a/b", b"a\0b", b"n" * 256])
def test_a_name_is_never_a_path(agent, outside, name):
    for tree in file(name), folder(name, file(b"victim")), link(name, outside):
        assert copy_out(agent, folder(b"top", tree)) == (125, "vmm: the guest has broken the agent's protocol\n")
        assert os.listdir(outside.parent / "work/out") == []


def test_nothing_is_written_through_a_link_that_the_guest_made(agent, outside):
    tree = folder(
        b"top",
        link(b"a", outside),
        folder(b"a", file(b"victim"), mode=0o777),
        link(b"b", outside / "victim"),
        file(b"b", mode=0o777),
        link(b"c", outside / "victim"),
    )
    assert copy_out(agent, tree) == (0, "")
    out = outside.parent / "work/out"
    assert (out / "a/victim").read_text() == (out / "b").read_text() == "guest"
    assert (out / "c").readlink() == outside / "victim"


def test_nothing_that_was_there_is_written_through(agent, outside):
    out = outside.parent / "work/out"
    out.mkdir(0o750)
    (out / "soft").symlink_to(outside)
    (out / "hard").hardlink_to(outside / "victim")
    os.mkfifo(out / "fifo")
    (out / "kept").write_text("host")
    tree = folder(b"top", folder(b"soft", file(b"victim")), file(b"hard"), file(b"fifo"), mode=0o777)
    assert copy_out(agent, tree) == (0, "")
    assert [(out / name).read_text() for name in ("soft/victim", "hard", "fifo", "kept")] == 3 * ["guest"] + ["host"]
    assert stat.S_IMODE(out.stat().st_mode) == 0o750


def test_one_copy_cannot_redirect_the_next_or_a_later_run(agent, outside):
    (outside.parent / "work/out").mkdir()
    tree = folder(b"top", link(b"deep", outside), link(b"planted", outside))
    status, message = copy_out(agent, tree, "--copy-out", "out/deep/victim", "--timeout", 3, "--grace", 0)
    assert status != 0 and 'cannot write "out/deep": Is a directory' in message
    assert (outside.parent / "work/out/planted").is_symlink()
    for path in "out/planted", "out/planted/", "out/planted/victim", outside.parent / "work/out/planted/victim":
        for option in f"--copy-in={path}", f"--copy-out=x:{path}":
            assert "symbolic link" in refusal("exec", option, "fake", cwd=outside.parent / "work")


def test_modes_lose_all_but_their_permissions(agent, outside):
    tree = folder(b"top", file(b"suid", mode=0o6755), file(b"device", mode=stat.S_IFCHR | 0o666), mode=0o3755)
    assert copy_out(agent, tree) == (0, "")
    modes = [stat.filemode((outside.parent / "work/out" / name).lstat().st_mode) for name in ("", "suid", "device")]
    assert modes == ["drwxr-xr-x", "-rwxr-xr-x", "-rw-rw-r--"]


def test_a_mirror_deletes_nothing_through_a_link(agent, outside):
    out = outside.parent / "work/out"
    (out / "real").mkdir(parents=True)
    for path in out / "soft", out / "other", out / "real/soft":
        path.symlink_to(outside)
    assert copy_out(agent, folder(b"top", folder(b"soft")), "--mirror") == (0, "")
    assert [path.name for path in out.rglob("*")] == ["soft"]


def test_what_is_excluded_is_not_written_whatever_the_guest_sends(agent, outside):
    hooks = outside.parent / "work/out/.git/hooks"
    hooks.mkdir(parents=True)
    tree = folder(b"top", folder(b".git", folder(b"hooks", file(b"pre-commit"))), file(b".git"), file(b"wanted"))
    assert copy_out(agent, tree, "--exclude", ".git", "--mirror") == (0, "")
    assert os.listdir(hooks) == [] and (hooks.parents[1] / "wanted").exists()


def test_a_tree_that_breaks_off_deletes_nothing(agent, outside):
    (outside.parent / "work/out").mkdir()
    (outside.parent / "work/out/kept").touch()
    assert copy_out(agent, folder(b"top", file(b"new")).removesuffix(END), "--mirror")[0] == 125
    assert sorted(os.listdir(outside.parent / "work/out")) == ["kept", "new"]


def test_landlock_refuses_a_directory_that_was_not_named(agent, outside):
    work = outside.parent / "work"
    (work / "out").mkdir()
    (work / "other").mkdir()
    fake = agent("--copy-out", "out", "--copy-out", "new")
    fake.await_frame(START)
    # As if a mistake had let the guest choose the path: each name now leads to a directory that nobody named.
    (work / "out").rename(work / "named")
    (work / "other").rename(work / "out")
    fake.send(frame(EXIT))
    fake.await_frame(COPY_OUT)
    fake.send(folder(b"top", file(b"planted")))
    assert (
        read_until(fake.process.stderr.fileno(), b"\n") == b'vmm: --copy-out: cannot write "out": Permission denied\n'
    )
    assert os.listdir(work / "out") == []


def test_a_new_destination_gives_no_right_to_its_siblings(agent, outside):
    work = outside.parent / "work"
    (work / "sibling").mkdir()
    fake = agent("--copy-out", "out")
    fake.await_frame(START)
    (work / "sibling").rename(work / "out")
    fake.send(frame(EXIT))
    fake.await_frame(COPY_OUT)
    fake.send(folder(b"top", file(b"planted")))
    assert fake.finish() == (125, 'vmm: --copy-out: cannot write "out": Permission denied\n')
    assert [path.name for path in work.rglob("*")] == ["out"]


def test_nothing_half_written_is_left_after_kill_9(agent, outside):
    work = outside.parent / "work"
    fake = agent("--copy-out", "out")
    fake.await_frame(START)
    fake.send(frame(EXIT))
    fake.await_frame(COPY_OUT)
    fake.send(file(b"top").removesuffix(END))
    wait_until(lambda: list(work.glob(".vmm-*/.vmm-*")), "the copy to begin")
    fake.process.kill()
    wait_until(lambda: not os.listdir(work), "the stage to go")


def test_files_that_change_during_a_copy_do_not_end_it(agent, outside):
    tree = outside.parent / "work/tree"
    tree.mkdir()
    for name in "abcde":
        (tree / name).write_bytes(bytes(4 << 20))
    _, vanishes, becomes_link, becomes_fifo, stays = os.listdir(tree)
    # The sender has now listed the directory, and is held up in its first file. The agent sends with the same code.
    fake = agent("--copy-in", "tree")
    fake.await_frame(FILE)
    for name in vanishes, becomes_link, becomes_fifo:
        (tree / name).unlink()
    (tree / becomes_link).symlink_to("elsewhere")
    os.mkfifo(tree / becomes_fifo)
    names = []
    for kind, _, payload in fake.frames():
        names += [payload[16:].split(b"\0")[0].decode()] if kind in (FILE, LINK) else []
        if kind == START:
            break
    assert names == [becomes_link, stays]


def test_signals_for_the_command_leave_a_copy_alone(agent, outside):
    fake = agent("--copy-out", "out")
    fake.await_frame(START)
    fake.send(frame(EXIT))
    fake.await_frame(COPY_OUT)
    for number in signal.SIGUSR1, signal.SIGUSR2:
        fake.process.send_signal(number)
    status = Path(f"/proc/{fake.process.pid}/status")
    wait_until(lambda: "ShdPnd:\t0000000000000000" in status.read_text(), "the signals to be taken")
    fake.send(file(b"top"))
    assert fake.finish() == (0, "") and (outside.parent / "work/out").read_text() == "guest"


@pytest.mark.parametrize(
    "flood",
    [
        entry(FILE, b"big", 0o644) + 17 * frame(CONTENTS, 0, bytes(65536)) + END,
        b"".join(folder(b"%d" % number) for number in range(300)),
        entry(FILE, b"big", 0o644) + 300 * (frame(HOLE, 0, struct.pack("<Q", 8191)) + frame(CONTENTS, 0, b"x")) + END,
    ],
    ids=["bytes", "entries", "holes"],
)
def test_the_limit_holds(agent, outside, flood):
    status, message = copy_out(agent, folder(b"top", flood), "--copy-out-limit", "1M")
    assert status == 125 and "raise --copy-out-limit" in message
    assert sum(max(path.stat().st_size, 4096) for path in (outside.parent / "work").rglob("*")) <= 1 << 20


def test_the_destination_itself_never_becomes_a_link(agent, outside):
    assert copy_out(agent, link(b"top", outside / "victim"))[0] == 125
    assert os.listdir(outside.parent / "work") == []


@pytest.mark.parametrize(("depth", "status"), [(128, 0), (129, 125)])
def test_depth_is_limited(agent, depth, status):
    assert copy_out(agent, depth * entry(DIRECTORY, b"d", 0o755) + depth * END)[0] == status


def test_a_file_that_breaks_off_leaves_the_old_one(agent, outside):
    (outside.parent / "work/out").write_text("host")
    assert copy_out(agent, file(b"top").removesuffix(END))[0] == 125
    assert [path.read_text() for path in (outside.parent / "work").iterdir()] == ["host"]


@pytest.mark.parametrize(
    "lie",
    [
        b"",
        frame(EXIT)[:-1],
        frame(EXIT, 256),
        frame(FAILURE, 0, b"all is well\0"),
        frame(FAILURE, 125, b"no end"),
        frame(DATA, 0, b"to stdin"),
        frame(DATA, 3, b"to another descriptor"),
        frame(CREDIT, 0, struct.pack("<I", 1)),
        struct.pack("<HHI", DATA, 1, 0xFFFFFFFF),
        frame(99),
        frame(STARTED) + frame(STARTED),
        file(b"unasked"),
    ],
)
def test_nonsense_is_a_failure(agent, lie):
    fake = agent()
    fake.await_frame(START)
    fake.send(lie + (frame(EXIT) if len(lie) >= 8 else b""))
    fake.connection.shutdown(socket.SHUT_WR)
    status, message = fake.finish()
    assert status == 125 and message.startswith("vmm: the ")
    assert fake.process.stdout.read() == b""


def test_output_beyond_the_window_is_refused(agent):
    fake = agent()
    fake.await_frame(START)
    fake.send(100 * frame(DATA, 1, bytes(65536)))
    assert fake.finish() == (125, "vmm: the guest has broken the agent's protocol\n")


def test_another_version_is_named(agent):
    status, message = agent(version=2).finish()
    assert status == 125 and "another release" in message


def test_the_guests_messages_cannot_drive_the_terminal(agent):
    fake = agent()
    fake.await_frame(START)
    fake.send(frame(FAILURE, 126, b"a\x1b[2Jb\nc\0"))
    assert fake.finish() == (126, "vmm: a?[2Jb?c\n")


def test_the_timeout_needs_neither_the_guest_nor_a_reader(agent):
    fake = agent("--timeout", 3, "--grace", 0.1)
    fake.await_frame(START)
    fake.send(3 * frame(DATA, 1, bytes(65536)))
    assert fake.finish() == (124, "")


def test_the_timeout_covers_copying_out(agent):
    fake = agent("--timeout", 3, "--grace", 0.1, "--copy-out", "out")
    fake.await_frame(START)
    fake.send(frame(EXIT))
    status, message = fake.finish()
    assert status == 124 and "the grace period ended first" in message


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_is_passed_on_and_then_enforced(agent, number):
    fake = agent("--grace", 0.5, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))
    fake.await_frame(START)
    fake.process.send_signal(number)
    assert fake.await_frame(TERMINATE) == number
    assert fake.finish() == (128 + number, "")


def test_output_that_cannot_be_written_is_a_failure(agent):
    with open("/dev/full", "wb") as full:
        fake = agent(stdout=full)
    fake.await_frame(START)
    fake.send(frame(DATA, 1, b"precious") + frame(EXIT))
    assert fake.finish() == (125, "vmm: cannot write the command's output: No space left on device\n")


def test_an_io_error_on_a_file_is_no_reader_that_left(agent):
    with open("/proc/self/mem", "r+b", buffering=0) as unmapped:
        fake = agent(stdout=unmapped)
    fake.await_frame(START)
    fake.send(frame(DATA, 1, b"precious") + frame(EXIT))
    assert fake.finish() == (125, "vmm: cannot write the command's output: Input/output error\n")
