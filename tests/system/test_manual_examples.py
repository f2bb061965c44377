"""The manual's shell examples, as they are written. Those of a feature with its own fixtures are among its tests."""

import contextlib
import json
import os
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path

import pytest
import world
from harness import GUEST, REPOSITORY, VMM, Vmm, linux_config, make_tap, sh, wait_until
from images import Layout, busybox_layer
from manual import example
from network import bring_up, interface


class Terminal:
    """A root shell in a checkout, with vmm on its PATH. Each script has its own /srv, /var/lib and namespaces."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        (folder / "build/guest").mkdir(parents=True)
        for place in folder, folder / "build/guest":
            (place / "vmlinux").symlink_to(GUEST / "vmlinux")
        shutil.copy(GUEST / "rootfs.img", folder / "build/guest")  # an ephemeral drive's copy goes beside it
        (folder / "resolv.conf").write_text(f"nameserver {world.PUBLIC}\n")
        path = f"{VMM.parent}:{REPOSITORY}/scripts:/usr/sbin:/sbin:{os.defpath}"
        self.environment = {"PATH": path, "HOME": folder, "TMPDIR": folder, "XDG_RUNTIME_DIR": folder, "USER": "root"}

    def command(self, script: str) -> list[str]:
        private = """mkdir -p /run/netns; for own in /run/netns /srv /var/lib; do mount -t tmpfs none $own; done
            mount --bind resolv.conf /etc/resolv.conf; sudo() { "$@"; }"""
        api = example("api").splitlines()[0]
        return ["unshare", "--mount", "bash", "-ec", f"{private}\n{api}\n{script.rstrip()}"]

    def run(self, script: str) -> str:
        return sh(*self.command(script), cwd=self.folder, env=self.environment, input="")

    def start(self, script: str) -> Vmm:
        """For a script whose last command is a VMM, which takes the shell's place."""
        return Vmm(prefix=self.command(script), binary=Path("bash"), api=None, cwd=self.folder, env=self.environment)

    def serve(self, name: str) -> Vmm:
        vm = self.start(f"vmm --api-sock {name}")
        wait_until((self.folder / name).exists, vm.report)
        return vm


@pytest.fixture
def terminal(tmp_path, network) -> Terminal:
    return Terminal(tmp_path)


def serving(address: str, port: int, files: dict[str, tuple[str, bytes]]) -> contextlib.AbstractContextManager:
    """An HTTP server with a type and a body for each path."""

    def answer(client: socket.socket) -> None:
        request = client.recv(65536)
        path = request.split()[1].decode() if request.startswith(b"GET ") else None
        kind, body = files.get(path, ("text/plain", b""))
        status = "200 OK" if path in files else "404 Not Found"
        client.sendall(f"HTTP/1.0 {status}\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n".encode())
        client.sendall(body)

    return world.attending({world.listen(address, port): world.each_client(answer)})


@pytest.fixture
def docker_hub(terminal) -> Iterator[None]:
    """A stand-in on loopback, whose one image is busybox."""
    layout = Layout()
    manifest = layout.manifest([busybox_layer()])
    top = "/v2/library/busybox"
    blobs = {name.replace("blobs/sha256/", "sha256:"): data for name, data in layout.files.items()}
    files = {f"{top}/blobs/{digest}": ("application/octet-stream", data) for digest, data in blobs.items()}
    files |= {
        "/v2/": ("text/plain", b""),
        f"{top}/manifests/latest": (manifest["mediaType"], blobs[manifest["digest"]]),
    }
    settings = terminal.folder / ".config/containers/registries.conf"
    settings.parent.mkdir(parents=True)
    settings.write_text('[[registry]]\nprefix = "docker.io"\nlocation = "127.0.0.1:5000"\ninsecure = true\n')
    with serving("127.0.0.1", 5000, files):
        yield


@pytest.mark.linux
@pytest.mark.usefixtures("docker_hub")
def test_the_readme(terminal):
    listed = terminal.run(example("readme")).split()
    assert "vmlinux" in listed and listed == terminal.run("ls").split()


@pytest.mark.linux
def test_running_commands(terminal):
    assert terminal.run(example("run")) == "Linux\nHELLO\nvalue\npear\nready\n"


