"""Forks of plain VMs, with the guest in tests/guests/fork.c, which checks its own memory, disk and frames."""

import contextlib
import os
import random
import re
import resource
import shutil
import socket
import struct
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import Vmm, drive, make_tap, mounted, small_config, wait_until
from harness.host import more_huge_pages
from harness.process import memory_layers
from network import interface
from snapshots import MIB, assert_same_memory, fault_handler, obey, pages_config

from devices import descriptors, memory_bytes

pytestmark = pytest.mark.kvm

FORKS = ["--allow-fork"]
BALLOON = {"amount_mib": 0, "deflate_on_oom": False, "free_page_reporting": True}
EXPERIMENTAL = 0x88B5


def config(mib: int = 8, memory: int = 64, **more) -> dict:
    return small_config("fork", f"mib={mib}", memory=memory, balloon=BALLOON, **more)


def blank(path: Path) -> Path:
    path.touch()
    os.truncate(path, 4 * MIB)
    return path


def tell(vm: Vmm, *commands: str) -> list[int]:
    """Returns the guest's counts of steps, disk requests, frames and reports."""
    for command in commands:
        vm.send(command)
        counts = vm.expect(r"OK (\d+) (\d+) (\d+) (\d+)\n").groups()
    return [int(count) for count in counts]


def request(parent: Vmm, **more) -> dict:
    return {"from": parent.api.path, "resume_vm": True, **more}


@pytest.fixture
def is_emulated(pytestconfig) -> bool:
    return pytestconfig.option.place not in (None, "here")


@pytest.fixture
def boot(spawn):
    def start(settings: dict, **options) -> Vmm:
        vm = spawn(settings, FORKS, **options)
        vm.expect("UP\n")
        return vm

    return start


@pytest.fixture
def fork(spawn):
    def start(parent: Vmm, **more) -> Vmm:
        child = spawn(None, FORKS)
        child.api.put("/snapshot/load", request(parent, **more))
        return child

    return start


def layers(vm: Vmm) -> dict[int, int]:
    """The bytes in each of its files of memory, by inode."""
    return {link.stat().st_ino: link.stat().st_blocks * 512 for link in memory_layers(vm.pid)}


def mappings(vm: Vmm) -> int:
    return len(Path(f"/proc/{vm.pid}/maps").read_text().splitlines())


@contextlib.contextmanager
def flooded(name: str) -> Iterator[list[bytes]]:
    """Makes a tap and keeps sending it frames. Yields the echoes, which it checks at the end."""
    Path("/proc/sys/net/ipv6/conf/default/disable_ipv6").write_text("1")
    echoes, done = [], threading.Event()

    def frame(first: int) -> bytes:
        return (
            b"\xff" * 6
            + b"\2\0\0\0\0\1"
            + struct.pack(">H", EXPERIMENTAL)
            + struct.pack("<128Q", *range(first, first + 128))
        )

    def flood() -> None:
        while not done.wait(0.004):
            with contextlib.suppress(OSError):
                for _ in range(4):
                    wire.send(frame(random.randrange(1, 1 << 60)))
            with contextlib.suppress(OSError):
                while True:
                    echoes.append(wire.recv(2048))

    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK) as wire:
        wire.bind((make_tap(name, None), EXPERIMENTAL))
        thread = threading.Thread(target=flood)
        thread.start()
        try:
            yield echoes
        finally:
            done.set()
            thread.join()
    assert all(echo == frame(struct.unpack_from("<Q", echo, 14)[0]) for echo in echoes)


@pytest.mark.parametrize("engine", ["Async", pytest.param("Sync", marks=pytest.mark.also_on("amd-5.10"))])
def test_parent_and_children_go_their_own_ways_under_load(boot, fork, network, tmp_path, is_emulated, engine):
    disk = drive(blank(tmp_path / "disk"), io_engine=engine)
    with flooded("tap0") as parents_echoes, flooded("tap1") as childrens_echoes:
        parent = boot(config(drives=[disk], network_interfaces=[interface()]))
        tell(parent, "w", "l")
        for seed in "ab" if is_emulated else "abcde":
            child = fork(parent, network_overrides=[interface(tap="tap1")])
            before, echoes = tell(child, "s" + seed), len(childrens_echoes)
            wait_until(lambda: all(map(int.__gt__, tell(child, "b"), before)), "every kind of load")  # noqa: B023
            wait_until(lambda: len(childrens_echoes) > echoes, "an echo")  # noqa: B023
            tell(child, "v")
            child.close()
        assert all(tell(parent, "v", "q")) and parents_echoes


