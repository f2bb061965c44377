"""The network device against Linux's own driver."""

import array
import fcntl
import socket
import struct
import time
from pathlib import Path

import pytest
from harness import Linux, cpu_seconds, linux_config, make_tap, private_network, sh, wait_until
from harness.process import status, thread_named
from network import GUEST_ADDRESS, GUEST_MAC, HOST_ADDRESS, METRICS, bring_up, interface, start_counting, transfer

MIB = 1 << 20
UNLIMITED = {"bandwidth": {"size": 0, "refill_time": 0}, "ops": {"size": 0, "refill_time": 0}}
DRIVER = "/sys/bus/virtio/drivers/virtio_net"
ONE_FRAME_AN_HOUR = {"ops": {"size": 1, "refill_time": 3_600_000}}


@pytest.fixture(scope="module")
def guest():
    interfaces = [interface(guest_mac=GUEST_MAC, mtu=9000), interface("eth1", "tap1")]
    config = linux_config(programs=["transfer"], network_interfaces=interfaces, metrics=METRICS)
    with private_network():
        Path("/proc/sys/net/ipv6/conf/default/disable_ipv6").write_text("1")
        make_tap("tap0")
        make_tap("tap1", "198.51.100.1/24")
        sh("ip", "neighbour", "add", GUEST_ADDRESS, "lladdr", GUEST_MAC, "dev", "tap0")
        with Linux(config) as linux:
            bring_up(linux)
            yield linux


@pytest.fixture
def limit(guest):
    """Sets eth0's limiters for one test."""

    def patch(rx: dict = UNLIMITED, tx: dict = UNLIMITED) -> None:
        limiters = {"rx_rate_limiter": UNLIMITED | rx, "tx_rate_limiter": UNLIMITED | tx}
        guest.api.patch("/network-interfaces/eth0", {"iface_id": "eth0", **limiters})

    yield patch
    patch()


def segments_in_software(tap: str = "tap0") -> bool:
    """Whether the host has to cut up large TCP packets for that tap: ETHTOOL_GTSO, through SIOCETHTOOL."""
    value = array.array("I", [0x1E, 0])
    with socket.socket(type=socket.SOCK_DGRAM) as any_socket:
        fcntl.ioctl(any_socket, 0x8946, struct.pack("16sP16x", tap.encode(), value.buffer_info()[0]))
    return not value[1]


def flood(count: int) -> None:
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        for _ in range(count):
            sender.sendto(bytes(1000), (GUEST_ADDRESS, 9))


def io_thread_wakeups(pid: int) -> int:
    seen = status(thread_named(pid, "vmm_io"))
    return int(seen["voluntary_ctxt_switches"][0]) + int(seen["nonvoluntary_ctxt_switches"][0])


def assert_sleeps_through_a_flood(guest: Linux) -> None:
    """The tap holds frames that the guest cannot take. Neither those nor new ones may keep the VMM busy."""
    flood(600)
    time.sleep(0.5)
    wakeups, cpu = io_thread_wakeups(guest.pid), cpu_seconds(guest.pid)
    for _ in range(50):
        flood(2)
        time.sleep(0.02)
    assert io_thread_wakeups(guest.pid) - wakeups < 10
    assert cpu_seconds(guest.pid) - cpu < 0.5


@pytest.mark.linux
def test_mac_and_mtu_reach_the_guest(guest):
    assert guest.run("cd /sys/class/net; cat eth0/address eth0/mtu eth1/mtu").split() == [GUEST_MAC, "9000", "1500"]
    sh("ip", "link", "set", "tap0", "mtu", 9000)
    guest.run(f"ping -c 1 -s 8972 {HOST_ADDRESS}")
    sh("ip", "link", "set", "tap0", "mtu", 1500)


@pytest.mark.linux
@pytest.mark.parametrize(("direction", "side"), [("send", "tx"), ("receive", "rx")])
@pytest.mark.parallel
def test_bulk_data_is_intact_and_offloaded(guest, direction, side):
    growth = start_counting(guest, "net_eth0")
    transfer(guest, direction, 8 * MIB)
    counters = growth()
    assert 8 * MIB < counters[f"{side}_bytes_count"] < 10 * MIB
    assert counters[f"{side}_bytes_count"] / counters[f"{side}_packets_count"] > 1514
    assert counters["rx_fails"] == counters["tx_fails"] == counters["tx_spoofed_mac_count"] == 0


@pytest.mark.linux
@pytest.mark.parametrize(("direction", "side"), [("send", "tx"), ("receive", "rx")])
def test_a_limiter_holds_its_direction_back(guest, limit, direction, side):
    limit(**{side: {"bandwidth": {"size": 5_000, "refill_time": 100}}})  # which even a busy emulator exceeds
    growth = start_counting(guest, "net_eth0")
    start = time.monotonic()
    transfer(guest, direction, 175_000)
    assert time.monotonic() - start > 2  # the first bucket and one packet of 64 KiB go on credit
    counters = growth()
    throttled = {side for side in ("rx", "tx") if counters[f"{side}_rate_limiter_throttled"]}
    assert throttled == {side}


