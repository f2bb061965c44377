"""A small internet for `--net user`: a namespace with servers and no route out, and hosts that are linked to it."""

import contextlib
import fcntl
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator

from harness import private_network
from harness.host import ip

PORT, OTHER_PORT, LATE_PORT = 7000, 7001, 7002
STRAYS = 30
PUBLIC, PUBLIC6, PRIVATE, PRIVATE6, LINK_LOCAL = "203.0.113.2", "2001:db8::2", "10.9.0.2", "fd00::2", "169.254.77.77"
HOST, HOST6 = "203.0.113.1", "2001:db8::1"
FARM = "198.51.100.128/25"  # all of it is the world's
ZONE = {
    "example.test": [PUBLIC],
    "noisy.test": [PUBLIC],
    "secret.test": [PUBLIC],
    "port.test": ["198.51.100.130"],
    "www.wild.test": ["198.51.100.131"],
    "tcp.wild.test": ["198.51.100.132"],
    "big.wild.test": [f"198.51.100.{number}" for number in range(160, 255)],
    "six.wild.test": [PUBLIC6],
    "home.wild.test": [HOST],
    "link.wild.test": [LINK_LOCAL],
    "inner.wild.test": [PRIVATE],
}
A, CNAME, AAAA = 1, 5, 28
TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000


@contextlib.contextmanager
def attending(handlers: dict[socket.socket | int, Callable]) -> Iterator[None]:
    """Calls each handler on a thread, whenever its socket or descriptor is readable."""

    def loop() -> None:
        while stop not in (ready := select.select([stop, *handlers], [], [])[0]):
            for source in ready:
                with contextlib.suppress(OSError):
                    handlers[source](source)

    stop, stopper = socket.socketpair()
    thread = threading.Thread(target=loop)
    thread.start()
    try:
        yield
    finally:
        stopper.close()
        thread.join()
        for source in (stop, *handlers):
            os.close(source if isinstance(source, int) else source.detach())


def listen(address: str, port: int, kind: int = socket.SOCK_STREAM) -> socket.socket:
    server = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind)
    server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    server.bind((address, port))
    if kind == socket.SOCK_STREAM:
        server.listen(64)
    return server


def each_client(serve: Callable[[socket.socket], None]) -> Callable[[socket.socket], None]:
    def talk(client: socket.socket) -> None:
        with client, contextlib.suppress(OSError):
            serve(client)

    return lambda server: threading.Thread(target=talk, args=[server.accept()[0]], daemon=True).start()


def greeter(name: str) -> contextlib.AbstractContextManager:
    """Gives its name by HTTP on two ports, and by UDP on the first port of PUBLIC and PUBLIC6."""

    def greet(client: socket.socket) -> None:
        client.recv(4096)
        client.sendall(f"HTTP/1.0 200 OK\r\nContent-Length: {len(name) + 1}\r\n\r\n{name}\n".encode())

    def greet_late(client: socket.socket) -> None:
        """In two parts, and only after the client has shut down its side."""
        while client.recv(4096):
            pass
        client.sendall(b"hello ")
        time.sleep(0.3)
        client.sendall(name.encode())

    handlers = {listen("::", port): each_client(greet) for port in (PORT, OTHER_PORT)}
    handlers[listen("::", LATE_PORT)] = each_client(greet_late)
    for address in (PUBLIC, PUBLIC6) if name == "world" else ():
        handlers[listen(address, PORT, socket.SOCK_DGRAM)] = lambda it: it.sendto(name.encode(), it.recvfrom(9)[1])
    return attending(handlers)


def question(query: bytes) -> tuple[str, int, int]:
    """Its name, its type, and where it ends."""
    labels, at = [], 12
    while query[at]:
        labels.append(query[at + 1 : at + 1 + query[at]].decode())
        at += 1 + query[at]
    return ".".join(labels), int.from_bytes(query[at + 1 : at + 3]), at + 5


