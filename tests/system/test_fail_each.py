"""Every allocation and system call of a start, a snapshot and a restore fails in turn: programs/fail_each.c."""

import contextlib
import os
import subprocess
from collections import Counter
from collections.abc import Iterator

import pytest
from harness import BUILD, TIMEOUT, make_tap, private_network, small_guest

pytestmark = pytest.mark.kvm

# At least this many failures must give an error.
SCENARIOS = {"boot": 150, "snapshot": 40, "restore": 150}

# What the library can always do without.
DISPENSABLE = {
    "io_uring_setup",  # the workers, or plain calls, take the ring's place
    *("madvise", "sched_getaffinity"),  # only for speed
    *("mincore", "sysinfo"),  # a snapshot then looks at every page
    "getrlimit",  # only for an early refusal
    "ioctl:0x4020940d",  # FICLONERANGE: a plain copy follows
    "ioctl:0x4010ae67",  # KVM_REGISTER_COALESCED_MMIO: the writes then exit
    "ioctl:0xae03",  # KVM_CHECK_EXTENSION
    "ioctl:0xaea3",  # KVM_GET_TSC_KHZ
    "ioctl:0xaead",  # KVM_KVMCLOCK_CTRL
}

# What it can do without in this many places. Any other call must fail the operation.
SPARED = (
    Counter(io_uring_register=6, mmap=4, malloc=1, epoll_ctl=1)  # of a ring
    + Counter(malloc=2, mmap=1, mprotect=1, clone3=1)  # of the thread that asks for CPUID
    + Counter(fcntl=2)  # only for speed
    + Counter(newfstatat=6, openat=2, pread64=2, fcntl=1)  # second looks at a file
    + Counter(newfstatat=34, pread64=2)  # whether a file is in use as something else
    + Counter(openat=2, linkat=2, flock=2)  # a snapshot's files then have names from the start
    + Counter(openat=3, readlink=2)  # a load's search for what a killed writer left
)


@pytest.fixture(scope="module")
def runs(tmp_path_factory) -> Iterator[dict[str, subprocess.Popen]]:
    """Side by side, since each spends much of its time waiting for the kernel to free a VM."""

    def start(scenario: str) -> subprocess.Popen:
        folder = tmp_path_factory.mktemp(scenario)
        for image in ("disk", "direct", "pmem"):
            (folder / image).write_bytes(b"x" * 8192)
        with private_network():
            make_tap()
            return subprocess.Popen(
                [BUILD / "tests/system/fail_each", scenario, small_guest("probe")],
                cwd=folder,
                env=os.environ | {"GLIBC_TUNABLES": "glibc.pthread.stack_cache_size=0"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )

    with contextlib.ExitStack() as stack:
        started = {scenario: stack.enter_context(start(scenario)) for scenario in SCENARIOS}
        yield started
        for process in started.values():
            process.kill()


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_each_failure_gives_an_error_and_leaks_nothing(runs, scenario):
    output, complaint = runs[scenario].communicate(timeout=10 * TIMEOUT)
    print(output)
    assert runs[scenario].returncode == 0, complaint
    rounds = [line.replace(" fstat ", " newfstatat ").split()[:2] for line in output.splitlines()]  # by glibc's age
    refused = [call for outcome, call in rounds if outcome == "refused"]
    survived = [call for outcome, call in rounds if outcome == "survived"]
    assert len(refused) >= SCENARIOS[scenario] and "malloc" in refused
    assert not Counter(call for call in survived if call not in DISPENSABLE) - SPARED
