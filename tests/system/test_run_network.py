"""--net, between two namespaces that the test makes: the VM's host, and a world beyond it that has no route out."""

import contextlib
import os
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from harness import TIMEOUT, make_tap, private_network, sh, wait_until
from harness.run import output, private_names, read_until, refusal, started

pytestmark = pytest.mark.linux

PORT = 7000
STRAYS = 30
PUBLIC, PUBLIC6, PRIVATE, PRIVATE6, LINK_LOCAL = "203.0.113.2", "2001:db8::2", "10.9.0.2", "fd00::2", "169.254.77.77"
HOST, HOST6 = "203.0.113.1", "2001:db8::1"


def fetch(address: str) -> list[str]:
    return ["wget", "-qO-", f"http://[{address}]:{PORT}" if ":" in address else f"http://{address}:{PORT}"]


def ip(*commands: str) -> None:
    sh("ip", "-batch", "-", input="\n".join(commands) + "\n")


@contextlib.contextmanager
def serving(server: socket.socket, serve: Callable[[socket.socket], None]) -> Iterator[None]:
    def loop() -> None:
        with contextlib.suppress(OSError, struct.error):
            while True:
                serve(server)

    thread = threading.Thread(target=loop)
    with server:
        thread.start()
        yield
        with contextlib.suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)
        thread.join()


def greeter(name: str) -> contextlib.AbstractContextManager:
    def greet(server: socket.socket) -> None:
        with server.accept()[0] as client:
            client.recv(4096)
            with contextlib.suppress(ConnectionError):
                client.sendall(f"HTTP/1.0 200 OK\r\nContent-Length: {len(name) + 1}\r\n\r\n{name}\n".encode())

    return serving(socket.create_server(("", PORT), family=socket.AF_INET6, dualstack_ipv6=True), greet)


def resolver() -> contextlib.AbstractContextManager:
    """On the host's loopback, as systemd has it. Every name has the address PUBLIC."""

    def answer(server: socket.socket) -> None:
        query, client = server.recvfrom(512)
        if b"noisy" in query:
            with socket.socket(type=socket.SOCK_DGRAM) as stranger:
                for _ in range(STRAYS):
                    stranger.sendto(b"the host's own", ("127.0.0.1", client[1]))
        number, wants_ipv4 = struct.unpack_from(">H", query)[0], query.endswith(b"\0\1\0\1")
        record = b"\xc0\x0c" + struct.pack(">HHIH", 1, 1, 60, 4) + socket.inet_aton(PUBLIC)
        server.sendto(
            struct.pack(">6H", number, 0x8180, 1, wants_ipv4, 0, 0) + query[12:] + wants_ipv4 * record, client
        )

    server = socket.socket(type=socket.SOCK_DGRAM)
    server.bind(("127.0.0.53", 53))
    return serving(server, answer)


@pytest.fixture(scope="module", autouse=True)
def world() -> Iterator[None]:
    with private_network(), greeter("world"), open("/proc/thread-self/ns/net") as beyond, private_network():
        path = f"/proc/{os.getpid()}/fd/{beyond.fileno()}"
        ip(f"link add out type veth peer name in netns {path}", "link set out up")
        addresses = [f"{PUBLIC}/24", f"{PUBLIC6}/64 nodad", PRIVATE, f"{PRIVATE6} nodad", LINK_LOCAL]
        commands = ["link set in up", *(f"address add dev in {address}" for address in addresses)]
        sh("nsenter", f"--net={path}", "ip", "-batch", "-", input="\n".join(commands) + "\n")
        ip(f"address add {HOST}/24 dev out", f"address add {HOST6}/64 dev out nodad")
        ip(f"route add default via {PUBLIC}", f"route add default via {PUBLIC6}")
        with greeter("host"), resolver(), private_names():
            yield


@pytest.fixture(scope="module")
def own_resolver(tmp_path_factory) -> list[object]:
    """Goes before vmm, so that passt forwards to the test's resolver."""
    path = tmp_path_factory.mktemp("etc") / "resolv.conf"
    path.write_text("nameserver 127.0.0.53\n")
    return ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/resolv.conf && exec "$@"', path]


@pytest.fixture(scope="module")
def clone(tmp_path_factory, own_resolver) -> list[object]:
    """Of a template whose warm-up had a network."""
    template = tmp_path_factory.mktemp("run") / "template"
    make = ["template", "--memory", "128M", "--net", "user", template]
    assert output(*make, *fetch("example.test"), prefix=own_resolver) == "world\n"
    return ["run", "--template", template]


