"""Container engines on the emulated host, set up as docs/containers.md says."""

import contextlib
import json
import os
import pty
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from containers import install_runtime, make_root
from harness import BUILD, TIMEOUT, mounted, sh, wait_until
from harness.run import read_until
from images import configuration, oci, tar

DEBIAN = BUILD / "engines"  # what scripts/test-engines has fetched
IMAGE = "localhost/busybox:latest"
PAUSE = ["busybox", "sleep", "100000"]  # critest looks for a process named sleep, and must find none
SERVICE = "trap 'echo term; exit 7' TERM; echo served >/tmp/page; httpd -p 8080 -h /tmp; echo ready; sleep 1000 & wait"
STREAMS = "cat >/data/input; cat /proc/cmdline; echo error >&2; exit 3"


@contextlib.contextmanager
def engine_folder(folder: Path, **settings) -> Iterator[Path]:
    """The runtime and an image, on a host whose /var the engines can write."""
    install_runtime(folder, **settings)
    (make_root(folder / "root") / "tmp").mkdir()
    layer = subprocess.run(["tar", "-cC", folder / "root", "."], capture_output=True, check=True).stdout
    files = oci([layer], configuration([layer], {"Env": ["PATH=/bin"], "Cmd": PAUSE}), pack=bytes)
    files = {
        name: data.replace(b'"latest"', f'"{IMAGE}"'.encode()) if name == "index.json" else data
        for name, data in files.items()
    }
    (folder / "image.tar").write_bytes(tar(files))
    with contextlib.ExitStack() as stack:
        for path in "/var/lib", "/var/tmp", "/var/log", "/var/cache":
            stack.enter_context(mounted(Path(path), "-t", "tmpfs", "tmpfs"))
        yield folder


@contextlib.contextmanager
def daemon(log: Path, *command: object, **options) -> Iterator[subprocess.Popen]:
    with open(log, "w") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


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


def fetch(address: str, port: int = 8080, page: str = "page") -> str:
    return sh("busybox", "wget", "-Yoff", "-qO-", f"http://{address}:{port}/{page}")


def bridge(name: str, subnet: str) -> str:
    """A CNI network with no route out."""
    plugin = {
        "type": "bridge",
        "bridge": name,
        "isGateway": True,
        "ipam": {"type": "host-local", "ranges": [[{"subnet": subnet}]]},
    }
    ports = {"type": "portmap", "capabilities": {"portMappings": True}}
    return json.dumps({"cniVersion": "0.4.0", "name": name, "plugins": [plugin, ports]})


def netavark_bridge(name: str, subnet: str, gateway: str) -> str:
    """The same for Podman 5, which has no CNI."""
    subnets = [{"subnet": subnet, "gateway": gateway}]
    return json.dumps({"name": name, "id": "1" * 64, "driver": "bridge", "network_interface": name, "subnets": subnets})


def podman_with_image(folder: Path, home: Path, *options: object, under: Sequence[object] = ()) -> list[object]:
    """The command line of a Podman that has IMAGE, and the network "test". under is what runs it."""
    (home / "cni").mkdir()
    (home / "cni/test.conflist").write_text(bridge("test", "192.0.2.0/24"))
    (home / "cni/test.json").write_text(netavark_bridge("test", "192.0.2.0/24", "192.0.2.1"))
    (home / "cni").chmod(0o777)
    # conmon makes its sockets in TMPDIR, and /tmp is read-only here.
    (home / "containers.conf").write_text('engine.conmon_env_vars = ["PATH=/usr/bin:/bin", "TMPDIR=/var/tmp"]\n')
    podman = [*under, "env", f"CONTAINERS_CONF={home}/containers.conf", "podman", "--runtime", folder / "vmm-runtime"]
    podman += ["--storage-driver", "vfs", "--events-backend", "none", "--network-config-dir", home / "cni", *options]
    sh(*podman, "load", "-qi", folder / "image.tar")
    return podman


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
            registry.config_path = "{folder}/registries"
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


@contextlib.contextmanager
def containerd_in(folder: Path) -> Iterator[Containerd]:
    containerd = Containerd(folder)
    try:
        sh(*containerd.ctr, "images", "import", folder / "image.tar")
        yield containerd
    finally:
        containerd.stop()
