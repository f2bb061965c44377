"""What guests other than our own Linux rely on: the CMOS clock, absent devices and their own kernel arguments."""

import re
import time
from datetime import UTC, datetime

import pytest
from harness import drive, small_config

pytestmark = pytest.mark.kvm


def test_cmos_clock_shows_utc_and_cannot_be_set(spawn):
    began = int(time.time())
    console = spawn(small_config("clock"), env={"TZ": "EAST-9"}).finish()
    century, year, *rest, weekday = map(int, re.search("date (.*)", console)[1].split())
    shown = datetime(100 * century + year, *rest, tzinfo=UTC)
    assert began <= shown.timestamp() <= time.time()
    assert weekday == shown.isoweekday() % 7 + 1


def test_snapshot_keeps_the_chosen_register_of_the_clock(spawn, tmp_path):
    source = spawn(small_config("clock", "wait=1"))
    source.expect("chosen\n")
    source.api.snapshot(tmp_path / "state", tmp_path / "memory")
    clone = spawn()
    clone.api.restore(tmp_path / "state", tmp_path / "memory")
    clone.send("x")
    assert re.search(r"year (\d+)\ndate \d+ \1 ", clone.finish())


def test_absent_devices_read_as_on_a_pc_or_as_in_firecracker(spawn, firecracker):
    assert "absent ff ffffffff\n" in spawn(small_config("clock")).finish()
    assert "absent 0 0\n" in spawn(small_config("clock"), binary=firecracker).finish()


@pytest.mark.parametrize(
    "device, given, added",
    [
        ("drive", "root=/dev/vda1", "rw"),
        ("drive", "root=LABEL=a ro", ""),
        ("drive", "ro", "root=/dev/vda rw"),  # firectl says this, and counts on a writable root
        ("drive", "rootfstype=ext4 nfsroot=a", "root=/dev/vda rw"),
        ("drive", "-- root=/dev/vdb", "root=/dev/vda rw"),
        ("pmem", "root=/dev/pmem0p1", "rw rootwait=10"),
        ("pmem", "rootwait", "root=/dev/pmem0 rw"),
    ],
)
def test_a_root_in_boot_args_wins(spawn, tmp_path, device, given, added):
    (tmp_path / "root").write_bytes(bytes(2 << 20))
    section = {
        "drive": {"drives": [drive(tmp_path / "root", is_root_device=True)]},
        "pmem": {"pmem": [{"id": "root", "path_on_host": tmp_path / "root", "root_device": True}]},
    }[device]
    console = spawn(small_config("machine", given, **section)).finish()
    assert re.search("pci=off(.*) virtio_mmio", console)[1].strip() == added
