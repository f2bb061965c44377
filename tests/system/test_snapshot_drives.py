"""The drives of a snapshot's clones: locks, overrides, places and ephemeral contents."""

import os
import shutil

import pytest
from harness import Vmm, drive, mounted, sh
from snapshots import (
    MIB,
    StateFile,
    data_bytes,
    image,
    load_request,
    obey,
    pages_config,
)


@pytest.mark.kvm
def test_clones_get_their_own_drives(spawn, clone, tmp_path):
    state, memory, disk = tmp_path / "s", tmp_path / "m", image(tmp_path / "disk")
    vm = spawn(pages_config(drives=[drive(disk)]))
    obey(vm, "p1")
    vm.api.snapshot(state, memory)
    assert "another VM" in spawn().api.refused("PUT", "/snapshot/load", load_request(state, memory))

    private = [clone(state, memory, drive_overrides=[{"drive_id": "disk", "ephemeral": True}]) for _ in range(2)]
    moved = clone(state, memory, drive_overrides=[{"drive_id": "disk", "path_on_host": image(tmp_path / "other")}])
    obey(private[0], "g1 p2")
    obey(moved, "g0 p3")
    obey(private[1], "g1")
    assert (disk.read_bytes()[0], (tmp_path / "other").read_bytes()[0]) == (1, 3)
    assert sorted(os.listdir(tmp_path)) == ["disk", "m", "other", "s"]


@pytest.mark.kvm
def test_a_clone_that_is_loaded_paused_needs_its_lock_only_to_resume(spawn, clone, tmp_path):
    state, memory, disk = tmp_path / "s", tmp_path / "m", image(tmp_path / "disk")
    source = spawn(pages_config(drives=[drive(disk)]))
    obey(source, "p1")
    source.api.snapshot(state, memory)
    moved, heir = clone(state, memory, resume_vm=False), clone(state, memory, resume_vm=False)
    for vm in moved, heir:
        assert "is locked" in vm.api.refused("PATCH", "/vm", {"state": "Resumed"})
        assert vm.api.get("/")["state"] == "Paused"

    moved.api.patch("/drives/disk", {"drive_id": "disk", "path_on_host": shutil.copy(disk, tmp_path / "copy")})
    moved.api.resume()
    obey(moved, "g1 p2")
    source.close()
    heir.api.resume()
    obey(heir, "g1")
    assert "another VM" in spawn().api.refused("PUT", "/snapshot/load", load_request(state, memory))


@pytest.mark.kvm
def test_a_device_is_restored_where_the_snapshot_says(spawn, clone, tmp_path):
    """The guest uses the disk at the first address. With the places swapped, that is the drive saved second."""
    state, memory = tmp_path / "s", tmp_path / "m"
    disks = [image(tmp_path / name) for name in "ab"]
    with Vmm(pages_config(drives=[drive(disk, disk.name) for disk in disks])) as vm:
        obey(vm, "p1")
        vm.api.snapshot(state, memory)
    file = StateFile(state)
    assert [int.from_bytes(line, "little") for line in file.fields("drive/place/line")] == [5, 6]
    for record in "drive/place", "drive/transport":
        first, second = file.fields(record)
        first[:], second[:] = bytes(second), bytes(first)

    vm = clone(file.save(state), memory)
    obey(vm, "g0 p2")
    assert [disk.read_bytes()[0] for disk in disks] == [1, 2]
    vm.api.snapshot(state, memory)
    assert StateFile(state).fields("drive/place") == file.fields("drive/place")

    first, second = file.fields("drive/place")
    first[:] = second
    vm.close()
    assert "has its address" in spawn().api.refused("PUT", "/snapshot/load", load_request(file.save(state), memory))


@pytest.mark.kvm
def test_a_snapshot_keeps_an_ephemeral_drives_contents(spawn, clone, tmp_path):
    state, memory, disk = tmp_path / "s", tmp_path / "m", image(tmp_path / "disk")
    vm = spawn(pages_config(drives=[drive(disk, ephemeral=True)]))
    obey(vm, "p1")
    vm.api.snapshot(state, memory)
    vm.api.resume()
    obey(vm, "p2")
    assert disk.read_bytes()[0] == 0
    assert data_bytes(state) < MIB
    disk.unlink()
    for _ in range(2):
        obey(clone(state, memory), "g1 p3 g3")


@pytest.mark.emulated
def test_an_ephemeral_drive_is_a_reflink_where_there_are_any(spawn, clone, tmp_path):
    with open(tmp_path / "xfs", "wb") as file:
        file.truncate(300 * MIB)
    sh("mkfs.xfs", "-q", tmp_path / "xfs")
    with mounted(tmp_path / "mount", "-o", "loop", tmp_path / "xfs") as folder:
        (folder / "disk").write_bytes(b"\5" * 16 * MIB)
        os.sync()
        before = shutil.disk_usage(folder).used
        vm = spawn(pages_config(drives=[drive(folder / "disk", ephemeral=True)]))
        obey(vm, "g5 p1")
        vm.api.snapshot(folder / "s", folder / "m")
        obey(clone(folder / "s", folder / "m"), "g1")
        assert shutil.disk_usage(folder).used - before < 8 * MIB
