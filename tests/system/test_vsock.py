"""vsock against Linux's driver. tests/unit/test_vsock.c has the protocol's corners."""

import contextlib
import hashlib
import os
import resource
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import TIMEOUT, Linux, linux_config, wait_until

from devices import MIB, confirmed, descriptors, receive, vsock_dial

ECHO = 7
PORT = 52
LARGE = 16 * MIB


@pytest.fixture(scope="module")
def guest() -> Iterator[Linux]:
    with Linux(linux_config(programs=["vsock"], memory=256, vsock={"guest_cid": 3, "uds_path": "v.sock"})) as guest:
        guest.run(f"vsock echo {ECHO}")
        yield guest


def dial(guest: Linux, port: int = ECHO, early: bytes = b"") -> socket.socket:
    return vsock_dial(guest.dir / "v.sock", port, early)


def echoes(client: socket.socket) -> bool:
    client.sendall(b"ping")
    return receive(client, 4) == b"ping"


@contextlib.contextmanager
def from_guest(guest: Linux, command: str) -> Iterator[socket.socket]:
    """Starts a command that connects to PORT, and gives the host's end."""
    path = guest.dir / f"v.sock_{PORT}"
    with socket.create_server(str(path), family=socket.AF_UNIX) as server:
        server.settimeout(TIMEOUT)
        guest.start(command)
        connection, _ = server.accept()
    path.unlink()
    with connection:
        connection.settimeout(TIMEOUT)
        yield connection


@pytest.mark.linux
def test_refusals(guest: Linux) -> None:
    with dial(guest, 9) as client:
        assert receive(client) == b""
    assert guest.attempt("vsock connect 9") == (1, "vsock: connect: Connection reset by peer")


@pytest.mark.linux
@pytest.mark.parallel
def test_a_large_transfer_each_way_after_the_other_direction_has_closed(guest: Linux) -> None:
    data = os.urandom(LARGE)
    with from_guest(guest, f"vsock connect {PORT} >/tmp/data && md5sum </tmp/data") as connection:
        assert receive(connection) == b""
        connection.sendall(data)
    assert guest.result() == (0, f"{hashlib.md5(data).hexdigest()}  -")

    with from_guest(guest, f"vsock connect {PORT} </tmp/data && rm /tmp/data") as connection:
        connection.shutdown(socket.SHUT_WR)
        assert hashlib.md5(receive(connection)).digest() == hashlib.md5(data).digest()
    assert guest.result() == (0, "")


@pytest.mark.linux
def test_a_slow_reader_holds_up_only_itself(guest: Linux) -> None:
    data = os.urandom(4 * MIB)
    with confirmed(dial(guest)) as slow, ThreadPoolExecutor() as pool:
        slow.settimeout(0.5)
        sent = 0
        with pytest.raises(TimeoutError):
            while sent < len(data):
                sent += slow.send(data[sent:])
        slow.settimeout(TIMEOUT)
        with confirmed(dial(guest)) as other:
            assert echoes(other)

        echoed = pool.submit(receive, slow)
        slow.sendall(data[sent:])
        slow.shutdown(socket.SHUT_WR)
        assert hashlib.md5(echoed.result()).digest() == hashlib.md5(data).digest()


@pytest.mark.linux
def test_the_host_closes_mid_send(guest: Linux) -> None:
    with confirmed(dial(guest)) as other:
        with from_guest(guest, f"vsock connect {PORT} </dev/zero") as connection:
            assert receive(connection, MIB) == bytes(MIB)
        status, output = guest.result()
        assert status == 1 and "send" in output
        assert echoes(other)


@pytest.mark.linux
@pytest.mark.parallel
def test_a_thousand_connections_at_once(guest: Linux) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    before = descriptors(guest)
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(dial(guest, early=b"%4d" % number)) for number in range(1000)]
        for number, client in enumerate(clients):
            assert receive(confirmed(client), 4) == b"%4d" % number
        assert descriptors(guest) >= 1000
    wait_until(lambda: descriptors(guest) <= before, "the VMM to close its sockets")


@pytest.mark.linux
def test_a_pause_keeps_connections_and_each_restore_resets_them(guest: Linux, boot_linux, tmp_path: Path) -> None:
    for generation in range(3):
        state, memory = tmp_path / f"state{generation}", tmp_path / f"memory{generation}"
        fifo = f"/tmp/{generation}"
        hold = f"mkfifo {fifo}; vsock connect {PORT} <>{fifo} 2>/tmp/error & echo >{fifo}"
        with confirmed(dial(guest)) as client, from_guest(guest, hold) as held:
            assert guest.result()[0] == 0 and receive(held, 1) == b"\n"
            guest.api.snapshot(state, memory)
            guest.api.resume()
            assert echoes(client)

        # These wait in the listener's queue, so they meet the reset in the guest's first instant.
        guest = boot_linux()
        guest.api.restore(state, memory, resume_vm=False)
        with dial(guest) as first, dial(guest) as second:
            guest.api.resume()
            assert echoes(confirmed(first)) and echoes(confirmed(second))
            assert guest.attempt("wait $!")[0] == 1
            assert "receive" in guest.run("cat /tmp/error")
            assert echoes(first)


@pytest.mark.linux
def test_rebinding_the_driver_closes_connections(guest: Linux) -> None:
    driver = "/sys/bus/virtio/drivers/vmw_vsock_virtio_transport"
    with confirmed(dial(guest)) as client:
        guest.run(f"echo virtio0 >{driver}/unbind")
        assert receive(client) == b""
    guest.run(f"echo virtio0 >{driver}/bind")
    with confirmed(dial(guest)) as client:
        assert echoes(client)


def test_the_socket_exists_from_its_setting_to_the_end(spawn, tmp_path: Path) -> None:
    first, second, taken = tmp_path / "first", tmp_path / "second", tmp_path / "taken"
    vm, other = spawn(), spawn()
    for path in first, first, second:
        vm.api.put("/vsock", {"guest_cid": 3, "uds_path": path})
        assert list(tmp_path.iterdir()) == [path]
    assert "in use" in other.api.refused("PUT", "/vsock", {"guest_cid": 3, "uds_path": second})
    assert "from 3" in vm.api.refused("PUT", "/vsock", {"guest_cid": 2, "uds_path": first})
    assert list(tmp_path.iterdir()) == [second]

    # A VM leaves a path alone that has since become another's.
    vm.api.put("/vsock", {"guest_cid": 3, "uds_path": taken})
    taken.unlink()
    other.api.put("/vsock", {"guest_cid": 3, "uds_path": taken})
    vm.api.put("/vsock", {"guest_cid": 3, "uds_path": first})
    vm.process.terminate()
    vm.wait()
    assert list(tmp_path.iterdir()) == [taken]
