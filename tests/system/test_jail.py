"""The jail, seen from outside, around a VMM that waits on its API and so needs no KVM."""

import fcntl
import os
import resource
import shutil
import signal
import stat
import termios
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import VMM, attempt, sh, small_guest, wait_until
from harness.process import namespace, status
from jails import GID, UID, Jailed, assert_unprivileged, jail_base, jail_flags, refused

DETACHED = [[], ["--new-pid-ns"], ["--daemonize"], ["--daemonize", "--new-pid-ns"]]


@pytest.fixture
def base() -> Iterator[Path]:
    with jail_base() as folder:
        yield folder


def tree(folder: Path) -> dict[str, tuple[str, int]]:
    """Each file's mode and owner."""
    seen = {str(path.relative_to(folder)): path.lstat() for path in folder.rglob("*")}
    return {name: (stat.filemode(found.st_mode), found.st_uid) for name, found in seen.items()}


def mount_points(pid: int) -> set[str]:
    return {line.split()[4] for line in Path(f"/proc/{pid}/mountinfo").read_text().splitlines()}


@pytest.mark.parametrize("flags", DETACHED, ids=str)
def test_the_vmm_has_nothing_but_its_folder(base, flags):
    jailer = ["setpriv", "--groups=1,2", "--inh-caps=+net_admin", "--ambient-caps=+net_admin", VMM, "jail"]
    with (
        open(base / "secret", "w") as secret,
        Jailed(base, *flags, jailer=jailer, pass_fds=[secret.fileno()], env=os.environ | {"SECRET": "1"}) as vm,
    ):
        proc = Path(f"/proc/{vm.pid}")
        assert vm.api.get("/")["id"] == "one"
        assert int((vm.root / "vmm.pid").read_text()) == vm.pid
        assert (vm.pid == vm.process.pid) == (not flags)
        assert_unprivileged(vm.pid)
        assert (proc / "root").samefile(vm.root) and (proc / "cwd").samefile(vm.root)
        assert mount_points(vm.pid) == {"/", "/dev"}
        assert (proc / "environ").read_bytes() == b""
        assert (proc / "exe").samefile(VMM) and (proc / "comm").read_text() == "vmm\n"
        streams = [os.readlink(proc / f"fd/{fd}") for fd in range(3)]
        assert {name for name in map(os.readlink, (proc / "fd").iterdir()) if name.startswith("/")} <= set(streams)
        assert namespace(vm.pid, "mnt") != namespace("self", "mnt")
        assert (status(vm.pid)["NSpid"][-1] == "1") == ("--new-pid-ns" in flags)
        assert (streams == ["/dev/null"] * 3) == ("--daemonize" in flags)
        assert "No such file" in vm.api.refused("PUT", "/boot-source", {"kernel_image_path": base / "secret"})
        assert "No such file" in vm.api.refused("PUT", "/boot-source", {"kernel_image_path": "../../../secret"})


@pytest.mark.parametrize("umask", [0o077, 0])
def test_the_layout_and_its_modes_whatever_the_umask(base, umask):
    for name in ("firecracker", "jailer"):
        shutil.copy(VMM, base / name)
    folder = ("drwxr-xr-x", 0)
    expected = {
        "firecracker": folder,
        "firecracker/one": folder,
        "firecracker/one/root": ("drwx------", UID),
    }
    inside = {
        "firecracker": ("-r-xr-xr-x", 0),
        "firecracker.pid": ("-rw-r--r--", 0),
        "dev": folder,
        "dev/net": folder,
        "run": ("drwx------", UID),
        "run/firecracker.socket": (stat.filemode(stat.S_IFSOCK | 0o777 & ~umask), UID),
    }
    nodes = [node for node in ("dev/kvm", "dev/net/tun", "dev/urandom", "dev/userfaultfd") if Path("/", node).exists()]
    inside |= dict.fromkeys(nodes, ("crw-------", UID))
    expected |= {f"firecracker/one/root/{name}": mode for name, mode in inside.items()}

    flags = ["--exec-file", base / "firecracker"]
    with Jailed(base / "new", *flags, name="firecracker", jailer=[base / "jailer"], umask=umask) as vm:
        assert tree(base / "new") == expected
        assert Path(f"/proc/{vm.pid}/exe").samefile(vm.root / "firecracker")
        assert all((vm.root / node).stat().st_rdev == Path("/", node).stat().st_rdev for node in nodes)
        with open(f"/proc/{vm.pid}/root/dev/urandom", "rb") as device:
            assert device.read(1)


