"""usage: scripts/bench net_slots [COUNT]

How long network slots take to make, and the latency that one adds.

It needs no VM: it echoes UDP on the tap in the guest's place. The same round trip is timed through a bare tap
and through the first and last slots, in turns. Everything happens in private namespaces.
"""

import fcntl
import os
import socket
import statistics
import struct
import sys
import time
from pathlib import Path

from harness import make_tap, sh
from harness.host import in_network
from slots import GATEWAY, GUEST_ADDRESS, private_slots

TUNSETIFF, IFF_TAP_NO_PI = 0x400454CA, 0x1002
ROUND_TRIPS = 20_000


def open_tap() -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", b"tap0", IFF_TAP_NO_PI))
    sh("ip", "neighbour", "add", GUEST_ADDRESS, "lladdr", "06:00:00:00:00:02", "dev", "tap0")
    return tap


def round_trip(client: socket.socket, tap: int) -> float:
    """In microseconds. Swapping addresses and ports leaves the checksums right."""
    start = time.perf_counter_ns()
    client.send(b"ping")
    frame = os.read(tap, 2048)
    macs, addresses, ports = frame[6:12] + frame[:6], frame[30:34] + frame[26:30], frame[36:38] + frame[34:36]
    os.write(tap, macs + frame[12:26] + addresses + ports + frame[38:])
    assert client.recv(16) == b"ping"
    return (time.perf_counter_ns() - start) / 1000


def available_mib() -> float:
    return int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) / 1024


def main(count: int) -> None:
    with private_slots() as slots:

        def timed(what: str, command: str) -> dict[str, str]:
            start = time.monotonic()
            printed = slots.run(command, f"1-{count}")
            print(f"{what} {count} slots: {time.monotonic() - start:.2f} s")
            return printed

        memory = available_mib()
        addresses = timed("add", "add")
        print(f"host memory for each: {(memory - available_mib()) * 1024 / count:.0f} KiB")
        assert timed("add again", "add") == addresses and len(addresses) == count

        Path("/proc/sys/net/ipv6/conf/default/disable_ipv6").write_text("1")
        make_tap("tap0", f"{GATEWAY}/24")
        paths = {"bare tap": (GUEST_ADDRESS, open_tap())}
        for slot in (1, count):
            with in_network(f"{slots.folder}/vmm-slot-{slot}"):
                paths[f"slot {slot}"] = (addresses[f"vmm-slot-{slot}"], open_tap())
        clients = {name: socket.socket(type=socket.SOCK_DGRAM) for name in paths}
        times = {name: [] for name in paths}
        for name, (address, _) in paths.items():
            clients[name].connect((address, 7))
        for _ in range(ROUND_TRIPS):
            for name, (_, tap) in paths.items():
                times[name].append(round_trip(clients[name], tap))
        for name, samples in times.items():
            percentiles = statistics.quantiles(samples, n=100)
            print(f"round trip, {name}: median {percentiles[49]:.1f} us, 99th percentile {percentiles[98]:.1f} us")
        timed("remove", "remove")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
