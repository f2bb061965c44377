"""Cgroups of both versions, and pools of them. These tests change the host's hierarchies, so it is the emulated one."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import TIMEOUT, VMM, drive, mounted, sh, small_config, small_guest, wait_until
from harness.disk import pattern
from jails import Jailed, jail_base, jail_flags, refused

pytestmark = pytest.mark.emulated

UNIFIED = Path("/sys/fs/cgroup")
V1 = ("cpu", "net_cls")


def children(top: Path) -> list[Path]:
    """Every cgroup below top, the deepest first."""
    return [Path(folder) for folder, _, _ in os.walk(top, topdown=False)][:-1]


def remove_children(top: Path) -> None:
    for cgroup in children(top):
        wait_until(lambda cgroup=cgroup: not (cgroup / "cgroup.procs").read_text(), f"{cgroup} to empty")
        cgroup.rmdir()


def cpu_can_move() -> bool:
    """The kernel moves a controller to another hierarchy only when it has let go of all cgroups but the top one."""
    return bool(re.search(r"(?m)^cpu\t\d+\t1\t", Path("/proc/cgroups").read_text()))


@pytest.fixture(scope="module")
def host() -> Iterator[dict[str, Path]]:
    """A host that mixes versions: `cpu` and `net_cls` each have a hierarchy of version 1, and the rest are on 2."""
    remove_children(UNIFIED)  # container engines leave theirs
    with jail_base() as base, contextlib.ExitStack() as stack:
        tops = {name: stack.enter_context(mounted(base / name, "-t", "cgroup", "-o", name, name)) for name in V1}
        yield tops | {"base": base}
        wait_until(cpu_can_move, "the kernel to free the removed cgroups")
    wait_until(lambda: "cpu" in (UNIFIED / "cgroup.controllers").read_text().split(), "cpu to return to version 2")


@pytest.fixture
def base(host) -> Iterator[Path]:
    yield host["base"]
    for top in (UNIFIED, *(host[name] for name in V1)):
        remove_children(top)


def cgroups(pid: int) -> dict[str, str]:
    """The process's cgroup by controller, or by "" for version 2, where it is not at the top."""
    lines = [line.split(":") for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines()]
    return {controller: path for _, controller, path in lines if path != "/"}


def settings(*lines: str) -> list[str]:
    return [word for line in lines for word in ("--cgroup", line)]


def test_version_2_is_detected_and_a_key_may_have_two_dots(base):
    with Jailed(base, *settings("memory.swap.max=0", "pids.max=50", "cgroup.max.depth=3", "cpuset.cpus=0")) as vm:
        assert cgroups(vm.pid) == {"": "/vmm/one"}
        found = [
            (UNIFIED / "vmm/one" / name).read_text() for name in ("memory.swap.max", "pids.max", "cgroup.max.depth")
        ]
        assert found == ["0\n", "50\n", "3\n"]


@pytest.mark.parametrize("flags", [[], ["--daemonize"]], ids=str)
def test_each_setting_goes_to_the_hierarchy_with_its_controller(base, flags):
    lines = settings("cpu.shares=77", "net_cls.classid=5", "pids.max=50")
    with Jailed(base, *lines, "--parent-cgroup", "all/mine", *flags) as vm:
        assert cgroups(vm.pid) == dict.fromkeys(("", "cpu", "net_cls"), "/all/mine/one")
        assert (base / "cpu/all/mine/one/cpu.shares").read_text() == "77\n"
        assert (base / "net_cls/all/mine/one/net_cls.classid").read_text() == "5\n"


def test_a_version_that_is_named_is_kept_to(base):
    with Jailed(base, *settings("cpu.shares=77"), "--cgroup-version", 1) as vm:
        assert cgroups(vm.pid) == {"cpu": "/vmm/one"}
    assert "in this version" in refused(*jail_flags(base), *settings("pids.max=9"), "--cgroup-version", 1)
    assert "in this version" in refused(*jail_flags(base), *settings("cpu.shares=9"), "--cgroup-version", 2)


def test_a_child_is_born_in_its_cgroup(base):
    trace = ["strace", "--follow-forks", "-o", base / "trace"]
    sh(*trace, VMM, "jail", *jail_flags(base), *settings("pids.max=50"), "--new-pid-ns", "--", "--version")
    calls = (base / "trace").read_text()
    assert "CLONE_INTO_CGROUP" in calls and "cgroup.procs" not in calls


