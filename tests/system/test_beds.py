"""The short set that runs on every bed of scripts/emulated-host. See also test_function_guests."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import Linux, drive, linux_config, small_config, wait_until
from harness.run import output
from snapshots import StateFile

OTHER_BEDS = ("amd-smp", "amd-6.1", "amd-5.10", "intel")
everywhere = pytest.mark.also_on(*OTHER_BEDS)
pytestmark = pytest.mark.linux

MIB = 1 << 20
DATA = os.urandom(2 * MIB)


@pytest.fixture(scope="module")
def image(tmp_path_factory) -> Path:
    path = tmp_path_factory.mktemp("beds") / "image"
    path.write_bytes(DATA + bytes(len(DATA)))
    return path


@pytest.fixture(scope="module")
def guest(image) -> Iterator[Linux]:
    disk = drive(image, cache_type="Writeback")
    hardware = {"vcpus": 4, "memory": 64, "machine": {"smt": True}, "drives": [disk]}
    with Linux(linux_config("clocksource=tsc tsc=reliable", ["vectors"], **hardware)) as booted:
        yield booted


@everywhere
def test_four_vcpus_are_two_cores_of_one_package(guest):
    def of_each(name: str) -> list[str]:
        return guest.run(f"cat /sys/devices/system/cpu/cpu[0-3]/{name}").split()

    assert of_each("topology/thread_siblings_list") == ["0-1", "0-1", "2-3", "2-3"]
    assert of_each("topology/package_cpus_list") == ["0-3"] * 4
    if "GenuineIntel" in Path("/proc/cpuinfo").read_text():  # QEMU's processor lacks AMD's leaf for caches
        assert of_each("cache/index2/shared_cpu_list") == ["0-1", "0-1", "2-3", "2-3"]
        assert of_each("cache/index3/shared_cpu_list") == ["0-3"] * 4
    assert guest.run("for cpu in 1 2 4 8; do taskset $cpu cut -d' ' -f39 /proc/self/stat; done").split() == list("0123")


@everywhere
def test_every_vcpu_copies_a_part_of_a_disk(guest, image):
    guest.run("""for n in 0 1 2 3; do
        taskset $((1 << n)) dd if=/dev/vda of=/dev/vda bs=16k count=32 skip=$((n * 32)) seek=$((128 + n * 32)) \
            iflag=direct oflag=direct conv=fsync,notrunc &
        done; wait""")
    assert image.read_bytes() == DATA * 2
    assert guest.run("dd if=/dev/vda bs=1M skip=2 2>/dev/null | md5sum").split()[0] == hashlib.md5(DATA).hexdigest()


@pytest.mark.only_on(*OTHER_BEDS)  # under QEMU 7.2, Linux turns XSAVE off
def test_a_snapshot_holds_live_avx_registers_and_its_tsc_can_catch_up(guest, tmp_path):
    state, memory = tmp_path / "state", tmp_path / "memory"
    mark = b"upper half, 07"

    def snapshot_with_the_registers_loaded() -> StateFile | None:
        guest.api.resume()
        guest.api.snapshot(state, memory)
        file = StateFile(state)
        return file if mark in bytes(file.fields("vcpu/state/xsave")[3]) else None

    def verdict_and_hours_up(path: Path, **more) -> tuple[str, int]:
        with Linux() as clone:
            clone.api.restore(path, memory, **more)
            verdict, uptime, _ = clone.run("kill -USR1 $!; wait $!; tail -qn 1 /tmp/out /proc/uptime").split()
            return verdict, round(float(uptime) / 3600)

    assert guest.run("cat /sys/devices/system/clocksource/*/current_clocksource") == "tsc"
    guest.run("taskset 8 vectors >/tmp/out & until [ -s /tmp/out ]; do sleep 0.1; done")
    assert guest.run("cat /tmp/out") == "holding"
    file = wait_until(snapshot_with_the_registers_loaded, "the program to be on its vCPU")
    guest.close()
    file.field("chipset/realtime").cast("Q")[0] -= 5 * 3600 * 10**9
    assert verdict_and_hours_up(file.save(state), clock_realtime=True) == ("kept", 5)
    file.bytes[file.bytes.index(mark)] ^= 1
    assert verdict_and_hours_up(file.save(state)) == ("changed", 0)


@everywhere
def test_a_clone_starts_where_its_template_stopped(tmp_path):
    output("template", "--memory", "64M", "--cpus", "2", tmp_path / "template", "--", "sh", "-c", "echo warm >/kept")
    script = "echo clone >>/kept; cat /kept; nproc"
    assert output("run", "--template", tmp_path / "template", "sh", "-c", script) == "warm\nclone\n2\n"


@pytest.mark.only_on("amd-smp")
def test_the_processors_of_a_bed_leave_each_other_alone(spawn):
    """See mend_for in scripts/emulated-host-qemu.sh."""
    spawn(small_config("neighbour", "", memory=32), prefix=["taskset", "2"]).expect("started\n")
    busy = spawn(small_config("neighbour", "exits=20000", memory=32), prefix=["taskset", "1"])
    assert busy.finish() == "started\ndone\n"
