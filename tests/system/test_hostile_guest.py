"""A guest that breaks every rule of the transport and of each device. tests/guests/hostile.c checks its own side."""

import re
import socket
import time
from pathlib import Path

import pytest
from harness import drive, make_tap, small_config, wait_until

from devices import MIB, descriptors, own_kib

IMAGE = b"good".ljust(MIB, b"\0")


@pytest.mark.kvm
def test_the_vmm_and_the_other_devices_carry_on(spawn, network, tmp_path: Path) -> None:
    images = {name: tmp_path / name for name in ("victim", "witness", "writable", "read_only")}
    for image in images.values():
        image.write_bytes(IMAGE)
    balloon = {"stats_polling_interval_s": 1, "free_page_hinting": True, "free_page_reporting": True}
    config = small_config(
        "hostile",
        "",
        memory=4096,
        drives=[drive(images[name], name) for name in ("victim", "witness")],
        network_interfaces=[{"iface_id": "eth0", "host_dev_name": make_tap(address=None)}],
        vsock={"guest_cid": 3, "uds_path": tmp_path / "v"},
        entropy={},
        balloon={"amount_mib": 0, "deflate_on_oom": False, **balloon},
        pmem=[
            {"id": "writable", "path_on_host": images["writable"]},
            {"id": "read_only", "path_on_host": images["read_only"], "read_only": True},
        ],
    )
    vm = spawn(config)
    vm.expect("READY")
    assert vm.api.get("/")["state"] == "Running"
    start, quiet, opened = time.monotonic(), own_kib(vm), descriptors(vm)

    with socket.create_server(str(tmp_path / "v_52"), family=socket.AF_UNIX, backlog=2000):
        vm.send("\n")
        vm.expect("SEND A FRAME")
        with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as wire:
            wire.sendto(b"\xff" * 60, ("tap0", 0))
        vm.expect("RULES DONE")
    sizes = []
    for _ in range(2):
        vm.send("s")
        vm.expect("STORM DONE")
        sizes.append(own_kib(vm))
    assert vm.api.get("/")["state"] == "Running"
    assert sizes[1] - quiet < 4096 and sizes[1] - sizes[0] < 256
    wait_until(lambda: descriptors(vm) <= opened, lambda: f"{opened} descriptors, not {descriptors(vm)}")

    vm.send("q")
    assert "ALL WORK" in vm.finish()
    for name in "witness", "writable", "read_only":
        assert images[name].read_bytes() == IMAGE
    assert images["victim"].stat().st_size == len(IMAGE)

    # Each of six devices gets ten lines, and then one every five seconds, for well over a thousand offences.
    for device in "drive victim", "eth0", "vsock", "entropy", "balloon", "pmem writable":
        assert f"{device}: a chain is cyclic" in vm.stderr
    assert not re.search("witness.*needs a reset", vm.stderr)
    assert len(vm.stderr.splitlines()) < 6 * (12 + (time.monotonic() - start) / 5)
