"""No output may take the place of, or be added to, a file that is in use as something else."""

import os
import shutil
from pathlib import Path

import pytest
from harness import VMM, attempt, drive, small_guest
from snapshots import MIB, create_request, load_request, obey, pages_config, refused_merge

pytestmark = pytest.mark.kvm

PRECIOUS = b"precious" * (2 * MIB // 8)
INPUTS = {
    "kernel": "the kernel",
    "initrd": "the initrd",
    "disk": 'the drive "disk"',
    "read_only": 'the drive "read_only"',
    "ephemeral": 'the drive "ephemeral"',
    "pmem": 'the pmem "pmem"',
}


@pytest.fixture
def config(tmp_path) -> dict:
    """Uses each of INPUTS."""
    for name in INPUTS:
        (tmp_path / name).write_bytes(PRECIOUS)
    shutil.copy(small_guest("pages"), tmp_path / "kernel")
    drives = [
        drive(tmp_path / "disk"),
        drive(tmp_path / "read_only", "read_only", is_read_only=True),
        drive(tmp_path / "ephemeral", "ephemeral", ephemeral=True),
    ]
    config = pages_config(drives=drives, pmem=[{"id": "pmem", "path_on_host": str(tmp_path / "pmem")}])
    config["boot-source"] |= {"kernel_image_path": str(tmp_path / "kernel"), "initrd_path": str(tmp_path / "initrd")}
    return config


def alias(path: Path) -> Path:
    """Another name, which no comparison of paths could see through."""
    link = path.with_suffix(".link")
    os.link(path, link)
    return link


def test_a_snapshot_replaces_nothing_that_its_vm_uses(spawn, config, tmp_path):
    (tmp_path / "metadata").write_text("{}")
    flags = [
        "--log-path",
        tmp_path / "log",
        "--metrics-path",
        tmp_path / "metrics",
        "--metadata",
        tmp_path / "metadata",
    ]
    vm = spawn(config | {"serial": {"serial_out_path": tmp_path / "serial"}}, flags)
    vm.api.pause()
    uses = {tmp_path / name: use for name, use in INPUTS.items()}
    uses |= {tmp_path / name: f"the {name}" for name in ("log", "metrics", "metadata")}
    uses |= {tmp_path / "serial": "the console", vm.dir / "vm.json": "the config", vm.dir / "stderr": "standard error"}
    for path, use in uses.items():
        link, before = alias(path), path.read_bytes()
        for request in create_request(link, tmp_path / "m"), create_request(tmp_path / "s", link):
            assert use in vm.api.refused("PUT", "/snapshot/create", request)
        assert link.samefile(path) and path.read_bytes().startswith(before)

    (tmp_path / "disk").rename(tmp_path / "moved")
    assert "in use" in vm.api.refused("PUT", "/snapshot/create", create_request(tmp_path / "s", tmp_path / "moved"))
    assert vm.api.refused("PUT", "/snapshot/create", create_request(tmp_path / "s", vm.api.path))
    assert "different files" in vm.api.refused("PUT", "/snapshot/create", create_request("same", vm.dir / "same"))
    assert not (tmp_path / "s").exists() and not (tmp_path / "m").exists() and vm.api.path.is_socket()


def test_a_clone_spares_the_snapshot_that_it_comes_from(spawn, clone, tmp_path):
    state, memory = tmp_path / "s", tmp_path / "m"
    spawn(pages_config()).api.snapshot(state, memory)
    vm = clone(state, memory)
    vm.api.pause()
    assert "runs from" in vm.api.refused("PUT", "/snapshot/create", create_request(memory, tmp_path / "new"))
    assert "state file" in vm.api.refused("PUT", "/snapshot/create", create_request(tmp_path / "new", state))
    for path in state, memory:
        assert "in use" in vm.api.refused("PUT", "/snapshot/working-set", {"working_set_path": path})
        assert "a snapshot" in spawn().api.refused("PUT", "/logger", {"log_path": path})
        other = spawn()
        other.api.put("/serial", {"serial_out_path": path})
        assert "a snapshot" in other.api.refused("PUT", "/snapshot/load", load_request(state, memory))
    obey(clone(state, memory), "e1")


def test_nothing_is_written_over_another_vms_image(spawn, tmp_path):
    disk = tmp_path / "disk"
    disk.write_bytes(PRECIOUS)
    obey(spawn(pages_config(drives=[drive(disk)])), "e1")
    vm = spawn(pages_config())
    vm.api.snapshot(tmp_path / "s", tmp_path / "base")
    vm.api.snapshot(tmp_path / "s", tmp_path / "diff", snapshot_type="Diff")
    assert "a VM's image" in vm.api.refused("PUT", "/snapshot/create", create_request(tmp_path / "s", disk))
    assert "a VM's image" in refused_merge("-o", disk, tmp_path / "base", tmp_path / "diff")
    assert "a VM's image" in spawn().api.refused("PUT", "/metrics", {"metrics_path": disk})
    (tmp_path / "root").mkdir()
    assert "a VM's image" in attempt(VMM, "image", "build", tmp_path / "root", disk).stderr
    assert disk.read_bytes() == PRECIOUS


@pytest.mark.parametrize(
    ("section", "key"), [("logger", "log_path"), ("metrics", "metrics_path"), ("serial", "serial_out_path")]
)
def test_no_line_is_added_to_a_kernel_or_an_image(spawn, config, tmp_path, section, key):
    for name in INPUTS:
        before = (tmp_path / name).read_bytes()
        vm = spawn(config | {section: {key: alias(tmp_path / name)}})
        assert vm.wait() == 1 and ("is in use as" in vm.stderr), vm.report()
        assert (tmp_path / name).read_bytes() == before


def test_a_log_is_neither_the_config_file_nor_a_later_image(spawn, tmp_path):
    config = tmp_path / "vm.json"
    config.write_text("{}")
    done = attempt(VMM, "--no-api", "--config-file", config, "--log-path", config)
    assert done.returncode == 1 and "in use as the config file" in done.stderr and config.read_text() == "{}"

    (tmp_path / "disk").write_bytes(PRECIOUS)
    vm = spawn(pages_config(drives=[drive(tmp_path / "disk")]), ["--log-path", tmp_path / "log"])
    change = {"drive_id": "disk", "path_on_host": tmp_path / "log"}
    assert "in use as the log" in vm.api.refused("PATCH", "/drives/disk", change)


def test_a_jail_that_cannot_start_keeps_the_executable_that_was_in_it(tmp_path):
    executable = tmp_path / "vmm/one/root/vmm"
    executable.parent.mkdir(parents=True)
    (executable.parent / "run").touch()  # where the jail needs a folder
    shutil.copy(VMM, executable)
    flags = ["--id", "one", "--uid", "1234", "--gid", "1234", "--chroot-base-dir", tmp_path, "--exec-file", executable]
    done = attempt(VMM, "jail", *flags)
    assert done.returncode == 1 and "run" in done.stderr, done
    assert executable.read_bytes() == VMM.read_bytes()


def test_the_log_the_metrics_and_the_console_can_share_a_file(spawn, tmp_path):
    path = tmp_path / "all"
    flags = ["--log-path", path, "--metrics-path", path]
    assert spawn(pages_config(serial={"serial_out_path": path}), flags).api.get("/")["state"] == "Running"
