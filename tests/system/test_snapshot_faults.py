"""A kill, a full disk or a second writer at each system call of a snapshot and of a merge. strace injects them."""

import contextlib
import itertools
import os
import re
import shutil
import signal
import subprocess
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import TIMEOUT, VMM, Vmm, drive, sh, wait_until
from snapshots import (
    MIB,
    assert_same_memory,
    create_request,
    fault_handler,
    image,
    load_request,
    mark_id,
    obey,
    pages_config,
)

pytestmark = pytest.mark.kvm

# A call that is to fail is replaced by getpid, which the seccomp filter allows.
FAULTS = {"kill": "signal=SIGKILL", "term": "signal=SIGTERM", "full": "error=ENOSPC:syscall=getpid"}
# The calls that change a file or its name, or may report that an earlier one failed. A kill before any other call
# leaves what a kill before the next of these does. With VMM_EVERY_CALL set, every call on a file is tried.
CALLS = "openat,linkat,rename,unlink,ftruncate,fallocate,pwrite64,fsync,fdatasync,fchmod,flock"
EVERY_CALL = os.environ.get("VMM_EVERY_CALL")
if EVERY_CALL:
    CALLS += ",readlink,statx,newfstatat,fstat,fcntl,lseek,pread64,ioctl,close,rt_sigprocmask"
# As in a jail on a kernel before 6.10, where drafts have their names from the start.
NO_LINKING = ["-e", "inject=linkat:error=ENOENT:syscall=getpid"]


def steps(trace: Path) -> list[tuple[str, int]]:
    """Each call, as its name and number. Of the many that write pages, only the first and last three by default."""
    names = re.findall(r"^(\w+)\(", trace.read_text(), re.MULTILINE)
    return [
        (name, number)
        for name, count in Counter(names).items()
        for number in range(1, count + 1)
        if EVERY_CALL or name not in ("pwrite64", "fallocate") or min(number - 1, count - number) < 3
    ]


@contextlib.contextmanager
def traced(vm: Vmm, *options: str) -> Iterator[Path]:
    """Traces the main thread from now on."""
    log = vm.dir / "trace"
    command = ["strace", "-o", log, "-e", f"trace={CALLS}", *options, "-p", str(vm.pid)]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as strace:
        try:
            assert b"attached" in strace.stderr.readline()
            yield log
        finally:
            strace.terminate()


def create(vm: Vmm, folder: Path, kind: str = "Full") -> int | None:
    """The reply's status, or None if the VMM died first."""
    try:
        return vm.api.call("PUT", "/snapshot/create", create_request(folder / "state", folder / "memory", kind))[0]
    except (AssertionError, ConnectionError):
        return None


@pytest.fixture(scope="module")
def saved(tmp_path_factory) -> Path:
    """The old snapshot: page sets 1 and 2, and 1 on an ephemeral drive."""
    folder = tmp_path_factory.mktemp("saved")
    with Vmm(pages_config(drives=[drive(image(tmp_path_factory.mktemp("image") / "disk"), ephemeral=True)])) as vm:
        obey(vm, "w1 w2 p1")
        vm.api.snapshot(folder / "state", folder / "memory")
    return folder


def reset(saved: Path, folder: Path) -> None:
    shutil.rmtree(folder)
    sh("cp", "-r", saved, folder)


@contextlib.contextmanager
def writer(saved: Path, **options) -> Iterator[Vmm]:
    """A paused VM that has moved on from the old snapshot, in its memory and in its state."""
    with Vmm(**options) as vm:
        vm.api.restore(saved / "state", saved / "memory", track_dirty_pages=True)
        obey(vm, "z1 w3 p2")
        vm.api.pause()
        yield vm


def found(saved: Path, folder: Path, **more) -> str:
    """Which snapshot the paths hold, by what its guest sees."""
    is_old = mark_id(folder / "memory") == mark_id(saved / "memory")
    with Vmm() as vm:
        vm.api.restore(folder / "state", folder / "memory", **more)
        obey(vm, "h1 h2 e3 g1" if is_old else "e1 h2 h3 g2")
    return "old" if is_old else "new"


def is_tidy(folder: Path) -> bool:
    return sorted(os.listdir(folder)) == ["memory", "state"]


SOME_WAYS = [("Full", "kill", True), ("Diff", "full", True), ("Full", "term", False), ("Diff", "kill", False)]
ALL_WAYS = list(itertools.product(["Full", "Diff"], FAULTS, [True, False]))