def test_no_side_sees_another_ones_writes(spawn, fork, tmp_path):
    image = blank(tmp_path / "disk")
    parent = spawn(pages_config(drives=[drive(image)]), FORKS)
    obey(parent, "w0 w1 p1")
    first = fork(parent)
    obey(parent, "w2 z0 p2")
    second = fork(parent)
    obey(first, "h0 h1 e2 g1 w3 z1 p3")
    obey(second, "e0 h1 h2 e3 g2 w4 p4")
    obey(parent, "e0 h1 h2 e3 e4 g2")
    parent.close()
    obey(first, "h0 e1 e2 h3 e4 g3")
    obey(fork(second), "e0 h1 h2 e3 h4 g4")
    assert image.read_bytes()[0] == 2
    assert second.api.get("/vm/config")["drives"][0]["ephemeral"]


def test_children_of_separate_forks_share_memory(boot, fork):
    parent = boot(config(mib=32))
    tell(parent, "w")
    assert memory_bytes(parent) > 32 * MIB
    first = fork(parent)
    tell(parent, "b")
    second = fork(parent)
    for vm in parent, first, second:
        tell(vm, "v")
        assert memory_bytes(vm) < 4 * MIB  # on some hosts, the zeros of the parent's first huge page are among them
    files = layers(parent) | layers(first) | layers(second)
    assert 32 * MIB < sum(files.values()) < 36 * MIB
    with open(memory_layers(first.pid)[0], "r+b", 0) as layer, pytest.raises(PermissionError):
        layer.write(b"x")


def test_fifty_deep_with_each_parent_gone(boot, fork, tmp_path, is_emulated):
    vm = boot(config(mib=32, drives=[drive(blank(tmp_path / "disk"))]))
    tell(vm, "w")
    for _ in range(20 if is_emulated else 50):
        tell(vm, "b")
        child = fork(vm)
        vm.close()
        vm = child
        assert len(layers(vm)) < 16 and mappings(vm) < 2048 + 200
    assert sum(layers(vm).values()) < 4 * 33 * MIB
    tell(vm, "v")


def test_kills_at_random_moments(boot, spawn, fork, tmp_path, is_emulated):
    parent = boot(config(drives=[drive(blank(tmp_path / "disk"))]))
    tell(parent, "w", "l")
    began = time.monotonic()
    fork(parent).close()
    usual = time.monotonic() - began
    for turn in range(4 if is_emulated else 12):
        heir = fork(parent) if turn % 2 else None
        child = spawn(None, FORKS)
        child.api.send("PUT", "/snapshot/load", request(parent))
        time.sleep(random.uniform(0, usual))
        if heir:
            parent.close()
            parent = heir
            status, reply = child.api.receive()
            assert status == 204 or re.search("has ended|cannot connect|cannot ask", reply["fault_message"]), reply
            if status == 204:
                tell(child, "v")
        child.close()
        tell(parent, "b")
    tell(parent, "v")


