"""vmm-runtime under Podman without root, with systemd's cgroups, and with cgroup v1. See scripts/test-engines."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest
from engines import DEBIAN, IMAGE, SERVICE, STREAMS, check_streams, daemon, engine_folder, fetch, podman_with_image
from harness import TIMEOUT, VMM, attempt, mounted, sh, wait_until

pytestmark = [pytest.mark.emulated, pytest.mark.long]

CGROUPS = Path("/sys/fs/cgroup")
MIB = 2**20
USER = 65534
HOME = Path("/run/home")
RUNTIME_DIR = Path(f"/run/user/{USER}")
USERS_ENVIRONMENT = [f"HOME={HOME}", f"XDG_RUNTIME_DIR={RUNTIME_DIR}", f"TMPDIR={HOME}", f"VMM_CACHE_DIR={HOME}/bases"]
AS_USER = ["setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups", "env", "-C", HOME, *USERS_ENVIRONMENT]
UNITS = {
    "test.target": "Wants=dbus.service user.service",
    "dbus.socket": "[Socket]\nListenStream=%t/dbus/system_bus_socket",
    "dbus.service": "Requires=dbus.socket\n[Service]\nExecStart=dbus-daemon --system --address=systemd: --nofork "
    "--nopidfile --systemd-activation",
    "user.service": f"[Service]\nUser={USER}\nDelegate=yes\nEnvironment={' '.join(USERS_ENVIRONMENT)}\n"
    "ExecStart=/lib/systemd/systemd --user --unit=dbus.service",
}


@pytest.fixture(scope="module")
def folder() -> Iterator[Path]:
    """Also makes this machine one on which the user nobody can run Podman."""
    for path in HOME, RUNTIME_DIR:
        path.mkdir(parents=True)
        os.chown(path, USER, USER)
    Path("/run").chmod(0o755)
    with contextlib.ExitStack() as stack:
        for path, source in ("/etc", None), ("/usr/bin", "usr/bin"), ("/usr/lib/x86_64-linux-gnu", "usr/lib/*/"):
            upper, work = (Path("/run", kind, path.replace("/", "-")) for kind in ("upper", "work"))
            work.mkdir(parents=True)
            upper.mkdir(parents=True)
            for file in DEBIAN.glob(f"{source}/*") if source else []:
                if file.name.startswith(("new", "slirp", "libsubid")):
                    Path(shutil.copy(file, upper)).chmod(0o4755 if file.name.startswith("new") else 0o755)
            layers = f"lowerdir={path},upperdir={upper},workdir={work}"
            stack.enter_context(mounted(Path(path), "-t", "overlay", "-o", layers, "overlay"))
        for name in "subuid", "subgid":
            Path("/etc", name).write_text("nobody:100000:65536\n")
        (folder := Path("/run/engines")).mkdir()
        guest = VMM.parent / "guest"
        settings = {"kernel": shutil.copy(guest / "vmlinux", folder), "root": shutil.copy(guest / "rootfs.img", folder)}
        stack.enter_context(engine_folder(folder, scratch_dir="/var/tmp", cache_dir=None, **settings))
        Path("/var/cache").chmod(0o755)
        (folder / "bin/vmm-runtime").unlink()
        shutil.copy(VMM, folder / "bin/vmm-runtime")
        yield folder


@pytest.fixture
def home(request: pytest.FixtureRequest, folder: Path) -> Path:
    (path := HOME / request.node.name).mkdir()
    os.chown(path, USER, USER)
    return path


@pytest.fixture(scope="module")
def systemd(folder: Path) -> Iterator[list[object]]:
    """What runs a command beside a systemd, which is process 1 of its namespaces and has a manager for the user."""
    (folder / "units").mkdir()
    for name, text in UNITS.items():
        (folder / "units" / name).write_text(f"[Unit]\nDefaultDependencies=no\n{text}\n")
    (CGROUPS / "cgroup.subtree_control").write_text("+cpu +memory +pids")
    (CGROUPS / "machine").mkdir()
    script = f"""mount --make-rshared /; echo 0 >{CGROUPS}/machine/cgroup.procs; umount {CGROUPS}
        exec unshare --cgroup /lib/systemd/systemd --unit=test.target --log-target=kmsg --show-status=no"""
    command = ["unshare", "--pid", "--mount-proc", "--kill-child", "sh", "-c", script]
    variables = {"container": "test", "SYSTEMD_UNIT_PATH": str(folder / "units"), "SYSTEMD_GENERATOR_PATH": "/none"}
    with daemon(folder / "systemd.log", *command, env=os.environ | variables) as process:
        wait_until((RUNTIME_DIR / "bus").exists, (folder / "systemd.log").read_text)
        first = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().strip()
        yield ["nsenter", "--target", first, "--pid", "--mount", "--cgroup"]


def start_service(podman: list[object], *options: object) -> str:
    name = sh(*podman, "run", "--log-driver", "k8s-file", "-d", *options, IMAGE, "sh", "-c", SERVICE).strip()
    wait_until(lambda: "ready" in sh(*podman, "logs", name), "the service")
    return name


def end_service(podman: list[object], name: str) -> None:
    sh(*podman, "stop", "--time", int(TIMEOUT), name)
    assert sh(*podman, "wait", name) == "7\n"
    sh(*podman, "rm", name)


def check_limit(podman: list[object], limit_file: str) -> None:
    """limit_file is a pattern for the host's, with {} for the container's id."""
    name = start_service(podman, "--network", "none", "--memory", "64m")
    assert sh(*podman, "exec", name, "cat", "/sys/fs/cgroup/memory.max") == f"{64 * MIB}\n"
    (limit,) = CGROUPS.glob(limit_file.format(name))
    assert 64 * MIB < int(limit.read_text()) < 200 * MIB
    processes = (limit.parent / "cgroup.procs").read_text().split()
    assert any("fc_vcpu 0" in path.read_text() for pid in processes for path in Path("/proc", pid).glob("task/*/comm"))
    end_service(podman, name)
    # Not glob, which fails if any cgroup vanishes while it looks.
    wait_until(lambda: all(f"libpod-{name}" not in path for path, _, _ in os.walk(CGROUPS)), "the end of its cgroups")


def test_rootless(folder: Path, home: Path) -> None:
    podman = podman_with_image(folder, home, "--cgroup-manager", "cgroupfs", under=AS_USER)
    run = [*podman, "run", "--log-driver", "k8s-file", "--rm", "-i", "--network", "none", "-v", f"{home}:/data", IMAGE]
    check_streams(attempt(*run, "sh", "-c", STREAMS, input="fed"), home)
    assert (home / "input").stat().st_uid == USER

    name = start_service(podman, "-p", "127.0.0.1:8000:8080", "-v", f"{home}:/data")
    assert fetch("127.0.0.1", 8000) == "served\n"
    sh(*podman, "exec", name, "sh", "-c", "ping -c1 -W60 10.0.2.2 && chown 5 /data/input")
    assert (home / "input").stat().st_uid == 100004
    end_service(podman, name)
    assert not os.listdir(RUNTIME_DIR / "vmm-runtime")
    sh(*podman, "system", "reset", "--force")


def test_systemd(folder: Path, home: Path, systemd: list[object]) -> None:
    under = [*systemd, "systemd-run", "--scope", "--quiet"]
    podman = podman_with_image(folder, home, "--cgroup-manager", "systemd", under=under)
    check_limit(podman, "machine/machine.slice/libpod-{}.scope/container/memory.max")


def test_rootless_with_systemd(folder: Path, home: Path, systemd: list[object]) -> None:
    join = f'echo 0 >{CGROUPS}/machine/system.slice/user.service/init.scope/cgroup.procs; exec "$@"'
    under = ["sh", "-c", join, "-", *systemd, *AS_USER, f"DBUS_SESSION_BUS_ADDRESS=unix:path={RUNTIME_DIR}/bus"]
    podman = podman_with_image(folder, home, "--cgroup-manager", "systemd", under=under)
    check_limit(podman, "machine/system.slice/user.service/user.slice/libpod-{}.scope/container/memory.max")


@pytest.mark.only_on("amd-5.10")
def test_cgroup_v1(folder: Path, home: Path) -> None:
    with contextlib.ExitStack() as stack:
        stack.enter_context(mounted(CGROUPS, "-t", "tmpfs", "tmpfs"))
        for name in "blkio", "cpu,cpuacct", "cpuset", "devices", "freezer", "memory", "pids":
            stack.enter_context(mounted(CGROUPS / name, "-t", "cgroup", "-o", name, "cgroup"))
        for name in "cpu", "cpuacct":
            (CGROUPS / name).symlink_to("cpu,cpuacct")
        podman = podman_with_image(folder, home, "--cgroup-manager", "cgroupfs")
        check_limit(podman, "memory/libpod_parent/libpod-{}/memory.limit_in_bytes")
        name = start_service(podman, "--network", "test", "--ip", "192.0.2.7", "--cpus", "1.5")
        assert fetch("192.0.2.7") == "served\n"
        assert (CGROUPS / f"cpu/libpod_parent/libpod-{name}/cpu.cfs_quota_us").read_text() == "150000\n"
        assert "MB" in sh(*podman, "stats", "--no-stream", "--format", "{{.MemUsage}}", name).split("/")[0]
        end_service(podman, name)
