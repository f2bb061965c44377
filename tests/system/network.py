"""What the network and metadata tests share."""

import array
import functools
import socket
from collections.abc import Callable

from harness import TIMEOUT, Linux

from devices import counters

HOST_ADDRESS = "192.0.2.1"
GUEST_ADDRESS = "192.0.2.2"
GUEST_MAC = "06:00:c0:00:02:02"
METRICS = {"metrics_path": "metrics"}  # in the VMM's folder


def interface(iface_id: str = "eth0", tap: str = "tap0", **more) -> dict:
    return {"iface_id": iface_id, "host_dev_name": tap, **more}


def bring_up(guest: Linux) -> None:
    guest.run(f"echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6; ifconfig lo up; ifconfig eth0 {GUEST_ADDRESS} up")


def start_counting(guest: Linux, group: str) -> Callable[[], dict[str, int]]:
    """Returns a function that gives the growth of a group's counters from now on."""
    totals = functools.partial(counters, guest, guest.dir / METRICS["metrics_path"], group)
    before = totals()
    return lambda: {name: total - before[name] for name, total in totals().items()}


@functools.cache
def pattern(size: int) -> bytes:
    """What tests/guests/linux/transfer.c sends and expects."""
    words = array.array("I", range(65521))
    words.byteswap()
    return (words.tobytes() * (size // (4 * len(words)) + 1))[:size]


def transfer(guest: Linux, direction: str, size: int) -> None:
    """Has the guest "send" or "receive" that much over TCP, and checks every byte."""
    with socket.create_server((HOST_ADDRESS, 0)) as server:
        server.settimeout(TIMEOUT)
        guest.start(f"transfer {direction} {HOST_ADDRESS} {server.getsockname()[1]} {size}")
        with server.accept()[0] as connection:
            connection.settimeout(TIMEOUT)
            if direction == "receive":
                connection.sendall(pattern(size))
            with connection.makefile("rb") as stream:
                intact = stream.read() == (pattern(size) if direction == "send" else b"")
    assert guest.result() == (0, "") and intact
