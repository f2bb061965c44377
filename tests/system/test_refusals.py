"""A refused request changes nothing: not the configuration, not what the process holds, and not the user's files."""

import fcntl
import shutil
import socket
from pathlib import Path

import pytest
from harness import drive, make_tap, small_config, small_guest
from harness.process import open_files
from network import interface

LATE_VSOCK = {"guest_cid": 3, "uds_path": "absent/vsock"}  # passes every check, and is the last thing to be opened
LIMITER = {"ops": {"size": 10, "refill_time": 10}}


def is_locked(path: Path) -> bool:
    with open(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def everything(vm) -> dict:
    config = vm.api.get("/vm/config")
    links = open_files(vm.pid).values()
    held = [target for target in links if "eventfd" not in target]  # the log keeps one from its first file on
    files = [path for path in vm.dir.iterdir() if path.name not in ("console", "stderr")]
    return {
        "config": config,
        "state": vm.api.get("/")["state"],
        "metadata": vm.api.get("/mmds"),
        "descriptors": sorted(held),
        "files": {path.name: (path.lstat().st_ino, path.is_file() and is_locked(path)) for path in files},
        "interfaces": socket.if_nameindex(),
    }


@pytest.fixture
def config() -> dict:
    return small_config(
        args="mode=tick",
        drives=[drive("disk")],
        network_interfaces=[interface()],
        vsock={"guest_cid": 3, "uds_path": "vsock"},
        balloon={"amount_mib": 64, "deflate_on_oom": True},
        entropy={},
    )


@pytest.fixture
def vm(network, spawn, config):
    """Holds a lock, a tap and a socket, and a kernel that it could not open again. Another holds the file `taken`."""
    vm = spawn()
    make_tap()
    for name in "disk", "spare", "taken":
        (vm.dir / name).write_bytes(bytes(4096))
    kernel = shutil.copy(small_guest("probe"), vm.dir / "kernel")
    vm.api.put("/vm/config", config | {"boot-source": config["boot-source"] | {"kernel_image_path": kernel}})
    vm.api.put("/mmds", {"a": 1})
    kernel.unlink()
    with open(vm.dir / "taken") as taken:
        fcntl.flock(taken, fcntl.LOCK_EX)
        yield vm


def refuse_each(vm, requests) -> None:
    before = everything(vm)
    for method, route, body, words in requests:
        assert words in vm.api.refused(method, route, body), (route, body)
        assert everything(vm) == before, (route, body)


@pytest.mark.kvm
def test_a_refused_configuration_leaves_the_earlier_one_whole(vm, config):
    outputs = {"logger": {"log_path": "log"}, "metrics": {"metrics_path": "metrics"}}
    changes = [
        ({"drives": [drive("taken")]}, 'drives[0].path_on_host: "taken" is locked'),
        ({"drives": [drive("spare", "a"), drive("absent", "b", is_root_device=True)]}, "drives[1].path_on_host"),
        ({"drives": [drive("spare"), drive("absent")]}, "drives[1].path_on_host"),
        ({"boot-source": {"kernel_image_path": "absent"}}, "boot-source.kernel_image_path"),
        ({"network-interfaces": [interface(), interface("b", "lo")]}, "network-interfaces[1].host_dev_name"),
        ({"network-interfaces": [interface("a"), interface("b")]}, "is in use by the interface a"),
        ({"network-interfaces": [interface(tap="new")], "vsock": LATE_VSOCK}, "vsock.uds_path"),
        ({"vsock": {"guest_cid": 3, "uds_path": vm.api.path.name + "/x"}, **outputs}, "vsock.uds_path"),
        (outputs | {"metrics": {"metrics_path": "absent/metrics"}}, "metrics.metrics_path"),
        (outputs | {"snapshot": {"snapshot_path": "absent", "mem_file_path": "absent"}}, "snapshot"),
    ]
    refuse_each(vm, [("PUT", "/vm/config", config | change, words) for change, words in changes])
    vm.api.action("InstanceStart")
    vm.expect("TICK 1")


def test_a_configuration_is_checked_whole_before_anything_is_opened(vm, config):
    """The drive comes first and cannot be had, yet the mistake in the last section is the one that is found."""
    wrong = config | {"drives": [drive("taken")], "pmem": [{"id": "not an id", "path_on_host": "spare"}]}
    refuse_each(vm, [("PUT", "/vm/config", wrong, "pmem[0].id")])


def test_a_new_configuration_takes_over_what_the_earlier_one_holds(vm, config):
    before = everything(vm)["files"]
    renamed = {"drives": [drive("disk", "other")], "network-interfaces": [interface("other")]}
    vm.api.put("/vm/config", config | renamed)
    assert everything(vm)["files"] == before
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(vm.dir / "vsock"))

    vm.api.put("/vm/config", small_config())
    after = everything(vm)
    assert not is_locked(vm.dir / "disk") and "vsock" not in after["files"]
    assert "/dev/net/tun" not in after["descriptors"]