def use_the_shell(vm: Vmm) -> None:
    vm.send("echo $((6 * 7)); exit\n")
    vm.expect(r"\b42\b")
    assert vm.wait() == 0


@pytest.mark.linux
def test_the_api_and_a_clone(terminal):
    with terminal.serve("vm.sock") as vm:
        assert json.loads(terminal.run(example("api")))["state"] == "Running"
        vm.expect("# ")
        with terminal.start(example("snapshot")) as clone:
            use_the_shell(clone)


@pytest.mark.linux
@pytest.mark.long
def test_the_config_file(terminal):
    with terminal.start(example("config-file")) as vm:
        vm.expect("# ")
        use_the_shell(vm)


@pytest.mark.linux
@pytest.mark.long
def test_building_an_image(terminal):
    assert terminal.run(example("images")) == "hello\n"


@pytest.mark.linux
@pytest.mark.long
def test_user_networking(terminal, monkeypatch):
    monkeypatch.setitem(world.ZONE, "example.org", [world.PUBLIC])
    with (
        world.world() as beyond,
        serving(world.PUBLIC, 80, {"/": ("text/plain", b"page\n")}),
        world.host_on_ethernet(beyond, "manual", world.HOST, world.HOST6),
    ):
        assert terminal.run(example("user-network")) == "page\npage\n"


@pytest.mark.linux
@pytest.mark.long
def test_a_file_for_a_sandbox(terminal):
    (terminal.folder / "data.csv").write_text("1,2\n")
    with terminal.serve("box.sock"):
        curl = "curl -sSf --unix-socket box.sock"
        terminal.run(f"{curl} -X PUT localhost/sandbox")
        terminal.run(example("sandbox-files"))
        assert terminal.run(f"{curl} localhost/sandbox/files?path=data.csv") == "1,2\n"


@pytest.mark.linux
@pytest.mark.long
def test_the_metadata_service(terminal, boot_linux):
    """BusyBox has no curl, so the guest borrows the host's programs."""
    make_tap()
    guest = boot_linux()
    programs = {"id": "usr", "path_on_host": "/usr", "read_only": True}
    guest.api.put("/vm/config", linux_config(network_interfaces=[interface()], shares=[programs]))
    (terminal.folder / "vm.sock").symlink_to(guest.api.path)
    terminal.run(example("metadata-host"))
    guest.api.action("InstanceStart")
    guest.wait_ready()
    bring_up(guest)
    guest.run("mkdir /usr && mount -t virtiofs usr /usr && ln -s usr/lib usr/lib64 / && PATH=$PATH:/usr/bin")
    assert guest.run(example("metadata-guest")) == "web-1"


def test_the_name_firecracker(terminal):
    assert terminal.run(example("firecracker")).startswith("Firecracker v1.17.0\n")


def test_a_tap(terminal):
    assert "192.168.241.1/24" in terminal.run(example("tap") + "ip address show tap0 up")


def test_network_slots(terminal):
    printed = terminal.run(example("slots") + "vmm-net-slots list").splitlines()
    assert len(printed) == 4 and printed[1] == "vmm-slot-2 10.241.0.2" and "192.168.241.1/24" in printed[3]


# The jails' users must be able to execute vmm, wherever the checkout is.
INSTALL_VMM = f"install -D -t /srv/bin {VMM}; PATH=/srv/bin:$PATH\n"


def wait_until_empty(name: str) -> Path:
    cgroup = Path("/sys/fs/cgroup", name)
    wait_until(lambda: "populated 0" in (cgroup / "cgroup.events").read_text(), "the VMM to end")
    return cgroup


@pytest.mark.emulated
def test_the_jail(terminal):
    limit = "cat /sys/fs/cgroup/vmm/web-1/pids.max; stat -c %u $root"
    assert terminal.run(INSTALL_VMM + example("jail") + limit) == "64\n70001\n"
    wait_until_empty("vmm/web-1").rmdir()


@pytest.mark.emulated
def test_a_pool_of_cgroups(terminal):
    finish = "pid=$(cat /srv/jailer/vmm/web-2/root/vmm.pid); cat /proc/$pid/cgroup; kill $pid"
    assert terminal.run(INSTALL_VMM + example("jail-pool") + finish).startswith("0::/small/")
    wait_until_empty("small")
    terminal.run("vmm jail --remove-pool small")
