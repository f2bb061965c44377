"""Linux across snapshots: under load, while it starts its CPUs, and over a long pause."""

import os
import re
import socket
import time
from pathlib import Path

import pytest
from harness import TIMEOUT, VMM, Linux, drive, linux_config, make_tap, sh, wait_until
from network import GUEST_ADDRESS
from snapshots import assert_same_memory, data_bytes

from devices import MIB, confirmed, receive, vsock_dial

pytestmark = pytest.mark.linux

ECHO_PORT, REPORT_PORT = 7, 8


def boot_busy(boot_linux, folder: Path, **more) -> Linux:
    """See tests/guests/linux/busy.c."""
    (folder / "disk").write_bytes(bytes(MIB))
    guest = boot_linux(
        linux_config(
            programs=["busy"],
            machine={"track_dirty_pages": True},
            drives=[drive(folder / "disk")],
            network_interfaces=[{"iface_id": "eth0", "host_dev_name": make_tap()}],
            vsock={"guest_cid": 3, "uds_path": folder / "vsock"},
            **more,
        )
    )
    guest.run(f"ip address add {GUEST_ADDRESS}/24 dev eth0 && ip link set eth0 up && busy")
    return guest


def vsock_connect(folder: Path, port: int) -> socket.socket:
    return confirmed(vsock_dial(folder / "vsock", port))


def assert_echoes(connection: socket.socket) -> None:
    data = os.urandom(40000)
    connection.sendall(data)
    assert receive(connection, len(data)) == data


def progress(folder: Path) -> tuple[int, int]:
    with vsock_connect(folder, REPORT_PORT) as connection:
        rounds, naps, errors = map(int, receive(connection, 100).split())
    assert errors == 0
    return rounds, naps


def assert_progress(folder: Path) -> None:
    """Every disk writer finishes a round, and the timer of every CPU fires."""
    rounds, naps = progress(folder)
    wait_until(lambda: progress(folder)[0] > rounds, lambda: f"the writers: {rounds, naps}, then {progress(folder)}")
    wait_until(lambda: progress(folder)[1] > naps, lambda: f"the timers: {rounds, naps}, then {progress(folder)}")


@pytest.mark.parallel
def test_twenty_generations_under_load(boot_linux, network, tmp_path):
    state, memory = tmp_path / "s", tmp_path / "m"
    guest = boot_busy(boot_linux, tmp_path, vcpus=2)
    with socket.create_connection((GUEST_ADDRESS, ECHO_PORT), TIMEOUT) as tcp:
        for generation in range(20):
            in_flight = os.urandom(30000)
            with vsock_connect(tmp_path, ECHO_PORT) as vsock:
                assert_echoes(vsock)
                vsock.sendall(in_flight)
                tcp.sendall(in_flight)
                guest.api.snapshot(state, memory, snapshot_type="Diff" if generation % 2 else "Full")
            guest.close()
            guest = boot_linux()
            guest.api.restore(state, memory, track_dirty_pages=True)
            assert_progress(tmp_path)
            assert receive(tcp, len(in_flight)) == in_flight
    assert guest.run("dmesg -r | grep -E '^<[0-3]>' || true") == ""
    assert int(guest.run("ls /proc/$(pidof busy)/fd | wc -l")) < 20  # each restore has reset the vsock connections


@pytest.mark.parallel
def test_base_and_diffs_equal_a_full_dump(boot_linux, network, tmp_path):
    state, base, diff, full = (tmp_path / name for name in "sbdf")
    guest = boot_busy(boot_linux, tmp_path, memory=4096)
    with (
        socket.create_connection((GUEST_ADDRESS, ECHO_PORT), TIMEOUT) as tcp,
        vsock_connect(tmp_path, ECHO_PORT) as vsock,
    ):
        guest.api.snapshot(state, base)
        for _ in range(2):
            guest.api.resume()
            assert_echoes(tcp)
            assert_echoes(vsock)  # a snapshot alone resets nothing
            assert_progress(tmp_path)
            guest.api.snapshot(state, diff, snapshot_type="Diff")
        tcp.sendall(b"this arrives during the pause")
        vsock.sendall(b"and so does this")
        guest.api.snapshot(state, full)
    guest.close()
    assert data_bytes(diff) < data_bytes(full) / 4
    sh(VMM, "snapshot", "merge", base, diff)
    assert_same_memory(base, full)


def test_snapshots_while_the_other_cpus_start(boot_linux, spawn, tmp_path):
    guest, console, generations = spawn(linux_config("loglevel=7", vcpus=4)), "", 0
    guest.expect("Bringing up secondary CPUs")
    while "Brought up" not in console:
        guest.api.snapshot(tmp_path / "s", tmp_path / "m")
        console += guest.console
        guest.close()
        guest = boot_linux()
        guest.api.restore(tmp_path / "s", tmp_path / "m")
        generations += 1
        time.sleep(0.01 * generations)
    guest.wait_ready()
    assert guest.run("nproc") == "4"


def test_time_across_a_long_pause_and_a_clones_own_memory(boot_linux, tmp_path):
    """The lockup detector is set to report after 8 s rather than 20, so that the pause can be short.

    VMM_TEST_PAUSE=SECONDS makes it longer."""
    pause = int(os.environ.get("VMM_TEST_PAUSE", 12))
    guest = boot_linux(linux_config("watchdog_thresh=4 clocksource=kvm-clock"))
    uptime = float(guest.run("cut -d' ' -f1 /proc/uptime"))
    guest.api.snapshot(tmp_path / "s", tmp_path / "m")
    time.sleep(pause)
    guest.api.resume()
    assert "lockup" not in guest.run("sleep 2; dmesg")

    ages = []
    for clock_realtime in False, True:
        clone = boot_linux()
        clone.api.restore(tmp_path / "s", tmp_path / "m", clock_realtime=clock_realtime)
        ages.append(float(clone.run("cut -d' ' -f1 /proc/uptime")) - uptime)
        assert "lockup" not in clone.run("sleep 1; dmesg")
        own = re.search(r"Anonymous: +(\d+) kB", Path(f"/proc/{clone.pid}/smaps_rollup").read_text())
        print(f"an idle clone's own memory: {own[1]} KiB")
        assert int(own[1]) < 10 * 1024
    assert ages[1] > pause and ages[1] - ages[0] > pause / 2
