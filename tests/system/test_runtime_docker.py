"""vmm-runtime under Debian's Docker. See scripts/test-engines."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

import pytest
from engines import DEBIAN, SERVICE, STREAMS, check_streams, check_terminal, containerd_in, daemon, engine_folder, fetch
from harness import TIMEOUT, attempt, sh, wait_until
from name_server import ANSWER, ASK_BY_TCP, name_server

pytestmark = [pytest.mark.emulated, pytest.mark.long]

SOCKET = Path("/run/docker.sock")
DOCKER = [DEBIAN / "usr/bin/docker", "--host", f"unix://{SOCKET}"]
RUN = [*DOCKER, "run", "--runtime", "vmm"]


@pytest.fixture(scope="module", autouse=True)
def dockerd(tmp_path_factory) -> Iterator[None]:
    with engine_folder(tmp_path_factory.mktemp("docker")) as folder, containerd_in(folder) as containerd:
        settings = {"runtimes": {"vmm": {"path": str(folder / "vmm-runtime")}}}
        settings["deprecated-key-path"] = str(folder / "key.json")  # /etc is read-only here
        (folder / "daemon.json").write_text(json.dumps(settings))
        path = {"PATH": f"{DEBIAN}/usr/sbin:{DEBIAN}/usr/bin:/usr/sbin:/usr/bin"}
        command = ["dockerd", "--config-file", folder / "daemon.json", "--host", f"unix://{SOCKET}"]
        command += ["--containerd", containerd.socket]
        with daemon(folder / "log", *command, env=os.environ | path) as process:
            wait_until(lambda: process.poll() is not None or "API listen" in (folder / "log").read_text(), "Docker")
            assert process.poll() is None, (folder / "log").read_text()[-3000:]
            sh("tar", "-cC", folder / "root", "-f", folder / "root.tar", ".")
            sh(*DOCKER, "import", folder / "root.tar", "busybox")
            yield
            assert not os.listdir("/run/docker/runtime-runc/moby")
            process.terminate()
            process.wait(TIMEOUT)


def test_streams_and_a_volume(tmp_path: Path) -> None:
    command = [*RUN, "--rm", "-i", "--init", "-v", f"{tmp_path}:/data", "busybox", "sh", "-c", STREAMS]
    check_streams(attempt(*command, input="fed"), tmp_path)


def test_a_service(tmp_path: Path) -> None:
    sh(*DOCKER, "network", "create", "--subnet", "192.0.2.0/24", "test")
    run = [*RUN, "--network", "test", "--dns", "192.0.2.1"]
    sh(*run, "-d", "--name", "service", "-m", "64m", "-p", "127.0.0.1:8000:8080", "busybox", "sh", "-c", SERVICE)
    wait_until(lambda: "ready" in sh(*DOCKER, "logs", "service"), "the service")
    assert fetch("127.0.0.1", 8000) == "served\n"
    with name_server("192.0.2.1", 53):
        script = f"wget -qO- service:8080/page; nslookup -type=a a.test | grep -o {ANSWER}; {ASK_BY_TCP}"
        assert sh(*run, "--rm", "busybox", "sh", "-c", script).split() == ["served", ANSWER, ANSWER]

    check_terminal(*DOCKER, "exec", "-it", "service", "sh")
    sh(*DOCKER, "update", "-m", "48m", "--memory-swap", "48m", "service")
    (tmp_path / "given").write_text("copied\n")
    sh(*DOCKER, "cp", tmp_path / "given", "service:/tmp")
    script = "cat /tmp/given /sys/fs/cgroup/memory.max >/made"
    sh(*DOCKER, "exec", "service", "sh", "-c", script)
    sh(*DOCKER, "cp", "service:/made", tmp_path)
    assert (tmp_path / "made").read_text() == f"copied\n{48 * 2**20}\n"
    sh(*DOCKER, "commit", "service", "committed")
    assert sh(*RUN, "--rm", "--network", "none", "committed", "cat", "/made") == (tmp_path / "made").read_text()

    sh(*DOCKER, "restart", "--time", int(TIMEOUT), "service")
    wait_until(lambda: sh(*DOCKER, "logs", "service") == "ready\nterm\nready\n", "the service")
    assert sh(*DOCKER, "exec", "service", "wget", "-qO-", "service:8080/page") == "served\n"
    sh(*DOCKER, "stop", "--time", int(TIMEOUT), "service")
    assert sh(*DOCKER, "wait", "service") == "7\n"
    sh(*DOCKER, "rm", "service")


def test_failures() -> None:
    done = attempt(*RUN, "--rm", "--network", "host", "busybox", "true")
    assert done.returncode == 125 and "a VM cannot use the host's network namespace" in done.stderr, done
    done = attempt(*RUN, "--rm", "--network", "none", "busybox", "nope")
    assert done.returncode == 127 and "executable file not found" in done.stderr, done
    done = attempt(*RUN, "--name", "hungry", "--network", "none", "-m", "16m", "busybox", "tail", "/dev/zero")
    assert (done.returncode, sh(*DOCKER, "inspect", "-f", "{{.State.OOMKilled}}", "hungry")) == (137, "true\n")
    sh(*DOCKER, "rm", "hungry")
