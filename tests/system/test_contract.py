"""What Firecracker answers, case by case, from contract.jsonl. Each case gets a new process.

A step's "json" is a subset of the reply: an object may hold more keys, but {} means empty, and a list must match item
by item. A step with "restart" goes to another new process that sees the same files.
"""

import json
import re
from pathlib import Path

import pytest
from harness import make_tap, private_network, small_guest

CONFIGURE = [
    ("PUT", "/boot-source", {"kernel_image_path": "$KERNEL", "boot_args": "mode=idle"}),
    ("PUT", "/machine-config", {"vcpu_count": 1, "mem_size_mib": 128}),
]
START = ("PUT", "/actions", {"action_type": "InstanceStart"})
PAUSE = ("PATCH", "/vm", {"state": "Paused"})
SETUP = {"fresh": [], "configured": CONFIGURE, "running": [*CONFIGURE, START], "paused": [*CONFIGURE, START, PAUSE]}


def load_cases():
    for line in Path(__file__).with_name("contract.jsonl").read_text().splitlines():
        case = json.loads(line)
        setup = [
            {"method": verb, "path": path, "body": body, "status": 204} for verb, path, body in SETUP[case["state"]]
        ]
        steps = json.dumps(setup + case["steps"])
        yield pytest.param(steps, id=case["name"], marks=[pytest.mark.kvm] if "InstanceStart" in steps else [])


def contains(got, wanted) -> bool:
    if type(got) is not type(wanted):
        return False
    if isinstance(wanted, dict) and wanted:
        return all(key in got and contains(got[key], wanted[key]) for key in wanted)
    if isinstance(wanted, list):
        return len(got) == len(wanted) and all(map(contains, got, wanted))
    return got == wanted


@pytest.fixture(scope="module")
def tap():
    with private_network():
        yield make_tap(address=None)


@pytest.mark.parametrize("steps", list(load_cases()))
def test_case(steps, tap, tmp_path, spawn):
    values = {"KERNEL": small_guest("probe"), "TAP": tap}
    values |= {name: tmp_path / name for name in ("DIR", "DISK", "DISK2")}
    values["DIR"].mkdir()
    for disk in "DISK", "DISK2":
        with open(values[disk], "wb") as image:
            image.truncate(1 << 20)

    vm = spawn()
    for step in json.loads(re.sub(r"\$(KERNEL|TAP|DIR|DISK2?)", lambda found: str(values[found[1]]), steps)):
        if step.get("restart"):
            vm.close()
            vm = spawn()
        body = json.dumps(step["body"]) if "body" in step else step.get("raw", "")
        status, reply = vm.api.call(step["method"], step["path"], body.encode())
        assert status == step["status"], (step, reply)
        assert status < 400 or reply["fault_message"]
        assert "json" not in step or contains(reply, step["json"]), (step, reply)
