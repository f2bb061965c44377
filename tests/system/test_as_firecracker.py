"""What a supervisor sees under the name firecracker, and does not see under ours."""

import json
import re
import signal
import socket
from pathlib import Path

import pytest
from harness import drive, make_tap, small_config

KEYS = {
    group: set(keys)
    for group, *keys in map(str.split, Path(__file__).with_name("firecracker-metrics.txt").read_text().splitlines()[1:])
}


def messages(log: str) -> list[str]:
    return re.findall(r"^\S+ \[\S+\] (.*)$", log, re.M)


def assert_in_order(log: str, *wanted: str) -> None:
    assert [message for message in messages(log) if message in wanted] == list(wanted), log


def metrics(path: Path, *devices: str) -> list[dict]:
    """Checks that each line has Firecracker's keys and no others."""
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    for line in lines:
        groups = {name: set(keys) for name, keys in line.items() if isinstance(keys, dict) and name != "properties"}
        assert groups == KEYS | {device: KEYS[device.split("_")[0]] for device in devices}
        assert line["vcpu"]["exit_io_in_agg"] == {"min_us": 0, "max_us": 0, "sum_us": 0}
    return lines


@pytest.mark.kvm
def test_the_lines_of_a_whole_life(spawn, firecracker, tmp_path):
    (tmp_path / "metadata").write_text("{}")
    vm = spawn(small_config(args="mode=exit"), ["--metadata", tmp_path / "metadata"], binary=firecracker)
    assert vm.finish() == "UP\n"
    assert_in_order(
        vm.stderr,
        "Running Firecracker v1.17.0",
        f'Listening on API socket ("{vm.api.path}").',
        "Successfully added metadata to mmds from file",
        "API server started.",
        "Successfully started microvm that was configured from one single json",
        "Vmm is stopping.",
        "Firecracker exiting successfully. exit_code=0",
    )


@pytest.mark.kvm
def test_our_own_name_has_none_of_it(spawn, tmp_path):
    vm = spawn(small_config(args="mode=echo"), ["--level", "Trace", "--metrics-path", tmp_path / "metrics"])
    vm.api.pause()
    vm.process.send_signal(signal.SIGHUP)
    assert vm.wait() == 156
    assert not re.search("Firecracker|API server|Shutting down|API request|successfully", vm.stderr, re.I)
    assert not re.search("memory_hotplug|_agg", (tmp_path / "metrics").read_text())


def test_the_lines_of_requests(spawn, firecracker, tmp_path):
    vm = spawn(flags=["--log-path", tmp_path / "log"], binary=firecracker)
    vm.api.get("/machine-config")
    vm.api.patch("/machine-config", {"cpu_template": "None"})
    vm.api.put("/mmds", {"password": "secret"})
    fault = vm.api.refused("PUT", "/actions", {"action_type": "FlushMetrics"})
    assert messages((tmp_path / "log").read_text())[-9:] == [
        'The API server received a Get request on "/machine-config".',
        "The request was executed successfully. Status code: 200 OK.",
        r'The API server received a Patch request on "/machine-config" with body "{\"cpu_template\": \"None\"}".',
        "The request was executed successfully. Status code: 204 No Content.",
        "PATCH /machine-config: cpu_template field is deprecated.",
        'The API server received a Put request on "/mmds".',
        "The request was executed successfully. Status code: 204 No Content.",
        r'The API server received a Put request on "/actions" with body "{\"action_type\": \"FlushMetrics\"}".',
        f"Received Error. Status code: 400 Bad Request. Message: {fault}",
    ]


def test_replies_have_only_what_its_schema_has(spawn, firecracker, tmp_path):
    theirs, ours = spawn(binary=firecracker).api, spawn().api
    for api in theirs, ours:
        api.put("/serial", {"serial_out_path": tmp_path / "out"})
    assert set(ours.get("/vm/config")) - set(theirs.get("/vm/config")) == {"serial"}
    assert (theirs.get("/")["app_name"], ours.get("/")["app_name"]) == ("Firecracker", "vmm")


