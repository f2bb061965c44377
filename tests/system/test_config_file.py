"""The config file: the forms in which people save it, and what they are told when it is wrong."""

import json
import os

import pytest
from harness import drive, small_config, wait_until


@pytest.fixture
def load(spawn, tmp_path):
    def run(text: str | bytes, **options):
        (tmp_path / "vm.json").write_bytes(text.encode() if isinstance(text, str) else text)
        return spawn(flags=["--config-file", "vm.json"], cwd=tmp_path, **options)

    return run


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n  "drives": [],\n  }', "vm.json:3:3: a comma cannot come before '}'"),
        ('{"drives": [{},\r\n]}', "vm.json:2:1: a comma cannot come before ']'"),
        ('{\n"é": 1, // one\n}', "vm.json:2:9: JSON has no comments"),
        ("\ufeff# a VM\n{}", "vm.json:1:1: JSON has no comments"),
        ("{'drives': []}", "vm.json:1:2: a string takes double quotes"),
        ('{"vsock": "C:\\dir"}', "write a backslash as two"),
        ('{"drives": [], "drives": []}', "duplicate object key near '\"drives\"'"),
        ('{"drives": [', "vm.json:1:12: the text ends too soon"),
        ("", "vm.json:1:1: the text ends too soon"),
        ("{}".encode("utf-16"), "vm.json: this is UTF-16; save it as UTF-8"),
        ('{"é": 1}'.encode("latin-1"), "this is not UTF-8"),
        ("[" * 100_000, "vm.json:1:129: JSON can be nested at most 128 deep"),
        (" " * (1 << 20) + "{}", "vm.json: the file is larger than the limit of 1048576 bytes"),
        ("[]", "vm.json: expected an object, found a list"),
        ("{}", "vm.json: give one of boot-source, snapshot and sandbox"),
        ('{"drives": {}}', "vm.json: drives: expected a list, found an object"),
        (
            '{"machine-config": {"vcpus": 1}}',
            "vm.json: machine-config.vcpus: unknown key; the keys here are vcpu_count",
        ),
        (
            '{"machine-config": {"vcpu_count": "1"}}',
            "machine-config.vcpu_count: expected a whole number, found a string",
        ),
        (
            json.dumps({"drives": [drive("rootfs.img")]}),
            'vmm: vm.json: drives[0].path_on_host: cannot open "rootfs.img": No such file or directory\n',
        ),
        (
            json.dumps({"cpu-config": {"msr_modifiers": [{"addr": "10", "bitmap": "0b1"}]}}),
            'vm.json: cpu-config.msr_modifiers[0].addr: "10" is not a 32-bit number',
        ),
        ('{"cpu-config": "cpu.json"}', 'vm.json: cpu-config: cannot open "cpu.json"'),
        ('{"snapshot": {"snapshot_path": "s"}}', "vm.json: snapshot: give either mem_backend or mem_file_path"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_mistake_is_placed_and_explained(load, text, message):
    vm = load(text)
    assert vm.wait() == 1
    assert message in vm.stderr and vm.stderr.count("\n") == 1
    assert vm.console == "" and not vm.api.path.exists()


def test_an_endless_file_is_refused(spawn):
    vm = spawn(flags=["--config-file", "/dev/zero"])
    assert vm.wait() == 1 and "larger than the limit" in vm.stderr


def test_a_failure_removes_the_vsock_socket_and_reaches_the_log(load, tmp_path):
    vm = load(json.dumps({"logger": {"log_path": "log"}, "vsock": {"guest_cid": 3, "uds_path": "v"}, "pmem": 1}))
    assert vm.wait() == 1 and "pmem: expected a list" in vm.stderr
    assert "pmem: expected a list" in (tmp_path / "log").read_text() and not (tmp_path / "v").exists()


@pytest.mark.kvm
def test_a_file_from_windows_with_unknown_keys_boots(load, tmp_path):
    (tmp_path / "диск é.img").write_bytes(bytes(4096))
    (tmp_path / "cpu.json").write_text('\ufeff{"kvm_capabilities": ["7"]}')
    limiter = {"ops": {"size": 9, "refill_time": 9, "burst": 1}}
    config = small_config(
        drives=[drive("диск é.img", rate_limiter=limiter)],
        metrics={"metrics_path": "metrics", "format": "json"},
        cpu_config="cpu.json",
        comment="a VM",
        balloon=None,
    )
    vm = load("\ufeff" + json.dumps(config, indent="\t", ensure_ascii=False).replace("\n", "\r\n"))
    vm.expect("UP")
    assert vm.api.get("/vm/config")["drives"][0]["path_on_host"] == "диск é.img"
    assert all(f'ignoring "{key}"' in vm.stderr for key in ("burst", "format", "comment"))


@pytest.mark.kvm
def test_a_file_may_be_a_pipe(spawn):
    reader, writer = os.pipe()
    os.write(writer, json.dumps({"boot-source": small_config(args="mode=exit")["boot-source"]}).encode())
    os.close(writer)
    vm = spawn(flags=["--config-file", f"/proc/self/fd/{reader}"], api=False, pass_fds=[reader])
    os.close(reader)
    assert "UP" in vm.finish() and vm.stderr == ""


@pytest.mark.kvm
def test_a_file_may_restore_a_snapshot(spawn, tmp_path):
    first = spawn(small_config(args="mode=tick"))
    first.expect("TICK 1")
    first.api.snapshot(tmp_path / "state", tmp_path / "memory")
    load = {"snapshot_path": tmp_path / "state", "mem_file_path": tmp_path / "memory"}

    stuck = spawn({"snapshot": load}, api=False)
    assert stuck.wait() == 1 and "resume_vm" in stuck.stderr

    console = tmp_path / "console"
    clone = spawn({"snapshot": load | {"resume_vm": True}, "serial": {"serial_out_path": console}}, api=False)
    wait_until(lambda: console.exists() and "TICK" in console.read_text(), clone.report)
    assert "UP" not in console.read_text() and clone.console == ""
