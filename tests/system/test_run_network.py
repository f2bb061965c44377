"""--net, on hosts that the test makes, with the passt of Debian 12 and of Debian 13."""

import contextlib
import os
import re
import signal
import socket
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import BUILD, TIMEOUT, make_tap, private_network, wait_until
from harness.host import ip
from harness.run import call, output, private_names, read_until, refusal, started
from world import (
    HOST,
    HOST6,
    LATE_PORT,
    LINK_LOCAL,
    OTHER_PORT,
    PORT,
    PRIVATE,
    PRIVATE6,
    PUBLIC,
    PUBLIC6,
    STRAYS,
    greeter,
    host_in_tunnel,
    host_on_ethernet,
    resolver,
    world,
)

pytestmark = pytest.mark.linux

# What the guest's programs say. Each of these is a reply: silence would end in a time-out.
REFUSED, UNKNOWN, PROHIBITED, PROHIBITED6 = "Connection refused", "bad address", "No route to host", "Permission denied"


def fetch(address: str, port: int = PORT) -> str:
    return f"wget -qO- http://[{address}]:{port}" if ":" in address else f"wget -qO- http://{address}:{port}"


def script(expected: dict[str, str]) -> list[str]:
    """Runs the keys in turn, and prints one line for each."""
    return ["sh", "-c", "\n".join(f"echo $({{ {command}; }} 2>&1)" for command in expected)]


def check(said: str, expected: dict[str, str]) -> None:
    """Each line must hold its text, or be empty if that is."""
    rows = zip(expected, expected.values(), said.split("\n")[:-1], strict=True)
    assert {command: line for command, text, line in rows if (text not in line if text else line)} == {}


def on_host(folder: Path, resolvers: str, passt: str | None = None) -> dict:
    """Options for a call of vmm that finds this resolv.conf, and this release's passt or else the machine's own."""
    (folder / "resolv.conf").write_text(resolvers)
    script = 'mount --bind "$0" /etc/resolv.conf && exec "$@"'
    path = f"{BUILD}/passt/{passt}:{os.environ['PATH']}" if passt else os.environ["PATH"]
    assert not passt or (BUILD / "passt" / passt / "passt").exists(), "run scripts/fetch-passt"
    return {
        "prefix": ["unshare", "--mount", "sh", "-c", script, folder / "resolv.conf"],
        "env": os.environ | {"PATH": path},
    }


@pytest.fixture(scope="module")
def beyond() -> Iterator[str]:
    with world() as path:
        yield path


@pytest.fixture(scope="module")
def asked(beyond) -> Iterator[set[tuple[str, str]]]:
    """The usual host. Its resolver is on its loopback, as systemd has it."""
    with (
        host_on_ethernet(beyond, "usual", HOST, HOST6),
        greeter("host"),
        resolver("127.0.0.53") as names,
        private_names(),
    ):
        yield names


@pytest.fixture(scope="module")
def clone(tmp_path_factory, asked) -> list[object]:
    """Of a template whose warm-up had a network."""
    folder = tmp_path_factory.mktemp("run")
    make = ["template", "--memory", "128M", "--net", "user", "--copy-in", f"{BUILD}/tests/guests/linux/udp:/bin/udp"]
    said = output(
        *make, folder / "template", "sh", "-c", fetch("example.test"), **on_host(folder, "nameserver 127.0.0.53\n")
    )
    assert said == "world\n"
    return ["run", "--template", folder / "template"]


@pytest.fixture(params=["12", "13"])
def passt(request) -> str:
    return request.param


# It is the older one that needs most of our help.
mainly_older = pytest.mark.parametrize("passt", ["12", pytest.param("13", marks=pytest.mark.long)])


@contextlib.contextmanager
def detached(*arguments: object, **options) -> Iterator[str]:
    name = output(*arguments, "--detach", "--net", "user", **options).strip()
    try:
        yield name
    finally:
        output("stop", "--grace", 0, name)


@pytest.fixture
def usual(tmp_path, passt) -> dict:
    return on_host(tmp_path, "# a comment\nsearch test\nnameserver 127.0.0.53\n", passt)


SERVE = "udp 7; head -c 1000000 /dev/zero >page; httpd -p 80"
PUBLISH = ["-p", "8080:80", "-p", "8007:7/udp"]


def use_published_ports() -> None:
    with socket.create_connection(("127.0.0.1", 8080), TIMEOUT) as client, client.makefile("rb") as reply:
        client.sendall(b"GET /page HTTP/1.0\r\n\r\n")
        assert reply.read().endswith(b"\r\n\r\n" + bytes(1000000))
    for message in (b"hello", 9000 * b"x"):
        with socket.socket(type=socket.SOCK_DGRAM) as client:
            client.settimeout(TIMEOUT)
            client.connect(("127.0.0.1", 8007))
            client.send(message)
            assert client.recv(65536) == message


