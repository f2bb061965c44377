"""The threads of a running VM, made by ptrace to break their rules. tests/unit/test_seccomp.c has each filter."""

import ctypes
import os
import signal
import struct
from pathlib import Path

import pytest
from harness import drive, make_tap, small_config
from harness.process import thread_named
from network import interface

libc = ctypes.CDLL(None, use_errno=True)
libc.ptrace.argtypes = [ctypes.c_long] * 2 + [ctypes.c_void_p] * 2
PTRACE_SINGLESTEP, PTRACE_GETREGS, PTRACE_SETREGS, PTRACE_DETACH = 9, 12, 13, 17
PTRACE_SEIZE, PTRACE_INTERRUPT = 0x4206, 0x4207
WAIT_THREADS = 0x40000000
RAX, RDX, RSI, RDI, ORIG_RAX, RIP, RSP = 10, 12, 13, 14, 15, 16, 19  # in struct user_regs_struct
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
        network_interfaces=[interface(tap=make_tap())],
        mmds_config={"network_interfaces": ["eth0"], "ipv4_address": "169.254.77.77"},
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
    address = registers[RSP] - 1024  # beyond the stack's red zone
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
