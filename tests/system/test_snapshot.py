"""Snapshot files, their failures and their clones, with a small guest."""

import json
import os
import re
import shutil
import signal
import struct
import subprocess
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import pytest
from harness import VMM, Api, Vmm, drive, mounted, sh, small_config, wait_until
from snapshots import (
    MIB,
    StateFile,
    assert_same_memory,
    data_bytes,
    fault_handler,
    image,
    load_request,
    obey,
    pages_config,
    refused_merge,
)

SET_BYTES = 64 * 4096
POLL = "7"  # the system call


@pytest.fixture(scope="module")
def template(tmp_path_factory) -> tuple[Path, Path]:
    """A guest with page set 1 filled and a read-only drive."""
    folder = tmp_path_factory.mktemp("template")
    with Vmm(pages_config(drives=[drive(image(folder / "disk"), is_read_only=True)])) as vm:
        obey(vm, "w1 g0")
        vm.api.snapshot(folder / "state", folder / "memory")
    return folder / "state", folder / "memory"


@pytest.mark.kvm
def test_the_memory_file_is_flat_and_sparse(spawn, clone, tmp_path):
    vm = spawn(pages_config(memory=4096))
    obey(vm, "w1 w2 z2")
    vm.api.snapshot(tmp_path / "s", tmp_path / "m")
    assert (tmp_path / "m").stat().st_size == 4096 * MIB
    assert SET_BYTES < data_bytes(tmp_path / "m") < 2 * SET_BYTES
    with open(tmp_path / "m", "rb") as memory:
        assert os.pread(memory.fileno(), 8, 20 * MIB + 4096) == struct.pack("<Q", 2)
    obey(clone(tmp_path / "s", tmp_path / "m"), "h1 e2")


@pytest.mark.kvm
@pytest.mark.parametrize("track", [True, False])
def test_diffs_merge_into_the_full_dump(spawn, clone, tmp_path, track):
    state, base, first, second, full = (tmp_path / name for name in "sb12f")
    vm = spawn(pages_config(track))
    obey(vm, "w1 w2 w3")
    vm.api.snapshot(state, base)
    for commands, diff in ("w4", first), ("z2", second):
        vm.api.resume()
        obey(vm, commands)
        vm.api.snapshot(state, diff, snapshot_type="Diff")
        assert (data_bytes(diff) < 2 * SET_BYTES) == track
    vm.api.snapshot(state, full)

    assert "does not follow" in refused_merge(base, second)
    sh(VMM, "snapshot", "merge", base, first, second)
    assert_same_memory(base, full)
    obey(clone(state, base), "h1 e2 h3 h4")


@pytest.mark.kvm
def test_a_diff_is_merged_into_the_latest_snapshot_and_no_other(spawn, clone, template, tmp_path):
    state, memory, other = tmp_path / "s", tmp_path / "m", shutil.copy(template[1], tmp_path / "other")
    vm = spawn(pages_config(track=True))
    obey(vm, "w1 w2")
    vm.api.snapshot(state, memory)
    vm.api.resume()
    obey(vm, "z1 w3")
    vm.api.pause()
    request = {"snapshot_path": state, "mem_file_path": other, "snapshot_type": "Diff"}
    assert "not this VM's latest snapshot" in vm.api.refused("PUT", "/snapshot/create", request)
    vm.api.snapshot(state, memory, snapshot_type="Diff")

    child = clone(state, memory, track_dirty_pages=True)
    obey(child, "e1 h2 h3 w4")
    child.api.snapshot(state, memory, snapshot_type="Diff")
    obey(clone(state, memory), "e1 h2 h3 h4")


@pytest.mark.emulated
def test_a_full_disk_loses_neither_the_old_snapshot_nor_a_dirty_page(spawn, clone, tmp_path):
    with mounted(tmp_path / "small", "-t", "tmpfs", "-o", "size=1m", "tmpfs") as folder:
        state, memory = folder / "s", folder / "m"
        vm = spawn(pages_config(track=True))
        obey(vm, "w1")
        vm.api.snapshot(state, memory)
        vm.api.resume()
        obey(vm, "w2 w3")
        vm.api.pause()
        request = {"snapshot_path": state, "mem_file_path": memory, "snapshot_type": "Diff"}
        assert "No space left" in vm.api.refused("PUT", "/snapshot/create", request)
        assert sorted(os.listdir(folder)) == ["m", "s"]
        obey(clone(state, memory), "h1 e2")

        vm.api.resume()
        obey(vm, "w4")
        sh("mount", "-o", "remount,size=8m", folder)
        vm.api.snapshot(state, memory, snapshot_type="Diff")
        obey(clone(state, memory), "h1 h2 h3 h4")