def answer(query: bytes, limit: int) -> bytes:
    """The addresses are those of an alias. An answer over the limit is only marked as truncated."""
    name, kind, end = question(query)
    family = {A: socket.AF_INET, AAAA: socket.AF_INET6}.get(kind)
    addresses = [socket.inet_pton(family, at) for at in ZONE.get(name, []) if family and (":" in at) == (kind == AAAA)]
    records = [struct.pack(">3HIH", 0xC00C, CNAME, 1, 60, 7) + b"\5alias\0"] if addresses else []
    records += [struct.pack(">3HIH", 0xC000 + end + 12, kind, 1, 60, len(data)) + data for data in addresses]
    flags = 0x8180 if name in ZONE else 0x8183
    if end + sum(map(len, records)) > limit:
        flags, records = flags | 0x200, []
    return query[:2] + struct.pack(">5H", flags, 1, len(records), 0, 0) + query[12:end] + b"".join(records)


@contextlib.contextmanager
def resolver(address: str) -> Iterator[set[tuple[str, str]]]:
    """Serves ZONE. Yields the set of what it is asked: each name, with "udp" or "tcp"."""

    def by_udp(server: socket.socket) -> None:
        query, client = server.recvfrom(512)
        asked.add((question(query)[0], "udp"))
        # It has learnt the query's port on the host, and sends there ahead of the answer.
        if b"noisy" in query:
            with socket.socket(type=socket.SOCK_DGRAM) as stranger:
                for _ in range(STRAYS):
                    stranger.sendto(b"the host's own", ("127.0.0.1", client[1]))
        server.sendto(answer(query, 512), client)

    def by_tcp(client: socket.socket) -> None:
        while query := client.recv(int.from_bytes(client.recv(2, socket.MSG_WAITALL)), socket.MSG_WAITALL):
            asked.add((question(query)[0], "tcp"))
            reply = answer(query, 65535)
            client.sendall(len(reply).to_bytes(2) + reply)

    asked = set()
    with attending({listen(address, 53, socket.SOCK_DGRAM): by_udp, listen(address, 53): each_client(by_tcp)}):
        yield asked


@contextlib.contextmanager
def world() -> Iterator[str]:
    """Moves this thread there, and yields the namespace's path."""
    with private_network(), open("/proc/thread-self/ns/net") as namespace:
        addresses = [PUBLIC, f"{PUBLIC6} nodad", PRIVATE, f"{PRIVATE6} nodad", LINK_LOCAL]
        ip(*(f"address add dev lo {address}" for address in addresses), f"route add local {FARM} dev lo")
        with greeter("world"), resolver(PUBLIC), resolver(PUBLIC6):
            yield f"/proc/{os.getpid()}/fd/{namespace.fileno()}"


@contextlib.contextmanager
def host_on_ethernet(beyond: str, name: str, address: str | None, address6: str) -> Iterator[None]:
    with private_network():
        ip(
            f"link add out type veth peer name {name} netns {beyond}",
            "link set out addrgenmode none",
            "link set out up",
        )
        far = [f"link set {name} up", f"address add fe80::2/64 dev {name} nodad", f"route add {address6} dev {name}"]
        near = ["address add fe80::9/64 dev out nodad", f"address add {address6} dev out nodad"]
        near.append("route add default via fe80::2 dev out")
        if address:
            far.append(f"route add {address} dev {name}")
            near += [f"address add {address}/24 dev out", f"route add default via {PUBLIC}"]
        ip(*far, inside=beyond)
        ip(*near)
        yield


def open_tun(name: str) -> int:
    fd = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(fd, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
    return fd


@contextlib.contextmanager
def host_in_tunnel(beyond: str, address: str) -> Iterator[None]:
    """As behind WireGuard: the way out has no MAC address, and its route no gateway."""
    with private_network():
        near, far = open_tun("near"), open_tun("far")
        with attending(
            {near: lambda _: os.write(far, os.read(near, 2048)), far: lambda _: os.write(near, os.read(far, 2048))}
        ):
            ip(
                f"link set far netns {beyond}",
                "link set near up",
                f"address add {address} dev near",
                "route add default dev near",
            )
            ip("link set far up", f"route add {address} dev far", inside=beyond)
            yield
