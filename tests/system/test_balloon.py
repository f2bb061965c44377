"""The balloon against Linux's driver, and on the memory of a restored guest."""

from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import Linux, linux_config, small_config, wait_until
from snapshots import fault_handler

from devices import MIB, memory_bytes

USED = 80 * MIB
FREED = USED // 3  # Linux keeps many free pages on lists of each CPU, where they break up its large blocks
DIRTY = f"dd if=/dev/zero of=/tmp/used bs=1M count={USED // MIB}"
SEAL = "seq 20000 >/tmp/kept; md5sum /tmp/kept >/tmp/sum"
CHECK = "md5sum -c /tmp/sum"


@pytest.fixture(scope="module")
def guest() -> Iterator[Linux]:
    balloon = {"amount_mib": 8, "deflate_on_oom": True, "stats_polling_interval_s": 1, "free_page_hinting": True}
    with Linux(linux_config(memory=256, balloon=balloon)) as guest:
        guest.run(SEAL)
        yield guest


def statistic(guest: Linux, name: str) -> int:
    return guest.api.get("/balloon/statistics").get(name, 0)


def resize(guest: Linux, mib: int) -> None:
    guest.api.patch("/balloon", {"amount_mib": mib})
    wait_until(lambda: statistic(guest, "actual_pages") == mib * 256, f"a balloon of {mib} MiB")


@pytest.mark.linux
def test_statistics_follow_the_guest(guest: Linux) -> None:
    wait_until(lambda: statistic(guest, "actual_mib") == 8, "the size that was set before the start")
    total = 1024 * int(guest.run("awk '/MemTotal/ {print $2}' /proc/meminfo"))
    wait_until(lambda: statistic(guest, "total_memory") == total, "statistics from after the boot")
    free = statistic(guest, "free_memory")
    guest.run(DIRTY)
    wait_until(lambda: statistic(guest, "free_memory") < free - FREED, "fresh statistics")
    guest.run("rm /tmp/used")


@pytest.mark.linux
def test_inflating_gives_memory_back_to_the_host(guest: Linux) -> None:
    guest.run(f"{DIRTY}; rm /tmp/used")
    before = memory_bytes(guest)
    resize(guest, 184)
    assert memory_bytes(guest) < before - FREED
    resize(guest, 0)
    guest.run(CHECK)


@pytest.mark.linux
def test_a_guest_short_of_memory_deflates(guest: Linux) -> None:
    resize(guest, 0)
    size = int(guest.run("awk '/MemFree/ {print $2}' /proc/meminfo")) // 1024 - 12
    resize(guest, size)
    guest.run("dd if=/dev/zero of=/tmp/used bs=1M count=44")
    assert statistic(guest, "actual_mib") < size
    resize(guest, 0)
    guest.run(f"rm /tmp/used; {CHECK} && ! dmesg | grep 'Killed process'")


@pytest.mark.linux
@pytest.mark.parametrize("hold", [False, True])
def test_hinting_gives_memory_back_to_the_host(guest: Linux, hold: bool) -> None:
    def commands() -> tuple[int, int | None]:
        status = guest.api.get("/balloon/hinting/status")
        return status["host_cmd"], status["guest_cmd"]

    resize(guest, 0)
    guest.run(f"{DIRTY}; rm /tmp/used")
    before = memory_bytes(guest)
    guest.api.patch("/balloon/hinting/start", {"acknowledge_on_stop": not hold})
    wait_until(lambda: memory_bytes(guest) < before - FREED and commands()[1] == 0, lambda: f"hints: {commands()}")
    assert (commands()[0] > 1) == hold
    guest.api.patch("/balloon/hinting/stop", None)
    assert commands() == (1, 0)
    guest.run(CHECK)


@pytest.mark.linux
@pytest.mark.parametrize("args", ["", "init_on_free=1"])
def test_reporting_gives_memory_back_unasked(boot_linux, args: str) -> None:
    balloon = {"amount_mib": 0, "deflate_on_oom": False, "free_page_reporting": True}
    guest = boot_linux(linux_config(args, memory=256, balloon=balloon))
    guest.run(f"{SEAL}; {DIRTY}")
    before = memory_bytes(guest)
    guest.run("rm /tmp/used")
    wait_until(lambda: memory_bytes(guest) < before - FREED, lambda: f"a fall from {before} to {memory_bytes(guest)}")
    guest.run(CHECK)


@pytest.mark.kvm
def test_requests_that_no_driver_would_see_are_refused(spawn) -> None:
    vm = spawn(small_config(balloon={"amount_mib": 1, "deflate_on_oom": False, "free_page_hinting": True}))
    assert "balloon driver" in vm.api.refused("PATCH", "/balloon", {"amount_mib": 2})
    assert "balloon driver" in vm.api.refused("PATCH", "/balloon/hinting/start", {})
    assert "guest that has 128" in vm.api.refused("PATCH", "/balloon", {"amount_mib": 129})
    assert vm.api.get("/balloon")["amount_mib"] == 1


@pytest.mark.kvm
@pytest.mark.parametrize("backend", ["File", "Uffd"])
def test_pages_of_a_restored_guest_are_freed_and_read_as_zero(spawn, tmp_path: Path, backend: str) -> None:
    state, memory = tmp_path / "state", tmp_path / "memory"
    template = spawn(small_config("balloon", "", balloon={"amount_mib": 0, "deflate_on_oom": False}))
    template.expect("FILLED")
    template.api.snapshot(state, memory)

    with fault_handler(tmp_path / "handler", memory):
        source = {"backend_type": backend, "backend_path": memory if backend == "File" else tmp_path / "handler"}
        vm = spawn()
        vm.api.restore(state, memory, mem_backend=source)
        vm.send("\n")
        vm.expect("TOUCHED")
        before = memory_bytes(vm, "VmRSS")
        vm.send("\n")
        vm.expect("INFLATED")
        assert memory_bytes(vm, "VmRSS") < before - 3 * MIB
        vm.send("\n")
        assert "ZERO" in vm.finish()
