"""Running VMs under their filters: in a jail, without one, and made to break the rules."""

import ctypes
import os
import shutil
import signal
import struct
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import GUEST, drive, linux_config, make_tap, private_network, sh, small_config
from harness.process import namespace, status, thread_named, threads
from jails import GID, UID, JailedLinux, assert_unprivileged, jail_base

METADATA = {"network_interfaces": ["net"], "ipv4_address": "169.254.77.77"}
NET = {"iface_id": "net", "host_dev_name": "tap0"}


@pytest.fixture
def base() -> Iterator[Path]:
    with jail_base() as folder, private_network():
        sh("ip", "tuntap", "add", "tap0", "mode", "tap", "user", UID, "group", GID)
        yield folder


def start_jailer(base: Path, vm_id: str) -> JailedLinux:
    return JailedLinux(base, "--netns", f"/proc/{os.getpid()}/ns/net", vm_id=vm_id)


@pytest.mark.linux
def test_linux_runs_is_patched_and_moves_to_another_jail(base):
    with start_jailer(base, "first") as vm:
        boot = linux_config()["boot-source"]
        files = {"kernel_image_path": vm.give("kernel", GUEST / "vmlinux")}
        files["initrd_path"] = vm.give("initrd", Path(boot["initrd_path"]))
        vm.api.put("/boot-source", boot | files)
        vm.api.put("/machine-config", {"vcpu_count": 2, "mem_size_mib": 128, "track_dirty_pages": True})
        vm.api.put("/drives/disk", drive(vm.give("old", b"o" * 4096)))
        vm.api.put("/drives/sync", drive(vm.give("sync", b"s" * 4096), "sync", io_engine="Sync"))
        vm.api.put("/network-interfaces/net", NET)
        vm.api.put("/mmds/config", METADATA)
        vm.api.put("/vsock", {"guest_cid": 3, "uds_path": "vsock"})
        vm.api.action("InstanceStart")
        vm.wait_ready()

        assert_unprivileged(vm.pid)
        seen = threads(vm.pid)
        assert set(seen.values()) == {"vmm", "fc_vcpu 0", "fc_vcpu 1", "vmm_io", "vmm_disk", "vmm_mmds"}
        inherited = int(status(os.getpid())["Seccomp_filters"][0])
        for tid, name in seen.items():
            assert int(status(tid)["Seccomp_filters"][0]) == inherited + 2, name
            assert Path(f"/proc/{tid}/root").samefile(vm.root), name
            assert namespace(tid, "mnt") == namespace(vm.pid, "mnt") != namespace("self", "mnt"), name

        assert vm.run("head -c 2 /dev/vda; head -c 2 /dev/vdb") == "ooss"
        vm.api.patch("/drives/disk", {"drive_id": "disk", "path_on_host": vm.give("new", b"n" * 8192)})
        vm.run("until [ $(cat /sys/block/vda/size) = 16 ]; do sleep 0.1; done")
        vm.api.snapshot("state", "memory")
        vm.api.resume()
        vm.run("word=remembered")
        vm.api.snapshot("state", "memory", snapshot_type="Diff")

    with start_jailer(base, "second") as clone:
        for name in ("state", "memory", "new", "sync"):
            shutil.move(vm.root / name, clone.root)
        clone.api.restore("state", "memory")
        assert clone.run("echo $word; tail -c 2 /dev/vda") == "remembered\nnn"
        assert_unprivileged(clone.pid)
        clone.start("reboot -f")
        assert clone.wait() == 0 and not (clone.root / "vsock").exists()


libc = ctypes.CDLL(None, use_errno=True)
libc.ptrace.argtypes = [ctypes.c_long] * 2 + [ctypes.c_void_p] * 2
PTRACE_GETREGS, PTRACE_SETREGS, PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT, PTRACE_SINGLESTEP = (
    12,
    13,
    17,
    0x4206,
    0x4207,
    9,
)
WAIT_THREADS = 0x40000000
RAX, RDX, RSI, RDI, ORIG_RAX, RIP = 10, 12, 13, 14, 15, 16  # in struct user_regs_struct
OPENAT, EXECVE, SOCKET, UNLINK, AT_FDCWD = 257, 59, 41, 87, -100


def ptrace(request: int, tid: int, data: object = None) -> None:
    assert libc.ptrace(request, tid, None, data) == 0, os.strerror(ctypes.get_errno())


def stop_in_a_call(tid: int) -> ctypes.Array:
    """Stops a thread just after a `syscall` instruction, and returns its registers."""
    registers = (ctypes.c_long * 27)()
    while True:
        ptrace(PTRACE_SEIZE, tid)
        ptrace(PTRACE_INTERRUPT, tid)
        _, stop = os.waitpid(tid, WAIT_THREADS)
        ptrace(PTRACE_GETREGS, tid, registers)
        if registers[ORIG_RAX] >= 0:
            return registers
        ptrace(PTRACE_DETACH, tid, 0 if stop >> 16 else os.WSTOPSIG(stop))


