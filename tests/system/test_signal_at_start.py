"""SIGTERM leaves no socket behind, whichever system call of the start it comes at."""

import os
import signal

import pytest
from harness import small_config
from harness.api import restore_body

pytestmark = pytest.mark.kvm


def terminated_at(call: str, nth: int) -> list[object]:
    inject = f"inject={call}:signal=TERM:when={nth}"
    return ["strace", "-o", "/dev/null", "-e", f"trace={call}", "-e", inject]


def leftovers(vm) -> set[str]:
    assert vm.wait() == -signal.SIGTERM, vm.report()
    return set(os.listdir(vm.dir)) - {"console", "stderr", "vm.json"}


# The first of each call makes the API's socket, and the second the vsock device's.
MOMENTS = [(call, nth) for call in ("bind", "listen", "link", "unlink") for nth in (1, 2)]


@pytest.mark.parametrize("call, nth", MOMENTS)
def test_during_a_boot(spawn, call, nth):
    config = small_config(vsock={"guest_cid": 3, "uds_path": "vsock"})
    assert leftovers(spawn(config, prefix=terminated_at(call, nth))) == set()


@pytest.mark.parametrize("call, nth", [("link", 2), ("timer_create", 1)])
def test_during_a_restore(spawn, tmp_path, call, nth):
    source = spawn(small_config(vsock={"guest_cid": 3, "uds_path": "vsock"}))
    source.expect("UP")
    source.api.snapshot(tmp_path / "state", tmp_path / "memory")
    config = {"snapshot": restore_body(tmp_path / "state", tmp_path / "memory")}
    assert leftovers(spawn(config, prefix=terminated_at(call, nth))) == set()