def test_a_parent_alone_is_joined(base):
    (UNIFIED / "ready").mkdir()
    (base / "cpu/ready").mkdir()
    with Jailed(base, "--parent-cgroup", "ready") as vm:
        assert cgroups(vm.pid) == {"": "/ready", "cpu": "/ready"}
        message = refused(*jail_flags(base, "two"), "--parent-cgroup", "ready", *settings("memory.max=1G"))
        assert "holds processes" in message
    with Jailed(base, "--parent-cgroup", "absent") as vm:
        assert cgroups(vm.pid) == {} and 'no cgroup "absent"' in vm.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (settings("pids.max=many"), 'cannot write "many" to pids.max'),
        (settings("pids.least=1"), 'no file "pids.least"'),
        (["--exec-file", "/etc/passwd"], "Exec format error"),
        (["--exec-file", "/etc/passwd", "--daemonize"], "Exec format error"),
    ],
)
def test_a_failed_start_leaves_no_cgroup(base, flags, message):
    lines = settings("cpu.shares=77", "memory.max=1G")
    assert message in refused(*jail_flags(base / "failed"), "--parent-cgroup", "a/b", *lines, *flags)
    assert children(UNIFIED) == children(base / "cpu") == [] and not (base / "failed").exists()


def configure(vm: Jailed, args: str) -> None:
    vm.api.put("/boot-source", {"kernel_image_path": vm.give("kernel", small_guest("probe")), "boot_args": args})


def test_a_limit_on_threads_bites(base):
    with Jailed(base, *settings("pids.max=1")) as vm:
        configure(vm, "mode=idle")
        assert "pids.max" in vm.api.refused("PUT", "/actions", {"action_type": "InstanceStart"})
        (UNIFIED / "vmm/one/pids.max").write_text("20")
        vm.api.action("InstanceStart")
        vm.expect("UP")


@pytest.mark.parametrize("read_only", [False, True], ids=["writable", "read-only"])
def test_under_any_limit_on_threads_the_guest_reads_its_disk_or_the_limit_is_named(base, spawn, read_only):
    (UNIFIED / "cgroup.subtree_control").write_text("+pids")
    (base / "image").write_bytes(pattern(1))
    config = small_config("disk", drives=[drive(base / "image", is_read_only=read_only)])
    logs = []
    while not logs or "pids.max" in logs[-1]:
        cgroup = UNIFIED / str(len(logs))
        cgroup.mkdir()
        (cgroup / "pids.max").write_text(str(3 + len(logs)))
        vm = spawn(config, prefix=["sh", "-c", 'echo $$ >"$0" && exec "$@"', cgroup / "cgroup.procs"])
        wait_until(lambda vm=vm: "READY" in vm.console or vm.process.poll() is not None, vm.report)
        if vm.process.poll() is None:
            vm.send("read 0 1024 1\n")  # so much goes to a worker of io_uring
            assert vm.expect(r"=(.*)\n")[1].split() == ["0", "1"] or (read_only and "pids.max" in vm.stderr)
        else:
            assert vm.wait() == 1 and "pids.max" in vm.stderr
        logs.append(vm.stderr)
        vm.close()
    assert any("io_uring cannot start a thread" in log for log in logs), logs


def test_a_limit_on_processor_time_bites(base):
    with Jailed(base, *settings("cpu.cfs_period_us=50000", "cpu.cfs_quota_us=10000")) as vm:
        configure(vm, "mode=spin")
        vm.api.action("InstanceStart")
        vm.expect("UP")

        def throttled() -> int:
            return int((base / "cpu/vmm/one/cpu.stat").read_text().split("nr_throttled")[1].split()[0])

        before = throttled()
        wait_until(lambda: throttled() > before + 5, "the guest to be held back")


def test_a_limit_on_memory_bites(base):
    with Jailed(base, *settings("memory.max=16M", "memory.swap.max=0")) as vm:
        boot = {"kernel_image_path": vm.give("kernel", small_guest("probe")), "boot_args": "mode=idle"}
        vm.api.put("/boot-source", boot | {"initrd_path": vm.give("initrd", b"x" * (32 << 20))})
        with contextlib.suppress(AssertionError, ConnectionError):
            vm.api.action("InstanceStart")
        assert vm.wait() == -signal.SIGKILL
        assert "oom_kill 1" in (UNIFIED / "vmm/one/memory.events").read_text()