@pytest.mark.parametrize(("kind", "fault", "nameless"), ALL_WAYS if EVERY_CALL else SOME_WAYS)
def test_a_fault_at_each_call_of_a_create_leaves_the_old_snapshot_or_the_new(saved, tmp_path, kind, fault, nameless):
    always = [] if nameless else NO_LINKING
    reset(saved, tmp_path)
    with writer(saved) as vm:
        with traced(vm, *always) as log:
            assert create(vm, tmp_path, kind) == 204
        calls = [step for step in steps(log) if nameless or step[0] != "linkat"]

    outcomes = Counter()
    for name, number in calls:
        print("at", name, number)
        reset(saved, tmp_path)
        with writer(saved) as vm, traced(vm, *always, "-e", f"inject={name}:{FAULTS[fault]}:when={number}"):
            status = create(vm, tmp_path, kind)
            if fault == "full":
                assert status in (204, 400), vm.report()
            else:
                assert vm.wait() == (-signal.SIGKILL if fault == "kill" else -signal.SIGTERM)
        untidy = not is_tidy(tmp_path)
        outcome = found(saved, tmp_path)
        assert outcome == "new" or status != 204
        assert not untidy or fault == "kill" or (status == 400 and outcome == "new")
        assert is_tidy(tmp_path)
        outcomes[outcome, status] += 1
    print(outcomes)
    assert {outcome for outcome, _ in outcomes} == {"old", "new"} and len(calls) > 20


def kill_at(saved: Path, folder: Path, call: str, number: int) -> None:
    with writer(saved) as vm, traced(vm, "-e", f"inject={call}:signal=SIGKILL:when={number}"):
        assert create(vm, folder) is None


def test_a_kill_while_the_files_are_written_leaves_nothing(saved, tmp_path):
    reset(saved, tmp_path)
    kill_at(saved, tmp_path, "fsync", 2)
    assert is_tidy(tmp_path)


def test_the_next_writer_completes_an_interrupted_snapshot_before_its_own(saved, tmp_path):
    reset(saved, tmp_path)
    kill_at(saved, tmp_path, "rename", 2)
    interrupted = mark_id(tmp_path / "memory")
    assert ".state.vmm-new" in os.listdir(tmp_path)
    kill_at(saved, tmp_path, "rename", 2)  # the first was that of the state which it found
    assert found(saved, tmp_path) == "new" and mark_id(tmp_path / "memory") == interrupted

    kill_at(saved, tmp_path, "rename", 1)
    with writer(saved) as vm:
        assert create(vm, tmp_path) == 204
    assert is_tidy(tmp_path)


@pytest.mark.parametrize(("rename", "outcome"), [(1, "old"), (2, "new")])
def test_a_fault_handler_gets_the_state_that_goes_with_its_memory(saved, tmp_path, tmp_path_factory, rename, outcome):
    reset(saved, tmp_path)
    kill_at(saved, tmp_path, "rename", rename)
    socket = tmp_path_factory.mktemp("uffd") / "s"
    with fault_handler(socket, tmp_path / "memory"):
        assert found(saved, tmp_path, mem_backend={"backend_type": "Uffd", "backend_path": socket}) == outcome


@pytest.mark.parametrize("rename", [1, 2])
def test_a_second_writer_and_a_reader_meet_a_writer_that_is_held_up(saved, tmp_path, rename):
    """The first writer is stopped at its last call before each rename."""
    reset(saved, tmp_path)
    with writer(saved) as first, writer(saved) as second:
        request = create_request(tmp_path / "state", tmp_path / "memory")
        with traced(first, "-e", f"inject=fsync:signal=SIGSTOP:when={rename + 2}") as log:
            first.api.send("PUT", "/snapshot/create", request)
            wait_until(lambda: "stopped by SIGSTOP" in log.read_text(), "the first writer to stop")
        assert found(saved, tmp_path) == ("old" if rename == 1 else "new")
        assert ".state.vmm-new" in os.listdir(tmp_path)

        with traced(second) as log:
            second.api.send("PUT", "/snapshot/create", request)
            wait_until(lambda: "EAGAIN" in log.read_text(), "the second writer to wait")
        first.process.send_signal(signal.SIGCONT)
        assert first.api.receive()[0] == second.api.receive()[0] == 204
        assert is_tidy(tmp_path) and found(saved, tmp_path) == "new"


