"""The metadata service, with BusyBox's wget and nc in Linux as its clients. Its HTTP has unit tests too."""

import hashlib
import socket

import pytest
from harness import Linux, linux_config, make_tap, private_network
from network import GUEST_MAC, HOST_ADDRESS, METRICS, bring_up, interface, start_counting

ADDRESS = "169.254.77.77"
SERVICE_MAC = "06:01:23:45:67:01"
LARGE = "".join(hashlib.sha256(bytes([index % 256, index // 256])).hexdigest() for index in range(700))
LARGE_MD5 = hashlib.md5(LARGE.encode()).hexdigest()
DOCUMENT = {"meta": {"id": "i-1", "empty": ""}, "large": LARGE}
GET = 'wget -q -O - --header "X-metadata-token: $token"'
IDLE_CLIENT = f"nc {ADDRESS} 80 </tmp/in >/dev/null 2>&1"


def request(text: str) -> str:
    """A command that sends a raw request, and shuts its side of the connection down before the answer comes."""
    return f"printf '{text}\\r\\n\\r\\n' | nc {ADDRESS} 80"


def log_in(guest: Linux) -> None:
    put = request("PUT /latest/api/token HTTP/1.1\\r\\nHost: x\\r\\nX-metadata-token-ttl-seconds: 3600")
    assert guest.run(f"token=$({put} | tail -n 1); echo ${{#token}}") == "48"


def captured(tap: socket.socket) -> bytes:
    frames = b""
    try:
        while True:
            frames += tap.recv(65536, socket.MSG_DONTWAIT)
    except BlockingIOError:
        return frames


@pytest.fixture(scope="module")
def guest():
    """eth0 and eth1 offer the service, and eth2 does not."""
    config = linux_config(
        programs=["lossy"],
        network_interfaces=[interface(guest_mac=GUEST_MAC), interface("eth1", "tap1"), interface("eth2", "tap2")],
        mmds_config={"network_interfaces": ["eth0", "eth1"], "ipv4_address": ADDRESS, "version": "V2"},
        metrics=METRICS,
    )
    with private_network():
        make_tap("tap0")
        make_tap("tap1", None)
        make_tap("tap2", None)
        with Linux(config) as linux:
            linux.api.put("/mmds", DOCUMENT)
            bring_up(linux)
            linux.run("ifconfig eth1 198.51.100.2 up; ifconfig eth2 203.0.113.2 up")
            linux.run(f"ip route add {ADDRESS} dev eth0; mkfifo /tmp/in; exec 3<>/tmp/in")
            log_in(linux)
            yield linux


@pytest.fixture
def route(guest):
    """Sends the service's traffic another way for one test."""
    yield lambda way: guest.run(f"ip route replace {ADDRESS} {way}")
    guest.run(f"ip route replace {ADDRESS} dev eth0")


@pytest.mark.linux
def test_a_client_needs_a_token_and_sees_changes(guest):
    growth = start_counting(guest, "mmds")
    assert "401" in guest.attempt(f"wget -q -O - http://{ADDRESS}/meta/id")[1]
    assert guest.run(f"{GET} http://{ADDRESS}/meta/id") == "i-1"
    guest.api.patch("/mmds", {"meta": {"new": {}}})
    assert guest.run(f"{GET} http://{ADDRESS}/meta").split() == ["empty", "id", "new/"]
    assert "Content-Length: 0" in guest.run(f"{GET} -S http://{ADDRESS}/meta/empty")
    counters = growth()
    assert (counters["connections_created"], counters["rx_no_token"], counters["rx_invalid_token"]) == (4, 1, 0)


@pytest.mark.linux
@pytest.mark.parametrize("way", ["dev eth0", f"via {HOST_ADDRESS}", "dev eth1"])
def test_its_frames_never_reach_a_tap(guest, route, way):
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)) as taps:
        route(way)
        guest.attempt(f"arp -d {ADDRESS}")
        assert guest.run(f"{GET} http://{ADDRESS}/large | md5sum").split()[0] == LARGE_MD5
        assert "refused" in guest.attempt(f"nc {ADDRESS} 81")[1]
        assert guest.attempt(f"ping -c 1 -W 1 {ADDRESS}")[0] == 1
        assert socket.inet_aton(ADDRESS) not in captured(taps)
        assert guest.attempt(f"arping -c 1 -w 1 -I eth2 {ADDRESS}")[0] == 1
        assert socket.inet_aton(ADDRESS) in captured(taps)


@pytest.mark.linux
def test_more_clients_than_connections_are_all_served(guest):
    """Twice, 16 clients come at once while 16 silent ones hold every connection. A 17th could rightly replace one of
    the 16, since a busy host can keep that one from sending its request for two seconds."""
    for _ in range(2):
        guest.run("until ! netstat -tn | grep -q ESTABLISHED; do sleep 0.1; done; idlers=")
        guest.run(f'for i in $(seq 16); do {IDLE_CLIENT} & idlers="$idlers $!"; done')
        guest.run("until [ $(netstat -tn | grep -c ESTABLISHED) = 16 ]; do sleep 0.1; done")
        answers = guest.run(f"(for i in $(seq 16); do {GET} http://{ADDRESS}/meta/id & done; wait)")
        assert answers == "i-1" * 16
        guest.attempt("kill $idlers")  # some have been reset


@pytest.mark.linux
def test_lost_repeated_and_reordered_segments(guest, route):
    route("dev eth2")
    guest.run(f"arp -i eth2 -s {ADDRESS} {SERVICE_MAC}; lossy eth2 eth0 >/tmp/relay")
    growth = start_counting(guest, "mmds")
    assert guest.run(f"{GET} http://{ADDRESS}/large | md5sum").split()[0] == LARGE_MD5
    assert growth()["tx_bytes"] > 1.2 * len(LARGE)  # it did have to send again
    assert guest.run(f"for i in $(seq 8); do {GET} http://{ADDRESS}/meta/id; done") == "i-1" * 8
    guest.run("kill $(cat /tmp/relay)")


@pytest.mark.linux
def test_a_clone_has_the_service_but_no_data_token_or_connection(guest, boot_linux, tmp_path):
    guest.run(f"until ! netstat -tn | grep -q ESTABLISHED; do sleep 0.1; done; {IDLE_CLIENT} & client=$!")
    guest.run("until netstat -tn | grep -q ESTABLISHED; do sleep 0.1; done")
    guest.api.snapshot(tmp_path / "state", tmp_path / "memory")
    guest.api.resume()
    with private_network():
        clone = boot_linux()
        clone.api.restore(tmp_path / "state", tmp_path / "memory")
        clone.attempt("echo GET >&3; wait $client")  # ends because it is reset
        assert "401" in clone.attempt(f"{GET} http://{ADDRESS}/meta/id")[1]
        log_in(clone)
        assert "404" in clone.attempt(f"{GET} http://{ADDRESS}/meta/id")[1]
        clone.api.put("/mmds", {"meta": {"id": "i-2"}})
        assert clone.run(f"{GET} http://{ADDRESS}/meta/id") == "i-2"
    assert guest.run(f"{GET} http://{ADDRESS}/meta/id") == "i-1"


@pytest.mark.parametrize("address", ["169.254.0.1", "169.254.255.1", "169.253.1.1", "169.254.1", "fe80::1", ""])
def test_the_address_must_be_link_local(network, spawn, address):
    api = spawn().api
    api.put("/network-interfaces/eth0", interface())
    assert "link-local" in api.refused("PUT", "/mmds/config", {"network_interfaces": ["eth0"], "ipv4_address": address})


def test_an_interface_is_listed_once(network, spawn):
    api = spawn().api
    for name in ("a", "ab"):
        api.put(f"/network-interfaces/{name}", interface(name, f"tap{name}"))
    api.put("/mmds/config", {"network_interfaces": ["ab", "ab", "a", "ab"], "ipv4_address": ADDRESS})
    assert api.get("/vm/config")["mmds-config"]["network_interfaces"] == ["ab", "a"]
