"""Real software under `vmm run --image`, as an ordinary user. scripts/workloads makes the images and runs this."""

import os
import re
import subprocess
import tempfile
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import pytest
from containers import fields
from harness import BUILD, REPOSITORY, TIMEOUT, sh
from harness.run import call, output, read_until, started
from test_run_image import SETTINGS, write_image

pytestmark = pytest.mark.linux

FOLDER = BUILD / "workloads"
PYTHON_TESTS = "epoll fcntl grp mmap os posix pty pwd resource stat"


class User:
    """An ordinary user who may open /dev/kvm, with a home of their own."""

    def __init__(self, home: Path) -> None:
        owner = (FOLDER / "cache").stat()
        os.chown(home, owner.st_uid, owner.st_gid)
        self.home = home
        environment = {"PATH": "/usr/bin", "TMPDIR": home, "XDG_RUNTIME_DIR": home, "XDG_CACHE_HOME": FOLDER / "cache"}
        groups = [os.stat("/dev/kvm").st_gid]
        self.options = {"user": owner.st_uid, "group": owner.st_gid, "extra_groups": groups}
        self.options |= {"cwd": home, "env": environment}
        assert owner.st_uid != 0

    def vmm(self, *arguments: object) -> str:
        done = call(*arguments, **self.options)
        assert done.returncode == 0, (done.stdout + done.stderr).decode()
        return done.stdout.decode()

    def run(self, image: str, *arguments: object) -> str:
        return self.vmm("run", "--image", f"oci:{FOLDER}/oci:{image}", *arguments)

    def await_log(self, name: str, text: str) -> None:
        with started("logs", "--follow", name, stderr=subprocess.STDOUT, **self.options) as logs:
            read_until(logs.stdout.fileno(), text.encode())


@pytest.fixture
def user() -> Iterator[User]:
    with tempfile.TemporaryDirectory(prefix="vmm-") as home:
        someone = User(Path(home))
        yield someone
        if names := someone.vmm("ps", "--quiet").split():
            someone.vmm("stop", "--grace", 0, *names)


def test_postgresql_keeps_its_data_on_a_volume(user):
    def session(sql: str) -> str:
        user.run("postgres", "--detach", "--name", "db", "--disk", "db.img:/data", "--grace", "2m")
        user.await_log("db", "ready to accept connections")
        answer = user.vmm("exec", "--user", "postgres", "db", "psql", "--quiet", "--tuples-only", "--command", sql)
        user.vmm("stop", "db")
        return answer.strip()

    session("create table numbers as select generate_series(1, 10000) as n")
    assert session("select sum(n) from numbers") == "50005000"
    state = user.run("postgres", "--disk", "db.img:/data", "pg_controldata")
    assert re.search(r"cluster state: +shut down\n", state)


def test_nginx_serves_on_a_published_port(network, user):
    (user.home / "page.txt").write_text("served\n")
    options = ["--net", "user", "--publish", "8080:80", "--copy-in", "page.txt:/var/www/html/"]
    user.run("nginx", "--detach", "--name", "web", *options)
    user.await_log("web", "start worker process")
    with urllib.request.urlopen("http://127.0.0.1:8080/page.txt", timeout=TIMEOUT) as reply:
        assert (reply.headers["Server"][:5], reply.read()) == ("nginx", b"served\n")
    # This finds the server by its pid file.
    user.vmm("exec", "web", "nginx", "-s", "quit")
    assert user.vmm("wait", "web") == "0\n"


def test_pythons_tests_of_the_operating_system_pass(user):
    names = [f"test_{name}" for name in PYTHON_TESTS.split()]
    # Without --init, orphans become Python's children, of which its runner complains.
    said = user.run("python", "--init", "--", *names)
    assert f"All {len(names)} tests OK" in said


# netavark uses AVX2 even where XSAVE is off, as it is on the emulated host with one processor.
@pytest.mark.parallel
def test_podman_runs_a_container_with_a_network(user):
    script = """
        rm /etc/cni/net.d/*; tar -C /usr -c bin/busybox | podman import --quiet - inner >/dev/null
        mkdir /srv/www; echo served >/srv/www/index.html
        podman run --detach --publish 8080:80 --memory 64m --volume /srv/www:/www inner /bin/busybox httpd -fh /www >&2
        until busybox wget -qO- 127.0.0.1:8080; do sleep 1; done
        podman run --rm inner /bin/busybox wget -qO- 10.88.0.1:8080
        podman info --format '{{.Store.GraphDriverName}} {{.Host.NetworkBackend}}'"""
    said = user.run("podman", "--memory", "1G", "--disk", "store.img:/var/lib/containers", "sh", "-ec", script)
    assert said.split() == ["served", "served", "overlay", "netavark"]


def under_podman(image: str, name: str) -> str:
    podman = ["podman", "--runroot", "/var/lib/run", "--tmpdir", "/var/lib/tmp", "--network-config-dir", "/var/lib/net"]
    podman += [
        "--runtime",
        "runc",
        "--storage-driver",
        "vfs",
        "--cgroup-manager",
        "cgroupfs",
        "--events-backend",
        "none",
    ]
    private = 'mount -t tmpfs none /var/lib; mount -t tmpfs none /var/tmp; exec "$@"'
    run = ["run", "--rm", "--quiet", "--network", "none", "--log-driver", "none", "--user", name, image, "probe"]
    return sh("unshare", "--mount", "sh", "-ec", private, "sh", *podman, *run)


@pytest.mark.parametrize("name", ["app", "root"])
def test_each_difference_from_podman_is_explained(tmp_path, name):
    table = (REPOSITORY / "docs/guest.md").read_text().partition("## Differences from a container")[2]
    explained = [key for cell in re.findall(r"(?m)^\| (`.*?) \|", table) for key in re.findall("`(.*?)`", cell)]
    image = write_image(tmp_path / "probe.tar", SETTINGS | {"Env": ["PATH=/bin"]})
    theirs = fields(under_podman(image, name))
    ours = fields(output("run", "--image", image, "--user", name, "probe", env={"HOME": tmp_path, "TMPDIR": tmp_path}))
    differences = {key: (ours.get(key), theirs.get(key)) for key in ours | theirs if ours.get(key) != theirs.get(key)}
    unexplained = [f"{key}: {pair}" for key, pair in differences.items() if key not in explained]
    assert len(ours) > 60 and not unexplained, "\n".join(unexplained)