@pytest.mark.kvm
def test_a_snapshot_takes_over_what_the_earlier_configuration_holds(network, spawn, config, tmp_path):
    make_tap()
    (tmp_path / "disk").write_bytes(bytes(4096))
    source = spawn(config, cwd=tmp_path)
    source.expect("TICK 1")
    source.api.snapshot(tmp_path / "state", tmp_path / "memory")
    source.close()

    clone = spawn(cwd=tmp_path)
    clone.api.put("/vm/config", config)
    clone.api.put("/vm/config", {"snapshot": {"snapshot_path": "state", "mem_file_path": "memory", "resume_vm": True}})
    clone.expect("TICK")
    assert is_locked(tmp_path / "disk") and (tmp_path / "vsock").is_socket()


def test_refusals_before_the_start(vm):
    refuse_each(
        vm,
        [
            ("PUT", "/boot-source", {"kernel_image_path": "spare", "initrd_path": "absent"}, "initrd_path"),
            ("PUT", "/machine-config", {"vcpu_count": 2, "mem_size_mib": 32}, "balloon"),
            ("PATCH", "/machine-config", {"vcpu_count": 3, "smt": True}, "smt"),
            ("PUT", "/drives/disk", drive("taken"), "is locked"),
            ("PUT", "/drives/new", drive("spare", "new", direct=True, ephemeral=True), "direct"),
            ("PUT", "/network-interfaces/eth0", interface(tap="lo"), "another kind of device"),
            ("PUT", "/network-interfaces/new", interface("new", "new", guest_mac="x"), "guest_mac"),
            ("PUT", "/vsock", LATE_VSOCK, "uds_path"),
            ("PUT", "/vsock", {"guest_cid": 3, "uds_path": "spare"}, "not a socket"),
            ("PUT", "/balloon", {"amount_mib": 999, "deflate_on_oom": False}, "amount_mib"),
            ("PUT", "/mmds/config", {"network_interfaces": ["eth0", "absent"]}, "absent"),
            ("PUT", "/logger", {"log_path": "log", "level": "loud"}, "level"),
            ("PUT", "/metrics", {"metrics_path": "metrics", "properties": {"a": 1}}, "properties"),
            ("PUT", "/snapshot/load", {"snapshot_path": "absent", "mem_file_path": "absent"}, "snapshot"),
        ],
    )


@pytest.mark.kvm
def test_a_refused_start(vm):
    vm.api.put("/pmem/a", {"id": "a", "path_on_host": "spare"})
    vm.api.put("/pmem/b", {"id": "b", "path_on_host": "taken"})
    vm.api.put("/serial", {"serial_out_path": "serial"})
    refuse_each(vm, [("PUT", "/actions", {"action_type": "InstanceStart"}, "is locked")])


@pytest.mark.kvm
def test_refusals_after_the_start(vm):
    vm.api.action("InstanceStart")
    vm.expect("TICK 1")
    vm.api.pause()
    wrong = {"ops": {"size": 1}}
    refuse_each(
        vm,
        [
            (
                "PATCH",
                "/drives/disk",
                {"drive_id": "disk", "path_on_host": "absent", "rate_limiter": LIMITER},
                "absent",
            ),
            ("PATCH", "/drives/disk", {"drive_id": "disk", "path_on_host": "spare", "rate_limiter": wrong}, "refill"),
            (
                "PATCH",
                "/network-interfaces/eth0",
                {"iface_id": "eth0", "rx_rate_limiter": LIMITER, "tx_rate_limiter": wrong},
                "refill",
            ),
            ("PATCH", "/balloon", {"amount_mib": 1}, "driver"),
            ("PATCH", "/balloon/statistics", {"stats_polling_interval_s": 1}, "before the start"),
            ("PUT", "/snapshot/create", {"snapshot_path": "state", "mem_file_path": "absent/memory"}, "mem_file_path"),
            ("PUT", "/snapshot/working-set", {"working_set_path": "pages"}, "restored"),
        ],
    )
