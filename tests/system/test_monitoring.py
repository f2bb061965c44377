"""The log and the metrics."""

import contextlib
import datetime
import fcntl
import json
import os
import re
import signal
import time

import pytest
from harness import drive, mounted, small_config, wait_until

STAMP = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{9}"


def prometheus(api) -> dict[str, int]:
    """Checks the format too: each family is declared once, just before its samples."""
    samples, families = {}, []
    for line in api.get("/prometheus").splitlines():
        if declared := re.fullmatch(r"# TYPE (\w+_total) counter|# TYPE (\w+) gauge", line):
            families.append(declared[1] or declared[2])
        else:
            sample = re.fullmatch(rf'({families[-1]}({{id="\w+"}})?) (\d+)', line)
            assert sample, line
            samples[sample[1]] = int(sample[3])
    assert len(families) == len(set(families))
    return samples


def drain(fifo) -> str:
    with open(fifo, "rb", buffering=0, opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as reader:
        return (reader.read() or b"").decode()


@pytest.fixture
def fifo(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    return tmp_path / "fifo"


@pytest.mark.parametrize(
    ("flags", "tag"),
    [
        ([], "anonymous-instance:main"),
        (["--id", "vm-7", "--show-level"], "vm-7:main:INFO"),
        (["--show-log-origin", "--module", "routes"], r"anonymous-instance:main:api/routes\.c:\d+"),
        (["--show-level", "--show-log-origin", "--level", "tRACE"], r"anonymous-instance:main:INFO:\S+\.c:\d+"),
    ],
)
def test_the_form_of_a_line(spawn, tmp_path, flags, tag):
    (tmp_path / "log").write_text("earlier\n")
    vm = spawn(flags=["--log-path", tmp_path / "log", *flags])
    vm.api.put("/mmds", {"password": "secret"})
    lines = (tmp_path / "log").read_text().splitlines()
    stamp = re.fullmatch(rf"({STAMP}) \[{tag}\] PUT /mmds: 204", lines[-1])[1]
    assert abs(datetime.datetime.fromisoformat(stamp[:19] + "Z").timestamp() - time.time()) < 600
    assert lines[0] == "earlier" and vm.stderr == vm.console == ""


@pytest.mark.parametrize(
    ("settings", "logged"),
    [
        ({}, ["WARN"]),
        ({"level": "info"}, ["WARN", "INFO"]),
        ({"level": "Warning"}, ["WARN"]),
        ({"level": "ERROR"}, []),
        ({"level": "Off"}, []),
        ({"level": "Debug", "module": "routes"}, ["INFO"]),
    ],
)
def test_what_reaches_stderr(spawn, settings, logged):
    vm = spawn(flags=["--show-level"])
    vm.api.put("/logger", settings)
    before = len(vm.stderr)
    vm.api.put("/entropy", {"rate_limiter": {"ops": {"size": 1, "refill_time": 1, "unknown": 1}}})
    assert re.findall(r":(\w+)\]", vm.stderr[before:]) == logged


def flood(api) -> None:
    for _ in range(500):
        api.refused("GET", "/" + "x" * 100)


def test_a_full_log_fifo_loses_whole_lines_and_counts_them(spawn, fifo):
    api = spawn(flags=["--log-path", fifo, "--module", "routes"]).api
    flood(api)
    lines = drain(fifo).splitlines(keepends=True)
    assert all(re.fullmatch(rf"{STAMP} .*no route /x{{100}}\n", line) for line in lines)
    assert 0 < len(lines) < 500 == len(lines) + prometheus(api)["vmm_logger_missed_log_count_total"]
    assert "/prometheus" in drain(fifo)


def test_a_full_stderr_holds_nothing_up_and_keeps_its_flags(spawn):
    reader, writer = os.pipe()
    vm = spawn(flags=["--level", "Info"], stderr=writer)
    flood(vm.api)
    assert prometheus(vm.api)["vmm_logger_missed_log_count_total"] > 0
    assert not fcntl.fcntl(writer, fcntl.F_GETFL) & os.O_NONBLOCK
    vm.process.send_signal(signal.SIGHUP)
    assert vm.wait() == 156
    os.close(reader)
    os.close(writer)


@pytest.fixture
def small_disk(tmp_path):
    with mounted(tmp_path / "small", "-t", "tmpfs", "-o", "size=64k", "small") as folder:
        yield folder


def fill(folder) -> None:
    with contextlib.suppress(OSError), open(folder / "filler", "wb", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))


def test_a_full_disk_tears_no_line_of_the_log(spawn, small_disk):
    api = spawn(flags=["--log-path", small_disk / "log", "--module", "routes"]).api
    api.refused("GET", "/" + "x" * 100)
    fill(small_disk)
    flood(api)
    assert (small_disk / "log").read_text().endswith("x\n")
    (small_disk / "filler").unlink()
    api.refused("GET", "/" + "x" * 100)
    lines = (small_disk / "log").read_text().splitlines(keepends=True)
    assert all(re.fullmatch(rf"{STAMP} \S+ GET /x+: 400 there is no route /x{{100}}\n", line) for line in lines)
    assert len(lines) < 502 == len(lines) + prometheus(api)["vmm_logger_missed_log_count_total"]


@pytest.mark.kvm
def test_a_line_that_another_thread_tears_is_removed(spawn, small_disk):
    earlier = "x" * 4090 + "\n"
    (small_disk / "log").write_text(earlier)
    fill(small_disk)
    with open("/dev/full", "w") as full:  # so the vCPU's thread warns that the console's output is lost
        vm = spawn(small_config(), ["--log-path", small_disk / "log", "--level", "Warning"], stdout=full)
    wait_until(lambda: prometheus(vm.api)["vmm_logger_missed_log_count_total"], vm.report)
    wait_until(lambda: (small_disk / "log").read_text() == earlier, "the part of a line to go")


def test_a_log_that_reaches_the_limit_on_its_size_ends_the_process_and_is_whole(spawn, tmp_path):
    vm = spawn(flags=["--log-path", tmp_path / "log"], prefix=["prlimit", "--fsize=3000"])
    with pytest.raises((AssertionError, ConnectionError)):
        flood(vm.api)
    assert vm.wait() == 151
    assert (tmp_path / "log").read_text().endswith("\n")


@pytest.mark.kvm
@pytest.mark.parametrize("name", ["vmm", "firecracker"])
def test_a_full_disk_loses_no_count_and_tears_no_line_of_metrics(spawn, small_disk, firecracker, name):
    def lines() -> list[dict]:
        return [json.loads(line) for line in (small_disk / "metrics").read_text().splitlines()]

    binary = firecracker.rename(firecracker.with_name(name))
    api = spawn(small_config(), ["--metrics-path", small_disk / "metrics"], binary=binary).api
    api.get("/")
    fill(small_disk)
    for _ in range(10):
        api.action("FlushMetrics")
    assert 0 < len(lines()) < 11
    (small_disk / "filler").unlink()
    api.action("FlushMetrics")
    assert sum(line["put_api_requests"]["actions_count"] for line in lines()) == 11
    assert len(lines()) + sum(line["logger"]["missed_metrics_count"] for line in lines()) == 12


def test_requests_are_counted(spawn):
    api = spawn().api
    api.put("/mmds", {})
    api.refused("PUT", "/mmds/config", {})
    api.patch("/machine-config", {"cpu_template": "None"})
    assert {name: value for name, value in prometheus(api).items() if value} == {
        "vmm_put_api_requests_mmds_count_total": 2,
        "vmm_put_api_requests_mmds_fails_total": 1,
        "vmm_patch_api_requests_machine_cfg_count_total": 1,
        "vmm_deprecated_api_deprecated_http_api_calls_total": 1,
    }


def test_the_jailers_times_are_reported(spawn):
    began = time.monotonic_ns() // 1000 - 5_000_000
    flags = ["--start-time-us", began, "--start-time-cpu-us", 1, "--parent-cpu-time-us", 7_000_000]
    samples = prometheus(spawn(flags=flags).api)
    assert 5_000_000 <= samples["vmm_api_server_process_startup_time_us"] <= time.monotonic_ns() // 1000 - began
    assert samples["vmm_api_server_process_startup_time_cpu_us"] >= 7_000_000


def test_a_fatal_signal_leaves_a_last_line(spawn, tmp_path):
    vm = spawn(flags=["--metrics-path", tmp_path / "metrics"])
    vm.api.get("/")
    vm.process.send_signal(signal.SIGHUP)
    vm.wait()
    assert json.loads((tmp_path / "metrics").read_text())["signals"] == {"sighup": 1}


@pytest.mark.kvm
def test_lines_hold_changes_that_add_up_to_the_totals(spawn, tmp_path):
    with open(tmp_path / "disk", "wb") as disk:
        disk.truncate(1 << 20)
    settings = {"metrics_path": tmp_path / "metrics", "emit_id": True, "properties": {"team": 'a "b"\n'}}
    drives = [drive(tmp_path / "disk", name, is_read_only=True) for name in ("one", "two")]
    vm = spawn(small_config("disk", drives=drives, metrics=settings), ["--id", "vm-7"])
    vm.send("read 0 1 0\n" * 5)
    vm.expect(r"(=.*\n){5}")
    vm.api.pause()  # a byte is counted after it is written
    vm.api.action("FlushMetrics")
    first, last = map(json.loads, (tmp_path / "metrics").read_text().splitlines())
    assert (last["id"], last["properties"]) == ("vm-7", settings["properties"])
    assert abs(last["utc_timestamp_ms"] / 1000 - time.time()) < 600
    assert {"api_server", "vcpu", "uart", "net", "vsock", "logger", "seccomp", "signals", "latencies_us"} < set(last)
    reads = {group: first[group]["read_count"] + last[group]["read_count"] for group in last if "block" in group}
    assert reads == {"block": 5, "block_one": 5, "block_two": 0}
    assert prometheus(vm.api)['vmm_block_read_count_total{id="one"}'] == 5
    assert first["uart"]["write_count"] + last["uart"]["write_count"] == len(vm.console)


@pytest.mark.kvm
def test_a_full_metrics_fifo_loses_no_count_and_no_half_line(spawn, fifo, tmp_path):
    (tmp_path / "disk").touch()
    settings = {"metrics_path": fifo, "properties": {"padding": "x" * 7000}}
    vm = spawn(small_config(drives=[drive(tmp_path / "disk")], metrics=settings))
    for _ in range(12):
        vm.api.action("FlushMetrics")
    text = drain(fifo)
    vm.api.pause()
    vm.api.action("FlushMetrics")
    lines = [json.loads(line) for line in (text + drain(fifo)).splitlines()]
    missed = sum(line["logger"]["missed_metrics_count"] for line in lines)
    assert missed > 0 and len(lines) + missed == 14
    assert sum(line["put_api_requests"]["actions_count"] for line in lines) == 13
    assert lines[0]["latencies_us"]["pause_vm"] == 0 < lines[-1]["latencies_us"]["pause_vm"]
    assert prometheus(vm.api)['vmm_block_read_count_total{id="disk"}'] == 0