@pytest.mark.kvm
def test_replacing_a_template_leaves_its_clones_alone(clone, template, tmp_path):
    state, memory = (Path(shutil.copy(file, tmp_path)) for file in template)
    first, second = clone(state, memory), clone(state, memory)
    obey(first, "w2")
    first.api.snapshot(state, memory)
    first.api.resume()
    obey(first, "h1 h2")
    obey(second, "h1 e2")
    obey(clone(state, memory), "h1 h2")


@pytest.mark.emulated
def test_a_bind_mounted_target_is_written_in_place(spawn, clone, tmp_path):
    state, outside, inside = tmp_path / "s", tmp_path / "outside", tmp_path / "inside"
    outside.write_bytes(b"\xff" * 21 * MIB)
    inside.touch()
    sh("mount", "--bind", outside, inside)
    try:
        vm = spawn(pages_config())
        obey(vm, "w1 w2")
        vm.api.snapshot(state, inside)
        child = clone(state, inside)
        obey(child, "e0 z1 w3")
        child.api.snapshot(state, inside)
        child.api.resume()
        obey(child, "e1 h2 h3")
        obey(clone(state, outside), "e0 e1 h2 h3")
    finally:
        sh("umount", "--lazy", inside)


@pytest.mark.kvm
def test_unsound_files_are_refused_and_the_process_goes_on(spawn, template, tmp_path):
    state, memory = template
    good = state.read_bytes()
    vm = spawn()

    def refusal(state_bytes: bytes = good, memory_file: Path = memory, **more) -> str:
        (tmp_path / "s").write_bytes(state_bytes)
        return vm.api.refused("PUT", "/snapshot/load", load_request(tmp_path / "s", memory_file, **more))

    def forged(field: str, value: bytes, offset: int = 0) -> str:
        file = StateFile(state)
        file.field(field)[offset : offset + len(value)] = value
        return refusal(file.save(tmp_path / "s").read_bytes())

    assert "not the state file" in refusal(b"")
    assert "truncated" in refusal(good[:20])
    assert "truncated" in refusal(good[:-1])
    assert "checksum" in refusal(good[:900] + bytes([good[900] ^ 1]) + good[901:])
    assert "version 2" in refusal(good[:8] + b"\2" + good[9:])
    assert "Firecracker" in refusal(b"\0" + struct.pack("<Q", 0x0710198486640000) + bytes(100))

    assert "1 to 64 vCPUs" in forged("machine/vcpu_count", b"\x41")
    assert "lacks vCPU 1" in forged("machine/vcpu_count", b"\2")
    assert "outside memory" in forged("drive/transport/queues", struct.pack("<Q", 32 * MIB - 16))
    assert "power of two" in forged("drive/transport/queues", b"\3", 24)
    assert "KVM_SET_SREGS" in forged("vcpu/state/sregs", b"\xff" * 8, 224)
    assert "NoSu" in forged("vcpu/state/cpuid", b"NoSu", 16)
    assert "lacks" in forged("vcpu/state/cpuid", b"\xff" * 8, 40 + 20)
    assert "different snapshots" in forged("snapshot/id", b"other")
    for address in 0x1000, 0xC0001800, 0xFEC00000:
        assert "no device can be at its address" in forged("drive/place/address", struct.pack("<Q", address))
    for line in 4, 24:
        assert "interrupt line" in forged("drive/place/line", bytes([line]))

    later = StateFile(state)
    later.append("gpu", b"")
    assert 'the record "gpu" is unknown' in refusal(later.save(tmp_path / "s").read_bytes())
    later = StateFile(state)
    later.bytes = later.bytes.replace(b"\5place", b"\5plaza")
    assert 'drive: the record "plaza" is unknown' in refusal(later.save(tmp_path / "s").read_bytes())

    (tmp_path / "short").write_bytes(bytes(MIB))
    assert "truncated" in refusal(memory_file=tmp_path / "short")
    os.truncate(tmp_path / "short", 32 * MIB)
    assert "lacks the mark" in refusal(memory_file=tmp_path / "short")
    assert 'no drive "other"' in refusal(drive_overrides=[{"drive_id": "other", "ephemeral": True}])

    assert vm.api.get("/vm/config")["drives"] == []
    vm.api.restore(state, memory)
    obey(vm, "h1 g0")


