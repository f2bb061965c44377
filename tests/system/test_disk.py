"""virtio-block as a small guest sees it: every request, on every engine, and what the host then holds."""

import contextlib
import os
import re
import signal
import time
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import drive, mounted, sh, small_config
from harness.disk import BURST, F_FLUSH, F_RO, IOERR, OK, SECTOR, SECTORS, T_FLUSH, T_IN, UNSUPP, DiskGuest, pattern

pytestmark = pytest.mark.kvm

ENGINES = {"Async": {}, "Sync": {"io_engine": "Sync"}}
MODES = ENGINES | {"direct": {"direct": True}, "direct Sync": {"direct": True, "io_engine": "Sync"}}

each_engine = pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES.keys())


@contextlib.contextmanager
def loop_device(backing: Path, *options: str) -> Iterator[str]:
    device = sh("losetup", "--find", "--show", *options, backing).strip()
    try:
        yield device
    finally:
        sh("losetup", "--detach", device)


@pytest.fixture
def image(tmp_path: Path) -> Path:
    (tmp_path / "image").write_bytes(pattern(1))
    return tmp_path / "image"


@pytest.fixture(scope="module")
def ext4(tmp_path_factory) -> Iterator[Path]:
    """A filesystem's folder. The file "medium" beside it holds what would survive a power cut."""
    folder = tmp_path_factory.mktemp("ext4")
    sh("mkfs.ext4", "-q", "-b", 4096, "-O", "^has_journal", folder / "medium", "6M")
    with mounted(folder / "mount", "-o", "loop", folder / "medium") as mount:
        yield mount


@pytest.fixture(scope="module", params=MODES)
def running(request, ext4) -> Iterator[tuple[DiskGuest, Path]]:
    image = ext4 / request.param
    image.write_bytes(pattern(1))
    with DiskGuest(image, **MODES[request.param]) as guest:
        yield guest, image
    image.unlink()


def test_reads_and_writes_reach_the_image(running):
    guest, image = running
    assert guest.do("read", SECTORS - 1, 1, 1) == [OK, True]
    assert guest.do("write", 2001, 999, 2) == [OK]
    assert guest.do("read", 2001, 999, 2) == [OK, True]
    assert guest.do("read", 2000, 2, 2) == [OK, False]
    assert image.read_bytes()[2000 * SECTOR : 3001 * SECTOR] == (
        pattern(1, 2000, 1) + pattern(2, 2001, 999) + pattern(1, 3000, 1)
    )


def test_chain_is_a_byte_stream(running):
    guest, image = running
    for cut in (0, 1, 8, 15, 16, 17, 527, 528, 4111):
        assert guest.do("split", cut) == [True]
        assert image.read_bytes()[8 * SECTOR : 16 * SECTOR] == pattern(cut + 1, 8, 8)


def test_128_segments_in_the_ring_and_indirect(running):
    guest, image = running
    assert guest.do("segments", 3) == [OK, 128 * 4096 + 1]
    assert image.read_bytes()[: 128 * 4096] == pattern(3, 0, 1024)


def test_discard_frees_space_and_write_zeroes_zeroes(running):
    guest, image = running
    assert guest.do("write", 3072, 512, 4) == [OK]
    assert guest.do("raw", T_FLUSH) == [OK]
    before = image.stat().st_blocks
    assert guest.do("discard", 3072, 256) == [OK]
    assert image.stat().st_blocks == before - 256
    for sector, may_unmap in ((3331, False), (3431, True)):
        assert guest.do("zero", sector, 50, may_unmap) == [OK]
        assert guest.do("read", sector, 50, 0) == [OK, True]
        assert guest.do("read", sector - 1, 1, 4) == guest.do("read", sector + 50, 1, 4) == [OK, True]


def test_bad_requests_fail_alone(running):
    guest, image = running
    before = image.read_bytes()
    for sector, count in ((SECTORS, 1), (SECTORS - 1, 2), (2**55, 1), (2**64 - 1, 2)):
        assert guest.do("read", sector, count)[0] == IOERR
        for command in ("write", "discard", "zero"):
            assert guest.do(command, sector, count) == [IOERR]
    assert guest.do("raw", T_IN, 100) == [IOERR]
    assert guest.do("raw", 99) == [UNSUPP]
    assert guest.do("zero", 0, 8, 2) == [UNSUPP]
    assert image.read_bytes() == before
    assert guest.do("read", SECTORS - 1, 1, 1) == [OK, True]


