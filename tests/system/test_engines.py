"""vmm-runtime under Podman, containerd and Kubernetes's CRI, set up as docs/containers.md says."""

import contextlib
import json
import os
import pty
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest
from containers import install_runtime, make_root
from harness import BUILD, TIMEOUT, mounted, sh, wait_until
from harness.run import read_until
from images import configuration, oci, tar

pytestmark = pytest.mark.emulated

IMAGE = "localhost/busybox:latest"
SERVICE = "trap 'echo term; exit 7' TERM; echo served >/tmp/page; httpd -p 8080 -h /tmp; echo ready; sleep 1000 & wait"
STREAMS = "cat >/data/input; cat /proc/cmdline; echo error >&2; exit 3"


@pytest.fixture(scope="module")
def folder(tmp_path_factory) -> Iterator[Path]:
    """The runtime and an image, on a host whose /var the engines can write."""
    folder = tmp_path_factory.mktemp("engines")
    install_runtime(folder)
    (make_root(folder / "root") / "tmp").mkdir()
    layer = subprocess.run(["tar", "-cC", folder / "root", "."], capture_output=True, check=True).stdout
    files = oci([layer], configuration([layer], {"Env": ["PATH=/bin"], "Cmd": ["sleep", "1000"]}), pack=bytes)
    files = {
        name: data.replace(b'"latest"', f'"{IMAGE}"'.encode()) if name == "index.json" else data
        for name, data in files.items()
    }
    (folder / "image.tar").write_bytes(tar(files))
    with contextlib.ExitStack() as stack:
        for path in "/var/lib", "/var/tmp", "/var/log", "/var/cache":
            stack.enter_context(mounted(Path(path), "-t", "tmpfs", "tmpfs"))
        yield folder


def call(*command: object, **options) -> subprocess.CompletedProcess:
    return subprocess.run(
        list(map(str, command)), **{"capture_output": True, "text": True, "input": "", "timeout": TIMEOUT} | options
    )


def check_streams(done: subprocess.CompletedProcess, volume: Path) -> None:
    assert done.returncode == 3 and done.stderr.startswith("error\n"), done
    assert "virtio_mmio" in done.stdout and (volume / "input").read_text() == "fed"


def check_terminal(*command: object) -> None:
    """The command must start a shell."""
    master, slave = pty.openpty()
    with subprocess.Popen(list(map(str, command)), stdin=slave, stdout=slave, stderr=slave) as engine:
        try:
            read_until(master, b"# ")
            os.write(master, b"echo on $(tty); exit 4\n")
            read_until(master, b"on /dev/pts/")
            assert engine.wait(TIMEOUT)
        finally:
            engine.kill()
            os.close(master)
            os.close(slave)


def fetch(address: str) -> str:
    return sh("busybox", "wget", "-Yoff", "-qO-", f"http://{address}:8080/page")


def bridge(name: str, subnet: str) -> str:
    """A CNI network with no route out."""
    plugin = {
        "type": "bridge",
        "bridge": name,
        "isGateway": True,
        "ipam": {"type": "host-local", "ranges": [[{"subnet": subnet}]]},
    }
    return json.dumps({"cniVersion": "0.4.0", "name": name, "plugins": [plugin]})


