"""Drives and pmem on a backing store that stalls and fails."""

import contextlib
import errno
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from harness import drive, small_config
from harness.disk import BURST, F_FLUSH, IOERR, OK, SECTOR, T_FLUSH, T_IN, DiskGuest, pattern
from harness.store import Store

pytestmark = pytest.mark.kvm

T_OUT = 1
each_engine = pytest.mark.parametrize("engine", ["Async", "Sync"])


@pytest.fixture
def store(tmp_path: Path) -> Iterator[Store]:
    with Store(tmp_path / "store", pattern(1, 0, 2 * BURST)) as store:
        yield store


@pytest.fixture
def boot(store: Store) -> Iterator[Callable[..., DiskGuest]]:
    """A guest on the store. One that is stuck in it can only end once the store goes on."""
    with contextlib.ExitStack() as stack:
        yield lambda image=store.path, **options: stack.enter_context(DiskGuest(image, **options))
        store.release()


@pytest.fixture
def other(tmp_path: Path) -> Path:
    (tmp_path / "other").write_bytes(pattern(1))
    return tmp_path / "other"


def flush(guest: DiskGuest) -> int:
    return guest.do("raw", T_FLUSH)[0]


@each_engine
@pytest.mark.parametrize(("call", "request_type"), [("read", T_IN), ("write", T_OUT), ("sync", T_FLUSH)])
def test_a_stuck_disk_stalls_no_other_drive_vcpu_or_api_call(boot, store, other, engine, call, request_type):
    others = [drive(other, "writable", io_engine=engine), drive(other, "readable", is_read_only=True)]
    guest = boot(io_engine=engine, others=others)
    for seed in range(2, 6):  # so that flushes look quick
        assert guest.do("write", 300, 8, seed) == [OK] == [flush(guest)]
    assert guest.do("write", 300, 8, 6) == [OK]
    store.stall(call)
    guest.do("start", request_type, 1, 2)
    store.await_stalled()

    assert guest.do("other", 1, T_OUT) == guest.do("other", 1, T_FLUSH) == guest.do("other", 2, T_IN) == [OK]
    limiter = {"ops": {"size": 100000, "refill_time": 1}}
    guest.api.patch("/drives/disk", {"drive_id": "disk", "rate_limiter": limiter})
    guest.api.patch("/drives/writable", {"drive_id": "writable", "path_on_host": other})
    assert "vmm_block_write_count_total" in guest.api.get("/prometheus")
    assert guest.do("answered") == [0]
    store.release()
    assert guest.do("collect") == [0]


@each_engine
def test_a_stuck_read_only_drive_stalls_no_other(boot, store, other, engine):
    guest = boot(io_engine=engine, is_read_only=True, others=[drive(other, "other", is_read_only=True)])
    store.stall("read")
    guest.do("start", T_IN, 1)
    store.await_stalled()
    assert guest.do("other", 1, T_IN) == [OK]
    store.release()
    assert guest.do("collect") == [0]


@each_engine
def test_reads_that_miss_the_cache_run_in_parallel(boot, store, engine):
    guest = boot(io_engine=engine)
    store.stall("read")
    guest.do("start", T_IN, 8)
    store.await_stalled(8 if engine == "Sync" else 2)  # io_uring has as many workers as it sees fit
    store.release()
    assert guest.do("collect") == [0]


def test_a_drive_works_on_while_a_slow_flush_runs(boot, store):
    guest = boot()
    store.stall("sync")
    guest.do("start", T_FLUSH, 1)
    store.await_stalled()
    guest.do("start", T_IN, 4)
    assert guest.do("answered", 4) == [4]
    store.release()
    assert guest.do("collect") == [0]


@each_engine
def test_flushes_share_a_sync_and_its_error(boot, store, engine):
    guest = boot(io_engine=engine)
    assert guest.do("burst", 2) == [0]
    guest.do("start", T_FLUSH, 8)
    assert guest.do("collect") == [0]
    assert store.durable.startswith(pattern(2, 0, BURST))
    assert flush(guest) == OK
    assert store.calls["sync"] == 1

    assert guest.do("burst", 3) == [0]
    store.fail_once("sync")
    guest.do("start", T_FLUSH, 8)
    assert guest.do("collect") == [8]
    assert flush(guest) == OK
    assert store.durable.startswith(pattern(3, 0, BURST))


def test_a_flush_joins_a_running_sync_that_covers_its_writes(boot, store):
    guest = boot()
    store.stall("sync")
    guest.do("start", T_FLUSH, 1)
    store.await_stalled()
    guest.do("start", T_FLUSH, 2)
    guest.do("start", T_IN, 1)
    assert guest.do("answered", 1) == [1]
    store.fail_once("sync")
    store.release()
    assert guest.do("collect") == [3]
    assert store.calls["sync"] == 1


@each_engine
def test_a_driver_that_declines_flush_gets_write_through(boot, store, engine):
    guest = boot(io_engine=engine)
    guest.do("decline", F_FLUSH)
    assert guest.do("burst", 2) == [0]
    assert store.durable.startswith(pattern(2, 0, BURST))
    store.fail_once("sync")
    assert guest.do("write", 0, 8, 3) == [IOERR]
    assert guest.do("write", 0, 8, 4) == [OK]
    assert store.durable[: 8 * SECTOR] == pattern(4, 0, 8)