@pytest.mark.linux
def test_a_throttled_interface_sleeps_until_a_patch_frees_it(guest, limit):
    limit(rx=ONE_FRAME_AN_HOUR)
    assert_sleeps_through_a_flood(guest)
    assert guest.attempt(f"ping -c 1 -W 1 {HOST_ADDRESS}")[0] == 1
    limit()
    guest.run(f"ping -c 1 {HOST_ADDRESS}")


@pytest.mark.linux
def test_an_interface_without_buffers_sleeps(guest):
    growth = start_counting(guest, "net_eth0")
    guest.run("ifconfig eth0 down")
    assert_sleeps_through_a_flood(guest)
    assert growth()["no_rx_avail_buffer"] > 0
    bring_up(guest)
    transfer(guest, "receive", MIB)


@pytest.mark.linux
def test_the_taps_offloads_follow_the_driver_through_a_rebind(guest):
    assert not segments_in_software()
    flood(100)
    guest.run(f"device=$(basename $(readlink /sys/class/net/eth0/device)); echo $device >{DRIVER}/unbind")
    assert segments_in_software()
    guest.run(f"echo $device >{DRIVER}/bind")
    bring_up(guest)
    assert not segments_in_software()
    transfer(guest, "receive", MIB)


@pytest.mark.linux
def test_a_deleted_tap_costs_only_its_interface(guest):
    guest.run("ifconfig eth1 198.51.100.2 up; ping -c 1 198.51.100.1")
    growth = start_counting(guest, "net_eth1")
    sh("ip", "link", "delete", "tap1")
    guest.expect_log("interface eth1: its tap or peer is gone")
    assert guest.attempt("ping -c 5 -i 0.05 -W 1 198.51.100.1")[0] == 1
    assert growth()["tx_fails"] >= 5
    assert guest.stderr.count("interface eth1") == 1
    guest.run("ifconfig eth1 down")
    transfer(guest, "send", MIB)


@pytest.mark.linux
def test_frames_wait_while_paused_and_a_restore_prepares_a_fresh_tap(guest, boot_linux, tmp_path):
    received = int(guest.run("cat /sys/class/net/eth0/statistics/rx_packets"))
    guest.api.snapshot(tmp_path / "state", tmp_path / "memory")
    flood(50)
    time.sleep(0.3)
    guest.api.put("/snapshot/create", {"snapshot_path": tmp_path / "later", "mem_file_path": tmp_path / "same"})
    assert changed_pages(tmp_path / "memory", tmp_path / "same") <= 1  # each snapshot writes its own mark
    guest.api.resume()
    wait_until(lambda: int(guest.run("cat /sys/class/net/eth0/statistics/rx_packets")) >= received + 50, "the frames")

    with private_network():
        make_tap("fresh")
        sh("ip", "link", "set", "fresh", "address", guest.run("awk '/eth0/ {print $4}' /proc/net/arp"))
        assert segments_in_software("fresh")
        clone = boot_linux()
        overrides = [interface(tap="fresh")]
        clone.api.restore(tmp_path / "state", tmp_path / "memory", network_overrides=overrides)
        assert not segments_in_software("fresh")
        transfer(clone, "receive", MIB)
        transfer(clone, "send", MIB)


def changed_pages(one: Path, other: Path) -> int:
    changed = 0
    with open(one, "rb") as first, open(other, "rb") as second:
        while a := first.read(MIB):
            if a != (b := second.read(MIB)):
                changed += sum(a[at : at + 4096] != b[at : at + 4096] for at in range(0, MIB, 4096))
    return changed


def test_taps_and_addresses_are_not_shared(network, spawn):
    first, second = spawn(), spawn()
    route = "/network-interfaces/"
    first.api.put(route + "a", interface("a", guest_mac="06:00:00:00:00:0A"))
    assert first.api.get("/vm/config")["network-interfaces"][0]["guest_mac"] == "06:00:00:00:00:0a"
    assert "is in use" in second.api.refused("PUT", route + "a", interface("a"))
    twin = interface("b", "tap1", guest_mac="06:00:00:00:00:0A")
    assert "interface a already has" in first.api.refused("PUT", route + "b", twin)

    first.api.put(route + "a", interface("a", guest_mac="06:00:00:00:00:0a", mtu=1400))
    assert "another kind of device" in first.api.refused("PUT", route + "a", interface("a", "lo"))
    assert "is in use" in second.api.refused("PUT", route + "a", interface("a"))
    first.api.put(route + "a", interface("a", "tap1"))
    second.api.put(route + "a", interface("a"))


@pytest.mark.parametrize("name", ["", "tap%d", "a b", "..", "x" * 16])
def test_a_bad_tap_name_is_refused(network, spawn, name):
    assert "cannot name a tap" in spawn().api.refused("PUT", "/network-interfaces/eth0", interface(tap=name))
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