def test_replies_name_its_server(spawn, firecracker):
    def head(vm) -> bytes:
        vm.api.get("/")
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(vm.api.path))
            connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
            return connection.makefile("rb").read()

    assert b"\r\nServer: Firecracker API\r\n" in head(spawn(binary=firecracker))
    assert b"Server" not in head(spawn())


@pytest.mark.parametrize(
    "route, key, successor",
    [
        ("/machine-config", "ht_enabled", "use smt"),
        ("/network-interfaces/eth0", "allow_mmds_requests", "/mmds/config"),
        ("/balloon", "amount_mb", "use amount_mib"),
        ("/logger", "log_fifo", "use log_path"),
        ("/logger", "metrics_fifo", "/metrics"),
        ("/serial", "output_path", "use serial_out_path"),
        ("/entropy", "ht_enabled", "unknown key"),
    ],
)
def test_a_retired_key_is_refused_with_its_successor(spawn, route, key, successor):
    assert successor in spawn().api.refused("PUT", route, {key: True})


@pytest.mark.parametrize(
    "flags, status", [(["--config-file", "absent"], 1), (["--level", "loud"], 152), (["--nonsense"], 153)]
)
def test_the_last_line_gives_the_status(spawn, firecracker, flags, status):
    vm = spawn(flags=flags, binary=firecracker)
    assert vm.wait() == status
    assert messages(vm.stderr)[-1] == f"Firecracker exiting with error. exit_code={status}"


def test_signals_are_logged_and_the_last_metrics_are_whole(spawn, firecracker, tmp_path):
    vm = spawn(flags=["--metrics-path", tmp_path / "metrics"], binary=firecracker)
    vm.api.get("/")
    vm.process.send_signal(signal.SIGPIPE)
    vm.expect_log(r"Received signal 13, code 0\.")
    vm.api.get("/")
    vm.process.send_signal(signal.SIGHUP)
    assert vm.wait() == 156
    assert_in_order(vm.stderr, "Shutting down VM after intercepting signal 1, code 0.")
    [line] = metrics(tmp_path / "metrics")
    assert {name for name, count in line["signals"].items() if count} == {"sighup", "sigpipe"}
    assert line["get_api_requests"]["instance_info_count"] == 2


@pytest.mark.kvm
def test_metrics_have_every_key_and_count_changes(spawn, firecracker, network, tmp_path):
    (tmp_path / "image").write_bytes(bytes(2 << 20))
    slow = {"ops": {"size": 1, "refill_time": 100}}
    settings = {"metrics_path": tmp_path / "metrics", "emit_id": True, "properties": {"team": 'a "b"'}}
    config = small_config(
        "disk",
        drives=[drive(tmp_path / "image", name, is_read_only=True, rate_limiter=slow) for name in ("one", "x" * 64)],
        network_interfaces=[{"iface_id": "eth0", "host_dev_name": make_tap()}],
        pmem=[{"id": "memory", "path_on_host": tmp_path / "image", "read_only": True}],
        metrics=settings,
    )
    vm = spawn(config, ["--id", "vm-7"], binary=firecracker)
    vm.send("read 0 1 0\n" * 5)
    vm.expect(r"(=.*\n){5}")
    vm.api.pause()
    vm.api.action("FlushMetrics")
    vm.api.action("FlushMetrics")
    lines = metrics(tmp_path / "metrics", "block_one", "block_" + "x" * 64, "net_eth0", "pmem_memory")

    def total(group: str, key: str) -> int:
        return sum(line[group][key] for line in lines)

    assert total("block", "read_count") == total("block_one", "read_count") == 5
    assert total("block_one", "rate_limiter_event_count") == total("block", "rate_limiter_throttled_events")
    assert total("block_one", "queue_event_count") > 0
    assert total("uart", "write_count") == len(vm.console)
    assert lines[-1]["block"]["read_count"] == 0 < lines[-1]["latencies_us"]["pause_vm"]
    assert (lines[-1]["id"], lines[-1]["properties"]) == ("vm-7", settings["properties"])
    assert re.search(r"'pause vm' API request took \d+ us\.", vm.stderr)