def test_podman(folder: Path, tmp_path: Path) -> None:
    (tmp_path / "cni").mkdir()
    (tmp_path / "cni/test.conflist").write_text(bridge("test", "192.0.2.0/24"))
    # conmon makes its sockets in TMPDIR, and /tmp is read-only here.
    (tmp_path / "containers.conf").write_text('engine.conmon_env_vars = ["PATH=/usr/bin:/bin", "TMPDIR=/run"]\n')
    podman = ["env", f"CONTAINERS_CONF={tmp_path}/containers.conf"]
    podman += ["podman", "--runtime", folder / "vmm-runtime", "--storage-driver", "vfs", "--cgroup-manager", "cgroupfs"]
    podman += ["--events-backend", "none", "--network-config-dir", tmp_path / "cni"]
    sh(*podman, "load", "-qi", folder / "image.tar")
    run = [*podman, "run", "--log-driver", "k8s-file", "-v", f"{tmp_path}:/data"]
    check_streams(call(*run, "--rm", "-i", "--network", "none", IMAGE, "sh", "-c", STREAMS, input="fed"), tmp_path)

    sh(*run, "-d", "--name", "service", "--network", "test", "--ip", "192.0.2.7", IMAGE, "sh", "-c", SERVICE)
    wait_until(lambda: "ready" in sh(*podman, "logs", "service"), "the service")
    assert fetch("192.0.2.7") == "served\n"
    assert call(*podman, "exec", "service", "sh", "-c", "grep -q 192.0.2.7 /etc/hosts && exit 5").returncode == 5
    check_terminal(*podman, "exec", "-it", "service", "sh")
    sh(*podman, "stop", "--time", int(TIMEOUT), "service")
    assert sh(*podman, "wait", "service") == "7\n" and sh(*podman, "logs", "service") == "ready\nterm\n"
    sh(*podman, "cp", "service:/tmp/page", tmp_path)
    assert (tmp_path / "page").read_text() == "served\n"
    sh(*podman, "rm", "service")
    assert not os.listdir("/run/vmm-runtime")


class Containerd:
    def __init__(self, folder: Path) -> None:
        self.folder, self.socket = folder, folder / "containerd.sock"
        (folder / "cni").mkdir()
        (folder / "cni/pods.conflist").write_text(bridge("pods", "198.51.100.0/24"))
        (folder / "containerd.toml").write_text(f"""version = 2
            root = "{folder}/containerd"
            grpc.address = "{self.socket}"
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{IMAGE}"
            cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni" }}
            [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
            runtime_type = "io.containerd.runc.v2"
            [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.vmm]
            runtime_type = "io.containerd.runc.v2"
            privileged_without_host_devices = true
            options.BinaryName = "{folder}/vmm-runtime"
            """)
        self.ctr = ["ctr", "--address", self.socket, "--namespace", "k8s.io"]
        self.crictl = [
            BUILD / "crictl",
            "--config",
            "/dev/null",
            "-r",
            f"unix://{self.socket}",
            "--timeout",
            f"{TIMEOUT}s",
        ]
        self.start()

    def start(self) -> None:
        with open(self.folder / "containerd.log", "a") as log:
            self.process = subprocess.Popen(
                ["containerd", "-c", self.folder / "containerd.toml"], stdout=log, stderr=log
            )
        wait_until(self.socket.exists, (self.folder / "containerd.log").read_text)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.socket.unlink()


@pytest.fixture(scope="module")
def containerd(folder: Path) -> Iterator[Containerd]:
    daemon = Containerd(folder)
    try:
        sh(*daemon.ctr, "images", "import", folder / "image.tar")
        yield daemon
    finally:
        daemon.stop()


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
        call(*run, "--rm", IMAGE, "once", "sh", "-c", STREAMS.replace("cat >", "head -c3 >"), input="fed"), tmp_path
    )

    sh(
        "ip",
        "-batch",
        "-",
        input="netns add ctr\nlink add ctr up type veth peer name eth0 netns ctr\naddress add 203.0.113.1/24 dev ctr\n",
    )
    sh("ip", "-netns", "ctr", "-batch", "-", input="link set eth0 up\naddress add 203.0.113.2/24 dev eth0\n")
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
    wait_until(lambda: call(*crictl, "pods").returncode == 0, "the CRI")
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
    wait_until(lambda: call(*crictl, "pods").returncode == 0, "the CRI")
    assert sh(*crictl, "exec", service, "cat", "/data/page") == "served\n"
    check_terminal(*crictl, "exec", "-it", service, "sh")
    sh(*crictl, "stop", "--timeout", int(TIMEOUT), service)
    assert (status(service)["exitCode"], log("service")) == (7, ["stdout F ready", "stdout F term"])
    sh(*crictl, "rmp", "--force", pod_id)
    assert not os.listdir("/run/containerd/runc/k8s.io")