POOLS = pytest.mark.parametrize(
    "lines", [["pids.max=50"], ["cpu.shares=77", "net_cls.classid=5"]], ids=["version 2", "version 1"]
)


@POOLS
def test_a_slot_is_free_again_after_kill_9(base, lines):
    top = UNIFIED if lines[0].startswith("pids") else base / "cpu"
    sh(VMM, "jail", "--create-pool", "all/pool", "--pool-size", 2, *settings(*lines))
    assert "exists" in refused("--create-pool", "all/pool", "--pool-size", 2, *settings(*lines))
    pool = ["--cgroup-pool", "all/pool"]
    with Jailed(base, *pool) as first, Jailed(base, *pool, "--new-pid-ns", vm_id="two") as second:
        slot = cgroups(first.pid)
        assert len(slot) == len(lines)
        assert {*slot.values(), *cgroups(second.pid).values()} == {"/all/pool/0", "/all/pool/1"}
        name, value = lines[0].split("=")
        assert [(top / "all/pool" / index / name).read_text() for index in "01"] == [f"{value}\n"] * 2
        assert "all 2 cgroups" in refused(*jail_flags(base, "three"), *pool)
        assert "a VM is in" in refused("--remove-pool", "all/pool")
        first.end(signal.SIGKILL)
        with Jailed(base, *pool, vm_id="three") as third:
            assert cgroups(third.pid) == slot
    sh(VMM, "jail", "--remove-pool", "all/pool")
    assert children(top) == [top / "all"]
    assert "no cgroup pool" in refused("--remove-pool", "all")


@POOLS
def test_starts_that_race_get_a_slot_each(base, lines):
    size = 6
    sh(VMM, "jail", "--create-pool", "pool", "--pool-size", size, *settings(*lines))
    ids = [f"race{number}" for number in range(2 * size)]
    commands = [[VMM, "jail", *jail_flags(base, vm_id), "--cgroup-pool", "pool", "--daemonize"] for vm_id in ids]
    starts = [subprocess.Popen([str(word) for word in command]) for command in commands]
    winners = [vm_id for vm_id, start in zip(ids, starts, strict=True) if start.wait(TIMEOUT) == 0]
    pids = [int((base / "vmm" / vm_id / "root/vmm.pid").read_text()) for vm_id in winners]
    slots = [min(cgroups(pid).values(), default=None) for pid in pids]
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    assert sorted(slots) == [f"/pool/{index}" for index in range(size)]


# Like KVM's thread before Linux 6.12, it stays in the cgroup for a while with no program.
LINGERER = "import ctypes, threading, time; threading.Timer(3, ctypes.CDLL(None)._exit, [0]).start(); "
LINGERER += "ctypes.CDLL(None).syscall(60, 0)"


@contextlib.contextmanager
def emptying(cgroup: Path) -> Iterator[None]:
    join = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', cgroup / "cgroup.procs"]
    with subprocess.Popen([*join, sys.executable, "-IS", "-c", LINGERER]) as process:
        wait_until(lambda: not os.path.exists(f"/proc/{process.pid}/exe"), "its first thread to end")
        yield


def test_a_slot_that_is_emptying_is_waited_for(base):
    sh(VMM, "jail", "--create-pool", "pool", "--pool-size", 1, *settings("pids.max=50"))
    with emptying(UNIFIED / "pool/0"), Jailed(base, "--cgroup-pool", "pool") as vm:
        assert (UNIFIED / "pool/0/cgroup.procs").read_text() == f"{vm.pid}\n"
    with emptying(UNIFIED / "pool/0"):
        sh(VMM, "jail", "--remove-pool", "pool")


def test_a_pool_that_cannot_be_made_leaves_nothing(base):
    flags = ["--create-pool", "all/pool", "--pool-size", 3, *settings("cpu.shares=77", "pids.max=many")]
    assert "many" in refused(*flags)
    assert children(UNIFIED) == children(base / "cpu") == []


@pytest.mark.only_on("amd-6.1")
def test_doctor_suggests_favordynmods_and_its_advice_works():
    advice = re.search(r"^warning +cgroups: .*run: sudo (mount .*favordynmods.*)$", sh(VMM, "doctor"), re.MULTILINE)
    sh(*advice[1].split())
    assert re.search(r"^ok +cgroups$", sh(VMM, "doctor"), re.MULTILINE)