def lose_a_write_to_a_snapshot(guest: DiskGuest, store: Store, folder: Path) -> None:
    """Leaves the guest paused, with a second snapshot taken."""
    guest.api.pause()
    store.fail_once("sync")
    files = {"snapshot_path": folder / "state", "mem_file_path": folder / "memory"}
    assert "Input/output error" in guest.api.refused("PUT", "/snapshot/create", files)
    guest.api.put("/snapshot/create", files)


@each_engine
def test_an_error_that_a_snapshot_meets_reaches_the_guest_and_its_clone(boot, store, tmp_path, engine):
    guest = boot(io_engine=engine, shared=True)
    assert guest.do("burst", 2) == [0]
    lose_a_write_to_a_snapshot(guest, store, tmp_path)
    guest.api.resume()
    guest.do("reset")
    assert [flush(guest), flush(guest)] == [IOERR, OK]

    clone = boot(None)
    clone.api.restore(tmp_path / "state", tmp_path / "memory")
    assert [flush(clone), flush(clone)] == [IOERR, OK]


def test_a_guest_that_cannot_flush_hears_of_it_at_its_next_write(boot, store, tmp_path):
    guest = boot(cache_type="Unsafe")
    assert guest.do("burst", 2) == [0]
    lose_a_write_to_a_snapshot(guest, store, tmp_path)
    guest.api.resume()
    assert guest.do("burst", 3) == [1]
    assert guest.do("burst", 3) == [0]


@each_engine
def test_an_error_on_the_former_image_reaches_the_guest(boot, store, other, engine):
    guest = boot(io_engine=engine)
    assert guest.do("burst", 2) == [0]
    store.fail_once("sync", errno.ENOSPC)
    guest.api.patch("/drives/disk", {"drive_id": "disk", "path_on_host": other})
    assert [flush(guest), flush(guest)] == [IOERR, OK]


def test_a_flush_during_a_change_of_image_waits_for_the_former_one(boot, store, other):
    guest = boot(others=[drive(other, "other")])
    assert guest.do("burst", 2) == [0]
    store.stall("sync")
    guest.api.send("PATCH", "/drives/disk", {"drive_id": "disk", "path_on_host": other})
    store.await_stalled()
    guest.do("start", T_FLUSH, 1)
    assert guest.do("other", 1, T_FLUSH) == [OK]
    assert guest.do("answered") == [0]
    store.release()
    assert guest.api.receive()[0] == 204
    assert guest.do("collect") == [0]
    assert store.durable.startswith(pattern(2, 0, BURST))


def test_a_pmem_error_that_a_snapshot_meets_reaches_the_guest_and_its_clone(boot, store, other, tmp_path):
    guest = boot(None)
    for route, body in (
        ("/boot-source", small_config("disk")["boot-source"]),
        ("/drives/disk", drive(other)),
        ("/pmem/a", {"id": "a", "path_on_host": store.path}),
    ):
        guest.api.put(route, body)
    guest.api.action("InstanceStart")
    guest.expect("READY\n")
    lose_a_write_to_a_snapshot(guest, store, tmp_path)
    guest.api.resume()
    assert guest.do("pmem") + guest.do("pmem") == [1, 0]
    guest.close()

    clone = boot(None)
    clone.api.restore(tmp_path / "state", tmp_path / "memory")
    assert clone.do("pmem") + clone.do("pmem") == [1, 0]


@each_engine
def test_a_queue_is_given_back_only_after_its_requests(boot, store, engine):
    guest = boot(io_engine=engine)
    store.stall("sync")
    guest.do("start", T_FLUSH, 1)
    store.await_stalled()
    store.fail_once("sync")
    guest.send("stop \n")
    guest.expect("=STOPPING")
    threading.Timer(0.3, store.release).start()
    assert guest.expect(r" (\d+) (\d+)\n").groups() == ("0", "1")
    assert guest.do("read", 0, 8, 1) == [OK, True]


@each_engine
@pytest.mark.parametrize("direct", [False, True], ids=["cached", "direct"])
def test_a_write_past_the_limit_on_file_size_ends_the_vmm(boot, other, engine, direct):
    guest = boot(other, io_engine=engine, direct=direct, prefix=["prlimit", f"--fsize={1024 * SECTOR}"])
    assert guest.do("write", 1016, 8, 2) == [OK]
    guest.send("write 1020 8 2\n")
    assert guest.wait() == 151
    assert "drive disk" in guest.stderr and "fsize" in guest.stderr
    assert not guest.api.path.exists()


def test_an_ephemeral_drive_past_the_limit_on_file_size_is_refused(spawn, boot, other, tmp_path):
    limit = ["prlimit", f"--fsize={other.stat().st_size}"]
    large = tmp_path / "large"
    large.write_bytes(pattern(2) + bytes(SECTOR))
    assert "ulimit -f" in spawn(prefix=limit).api.refused("PUT", "/drives/disk", drive(large, ephemeral=True))
    guest = boot(other, ephemeral=True, prefix=limit)
    assert "ulimit -f" in guest.api.refused("PATCH", "/drives/disk", {"drive_id": "disk", "path_on_host": large})
    assert guest.do("read", 0, 8, 1) == [OK, True]
    guest.api.patch("/drives/disk", {"drive_id": "disk", "path_on_host": other})