def test_a_failed_fork_leaves_the_parent_unharmed(boot, spawn, fork, tmp_path):
    with mounted(tmp_path / "small", "-t", "tmpfs", "-o", "size=16m", "none") as small:
        parent = boot(config(drives=[drive(blank(small / "disk"))]))
        child = spawn(None, FORKS)
        tell(parent, "w", "b", "l")
        fork(parent).close()
        wait_until(lambda: parent.api.get("/"), "the API")
        count = descriptors(parent)

        usual = resource.prlimit(parent.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(parent.pid, resource.RLIMIT_FSIZE, (16 * MIB, usual[1]))
        assert "ulimit -f" in child.api.refused("PUT", "/snapshot/load", request(parent))
        resource.prlimit(parent.pid, resource.RLIMIT_FSIZE, usual)

        # There is room for the guest to fill its disk, or for a copy of what that holds, but not for both.
        wait_until(lambda: tell(parent, "b") and (small / "disk").stat().st_blocks * 512 > 2 * MIB, "the disk to fill")
        tell(parent, "q", "v")
        with open(small / "ballast", "wb") as ballast:
            room = max(2 * MIB, (small / "disk").stat().st_blocks * 512) + MIB // 2
            os.posix_fallocate(ballast.fileno(), 0, shutil.disk_usage(small).free - room)
        tell(parent, "l")
        message = child.api.refused("PUT", "/snapshot/load", request(parent))
        assert 'cannot copy the drive "disk": No space left' in message
        (small / "ballast").unlink()

        # With each further descriptor the fork gets one step further.
        usual, failures = resource.prlimit(parent.pid, resource.RLIMIT_NOFILE), set()
        for limit in range(count + 2, count + 64):
            resource.prlimit(parent.pid, resource.RLIMIT_NOFILE, (limit, usual[1]))
            status, reply = parent.api.call("POST", "/fork")
            if status == 100:
                assert parent.api.receive() == (204, None)
                break
            failures.add(reply["fault_message"])
            tell(parent, "b")
        assert status == 100 and len(failures) >= 3, failures
        resource.prlimit(parent.pid, resource.RLIMIT_NOFILE, usual)

        assert parent.api.get("/")["state"] == "Running"
        child.api.put("/snapshot/load", request(parent))
        tell(child, "v")
        tell(parent, "v")
        assert descriptors(parent) - len(layers(parent)) <= count


@pytest.mark.parametrize("track", [False, True])
def test_snapshots_of_a_forked_vm_are_whole(boot, fork, clone, tmp_path, track):
    parent = boot(config(machine={"track_dirty_pages": track}))
    state, merged, full = tmp_path / "state", tmp_path / "merged", tmp_path / "full"
    tell(parent, "w")
    parent.api.snapshot(state, merged)
    parent.api.resume()
    tell(parent, "b", "l")
    child = fork(parent)
    tell(parent, "q")
    fork(parent).close()
    parent.api.snapshot(state, merged, snapshot_type="Diff")
    parent.api.snapshot(state, full)
    assert_same_memory(merged, full)
    tell(clone(state, merged), "v")
    child.api.snapshot(tmp_path / "child.state", tmp_path / "child.memory", snapshot_type="Diff")
    tell(clone(tmp_path / "child.state", tmp_path / "child.memory"), "q", "v")


@pytest.mark.parametrize("origin", ["file", "handler", "transparent", "paused", "no_proc"])
def test_every_kind_of_memory_can_be_forked(boot, spawn, fork, tmp_path, origin):
    hide_proc = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /proc && exec "$@"', "sh"]
    machine = {"huge_pages": "Transparent"} if origin == "transparent" else {}
    settings = config(machine=machine) | ({"balloon": None} if origin == "handler" else {})
    parent = boot(settings, prefix=hide_proc if origin == "no_proc" else ())
    state, memory = tmp_path / "state", tmp_path / "memory"
    tell(parent, "w", "b")
    with contextlib.ExitStack() as stack:
        if origin in ("file", "handler"):
            parent.api.snapshot(state, memory)
            backend = {"backend_type": "File", "backend_path": memory}
            if origin == "handler":
                stack.enter_context(fault_handler(tmp_path / "handler", memory))
                backend = {"backend_type": "Uffd", "backend_path": tmp_path / "handler"}
            parent = spawn(None, FORKS)
            parent.api.restore(state, memory, mem_backend=backend)
        for seed in "ab":
            tell(parent, "b", "l")
            if origin == "paused":
                parent.api.pause()
            child = fork(parent)
            assert parent.api.get("/")["state"] == ("Paused" if origin == "paused" else "Running")
            parent.api.resume()
            tell(parent, "b", "q", "v")
            tell(child, "s" + seed, "b", "q", "v")
        if origin == "file":
            assert sum(layers(child).values()) < memory.stat().st_blocks * 512 * 3


def test_a_guest_on_2m_huge_pages_can_be_forked(boot, fork):
    with more_huge_pages(16), boot(config(memory=32, machine={"huge_pages": "2M"}) | {"balloon": None}) as parent:
        for _ in range(2):
            tell(parent, "w", "l")
            tell(fork(parent), "q", "v")
        tell(parent, "v")


def test_a_read_only_image_is_the_parents_own(spawn, fork, tmp_path):
    image = tmp_path / "disk"
    image.write_bytes(b"\7" * 4096)
    pmem = {"id": "pmem", "path_on_host": blank(tmp_path / "pmem"), "read_only": True}
    parent = spawn(pages_config(drives=[drive(image, is_read_only=True)], pmem=[pmem]), FORKS)
    obey(parent, "g7")
    image.unlink()
    pmem["path_on_host"].unlink()
    obey(fork(fork(parent)), "g7")


def test_refusals(boot, spawn, fork, tmp_path):
    child = spawn(None, FORKS)

    def refusal(parent: Vmm, **more) -> str:
        parent.api.get("/")
        return child.api.refused("PUT", "/snapshot/load", request(parent, **more))

    assert "--allow-fork" in refusal(spawn(small_config()))
    assert "needs a VM that has started" in refusal(spawn(None, FORKS))
    assert "own socket" in refusal(child)
    assert "cannot connect" in child.api.refused("PUT", "/snapshot/load", {"from": tmp_path / "missing"})
    pmem = {"id": "pmem", "path_on_host": blank(tmp_path / "pmem")}
    assert 'pmem "pmem" is writable' in refusal(boot(config(pmem=[pmem])))

    share = {"id": "work", "path_on_host": tmp_path}
    image = blank(tmp_path / "disk")
    parent = boot(config(shares=[share], drives=[drive(image)]))
    assert "snapshot_path" in refusal(parent, snapshot_path="state")
    assert "mem_file_path" in refusal(parent, mem_file_path="memory")
    assert "share_overrides" in refusal(parent)
    overrides = [{"drive_id": "disk", "path_on_host": image}]
    assert "is locked" in refusal(parent, share_overrides=[share], drive_overrides=overrides)
    child.api.put("/snapshot/load", request(parent, share_overrides=[share]))
    tell(child, "v")
    tell(parent, "v")