def aim(registers: ctypes.Array, number: int, *arguments: int) -> ctypes.Array:
    """Registers with which the thread goes back to that instruction, for another call."""
    changed = type(registers)(*registers)
    changed[RIP], changed[ORIG_RAX], changed[RAX] = registers[RIP] - 2, -1, number
    changed[RDI], changed[RSI], changed[RDX] = (*arguments, 0, 0, 0)[:3]
    return changed


@pytest.fixture
def every_thread(spawn, network, tmp_path):
    """An idle VM with a thread of each kind."""
    (tmp_path / "disk").write_bytes(bytes(4096))
    config = small_config(
        drives=[drive(tmp_path / "disk", io_engine="Sync")],
        network_interfaces=[NET | {"host_dev_name": make_tap()}],
        mmds_config=METADATA,
    )
    vm = spawn(config)
    vm.expect("UP")
    vm.api.get("/")
    return vm


@pytest.mark.kvm
@pytest.mark.parametrize(
    ("thread", "number", "name"),
    [
        ("vmm", EXECVE, "execve"),
        ("fc_vcpu 0", OPENAT, "openat"),
        ("vmm_io", OPENAT, "openat"),
        ("vmm_disk", SOCKET, "socket"),
        ("vmm_mmds", EXECVE, "execve"),
    ],
)
def test_a_forbidden_call_is_logged_and_ends_the_process(every_thread, thread, number, name):
    vm = every_thread
    tid = thread_named(vm.pid, thread)
    ptrace(PTRACE_SETREGS, tid, aim(stop_in_a_call(tid), number))
    ptrace(PTRACE_DETACH, tid)
    assert vm.wait() == 148
    assert f'({name}) on the thread "{"main" if thread == "vmm" else thread}"' in vm.stderr
    assert not vm.api.path.exists()


@pytest.mark.kvm
@pytest.mark.parametrize("thread", ["vmm", "fc_vcpu 0", "vmm_io", "vmm_disk", "vmm_mmds"])
def test_a_crash_on_any_thread_is_no_violation(every_thread, thread):
    vm = every_thread
    assert libc.tgkill(vm.pid, thread_named(vm.pid, thread), signal.SIGSEGV) == 0
    assert vm.wait() == 150
    assert "SIGSEGV" in vm.stderr and not vm.api.path.exists()


def call_with_path(pid: int, number: int, path: Path, before: tuple[int, ...] = ()) -> int:
    """Has a process's main thread make one call and then go on. Returns the call's result."""
    registers = stop_in_a_call(pid)
    address = registers[19] - 1024  # beyond the stack's red zone
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        memory.seek(address)
        memory.write(bytes(path) + b"\0")
    changed = aim(registers, number, *before, address)
    ptrace(PTRACE_SETREGS, pid, changed)
    ptrace(PTRACE_SINGLESTEP, pid)
    os.waitpid(pid, WAIT_THREADS)
    ptrace(PTRACE_GETREGS, pid, changed)
    ptrace(PTRACE_SETREGS, pid, registers)
    ptrace(PTRACE_DETACH, pid)
    return changed[RAX]


@pytest.mark.emulated
@pytest.mark.parametrize("api", [True, False])
def test_without_an_api_the_filesystem_is_given_up(spawn, tmp_path, api):
    (tmp_path / "sockets").mkdir()
    (tmp_path / "secret").touch()
    vsock = tmp_path / "sockets/vsock"
    vm = spawn(small_config(vsock={"guest_cid": 3, "uds_path": vsock}), ["--level", "Info"], api=api)
    vm.expect_log("is running")
    opened = call_with_path(vm.pid, OPENAT, tmp_path / "secret", (AT_FDCWD,))
    removed = call_with_path(vm.pid, UNLINK, tmp_path / "secret")
    assert (opened >= 0, removed == 0, (tmp_path / "secret").exists()) == (api, api, not api)
    vm.process.terminate()
    assert vm.wait() == -signal.SIGTERM and not vsock.exists()


@pytest.mark.kvm
def test_a_users_filter_reaches_the_vcpu(spawn, tmp_path):
    load, jump_if, give, trap, allow, kvm_run = 0x20, 0x15, 0x06, 0x30000, 0x7FFF0000, 0xAE80
    second_argument = 24
    program = [(load, 0, 0, second_argument), (jump_if, 0, 1, kvm_run), (give, 0, 0, trap), (give, 0, 0, allow)]
    (tmp_path / "filter").write_bytes(b"".join(struct.pack("HBBI", *step) for step in program))
    vm = spawn(small_config(), ["--seccomp-filter", tmp_path / "filter"])
    assert vm.wait() == 148 and "fc_vcpu 0" in vm.stderr and not vm.console