def reach(open_to: list[str], hidden: list[str]) -> list[str]:
    """A command that prints who answers where. A dropped frame shows only as silence, so `hidden` get a time limit."""
    tries = [
        f'(name=$({limit} {" ".join(fetch(address))}) && echo "{address} $name") &'
        for limit, addresses in (("timeout 5", hidden), ("", open_to))
        for address in addresses
    ]
    return ["sh", "-c", " ".join(["exec 2>/dev/null;", *tries, "wait"])]


def answers(text: str) -> dict[str, str]:
    return dict(line.split() for line in text.splitlines())


def test_user_networking_reaches_the_world_and_not_the_host(clone, own_resolver):
    output(*clone, "-d", "--name", "user", "--net", "user", prefix=own_resolver)
    assert [output("exec", "user", *fetch(at)) for at in ("example.test", PUBLIC6)] == 2 * ["world\n"]
    ip("address add 198.51.100.9 dev out")
    # The guest's root can send its loopback's addresses out of the interface.
    leak = "ip address flush dev lo; echo 1 > /proc/sys/net/ipv4/conf/all/route_localnet"
    output("exec", "user", "sh", "-ec", leak)
    hidden = ["127.0.0.1", "192.0.0.1", HOST, HOST6, "198.51.100.9", PRIVATE, PRIVATE6, LINK_LOCAL]
    assert answers(output("exec", "user", *reach([PUBLIC], hidden))) == {PUBLIC: "world"}
    for address in set(hidden) - {"192.0.0.1"}:
        socket.create_connection((address, PORT), TIMEOUT).close()
    output("stop", "user")


def test_the_hosts_datagrams_stay_out_of_a_port_that_the_guest_sends_from(clone, own_resolver):
    # The test is the resolver too, so it learns the query's port on the host, and sends there ahead of the answer.
    count = "awk '/^Udp: [0-9]/ {print $2 + $3}' /proc/net/snmp"
    script = f"nslookup -type=a noisy.test 192.0.0.3 | grep -c {PUBLIC}; {count}"
    answered, received = output(*clone, "--net", "user", "sh", "-c", script, prefix=own_resolver).split()
    assert answered == "1" and int(received) < STRAYS


def test_private_ranges_on_request(clone, own_resolver):
    command = reach([PRIVATE, PRIVATE6], [HOST, LINK_LOCAL])
    said = output(*clone, "--net", "user", "--allow-private", *command, prefix=own_resolver)
    assert answers(said) == {PRIVATE: "world", PRIVATE6: "world"}


def test_a_published_port_and_no_helper_after_kill_9(clone):
    script = "head -c 1000000 /dev/zero > page; httpd -p 80; echo ready; sleep 1000"
    with started(*clone, "--net", "user", "-p", "8080:80", "sh", "-c", script) as process:
        read_until(process.stdout.fileno(), b"ready")
        with socket.create_connection(("127.0.0.1", 8080), TIMEOUT) as client, client.makefile("rb") as reply:
            client.sendall(b"GET /page HTTP/1.0\r\n\r\n")
            assert reply.read().endswith(b"\r\n\r\n" + bytes(1000000))
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((HOST, 8080), TIMEOUT)
        (passt,) = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    wait_until(lambda: not Path(f"/proc/{passt}/exe").exists(), "passt to end")


def test_a_clone_has_no_network_unless_it_asks(clone):
    assert (
        output(*clone, "sh", "-c", f"ip -o address show eth0; nc {PUBLIC} {PORT} 2>&1; true").count("unreachable") == 1
    )


def test_a_tap_and_a_template_made_with_one(clone, tmp_path):
    tap = ["--net", f"tap:{make_tap()}", "--ip", "192.0.2.2/24", "--gateway", "192.0.2.1", "--dns", "192.0.2.1"]
    script = " ".join(fetch(HOST)) + "; cat /etc/resolv.conf"
    assert output(*clone, *tap, "sh", "-c", script) == "host\nnameserver 192.0.2.1\n"
    assert output("template", "--memory", "64M", *tap, tmp_path, *fetch(HOST)) == "host\n"
    assert "made with a tap" in refusal("run", "--template", tmp_path, "true")