@pytest.mark.kvm
def test_a_pause_right_behind_a_load_is_not_undone(spawn, template):
    """The two requests wait on two connections, which the server takes in one turn and in either order."""
    load, pause = ("PUT", "/snapshot/load", load_request(*template)), ("PATCH", "/vm", {"state": "Paused"})
    pauses = 0
    for requests in ((load, pause), (pause, load)):
        vm = spawn()
        vm.api.get("/")
        with closing(Api(vm.api.path)) as first, closing(Api(vm.api.path)) as second:
            vm.process.send_signal(signal.SIGSTOP)
            first.send(*requests[0])
            second.send(*requests[1])
            vm.process.send_signal(signal.SIGCONT)
            done = [client.receive()[0] == 204 for client in (first, second)]
        paused = done[requests.index(pause)]
        assert done[requests.index(load)]
        assert vm.api.get("/")["state"] == ("Paused" if paused else "Running")
        pauses += paused
    assert pauses


@pytest.mark.kvm
def test_a_memory_file_cut_short_ends_a_guest_whose_interrupts_are_off(clone, template, tmp_path):
    vm = clone(template[0], shutil.copy(template[1], tmp_path))
    obey(vm, "h1")
    os.truncate(tmp_path / "memory", 0)
    causes = {1: "memory that the host cannot supply"}
    if Path("/sys/module/kvm_pvm").exists():  # It reports a triple fault, whose cause the VMM looks for in that memory.
        causes[149] = "SIGBUS"
    assert vm.wait() in causes and causes[vm.wait()] in vm.stderr


@pytest.mark.kvm
def test_another_tsc_rate_is_scaled_or_refused_by_name(spawn, template, tmp_path):
    file = StateFile(template[0])
    rate = int.from_bytes(file.field("vcpu/state/tsc_khz"), "little") * 3 // 4
    file.field("vcpu/state/tsc_khz")[:] = struct.pack("<I", rate)
    vm = spawn()
    status, reply = vm.api.call("PUT", "/snapshot/load", load_request(file.save(tmp_path / "s"), template[1]))
    if status == 204:
        vm.api.snapshot(tmp_path / "s", tmp_path / "m")
        assert StateFile(tmp_path / "s").field("vcpu/state/tsc_khz") == struct.pack("<I", rate)
    else:
        assert f"TSC runs at {rate} kHz" in reply["fault_message"]


@pytest.mark.kvm
def test_no_console_byte_is_lost_or_doubled_across_snapshots(spawn, clone, tmp_path):
    vm, console = spawn(small_config("probe", "mode=tick", memory=32)), ""
    for _ in range(5):
        vm.expect(r"TICK \d+\nTICK")
        vm.api.snapshot(tmp_path / "s", tmp_path / "m")
        console += vm.console
        vm.close()
        vm = clone(tmp_path / "s", tmp_path / "m")
    lines = console.split("\n")[1:-1]
    assert lines == [f"TICK {number}" for number in range(len(lines))]


@pytest.mark.kvm
def test_a_config_file_restores(spawn, template):
    obey(spawn({"snapshot": load_request(*template)}, api=False), "h1 g0")


@pytest.mark.kvm
def test_a_recorded_working_set_is_prefetched(spawn, clone, template, tmp_path):
    pages, first = tmp_path / "pages", clone(*template)
    obey(first, "h1")
    first.api.put("/snapshot/working-set", {"working_set_path": pages})

    vm = spawn(prefix=["strace", "-D", "-o", tmp_path / "calls", "-e", "trace=fadvise64"])
    first.api.snapshot(tmp_path / "s", tmp_path / "m")
    request = load_request(tmp_path / "s", tmp_path / "m", working_set_path=pages)
    assert "not a working set of this snapshot" in vm.api.refused("PUT", "/snapshot/load", request)
    vm.api.restore(*template, working_set_path=pages)
    obey(vm, "h1")
    calls = re.findall(r"fadvise64\(\d+, (\d+), (\d+), POSIX_FADV_WILLNEED\) += 0", (tmp_path / "calls").read_text())
    asked = {offset for start, size in calls for offset in range(int(start), int(start) + int(size), 4096)}
    assert asked >= {20 * MIB + 4096 + 65536 * block for block in range(64)}
    assert len(asked) * 4096 < 8 * MIB