@mainly_older
def test_user_networking_reaches_the_world_and_not_the_host(clone, asked, usual, passt):
    late = f"198.51.100.{passt}"
    ended = "grep -q world late" if passt == "12" else "[ -e ended ]"
    hidden = ["127.0.0.1", "192.0.0.1", HOST, HOST6, late, PRIVATE, PRIVATE6, LINK_LOCAL]
    expected = {
        SERVE: "",
        # BusyBox's nc shuts down its side first. The older passt takes 16 seconds to end the connection.
        f"(echo | nc {PUBLIC} {LATE_PORT}; touch ended) >late 2>/dev/null & :": "",
        **{fetch(at): "world" for at in ("example.test", PUBLIC6, "big.wild.test")},
        **{f"udp {at} {PORT}": "world" for at in (PUBLIC, PUBLIC6)},
        fetch(PUBLIC, 1): REFUSED,
        # The resolver sends datagrams of the host's own to the port from which it is asked.
        "nslookup -type=a noisy.test": PUBLIC,
        f"awk '/^Udp: [0-9]/ {{print $2 + $3 < {STRAYS} ? \"few\" : $0}}' /proc/net/snmp": "few",
        # The guest's root can send its loopback's addresses out of the interface.
        "ip address flush dev lo; echo 1 >/proc/sys/net/ipv4/conf/all/route_localnet": "",
        **{fetch(at): REFUSED for at in hidden},
        f"udp {LINK_LOCAL} {PORT}": PROHIBITED,
        f"udp {HOST6} {PORT}": PROHIBITED6,
        f"until {ended}; do sleep 0.1; done; echo [$(cat late)]": "[hello world]",
    }
    asked.clear()
    with detached(*clone, *PUBLISH, **usual) as name:
        ip(f"address add {late} dev out")
        check(output("exec", name, *script(expected)), expected)
        use_published_ports()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((HOST, 8080), TIMEOUT)
    assert ("big.wild.test", "tcp") in asked
    for address in set(hidden) - {"192.0.0.1"}:
        socket.create_connection((address, PORT), TIMEOUT).close()


@pytest.mark.parametrize("passt", ["12"])
def test_a_fork_has_a_network_of_its_own_and_its_parents_list(clone, asked, usual):
    expected = {fetch("example.test"): "world", fetch("secret.test"): UNKNOWN, fetch("198.51.100.144"): REFUSED}
    with detached(*clone, "--allow", "example.test", **usual) as parent:
        output("exec", parent, "sh", "-c", SERVE)
        output("fork", *PUBLISH, parent, "child", **usual)
    use_published_ports()
    check(output("exec", "child", *script(expected)), expected)
    output("stop", "--grace", 0, "child")


def test_only_what_is_listed_resolves_and_is_reached(clone, asked, usual):
    listed = ["Example.test", "*.wild.test", f"port.test:{OTHER_PORT}", "198.51.100.140/30", f"[{PRIVATE6}]:{PORT}"]
    expected = {
        r"nslookup -type=a $(printf 'a\033[2J\rb.test')": "NXDOMAIN",
        fetch("secret.test"): UNKNOWN,
        fetch(PUBLIC): REFUSED,
        fetch("link.wild.test"): REFUSED,
        fetch("home.wild.test"): REFUSED,
        fetch("inner.wild.test"): REFUSED,
        **{fetch(f"{name}.wild.test"): "world" for name in ("www", "six", "big")},
        **{fetch(at): "world" for at in ("example.test", "198.51.100.143", PRIVATE6)},
        fetch(PUBLIC, OTHER_PORT): "world",
        f"RES_OPTIONS=use-vc {fetch('tcp.wild.test')}": "world",
        f"RES_OPTIONS=use-vc {fetch('secret.test')}": UNKNOWN,
        fetch("port.test", OTHER_PORT): "world",
        fetch("port.test"): REFUSED,
        fetch("198.51.100.144"): REFUSED,
        f"udp {PUBLIC} {PORT}": "world",
        f"udp 198.51.100.144 {PORT}": PROHIBITED,
        f"udp 198.51.100.144 {' '.join(map(str, range(1, 101)))} | uniq -c": f"100 {PROHIBITED}",
    }
    asked.clear()
    done = call(*clone, "--net", "user", *(f"--allow={each}" for each in listed), *script(expected), **usual)
    assert done.returncode == 0, done
    check(done.stdout.decode(), expected)
    assert {name for name, _ in asked if not name.endswith(".wild.test")} == {"example.test", "port.test"}
    assert {("big.wild.test", "tcp"), ("tcp.wild.test", "tcp")} <= asked
    log = done.stderr.decode().splitlines()
    special = "loopback, link-local or other special addresses"
    assert log[:6] == [
        r'vmm: refused to resolve "a\027\0912j\013b.test": it is not on the allow-list',
        'vmm: refused to resolve "secret.test": it is not on the allow-list',
        f"vmm: refused TCP to {PUBLIC}:{PORT}: it is not on the allow-list",
        f"vmm: refused TCP to {LINK_LOCAL}:{PORT}: a guest never reaches {special}",
        f"vmm: refused TCP to {HOST}:{PORT}: a guest never reaches the host's own addresses",
        f"vmm: refused TCP to {PRIVATE}:{PORT}: the address is private; list its range, or allow private networks",
    ]
    assert 10 <= len(log) < 50


