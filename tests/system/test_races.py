"""The whole executable under ThreadSanitizer, with every kind of thread busy at once."""

import json

import pytest
from harness import BUILD, drive, linux_config, make_tap

from devices import vsock_dial

pytestmark = pytest.mark.linux

METADATA = "169.254.77.77"
LOAD = f"""
ip address add 192.0.2.2/24 dev eth0 && ip link set eth0 up && ip route add {METADATA} dev eth0
repeat() {{ name=$1; shift; while [ ! -e /tmp/stop ]; do "$@" >/dev/null 2>&1 && touch /tmp/ran.$name; done; }}
for disk in vda vdb; do repeat $disk dd if=/dev/zero of=/dev/$disk bs=64k count=8 conv=fsync & done
repeat entropy head -c 64 /dev/hwrng &
repeat metadata wget -q -O - http://{METADATA}/turn &
"""


def test_the_api_against_a_busy_guest(boot_linux, network, tmp_path):
    for image in ("async", "sync", "other"):
        (tmp_path / image).write_bytes(bytes(1 << 20))
    (tmp_path / "metadata").write_text(json.dumps({"turn": "none"}))
    config = linux_config(
        vcpus=2,
        machine={"track_dirty_pages": True},
        drives=[
            drive(tmp_path / "async", "async", cache_type="Writeback"),
            drive(tmp_path / "sync", "sync", cache_type="Writeback", io_engine="Sync"),
        ],
        network_interfaces=[{"iface_id": "net", "host_dev_name": make_tap()}],
        mmds_config={"network_interfaces": ["net"], "ipv4_address": METADATA},
        vsock={"guest_cid": 3, "uds_path": tmp_path / "vsock"},
        balloon={"amount_mib": 0, "deflate_on_oom": True, "stats_polling_interval_s": 1},
        entropy={},
    )
    flags = ["--metadata", tmp_path / "metadata", "--metrics-path", tmp_path / "metrics"]
    # The sanitizer's address ranges do not allow for the randomisation of recent kernels.
    vm = boot_linux(config, flags, binary=BUILD.with_name("build-thread") / "vmm", prefix=["setarch", "-R"])
    vm.run(LOAD.strip())

    for turn in range(4):
        limiter = {"ops": {"size": 1000 + turn, "refill_time": 100}}
        vm.api.patch("/drives/sync", {"drive_id": "sync", "path_on_host": tmp_path / ("other", "sync")[turn % 2]})
        vm.api.patch("/drives/async", {"drive_id": "async", "rate_limiter": limiter})
        vm.api.patch("/network-interfaces/net", {"iface_id": "net", "tx_rate_limiter": limiter})
        vm.api.patch("/mmds", {"turn": str(turn)})
        vm.api.patch("/balloon", {"amount_mib": turn % 2})
        vm.api.get("/balloon/statistics")
        vm.api.action("FlushMetrics")
        with vsock_dial(tmp_path / "vsock", 9) as client:
            assert client.recv(1) == b""
        vm.api.snapshot(tmp_path / "state", tmp_path / "memory", snapshot_type="Diff" if turn else "Full")
        vm.api.resume()
        vm.run("true")

    vm.run("until [ $(ls /tmp/ran.* | wc -l) = 4 ]; do sleep 0.2; done 2>/dev/null")
    vm.start("reboot -f")
    assert vm.wait() == 0 and "Sanitizer" not in vm.stderr, vm.stderr
