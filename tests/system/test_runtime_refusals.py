"""What vmm-runtime says before any VM starts."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

import pytest
from containers import CRI, Runtime, bind, cgroups_of, config, mount, namespaces, process, runtime_in
from harness import mounted


@pytest.fixture(scope="module")
def runtime(tmp_path_factory) -> Iterator[Runtime]:
    with runtime_in(tmp_path_factory.mktemp("runtime"), kernel="/no/kernel") as runtime:
        yield runtime


def without(kind: str) -> dict:
    return config(linux={"namespaces": [item for item in namespaces() if item["type"] != kind]})


def resources(**limits) -> dict:
    return config(linux={"resources": limits})


def member_of(pod: str) -> dict:
    marks = {CRI + "container-type": "container", CRI + "sandbox-id": pod}
    return config(linux={"namespaces": namespaces(network="/proc/1/ns/net")}, annotations=marks)


REFUSED = {
    "the host's network namespace": without("network"),
    "the host's pid namespace": without("pid"),
    "the host's ipc namespace": without("ipc"),
    "the host's uts namespace": without("uts"),
    "namespaces[1].path: a VM cannot share": config(linux={"namespaces": namespaces(network="/proc/1/ns/net")}),
    "user namespaces": config(linux={"namespaces": [*namespaces(), {"type": "user"}]}),
    'the host\'s device "/dev/sda"': config(linux={"devices": [{"path": "/dev/sda", "type": "b", "major": 8}]}),
    'mounts[5]: a VM cannot use "/proc"': config(mounts=[bind("/proc", "/host")]),
    'mounts[5]: cannot open "/no/source"': config(mounts=[bind("/no/source", "/data")]),
    'mounts[5].type: "nfs" is not': config(mounts=[mount("/data", "nfs")]),
    "mounts[5].options[1]: the guest's mounts": config(mounts=[bind("/var", "/data", "rshared")]),
    "root.path: cannot open": config(root={"path": "missing"}),
    '"ignore_labels": true': config(process=process("true", apparmorProfile="docker-default")),
    "process.args[0]: the value is missing": config(process=process("true", args=[])),
    'process.cwd: "tmp" is not an absolute': config(process=process("true", cwd="tmp")),
    "process.user.uid: expected a whole number": config(process=process("true", user={"uid": "0"})),
    '"CAP_FLY" is not a capability': config(process=process("true", capabilities={"bounding": ["CAP_FLY"]})),
    "needs --console-socket": config(process=process("true", terminal=True)),
    "linux.resources.blockIO": resources(blockIO={"weight": 100}),
    "hugepageLimits[0]": resources(hugepageLimits=[{"pageSize": "2MB", "limit": 2**21}]),
    '"SCMP_ACT_NOTIFY" is not an action': config(linux={"seccomp": {"defaultAction": "SCMP_ACT_NOTIFY"}}),
    '"../x" is not a name': config(linux={"sysctl": {"../x": "1"}}),
    "does not name a cgroup": config(linux={"cgroupsPath": "/a/../.."}),
    "hooks.createContainer": config(hooks={"createContainer": [{"path": "/bin/true"}]}),
    "ociVersion": config(ociVersion="2.0.0"),
    "cannot find the container's pod": member_of("nobody"),
    '"../x" is not a container\'s id': member_of("../x"),
    # Nothing is wrong with these, so they get as far as the settings' kernel.
    "the VM's kernel": config(
        process=process("true", rlimits=[{"type": "RLIMIT_AS", "soft": 2**63, "hard": 2**64 - 1}])
    ),
    '"/no/kernel"': config(annotations={"io.katacontainers.config.hypervisor.kernel": "/other"}, future={"key": 1}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_its_cause_and_leaves_nothing(runtime: Runtime, message: str) -> None:
    log, name = runtime.folder / "log", f"refused-{os.getpid()}"
    bundle = runtime.bundle("bundle", REFUSED[message])
    assert message in runtime.refusal("--log", log, "--log-format", "json", "create", "--bundle", bundle, name)
    last = json.loads(log.read_text().splitlines()[-1])
    assert last["level"] == "error" and message in last["msg"]
    assert not list(runtime.root.glob("*"))
    assert not cgroups_of(name)
    assert str(runtime.folder) not in Path("/proc/self/mounts").read_text()


def test_a_full_disk_leaves_no_part_of_a_line_in_the_log(runtime: Runtime, tmp_path: Path) -> None:
    earlier = json.dumps({"msg": "x" * 4060}) + "\n"
    with mounted(tmp_path / "small", "-t", "tmpfs", "-o", "size=4k", "tmpfs") as small:
        (small / "log").write_text(earlier)
        assert "does not exist" in runtime.refusal("--log", small / "log", "--log-format", "json", "state", "nobody")
        assert (small / "log").read_text() == earlier


@pytest.mark.parametrize("command", ["start", "state", "kill", "delete", "pause", "resume", "ps"])
def test_a_missing_container(runtime: Runtime, command: str) -> None:
    assert "does not exist" in runtime.refusal(command, "nobody")


def test_the_command_line(runtime: Runtime) -> None:
    assert runtime("--version").startswith("vmm-runtime version ")
    assert runtime("--debug", "--rootless=false", "delete", "--force", "nobody") == ""
    assert json.loads(runtime("list", "--format", "json")) == []
    assert "--console-socket" in runtime("create", "--help")
    assert "is not a container's id" in runtime.refusal("state", "..")
    assert "is not a signal" in runtime.refusal("kill", "nobody", "SIGNOPE")
    assert "--preserve-fds" in runtime.refusal("create", "--preserve-fds", 1, "a")
    assert 'no command "checkpoint"' in runtime.refusal("checkpoint", "a")
    features = json.loads(runtime("features"))
    assert "user" not in features["linux"]["namespaces"] and "CAP_SYS_ADMIN" in features["linux"]["capabilities"]


def test_the_settings_are_checked(tmp_path: Path) -> None:
    runtime = Runtime(tmp_path, memory=1)
    assert 'runtime.json: unknown key "memory"' in runtime.refusal("create", "-b", runtime.bundle("a", config()), "a")