def test_reset_with_requests_in_flight(running):
    guest, _ = running
    for seed in (5, 6):
        assert guest.do("burst", seed) == [0]
        guest.do("reset")
        assert guest.do("read", 0, BURST, seed) == [OK, True]


@each_engine
def test_flush_puts_the_writes_before_it_on_the_medium(ext4, engine):
    def blocks_on_medium(seed: int) -> int:
        medium = (ext4.parent / "medium").read_bytes()
        starts = {medium[at : at + 64] for at in range(0, len(medium), 4096)}
        return sum(pattern(seed, sector, 1)[:64] in starts for sector in range(0, BURST, 8))

    seed = 100 + len(engine)
    image = ext4 / f"flush{seed}"
    image.write_bytes(bytes(BURST * SECTOR))
    with DiskGuest(image, **engine) as guest:
        assert guest.do("burst", seed) == [0]
        assert blocks_on_medium(seed) == 0
        assert guest.do("raw", T_FLUSH) == [OK]
        assert blocks_on_medium(seed) == BURST // 8
        guest.process.kill()
        assert guest.wait() == -signal.SIGKILL
    assert image.read_bytes() == pattern(seed, 0, BURST)


@each_engine
def test_direct_writes_bypass_the_page_cache(ext4, engine):
    seed = 200 + len(engine)
    (ext4 / "uncached").write_bytes(bytes(4096))
    with DiskGuest(ext4 / "uncached", direct=True, **engine) as guest:
        assert guest.do("write", 0, 8, seed) == [OK]
        assert pattern(seed, 0, 8) in (ext4.parent / "medium").read_bytes()


def test_defaults_are_io_uring_and_no_flush(spawn, image):
    vm = spawn(small_config("disk", drives=[drive(image)]))
    vm.expect("READY\n")
    [reported] = vm.api.get("/vm/config")["drives"]
    assert (reported["io_engine"], reported["cache_type"]) == ("Async", "Unsafe")
    vm.send("describe \n")
    assert not int(vm.expect(r"=\d+ (\d+) ")[1]) & F_FLUSH


@pytest.mark.parametrize("error", ["EPERM", "ENOSYS"])
def test_host_that_forbids_io_uring_gets_the_synchronous_engine(image, error):
    forbid = ["strace", "-Dfqo", "/dev/null", "--seccomp-bpf", "--trace=io_uring_setup"]
    with DiskGuest(image, prefix=[*forbid, f"--inject=io_uring_setup:error={error}"]) as guest:
        assert guest.do("burst", 2) == guest.do("raw", T_FLUSH) == [OK]
        assert guest.api.get("/vm/config")["drives"][0]["io_engine"] == "Sync"
        assert "io_uring" in guest.stderr
    assert image.read_bytes().startswith(pattern(2, 0, BURST))


@each_engine
def test_read_only_drive(image, engine):
    with DiskGuest(image, is_read_only=True, **engine) as guest:
        assert guest.do("describe")[1] & F_RO
        for command in ("write", "discard", "zero"):
            assert guest.do(command, 0, 8) != [OK]
        assert guest.do("read", 0, 8, 1) == [OK, True]
    assert image.read_bytes() == pattern(1)


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES.keys())
def test_block_device(image, mode):
    with loop_device(image) as device, DiskGuest(device, **mode) as guest:
        assert guest.do("describe")[0] == SECTORS
        assert guest.do("discard", 64, 64) == [OK]
        assert image.stat().st_blocks == SECTORS - 64
        assert guest.do("write", 9, 3, 2) == guest.do("zero", 12, 21) == [OK]
        assert guest.do("raw", T_FLUSH) == [OK]
        assert image.read_bytes()[: 64 * SECTOR] == (
            pattern(1, 0, 9) + pattern(2, 9, 3) + bytes(21 * SECTOR) + pattern(1, 33, 31)
        )


@each_engine
def test_full_host_disk_fails_only_the_writes_that_do_not_fit(tmp_path, engine):
    with mounted(tmp_path / "small", "-t", "tmpfs", "-o", "size=64k", "tmpfs") as folder:
        (folder / "image").touch()
        os.truncate(folder / "image", SECTORS * SECTOR)
        with DiskGuest(folder / "image", **engine) as guest:
            assert guest.do("write", 0, BURST, 2) == [IOERR]  # a short write: half of it fits
            assert guest.do("burst", 3) == [16]
            assert guest.do("read", 0, 128, 3) == [OK, True]
            sh("mount", "-o", "remount,size=1m", folder)
            assert guest.do("burst", 4) == [0]
            assert "No space" in guest.stderr