def test_loads_succeed_while_the_snapshot_is_replaced_again_and_again(saved, tmp_path):
    reset(saved, tmp_path)
    done, statuses = threading.Event(), set()

    def keep_writing() -> None:
        with writer(saved) as vm:
            while not done.is_set():
                statuses.add(create(vm, tmp_path))

    writers = [threading.Thread(target=keep_writing) for _ in range(2)]
    for thread in writers:
        thread.start()
    try:
        wait_until(lambda: statuses, "a snapshot")
        for _ in range(20):
            with Vmm() as vm:
                vm.api.put("/snapshot/load", load_request(tmp_path / "state", tmp_path / "memory"))
    finally:
        done.set()
        for thread in writers:
            thread.join()
    assert statuses == {204} and is_tidy(tmp_path)


@pytest.mark.parametrize("nameless", [True, False])
def test_a_snapshot_past_the_limit_on_file_sizes_ends_the_vmm_and_leaves_nothing(spawn, tmp_path, nameless):
    vm = spawn(pages_config(), prefix=["prlimit", f"--fsize={MIB}"])
    vm.api.pause()
    with traced(vm, *([] if nameless else NO_LINKING)):
        assert create(vm, tmp_path) is None
        assert vm.wait() == 151
    assert not os.listdir(tmp_path) and not vm.api.path.exists()


def test_links_long_names_and_owners_are_kept(saved, tmp_path):
    state, memory = (tmp_path / ("x" * 254 + letter) for letter in "sm")
    (tmp_path / "state").symlink_to(state.name)
    (tmp_path / "memory").symlink_to(memory)
    with writer(saved) as vm:
        assert create(vm, tmp_path) == 204
        os.chown(memory, 1234, 5678)
        memory.chmod(0o640)
        assert create(vm, tmp_path) == 204
    status = memory.stat()
    assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (1234, 5678, 0o640)
    assert (tmp_path / "state").is_symlink() and state.exists() and found(saved, tmp_path) == "new"


@pytest.fixture(scope="module")
def diffs(saved, tmp_path_factory) -> Path:
    """The diffs first and second over the old snapshot, and the full memory that they add up to."""
    folder = tmp_path_factory.mktemp("diffs")
    with writer(saved) as vm:
        vm.api.snapshot(folder / "state", folder / "first", snapshot_type="Diff")
        vm.api.resume()
        obey(vm, "w4")
        vm.api.snapshot(folder / "state", folder / "second", snapshot_type="Diff")
        vm.api.snapshot(folder / "state", folder / "full")
    return folder


def traced_merge(base: Path, diffs: Path, *options: str) -> int:
    command = ["strace", "-o", diffs / "trace", "-e", f"trace={CALLS}", *options, VMM, "snapshot", "merge"]
    done = subprocess.run([*command, base, diffs / "first", diffs / "second"], check=False, timeout=TIMEOUT)
    return done.returncode


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_at_each_call_of_a_merge_leaves_the_old_memory_or_the_new(saved, diffs, tmp_path, fault):
    base, outcomes = tmp_path / "memory", Counter()
    reset(saved, tmp_path)
    assert traced_merge(base, diffs) == 0
    for name, number in steps(diffs / "trace"):
        print("at", name, number)
        reset(saved, tmp_path)
        status = traced_merge(base, diffs, "-e", f"inject={name}:{FAULTS[fault]}:when={number}")
        is_old = mark_id(base) == mark_id(saved / "memory")
        assert_same_memory(base, saved / "memory" if is_old else diffs / "full")
        assert status != 0 or not is_old
        if not is_tidy(tmp_path):
            assert fault == "kill" and is_old and traced_merge(base, diffs) == 0 and is_tidy(tmp_path)
        outcomes[is_old] += 1
    print(outcomes)
    assert outcomes[True] > 10 and outcomes[False]


@pytest.mark.emulated
def test_an_interrupted_merge_in_place_does_not_load_and_can_be_repeated(saved, diffs, spawn, tmp_path):
    reset(saved, tmp_path)
    base = tmp_path / "memory"
    sh("mount", "--bind", base, base)
    try:
        assert traced_merge(base, diffs, "-e", "inject=pwrite64:signal=SIGKILL:when=20") != 0
        for state in saved / "state", diffs / "state":
            assert "unfinished" in spawn().api.refused("PUT", "/snapshot/load", load_request(state, base))
        assert traced_merge(base, diffs) == 0
        assert_same_memory(base, diffs / "full")
    finally:
        sh("umount", "--lazy", base)
