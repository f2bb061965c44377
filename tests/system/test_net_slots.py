"""scripts/vmm-net-slots, and clones of one snapshot in its slots."""

import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from harness import TIMEOUT, linux_config, sh, wait_until
from harness.host import write_script
from slots import GATEWAY, GUEST_ADDRESS, HOST_ADDRESS, Slots, private_slots


@pytest.fixture
def slots():
    with private_slots() as sandbox:
        yield sandbox


def traces(slots: Slots) -> tuple[list[str], list[str]]:
    """The namespaces, and the host's links with their indexes, which change if a link is made again."""
    return sorted(os.listdir(slots.folder)), [f"{index} {name}" for index, name in socket.if_nameindex()[1:]]


def with_nft(folder: Path, script: str) -> dict[str, str]:
    """An environment in which that script runs in place of nft."""
    write_script(folder / "nft", script)
    return os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}


def test_add_and_remove_are_idempotent(slots):
    assert slots.run("add", "1-2", 300) == {
        "vmm-slot-1": "10.241.0.1",
        "vmm-slot-2": "10.241.0.2",
        "vmm-slot-300": "10.241.1.44",
    }
    before = traces(slots)
    assert list(slots.run("add", "1-3")) == ["vmm-slot-1", "vmm-slot-2", "vmm-slot-3"]
    assert list(slots.run("list")) == ["vmm-slot-1", "vmm-slot-2", "vmm-slot-3", "vmm-slot-300"]
    slots.run("remove", "3-9")
    assert traces(slots) == before
    for _ in range(2):
        slots.run("remove", "1-300")
        assert traces(slots) == ([], [])


def test_options_reach_the_slot_and_cannot_change_under_it(slots):
    options = ["--tap", "vm0", "--user", 4242, "--guest", "172.16.0.2", "--gateway", "172.16.0.1/30"]
    options += ["--gateway-mac", "06:AA:00:00:00:01", "--pool", "10.9.0.0/24"]
    assert slots.run("add", *options, 7) == {"vmm-slot-7": "10.9.0.7"}
    tap = sh(*slots.enter(7), "ip", "-details", "address", "show", "vm0")
    assert "06:aa:00:00:00:01" in tap and "172.16.0.1/30" in tap and "user 4242" in tap
    before = traces(slots)
    refusal = slots.attempt("add", "6-8")
    assert refusal.returncode == 1 and "slot 7 exists with other settings" in refusal.stderr
    assert traces(slots) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("add", "needs slots"),
        ("add 0", "neither a slot"),
        ("add 5-2", "neither a slot"),
        ("add 1 --tap", "needs a value"),
        ("add --tap a/b 1", "--tap"),
        ("add --user no-such-user 1", "--user"),
        ("add --guest 192.168.241.256 1", "not an IPv4 address"),
        ("add --guest 192.168.7.2 1", "network of --gateway"),
        ("add --gateway 192.168.241.1 1", "prefix length"),
        ("add --gateway-mac 06:00 1", "--gateway-mac"),
        ("add --pool 10.0.0.1/24 1", "start of a network"),
        ("add --pool 192.168.0.0/16 1", "holds the guest's address"),
        ("add --pool 10.0.0.0/24 254", "no address for slot 254"),
        ("remove --tap x 1", "no option --tap"),
    ],
)
def test_bad_arguments_make_nothing(slots, arguments, message):
    refusal = slots.attempt(*arguments.split())
    assert refusal.returncode == 1 and message in refusal.stderr
    assert traces(slots) == ([], [])


def test_a_failure_takes_back_only_the_new_slots(slots, tmp_path):
    slots.run("add", 2)
    before = traces(slots)
    failure = slots.attempt("add", "1-20", env=with_nft(tmp_path, 'case "$1" in *10.241.0.19\\ *) exit 1 ;; esac'))
    assert failure.returncode == 1 and "removed the slots that it had begun" in failure.stderr
    assert traces(slots) == before


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
def test_an_interrupted_run_is_taken_back_or_mended(slots, tmp_path, ending):
    stuck = with_nft(tmp_path, f"touch {tmp_path}/reached; exec sleep {TIMEOUT}")
    with subprocess.Popen(slots.command("add", 1), env=stuck, start_new_session=True) as run:
        wait_until((tmp_path / "reached").exists, "the script to reach nft")
        os.killpg(run.pid, ending)
    assert bool(traces(slots)[0]) == (ending == signal.SIGKILL)
    assert slots.run("list") == {}
    slots.run("add", 1)
    assert "dnat to" in sh(*slots.enter(1), "nft", "list", "ruleset")


@pytest.mark.linux
def test_three_clones_share_an_address_and_are_all_reachable(slots, boot_linux, tmp_path):
    addresses = slots.run("add", "1-4")
    slots.run("add", "--gateway-mac", "06:00:00:00:00:99", 5)
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    config = linux_config(network_interfaces=[{"iface_id": "eth0", "host_dev_name": "tap0"}])
    template = boot_linux(config, prefix=slots.enter(4))
    template.run(f"ip address add {GUEST_ADDRESS}/24 dev eth0; ip link set eth0 up; ip route add default via {GATEWAY}")
    template.run(f"httpd -h /tmp && ping -c 1 {HOST_ADDRESS}")
    # A neighbour entry that a clone can never renew, so that only a slot with the same MAC address can work.
    template.run(f"arp -s {GATEWAY} $(awk '/eth0/ {{print $4}}' /proc/net/arp)")
    template.api.snapshot(tmp_path / "state", tmp_path / "memory")
    template.close()

    clones = {slot: boot_linux(prefix=slots.enter(slot)) for slot in (1, 2, 3, 5)}
    for clone in clones.values():
        clone.api.restore(tmp_path / "state", tmp_path / "memory")
    assert clones.pop(5).attempt(f"ping -c 1 -W 1 {HOST_ADDRESS}")[0] == 1

    with socket.create_server((HOST_ADDRESS, 7000)) as server:
        server.settimeout(TIMEOUT)
        for slot, clone in clones.items():
            clone.start(f"nc {HOST_ADDRESS} 7000 >/tmp/name")
            connection, (source, _) = server.accept()
            with connection:
                connection.sendall(f"clone {slot}".encode())
            assert source == addresses[f"vmm-slot-{slot}"] and clone.result()[0] == 0

    connections = {slot: socket.create_connection((addresses[f"vmm-slot-{slot}"], 80), TIMEOUT) for slot in clones}
    for slot, connection in connections.items():
        with connection:
            connection.sendall(b"GET /name HTTP/1.0\r\n\r\n")
            assert connection.makefile().read().endswith(f"clone {slot}")
    assert clones[1].attempt(f"ping -c 1 -W 1 {addresses['vmm-slot-2']}")[0] == 1