@pytest.mark.kvm
def test_an_idle_clone_keeps_no_stack_that_only_its_start_used(clone, template):
    vm = clone(*template)

    def kib_beneath_the_stack_pointer() -> int:
        call = Path(f"/proc/{vm.pid}/syscall").read_text().split()
        smaps = Path(f"/proc/{vm.pid}/smaps").read_text()
        end, held = re.search(r"(?s)-(\w+) [^\n]*\[stack\].*?Anonymous: +(\d+)", smaps).groups()
        return int(held) - (int(end, 16) - int(call[-2], 16)) // 1024 if call[0] == POLL else MIB

    wait_until(lambda: kib_beneath_the_stack_pointer() <= 8, lambda: f"{kib_beneath_the_stack_pointer()} KiB to go")


def mapped_pages(vm: Vmm, memory: Path) -> dict[str, int]:
    """Of the mapping of that file: all, and those that are the process's own."""
    mapping = Path(f"/proc/{vm.pid}/smaps").read_text().partition(str(memory))[2]
    return {name: int(re.findall(rf"(?m)^{name}: +(\d+)", mapping)[0]) // 4 for name in ("Rss", "Anonymous")}


@pytest.mark.kvm
@pytest.mark.also_on("amd", "amd-6.1")
def test_a_working_set_is_mapped_before_the_guest_runs(spawn, clone, template, tmp_path):
    pages, first = tmp_path / "pages", clone(*template, for_recording=True)
    obey(first, "h1 w2")
    first.api.put("/snapshot/working-set", {"working_set_path": pages})
    recorded = mapped_pages(first, template[1])
    assert recorded["Anonymous"] >= 64

    vm = spawn()
    assert "needs a working_set_path" in vm.api.refused("PUT", "/snapshot/load", load_request(*template, prefault=True))
    vm.api.put("/snapshot/load", load_request(*template, working_set_path=pages, prefault=True, resume_vm=False))
    mapped = mapped_pages(vm, template[1])
    assert mapped["Anonymous"] >= 64 and mapped["Rss"] - mapped["Anonymous"] >= 64, (recorded, mapped)
    vm.api.resume()
    obey(vm, "h1 e2 w2 h2")

    # Release 1 listed the pages without saying which were written.
    os.truncate(pages, pages.stat().st_size - 32 * MIB // 4096 // 8)
    obey(clone(*template, working_set_path=pages, prefault=True), "h1 e2")


@pytest.fixture
def served(spawn, template) -> Iterator[tuple[Vmm, subprocess.Popen]]:
    """A clone whose pages come from a handler, and that handler."""
    vm = spawn()
    with fault_handler(vm.dir / "uffd", template[1]) as handler:
        vm.api.restore(*template, mem_backend={"backend_type": "Uffd", "backend_path": vm.dir / "uffd"})
        yield vm, handler


@pytest.mark.kvm
def test_a_fault_handler_supplies_the_pages(served, clone, tmp_path):
    vm, handler = served
    (region,) = json.loads(handler.stdout.readline())
    assert region.pop("base_host_virt_addr") % 4096 == 0
    assert region == {"size": 32 * MIB, "offset": 0, "page_size": 4096, "page_size_kib": 4096}
    obey(vm, "g0 w2")
    vm.api.snapshot(tmp_path / "s", tmp_path / "m")
    obey(clone(tmp_path / "s", tmp_path / "m"), "h1 h2")


@pytest.mark.kvm
def test_the_vmm_ends_when_its_fault_handler_dies(served):
    vm, handler = served
    obey(vm, "w2")
    handler.kill()
    assert vm.wait() == 1
    assert "page-fault handler" in vm.stderr
    assert not vm.api.path.exists()
