"""Network and vsock traffic of the benchmark guest.

Frames wait in the kernel on the host's side, queued before the clock starts or checked after it stops, so the rate is
the VMM's and no frame is lost to a slow Python.
"""

import functools
import socket
from pathlib import Path

from harness import TIMEOUT, make_tap, private_network, sh

from .core import Benchmark, Subject, io_guest, timed_io

PERIOD = 251  # as in the guest
ETHERTYPE = 0x88B5
SO_RCVBUFFORCE = 33
VSOCK_PORT = 5000
TAP_QUEUE = 32767  # the most that newer kernels allow
ETHERNET_HEADER = bytes([2, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 1]) + ETHERTYPE.to_bytes(2, "big")


def pattern(size: int) -> bytes:
    return (bytes(range(PERIOD)) * (size // PERIOD + 1))[:size]


def net(name: str, op: str, size: int, count: int, subject: Subject, **options) -> dict:
    count, stream = min(subject.scaled(count), TAP_QUEUE - 1), pattern(size + PERIOD)
    payloads = [stream[offset : offset + size] for offset in range(PERIOD)]
    with private_network(), socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as wire:
        Path("/proc/sys/net/ipv6/conf/default/disable_ipv6").write_text("1")
        tap = make_tap(address=None)
        sh("ip", "link", "set", tap, "mtu", 65521, "txqueuelen", TAP_QUEUE, "address", "02:00:00:00:00:01")
        wire.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 29)
        wire.bind((tap, ETHERTYPE))
        wire.settimeout(TIMEOUT)
        interface = {"iface_id": "net", "host_dev_name": tap, **options}
        with io_guest(subject, f"device=net op={op} size={size} count={count}", network_interfaces=[interface]) as vm:
            vm.until(b"READY\n")
            for frame in range(count if op == "receive" else 0):
                wire.send(ETHERNET_HEADER + payloads[frame % PERIOD])
            result = timed_io(vm, name, count, size)
        for frame in range(count if op == "send" else 0):
            assert wire.recv(65536)[len(ETHERNET_HEADER) :] == payloads[frame % PERIOD], f"frame {frame} is wrong"
    return result


def vsock(name: str, op: str, size: int, count: int, subject: Subject) -> dict:
    def exchange() -> None:
        if op == "receive":
            connection.sendall(stream)
        else:
            assert connection.recv_into(received, 0, socket.MSG_WAITALL) == len(received)

    count, path = subject.scaled(count), subject.scratch / "vsock"
    stream, received = pattern(size * count), bytearray(b"?" * (size * count if op == "send" else 0))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{path}_{VSOCK_PORT}")
        listener.listen()
        listener.settimeout(TIMEOUT)
        arguments, device = f"device=vsock op={op} size={size} count={count}", {"guest_cid": 3, "uds_path": path}
        with io_guest(subject, arguments, vsock=device) as vm, listener.accept()[0] as connection:
            vm.until(b"READY\n")
            result = timed_io(vm, name, count, size, exchange)
    for left in subject.scratch.glob("vsock*"):
        left.unlink()
    assert op == "receive" or received == stream, "the stream is wrong"
    return result


BENCHMARKS = [
    Benchmark(name, functools.partial(device, name, *shape), 9, guest="io")
    for device, name, *shape in (
        (net, "net_send_small", "send", 50, 30_000),
        (net, "net_receive_small", "receive", 50, 30_000),
        (net, "net_send_bulk", "send", 60_000, 5_000),
        (net, "net_receive_bulk", "receive", 60_000, 5_000),
        (vsock, "vsock_send_small", "send", 64, 200_000),
        (vsock, "vsock_send_bulk", "send", 65_536, 8_000),
        (vsock, "vsock_receive_bulk", "receive", 65_536, 8_000),
    )
]