def test_root_as_the_user_has_no_capability_either(base):
    flags = ["--id", "one", "--uid", 0, "--gid", 0, "--chroot-base-dir", base, "--daemonize"]
    sh(VMM, "jail", *flags)
    pid = int((base / "vmm/one/root/vmm.pid").read_text())
    try:
        seen = status(pid)
    finally:
        os.kill(pid, signal.SIGKILL)
    assert {int(seen[kind][0], 16) for kind in seen if kind.startswith("Cap")} == {0}


def test_network_namespaces(base):
    with Jailed(base, "--new-net-ns") as first:
        assert namespace(first.pid, "net") != namespace("self", "net")
        with Jailed(base, "--netns", f"/proc/{first.pid}/ns/net", vm_id="two") as second:
            assert namespace(second.pid, "net") == namespace(first.pid, "net")


def limits(pid: int, name: str) -> list[str]:
    return Path(f"/proc/{pid}/limits").read_text().split(name)[1].split()[:2]


def test_resource_limits(base):
    with Jailed(base, "--resource-limit", "no-file=100", "--resource-limit=fsize=4096", "--exec-file", VMM) as vm:
        assert limits(vm.pid, "Max open files") == ["100", "100"]
        assert limits(vm.pid, "Max file size") == ["4096", "4096"]


def test_a_huge_open_file_limit_costs_nothing(base):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    trace = ["prlimit", f"--nofile={most}", "strace", "-o", base / "trace"]
    sh(*trace, VMM, "jail", *jail_flags(base), "--", "--version")
    assert len((base / "trace").read_text().splitlines()) < 500 < most
    with Jailed(base, jailer=[*trace[:2], VMM, "jail"]) as vm:
        assert limits(vm.pid, "Max open files") == [str(min(most, 2048))] * 2


def test_mounts_from_before_and_after_the_start_are_in_the_jail(base):
    root = base / "vmm/one/root"
    root.mkdir(parents=True)

    def bind(name: str) -> None:
        (root / name).touch()
        sh("mount", "--bind", small_guest("probe"), root / name)

    bind("before")
    host_mounts = mount_points(os.getpid())
    with Jailed(base) as vm:
        assert mount_points(os.getpid()) == host_mounts
        bind("after")
        for name in ("before", "after"):
            assert Path(f"/proc/{vm.pid}/root", name).samefile(small_guest("probe"))
            vm.api.put("/boot-source", {"kernel_image_path": name})


@pytest.mark.parametrize("flags", DETACHED, ids=str)
def test_sigterm_ends_it_even_as_the_first_process(base, flags):
    with Jailed(base, *flags) as vm:
        vm.end(signal.SIGTERM)
        assert not vm.api.path.exists()


@pytest.mark.parametrize("flags", DETACHED[1:], ids=str)
def test_a_leader_of_a_terminal_session_leaves_no_hangup(base, flags):
    def take_terminal() -> None:
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    controller, terminal = os.openpty()
    with (
        open(controller),
        open(terminal),
        Jailed(base, *flags, stdin=terminal, start_new_session=True, preexec_fn=take_terminal) as vm,
    ):
        assert os.getsid(vm.pid) == vm.pid
        assert vm.api.get("/")["state"] == "Not started"


@pytest.mark.parametrize(
    "place", ["vmm", "vmm/one", "vmm/one/root", *(f"vmm/one/root/{n}" for n in ("dev", "dev/net", "run"))]
)
def test_a_link_in_place_of_a_folder_is_refused(base, place):
    (base / "victim").mkdir()
    (base / place).parent.mkdir(parents=True, exist_ok=True)
    (base / place).symlink_to(base / "victim")
    before = tree(base)
    assert "is a symbolic link" in refused(*jail_flags(base))
    assert tree(base) == before


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_a_link_in_place_of_a_file_is_replaced(base, link):
    victim = base / "victim"
    victim.write_text("precious")
    before = tree(base)["victim"]
    (base / "vmm/one/root/dev").mkdir(parents=True)
    for name in ("vmm", "vmm.pid", "dev/urandom"):
        link(base / "vmm/one/root" / name, victim)
    with Jailed(base, "--exec-file", VMM):
        assert (victim.read_text(), tree(base)["victim"]) == ("precious", before)


def test_an_id_is_for_one_vm_at_a_time(base):
    with Jailed(base) as vm:
        before = tree(base)
        assert "a VM is running in it" in refused(*jail_flags(base))
        assert tree(base) == before and int((vm.root / "vmm.pid").read_text()) == vm.pid
    with Jailed(base) as vm:
        assert vm.api.get("/")["id"] == "one"


