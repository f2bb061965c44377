"""The network of a container under vmm-runtime, from the guest, from its namespace and from next door."""

import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path

import pytest
from containers import Container, Runtime, config, namespaces, runtime_in
from harness import TIMEOUT, sh, wait_until
from harness.host import in_network
from name_server import ANSWER, ASK_BY_TCP, name_server, reply
from pods import IDLE, Network, pod_network, start_pod

pytestmark = pytest.mark.linux


@pytest.fixture(scope="module")
def network() -> Iterator[Network]:
    with pod_network() as network:
        yield network


@pytest.fixture(scope="module")
def runtime(tmp_path_factory, network: Network) -> Iterator[Runtime]:
    """It deletes the pod before the network goes."""
    with runtime_in(tmp_path_factory.mktemp("runtime")) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def pod(runtime: Runtime, network: Network) -> Container:
    return start_pod(runtime, "pod", network)


@pytest.fixture
def vacant() -> Iterator[Network]:
    with pod_network("vacant") as network:
        yield network


def test_the_guest_takes_over_the_namespaces_network(runtime: Runtime, pod: Container, network: Network) -> None:
    shown = pod.sh("ip address show net1; ip route")
    for part in (
        "mtu 1400",
        "02:00:00:00:00:07",
        "192.0.2.2/24 brd 192.0.2.255",
        "2001:db8::2/64",
        "default via 192.0.2.1",
    ):
        assert part in shown
    assert "Permission denied" in pod.sh("httpd -p 80 2>&1; :")
    pod.sh("ping -c1 -W60 198.51.100.1 && ping -c1 -W60 2001:db8::1")
    pod.sh("head -c 3000000 /dev/urandom >/data; httpd -p 8080 -h /")
    outside = ["ip", "netns", "exec", network.outside.name]
    sh(*outside, "busybox", "wget", "-Yoff", "-qO", pod.bundle / "fetched", "http://192.0.2.2:8080/data")
    assert (pod.bundle / "fetched").read_bytes() == (pod.bundle / "rootfs/data").read_bytes()
    bundle = runtime.bundle("intruder", config(linux={"namespaces": namespaces(network=network.inside)}))
    assert "the network of another container" in runtime.refusal("run", "-b", bundle, "intruder")
    pod.sh("ping -c1 -W60 192.0.2.1")


def test_an_engine_reaches_the_guest_from_inside_the_namespace(pod: Container, network: Network) -> None:
    pod.sh("httpd -p 127.0.0.1:8082 -h /etc; httpd -p 192.0.2.2:8083 -h /etc")
    for address in ("127.0.0.1", 8082), ("192.0.2.2", 8083):
        with in_network(network.inside), socket.create_connection(address, TIMEOUT) as client:
            assert client.getsockname()[0] == "192.0.0.8"
            client.sendall(b"GET /passwd HTTP/1.0\r\n\r\n")
            assert client.makefile().read().endswith("/home/user:/bin/sh\n")
    with in_network(network.inside), pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", 8083), TIMEOUT)


def datagram(source: str, destination: str, tags: bytes = b"") -> bytes:
    """A frame for the guest's port 9, which is closed."""
    header = bytes.fromhex("4500001c 00000000 4011 0000") + socket.inet_aton(source) + socket.inet_aton(destination)
    checksum = (-int.from_bytes(header) % 0xFFFF).to_bytes(2)
    start = bytes.fromhex("020000000007 020000000001") + tags + b"\x08\0"
    return start + header[:10] + checksum + header[12:] + bytes.fromhex("0009 0009 0008 0000")


def test_no_neighbor_reaches_the_guests_loopback(pod: Container, network: Network) -> None:
    def unwanted() -> int:
        return int(pod.sh("grep ^Udp: /proc/net/snmp").splitlines()[1].split()[2])

    before, q, ad = unwanted(), b"\x81\0\0\0", b"\x88\xa8\0\0"
    with in_network(network.outside), socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as wire:
        wire.bind(("peer", 0))
        for tags in b"", q, q + q, q + ad:
            wire.send(datagram("192.0.2.1", "127.0.0.1", tags))
            wire.send(datagram("127.0.0.11", "192.0.2.2", tags))
            wire.send(datagram("192.0.0.8", "192.0.2.2", tags))
        wire.send(datagram("192.0.2.1", "192.0.2.2"))
    assert wait_until(lambda: unwanted() - before, "the last datagram") == 1


def test_a_resolver_like_dockers(runtime: Runtime, vacant: Network) -> None:
    with contextlib.ExitStack() as stack:
        with in_network(vacant.inside):
            stack.enter_context(name_server("127.0.0.11", 0))
        container = runtime.start("resolving", config(IDLE, linux={"namespaces": namespaces(network=vacant.inside)}))
        assert ANSWER in container.sh("nslookup -type=a a.test 127.0.0.11") and container.sh(ASK_BY_TCP) == ANSWER

    # It asks other servers from the container's address, and so does the guest.
    query = bytes.fromhex("0001 0100 0001 0000 0000 0000") + b"\1a\4test\0\0\1\0\1"
    with in_network(vacant.outside), name_server("192.0.2.1", 53):
        assert ANSWER in container.sh("nslookup -type=a a.test 192.0.2.1")
        for kind, length in (socket.SOCK_DGRAM, b""), (socket.SOCK_STREAM, len(query).to_bytes(2)):
            with in_network(vacant.inside), socket.socket(type=kind) as client:
                client.settimeout(TIMEOUT)
                client.connect(("192.0.2.1", 53))
                client.send(length + query)
                assert client.recv(512).endswith(reply(query))
    container("delete", options=("--force",))
    with in_network(vacant.inside):
        assert sh("nft", "list", "tables") == ""
        assert Path("/proc/sys/net/ipv4/ip_local_port_range").read_text() == "32768\t60999\n"