@each_engine
def test_image_cut_short_under_the_guest(image, engine):
    with DiskGuest(image, **engine) as guest:
        os.truncate(image, 100 * SECTOR)
        assert guest.do("read", 96, 8, 1)[0] == IOERR
        assert guest.do("read", 200, 8, 0)[0] == IOERR
        assert guest.do("read", 92, 8, 1) == [OK, True]


def test_event_index_governs_interrupts(image):
    with DiskGuest(image) as guest:
        assert [guest.do("interrupts", later) for later in (5, 0, 5, 0)] == [[0], [1], [0], [1]]


@pytest.mark.parametrize(("count", "most_exits"), [(1, 0), (1000, 10)], ids=["one", "more than KVM can queue"])
def test_an_acknowledgement_takes_effect_without_an_exit(image, count, most_exits):
    def exits() -> int:
        return int(re.search(r"^vmm_vcpu_exit_mmio_write_total (\d+)", guest.api.get("/prometheus"), re.M)[1])

    with DiskGuest(image) as guest:
        guest.do("interrupts", 0)
        before = exits()
        assert guest.do("acknowledge", count) == [1, 0]
        assert exits() - before <= most_exits


def test_queue_settings_are_frozen_at_activation(image):
    with DiskGuest(image) as guest:
        for size in (0, 1, 65535):
            guest.do("resize", size)
            assert guest.do("burst", 2) == [0]


@each_engine
def test_broken_ring_needs_a_reset_and_works_after_it(image, engine):
    hole = 3 << 30
    with DiskGuest(image, memory=4096, **engine) as guest:
        for fault in range(5):  # enum fault in the guest
            guest.do("break", fault, hole)
            assert guest.do("read", 0, 1024, 1) == [OK, True]


@each_engine
def test_stop_and_continue_during_io(image, engine):
    with DiskGuest(image, **engine) as guest:
        assert guest.do("load", 1, 2) == [0]
        for _ in range(30):
            for number in (signal.SIGSTOP, signal.SIGCONT):
                guest.process.send_signal(number)
                time.sleep(0.005)
        guest.api.pause()
        image.write_bytes(pattern(2))
        guest.api.resume()
        assert guest.answer() == [BURST // 8]


@each_engine
def test_patch_swaps_the_image_under_load(image, tmp_path, engine):
    (tmp_path / "other").write_bytes(pattern(2, 0, 1000))
    with DiskGuest(image, **engine) as guest:
        assert guest.do("load", 1, 2) == [0]
        assert "missing" in guest.api.refused("PATCH", "/drives/disk", {"drive_id": "disk", "path_on_host": "missing"})
        for _ in range(5):
            guest.api.patch("/drives/disk", {"drive_id": "disk", "path_on_host": image})
        guest.api.patch("/drives/disk", {"drive_id": "disk", "path_on_host": tmp_path / "other"})
        assert guest.answer() == [BURST // 8]
        assert guest.do("describe")[::2] == [1000, True]
        assert guest.do("write", 999, 1, 3) == [OK]
        with DiskGuest(image):  # its lock went with it
            assert image.read_bytes() == pattern(1)
    assert (tmp_path / "other").read_bytes().endswith(pattern(3, 999, 1))


def test_second_writer_is_refused_until_the_first_is_reaped(spawn, image):
    with DiskGuest(image) as first:
        second = spawn(small_config("disk", drives=[drive(image)]))
        assert second.wait() == 1
        assert str(image) in second.stderr and "shared" in second.stderr

        third = spawn()
        third.api.put("/boot-source", small_config("disk")["boot-source"])
        first.process.kill()
        first.process.wait()
        third.api.put("/drives/disk", drive(image))
        third.api.action("InstanceStart")
        third.expect("READY\n")


@pytest.mark.parametrize("option", ["shared", "is_read_only"])
def test_two_vms_on_one_image(image, option):
    with DiskGuest(image, **{option: True}) as first, DiskGuest(image, **{option: True}) as second:
        assert first.do("read", 0, 8, 1) == second.do("read", 0, 8, 1) == [OK, True]


def test_one_vm_may_attach_an_image_twice(image):
    with DiskGuest(image, others=[drive(image, "again"), drive(image, "to_read", is_read_only=True)]) as guest:
        assert guest.do("write", 0, 8, 2) == [OK]