def test_a_detached_vm_logs_refusals_and_serves_its_ports(clone, tmp_path):
    options = ["--allow", "*.wild.test", "--allow-private", *PUBLISH]
    expected = {SERVE: "", fetch("inner.wild.test"): "world", fetch(PRIVATE6): REFUSED}
    with detached(*clone, *options, **on_host(tmp_path, "nameserver 127.0.0.53\n", "13")) as name:
        check(output("exec", name, *script(expected)), expected)
        use_published_ports()
        log = call("logs", name).stderr.decode()
    assert log == f"vmm: refused TCP to [{PRIVATE6}]:{PORT}: it is not on the allow-list\n"


@pytest.mark.parametrize(("allow", "verdict"), [([f"{PUBLIC}:{PORT}"], "world"), ([], REFUSED)], ids=["one", "empty"])
def test_the_api_has_the_list_too(clone, spawn, allow, verdict):
    expected = {fetch(PUBLIC): verdict, fetch(PUBLIC, OTHER_PORT): REFUSED}
    vm = spawn(flags=["--allow-helpers"])
    vm.api.put("/sandbox", {"template": clone[-1], "net": "user", "allow": allow})
    check(vm.api.must("POST", "/sandbox/exec", {"argv": script(expected)})["stdout"], expected)
    wait_until(lambda: f"refused TCP to {PUBLIC}:{OTHER_PORT}: it is not on" in vm.stderr, "the log")


def test_a_signal_to_the_whole_service_leaves_the_network_for_the_grace_period(clone):
    lines = f"trap '{fetch(PUBLIC)}; exit 7' TERM; echo up; while :; do sleep 1000 & wait; done"
    with started(*clone, "--net", "user", "--grace", TIMEOUT, "sh", "-c", lines) as process:
        read_until(process.stdout.fileno(), b"up\n")
        (helper,) = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        for pid in int(helper), process.pid:
            os.kill(pid, signal.SIGTERM)
        assert process.wait(TIMEOUT) == 7 and b"world" in process.stdout.read()
    assert not Path(f"/proc/{helper}/exe").exists()


def test_private_ranges_on_request_and_no_helper_after_kill_9(clone):
    expected = {fetch(PRIVATE): "world", fetch(PRIVATE6): "world", fetch(HOST): REFUSED, fetch(LINK_LOCAL): REFUSED}
    *shell, lines = script(expected)
    with started(*clone, "--net", "user", "--allow-private", *shell, f"{lines}\necho .; sleep 1000") as process:
        check(read_until(process.stdout.fileno(), b"\n.\n").decode().removesuffix(".\n"), expected)
        (helper,) = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    wait_until(lambda: not Path(f"/proc/{helper}/exe").exists(), "passt to end")


@mainly_older
def test_a_host_that_is_offline_publishes_ports(clone, tmp_path, passt):
    expected = {SERVE: "", fetch(PUBLIC): REFUSED, fetch("example.test"): UNKNOWN, "udp 192.0.0.3 53": PROHIBITED}
    with private_network(), detached(*clone, *PUBLISH, **on_host(tmp_path, "", passt)) as name:
        check(output("exec", name, *script(expected)), expected)
        use_published_ports()


@mainly_older
def test_a_host_behind_a_vpn(clone, beyond, tmp_path, passt):
    expected = {fetch("example.test"): "world", fetch("big.wild.test"): "world"}
    with host_in_tunnel(beyond, "10.8.0.2"):
        said = output(*clone, "--net", "user", *script(expected), **on_host(tmp_path, f"nameserver {PUBLIC}\n", passt))
    check(said, expected)


@mainly_older
def test_a_host_with_only_ipv6(clone, beyond, tmp_path, passt):
    expected = {
        fetch("six.wild.test"): "world",
        f"RES_OPTIONS=use-vc {fetch('six.wild.test')}": "world",
        fetch("www.wild.test"): REFUSED,
    }
    options = ["--net", "user", "--allow", "*.wild.test"]
    with host_on_ethernet(beyond, f"six{passt}", None, f"2001:db8::{passt}"):
        said = output(*clone, *options, *script(expected), **on_host(tmp_path, f"nameserver {PUBLIC6}\n", passt))
    check(said, expected)


def test_a_clone_has_no_network_unless_it_asks(clone):
    said = output(*clone, "sh", "-c", f"ip -o address show eth0; nc {PUBLIC} {PORT} 2>&1; true")
    assert re.fullmatch("nc: .* unreachable\n", said)


def test_a_tap_and_a_template_made_with_one(clone, tmp_path):
    tap = ["--net", f"tap:{make_tap()}", "--ip", "192.0.2.2/24", "--gateway", "192.0.2.1", "--dns", "192.0.2.1"]
    assert output(*clone, *tap, "sh", "-c", f"{fetch(HOST)}; cat /etc/resolv.conf") == "host\nnameserver 192.0.2.1\n"
    assert output("template", "--memory", "64M", *tap, tmp_path, "sh", "-c", fetch(HOST)) == "host\n"
    assert "made with a tap" in refusal("run", "--template", tmp_path, "true")
