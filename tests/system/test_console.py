"""The serial port: its registers and interrupts, and every kind of file on the host's side."""

import fcntl
import hashlib
import json
import os
import re
import signal
import struct
import subprocess
import termios
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pytest
from harness import Vmm, cpu_seconds, linux_config, small_config, wait_until

pytestmark = pytest.mark.kvm

PIPE_SIZE = 4096
BACKLOG = 64 << 10


def letters(count: int) -> str:
    """What the uart guest sends."""
    return ("abcdefghijklmnopqrstuvw" * (count // 23 + 1))[:count]


def assert_asleep(vm: Vmm) -> None:
    def sleeps() -> bool:
        before = cpu_seconds(vm.pid)
        time.sleep(0.4)
        return cpu_seconds(vm.pid) - before < 0.02

    wait_until(sleeps, "the VMM to stop using the processor")
    assert vm.process.poll() is None


@pytest.fixture
def pipe() -> Iterator[tuple[BinaryIO, BinaryIO]]:
    ends = os.pipe()
    fcntl.fcntl(ends[0], fcntl.F_SETPIPE_SZ, PIPE_SIZE)
    with open(ends[0], "rb") as reader, open(ends[1], "wb") as writer:
        yield reader, writer


def wait_for_output(reader: BinaryIO) -> None:
    wait_until(lambda: struct.unpack("i", fcntl.ioctl(reader, termios.FIONREAD, bytes(4)))[0], "output")


def test_registers(spawn):
    assert spawn(small_config("uart", "mode=registers")).finish() == "DONE\n"


def test_output_driven_by_interrupts(spawn):
    assert spawn(small_config("uart", "mode=interrupts count=1000")).finish() == letters(1000) + "DONE\n"


@pytest.mark.parametrize("mode", ["masked", "loopback"])
def test_input_flows_after(spawn, mode):
    vm = spawn(small_config("uart", f"mode={mode}"))
    vm.expect("READY\n")
    vm.send("!")
    assert vm.finish() == "READY\ngot !\nDONE\n"


@pytest.mark.parametrize("kind", ["null", "closed", "file", "ended pipe"])
def test_stdin_that_ends_is_delivered_and_then_left_alone(spawn, tmp_path, pipe, kind):
    sent = bytes(range(256)) * 4
    (tmp_path / "input").write_bytes(sent)
    with pipe[1] as writer:
        writer.write(sent)
    with open(tmp_path / "input") as file:
        options = {
            "null": {"stdin": subprocess.DEVNULL},
            "closed": {"prefix": ["sh", "-c", 'exec "$@" <&-', "sh"]},
            "file": {"stdin": file},
            "ended pipe": {"stdin": pipe[0]},
        }[kind]
        vm = spawn(small_config("uart", "mode=echo"), **options)
    expected = "READY\n" + ("" if kind in ("null", "closed") else sent.decode("latin-1"))
    wait_until(lambda: len(vm.console) >= len(expected), vm.report)
    assert_asleep(vm)
    assert vm.console == expected
    assert vm.api.get("/")["state"] == "Running"


def test_a_gibibyte_of_input_waits_in_its_pipe(spawn):
    with subprocess.Popen(["head", "-c", "1G", "/dev/zero"], stdout=subprocess.PIPE) as source:
        vm = spawn(small_config(), stdin=source.stdout)
        vm.expect("UP\n")
        assert_asleep(vm)
        assert int(re.search(r"wchar: (\d+)", Path(f"/proc/{source.pid}/io").read_text())[1]) < 1 << 20
        assert vm.api.get("/")["state"] == "Running"
        vm.close()


def test_slow_reader_loses_nothing_and_the_api_answers(spawn, pipe):
    reader, writer = pipe
    count = 2 * PIPE_SIZE
    with writer:
        vm = spawn(small_config("uart", f"mode=flood count={count}"), stdout=writer)
    wait_for_output(reader)
    assert_asleep(vm)
    vm.api.pause()
    vm.api.resume()
    assert reader.read().decode() == letters(count) + "DONE\n"
    assert vm.wait() == 0


def test_output_left_when_the_guest_ends_waits_for_its_reader(spawn, pipe):
    reader, writer = pipe
    with writer:
        vm = spawn(small_config("uart", f"mode=flood count={PIPE_SIZE + 100}"), stdout=writer)
    wait_for_output(reader)
    assert_asleep(vm)
    assert reader.read().decode() == letters(PIPE_SIZE + 100) + "DONE\n"
    assert vm.wait() == 0


@pytest.mark.parametrize("count", [PIPE_SIZE + 100, 1 << 40], ids=["guest ended", "guest waits"])
def test_signal_ends_a_vmm_whose_reader_never_reads(spawn, pipe, count):
    vm = spawn(small_config("uart", f"mode=flood count={count}"), stdout=pipe[1])
    wait_for_output(pipe[0])
    assert_asleep(vm)
    vm.process.terminate()
    assert vm.wait() == -signal.SIGTERM
    assert not vm.api.path.exists()
    assert os.get_blocking(pipe[1].fileno())


def counters(vm: Vmm) -> dict[str, int]:
    samples = re.findall(r"^vmm_uart_(\w+)_total (\d+)", vm.api.get("/prometheus"), re.M)
    return {name: int(value) for name, value in samples}


def test_a_port_that_drops_keeps_a_backlog_and_counts_the_rest(spawn, pipe):
    reader, writer = pipe
    config = small_config("uart", f"mode=flood count={1 << 40}", serial={"when_full": "Drop"})
    vm = spawn(config, stdout=writer)
    wait_until(lambda: counters(vm)["missed_write_count"] > 100, "drops")
    assert reader.read(BACKLOG + 1).decode() == letters(BACKLOG + 1)
    assert os.get_blocking(writer.fileno())
    assert vm.stderr.count("does not keep up") == 1
    assert vm.api.get("/vm/config")["serial"]["when_full"] == "Drop"


def test_a_backlog_reaches_a_late_reader_while_the_guest_is_idle(spawn, pipe):
    reader, writer = pipe
    writer.write(bytes(PIPE_SIZE))
    writer.flush()
    vm = spawn(small_config(serial={"when_full": "Drop"}), stdout=writer)
    wait_until(lambda: re.search("exit_io_out_total [1-9]", vm.api.get("/prometheus")), "the guest to write")
    assert_asleep(vm)
    assert reader.read(PIPE_SIZE + 3) == bytes(PIPE_SIZE) + b"UP\n"
    assert_asleep(vm)


def test_as_firecracker_a_guest_ends_though_nobody_reads(spawn, firecracker, pipe, tmp_path):
    config = small_config("uart", f"mode=flood count={2 * PIPE_SIZE}", serial={})
    vm = spawn(config, ["--metrics-path", tmp_path / "metrics"], binary=firecracker, stdout=pipe[1])
    assert vm.wait() == 0
    lines = [json.loads(line)["uart"] for line in (tmp_path / "metrics").read_text().splitlines()]
    assert sum(line["write_count"] + line["missed_write_count"] for line in lines) == 2 * PIPE_SIZE + len("DONE\n")


def test_as_firecracker_the_guest_can_be_told_to_wait(spawn, firecracker, pipe):
    reader, writer = pipe
    config = small_config("uart", f"mode=flood count={2 * PIPE_SIZE}", serial={"when_full": "Wait"})
    with writer:
        vm = spawn(config, binary=firecracker, stdout=writer)
    wait_for_output(reader)
    assert_asleep(vm)
    assert reader.read().decode() == letters(2 * PIPE_SIZE) + "DONE\n"


def test_a_port_that_drops_counts_what_is_over_its_rate(spawn):
    vm = spawn(small_config(serial={"when_full": "Drop", "rate_limiter": {"size": 1, "refill_time": 3_600_000}}))
    wait_until(lambda: (seen := counters(vm))["write_count"] + seen["rate_limiter_dropped_bytes"] == 3, "UP")
    assert vm.console in ("U", "UP")


def test_guest_carries_on_when_its_output_reaches_the_limit_on_file_sizes(spawn):
    vm = spawn(small_config("uart", "mode=flood count=2000"), prefix=["prlimit", "--fsize=1000"])
    assert vm.wait() == 0 and vm.console == letters(1000)
    assert "the console's output is lost: File too large" in vm.stderr


def test_guest_carries_on_when_its_reader_has_gone(spawn, pipe):
    pipe[0].close()
    assert spawn(small_config("uart", "mode=flood count=1000"), stdout=pipe[1]).wait() == 0


def test_output_to_a_named_file_and_the_log_apart(spawn, tmp_path):
    vm = spawn(flags=["--level", "Debug"])
    vm.api.put("/serial", {"serial_out_path": tmp_path / "out"})
    vm.api.put("/boot-source", small_config(args="mode=exit")["boot-source"])
    vm.api.action("InstanceStart")
    assert vm.finish() == ""
    assert (tmp_path / "out").read_text() == "UP\n"
    assert vm.stderr != ""


@pytest.mark.parametrize(
    "ending, status",
    [("reset", 0), (signal.SIGTERM, -15), (signal.SIGINT, -2), (signal.SIGHUP, 156), (signal.SIGSEGV, 150)],
)
def test_terminal_is_raw_and_then_as_it_was(spawn, ending, status):
    master, slave = os.openpty()
    with open(master, "r+b", buffering=0) as keyboard, open(slave, "r+b", buffering=0) as terminal:
        before = termios.tcgetattr(terminal), fcntl.fcntl(terminal, fcntl.F_GETFL)
        prefix = ["env", "--default-signal=INT", "setsid", "--ctty"]  # a shell's background job ignores it
        vm = spawn(small_config(args="mode=echo"), stdin=terminal, stdout=terminal, prefix=prefix)
        wait_for_output(keyboard)
        assert not termios.tcgetattr(terminal)[3] & (termios.ICANON | termios.ECHO)
        if ending == "reset":
            keyboard.write(b"\4")
        else:
            vm.process.send_signal(ending)
        assert vm.wait() == status
        assert (termios.tcgetattr(terminal), fcntl.fcntl(terminal, fcntl.F_GETFL)) == before
        assert not vm.api.path.exists()


@pytest.mark.linux
def test_linux_finds_a_16550a_and_moves_every_byte_both_ways(boot_linux):
    guest = boot_linux(linux_config())
    assert "uart:16550A" in guest.run("cat /proc/tty/driver/serial")
    data = bytes(range(256)) * 12
    guest.start(f"echo go; head -c {len(data)} /dev/ttyS0 >/tmp/data; sha256sum </tmp/data")
    guest.expect("go\n")
    guest.send(data)
    assert guest.result() == (0, f"{hashlib.sha256(data).hexdigest()}  -")
    assert guest.run("echo -n '<'; cat /tmp/data; echo '>'") == f"<{data.decode('latin-1')}>"