@pytest.mark.parametrize("detached", DETACHED[:3], ids=str)
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--exec-file", "/no/such/file"], "No such file"),
        (["--exec-file", "/etc/passwd"], "Exec format error"),
        (["--exec-file", "/bin/true"], "statically linked"),
        (["--netns", "/etc/passwd"], "as a network namespace"),
        (["--resource-limit", "no-file=9999999999"], "cannot set the limit no-file"),
        (["--cgroup", "nonsense.max=1"], 'the controller "nonsense"'),
        (["--cgroup-pool", "no-such-pool"], "--create-pool"),
    ],
)
def test_a_failed_start_leaves_nothing(base, detached, flags, message):
    assert message in refused(*jail_flags(base / "new"), *flags, *detached)
    assert tree(base) == {}


@pytest.mark.parametrize("detached", DETACHED[1:], ids=str)
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--", "--nonsense"], "--nonsense"),
        (["--", "--config-file", "absent.json"], "absent.json"),
        (["--exec-file", VMM, "--", "--api-sock", "/no/folder/s"], "cannot listen"),
    ],
)
def test_a_detached_vmm_that_cannot_start_fails_the_jailer(base, detached, flags, message):
    assert message in refused(*jail_flags(base / "new"), *detached, *flags)
    assert tree(base) == {}


def test_a_detached_vmm_is_up_when_the_jailer_returns(base):
    with Jailed(base, "--daemonize") as vm:
        # The VMM closes it just after it has written to it.
        descriptors = Path(f"/proc/{vm.pid}/fd")
        wait_until(lambda: not any(fd.is_fifo() for fd in descriptors.iterdir()), "the pipe to the jailer to close")
    sh(VMM, "jail", *jail_flags(base, "two"), "--daemonize", "--", "--version")


def test_an_executable_that_cannot_report_is_not_waited_for(base, tmp_path):
    (tmp_path / "old").write_bytes(VMM.read_bytes().replace(b"vmm --startup-fd", bytes(16), 1))
    with Jailed(base, "--exec-file", tmp_path / "old", "--daemonize", name="old") as vm:
        assert b"--startup-fd" not in Path(f"/proc/{vm.pid}/cmdline").read_bytes()


def test_a_config_in_a_fifo_may_be_written_after_the_jailer_returns(base):
    root = base / "vmm/one/root"
    root.mkdir(parents=True)
    os.mkfifo(root / "vm.json", 0o644)
    sh(VMM, "jail", *jail_flags(base), "--daemonize", "--", "--config-file", "vm.json")
    sh("sh", "-c", 'echo {} >"$0"', root / "vm.json")  # which needs the VMM as its reader, and ends it


def test_a_failed_start_keeps_what_the_client_put_there(base):
    (base / "true/one/root").mkdir(parents=True)
    (base / "true/one/root/disk").touch()
    before = tree(base)
    refused(*jail_flags(base), "--exec-file", "/bin/true")
    assert tree(base) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "needs --id"),
        ("--id a --uid 1", "--id needs --gid"),
        ("--id ../a", "letters, digits and hyphens"),
        ("--id " + "a" * 65, "1 to 64"),
        ("--id a --id b", "given twice"),
        ("--uid -1", "not a number"),
        ("--uid 4294967295", "not a number"),
        ("--gid", "--gid needs a value"),
        ("--api-sock x", "go after --"),
        ("--daemon", "no option --daemon"),
        ("--id a stray", "go after --"),
        ("--resource-limit core=0", "neither no-file"),
        ("--cgroup-version 3", "from 1 to 2"),
        ("--cgroup pids.max", "CONTROLLER.FILE=VALUE"),
        ("--cgroup ../pids.max=1", "CONTROLLER.FILE=VALUE"),
        ("--cgroup pids.x/../../pids.max=1", "CONTROLLER.FILE=VALUE"),
        ("--parent-cgroup /a", "relative path"),
        ("--parent-cgroup a/../..", "relative path"),
        ("--id a --uid 1 --gid 1 --netns x --new-net-ns", "cannot go with"),
        ("--id a --uid 1 --gid 1 --cgroup-pool p --cgroup pids.max=1", "cannot go with"),
        ("--create-pool p --pool-size 1", "needs --cgroup"),
        ("--remove-pool p --daemonize", "cannot go with"),
    ],
)
def test_bad_flags(flags, message):
    assert message in refused(*flags.split())


def test_it_needs_root(base):
    shutil.copy(VMM, base / "jailer")
    done = attempt(base / "jailer", *jail_flags(base), user=UID, group=GID)
    assert done.returncode == 1 and "only root" in done.stderr


def test_help_and_version():
    assert "--chroot-base-dir" in sh(VMM, "jail", "--help")
    assert sh(VMM, "jail", "--version").split()[:2] == sh(VMM, "--version").split()[:2]
