"""vmm-runtime under Podman, containerd and Kubernetes's CRI, set up as docs/containers.md says."""

import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest
from engines import (
    IMAGE,
    SERVICE,
    STREAMS,
    Containerd,
    check_streams,
    check_terminal,
    containerd_in,
    engine_folder,
    fetch,
    podman_with_image,
)
from harness import TIMEOUT, attempt, sh, wait_until
from harness.host import ip
from harness.run import read_until

pytestmark = pytest.mark.emulated


@pytest.fixture(scope="module")
def folder(tmp_path_factory) -> Iterator[Path]:
    with engine_folder(tmp_path_factory.mktemp("engines")) as folder:
        yield folder


def test_podman(folder: Path, tmp_path: Path) -> None:
    podman = podman_with_image(folder, tmp_path, "--cgroup-manager", "cgroupfs")
    run = [*podman, "run", "--log-driver", "k8s-file", "-v", f"{tmp_path}:/data"]
    check_streams(attempt(*run, "--rm", "-i", "--network", "none", IMAGE, "sh", "-c", STREAMS, input="fed"), tmp_path)

    sh(*run, "-d", "--name", "service", "--network", "test", "--ip", "192.0.2.7", IMAGE, "sh", "-c", SERVICE)
    wait_until(lambda: "ready" in sh(*podman, "logs", "service"), "the service")
    assert fetch("192.0.2.7") == "served\n"
    assert attempt(*podman, "exec", "service", "sh", "-c", "grep -q 192.0.2.7 /etc/hosts && exit 5").returncode == 5
    check_terminal(*podman, "exec", "-it", "service", "sh")
    sh(*podman, "stop", "--time", int(TIMEOUT), "service")
    assert sh(*podman, "wait", "service") == "7\n" and sh(*podman, "logs", "service") == "ready\nterm\n"
    sh(*podman, "cp", "service:/tmp/page", tmp_path)
    assert (tmp_path / "page").read_text() == "served\n"
    sh(*podman, "rm", "service")
    assert not os.listdir("/run/vmm-runtime")


@pytest.fixture(scope="module")
def containerd(folder: Path) -> Iterator[Containerd]:
    with containerd_in(folder) as daemon:
        yield daemon


def test_ctr(containerd: Containerd, tmp_path: Path) -> None:
    ctr = containerd.ctr
    run = [
        *ctr,
        "run",
        "--runc-binary",
        containerd.folder / "vmm-runtime",
        "--mount",
        f"type=bind,src={tmp_path},dst=/data,options=rbind",
    ]
    check_streams(
        attempt(*run, "--rm", IMAGE, "once", "sh", "-c", STREAMS.replace("cat >", "head -c3 >"), input="fed"), tmp_path
    )

    ip("netns add ctr", "link add ctr up type veth peer name eth0 netns ctr", "address add 203.0.113.1/24 dev ctr")
    ip("link set eth0 up", "address add 203.0.113.2/24 dev eth0", inside="/run/netns/ctr")
    command = [*run, "--with-ns", "network:/run/netns/ctr", "--rm", IMAGE, "service", "sh", "-c", SERVICE]
    with subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as service:
        try:
            read_until(service.stdout.fileno(), b"ready\n")
            assert fetch("203.0.113.2") == "served\n"
            check_terminal(*ctr, "tasks", "exec", "--exec-id", "shell", "--tty", "service", "sh")
            sh(*ctr, "tasks", "kill", "service")
            assert (service.wait(TIMEOUT), service.stdout.read()) == (7, b"term\n")
        finally:
            service.kill()
    sh("ip", "netns", "delete", "ctr")


def test_a_pod_through_crictl(containerd: Containerd, tmp_path: Path) -> None:
    crictl = containerd.crictl
    (tmp_path / "volume").mkdir()
    pod = {
        "metadata": {"name": "pod", "namespace": "test", "uid": "1"},
        "hostname": "pod",
        "log_directory": str(tmp_path),
    }
    (tmp_path / "pod.json").write_text(json.dumps(pod | {"linux": {}}))
    wait_until(lambda: attempt(*crictl, "pods").returncode == 0, "the CRI")
    pod_id = sh(*crictl, "runp", "--runtime", "vmm", tmp_path / "pod.json").strip()

    def start(name: str, script: str) -> str:
        mounts = [{"container_path": "/data", "host_path": str(tmp_path / "volume")}]
        wanted = {
            "metadata": {"name": name},
            "image": {"image": IMAGE},
            "command": ["sh", "-c", script],
            "mounts": mounts,
        }
        own_pid = {"security_context": {"namespace_options": {"pid": 1}}}
        (tmp_path / "container.json").write_text(json.dumps(wanted | {"log_path": f"{name}.log", "linux": own_pid}))
        made = sh(*crictl, "create", "--no-pull", pod_id, tmp_path / "container.json", tmp_path / "pod.json").strip()
        sh(*crictl, "start", made)
        return made

    def status(container: str) -> dict:
        return json.loads(sh(*crictl, "inspect", container))["status"]

    def log(name: str) -> list[str]:
        return sorted(line.split(" ", 1)[1] for line in (tmp_path / f"{name}.log").read_text().splitlines())

    service = start("service", SERVICE)
    wait_until(lambda: log("service"), "the service")
    job = start("job", "wget -qO /data/page 127.0.0.1:8080/page; hostname; echo error >&2; exit 3")
    wait_until(lambda: status(job)["state"] == "CONTAINER_EXITED", "the job")
    assert (status(job)["exitCode"], log("job")) == (3, ["stderr F error", "stdout F pod"])
    assert fetch(json.loads(sh(*crictl, "inspectp", pod_id))["status"]["network"]["ip"]) == "served\n"

    containerd.stop()
    containerd.start()
    wait_until(lambda: attempt(*crictl, "pods").returncode == 0, "the CRI")
    assert sh(*crictl, "exec", service, "cat", "/data/page") == "served\n"
    check_terminal(*crictl, "exec", "-it", service, "sh")
    sh(*crictl, "stop", "--timeout", int(TIMEOUT), service)
    assert (status(service)["exitCode"], log("service")) == (7, ["stdout F ready", "stdout F term"])
    sh(*crictl, "rmp", "--force", pod_id)
    assert not os.listdir("/run/containerd/runc/k8s.io")
