"""Flags, signals, exit statuses, and the subcommand snapshot."""

import ctypes
import json
import os
import re
import resource
import signal
import subprocess
from pathlib import Path

import pytest
from harness import TIMEOUT, VMM, drive, sh, small_config, wait_until
from harness.process import thread_named


def run(*words, name="vmm", **options) -> subprocess.CompletedProcess:
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([name, *map(str, words)], executable=VMM, text=True, timeout=TIMEOUT, **options)


def test_versions():
    own = re.fullmatch(r"vmm \d+\.\d+\.\d+\n", run("--version").stdout)[0]
    assert run("--version", name="/usr/bin/firecracker-v1.17.0-x86_64").stdout == "Firecracker v1.17.0\n" + own
    assert run("--snapshot-version").stdout == "v1.0.0\n"


def test_output_that_is_lost_is_a_failure():
    with open("/dev/full", "w") as full:
        done = run("--version", stdout=full)
    assert done.returncode == 1 and "No space left" in done.stderr


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--config", 153, "vmm has no option --config;"),
        ("boot", 153, 'unknown command "boot"'),
        ("--id", 153, "--id needs a value"),
        ("--id --no-seccomp", 153, "--id needs a value"),
        ("--id a --id=b", 153, "--id is given twice"),
        ("--id a_b", 153, "letters, digits and hyphens"),
        ("--id " + "a" * 65, 153, "1 to 64"),
        ("--no-seccomp=yes", 153, "takes no value"),
        ("--no-api", 153, "needs --config-file"),
        ("--no-seccomp --seccomp-filter f", 153, "either"),
        ("--enable-pci", 153, "PCI is not supported"),
        ("--level loud", 153, "is not one of Off"),
        ("--mmds-size-limit -1", 153, "is not a number"),
        ("--mmds-size-limit 18446744073709551617", 153, "is not a number"),
        ("--log-path no/log", 1, '--log-path: cannot open "no/log"'),
        ("--metrics-path no/m", 1, '--metrics-path: cannot open "no/m"'),
        ("--metadata no", 1, '--metadata: cannot open "no"'),
        ("--seccomp-filter no", 1, "--seccomp-filter: "),
        ("--config-file no", 1, 'cannot open "no"'),
        ("--describe-snapshot no", 1, 'cannot open "no"'),
    ],
)
def test_a_bad_flag(tmp_path, flags, status, message):
    done = run("--api-sock=api", *flags.split(), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (status, "")
    assert done.stderr.startswith("vmm: ") and message in done.stderr
    assert not list(tmp_path.iterdir())


def test_metadata_from_a_file(spawn, tmp_path):
    (tmp_path / "metadata").write_text('{\n  "job": "42"\n}\n')
    assert spawn(flags=["--metadata", tmp_path / "metadata", "--mmds-size-limit", 12]).api.get("/mmds") == {"job": "42"}
    assert spawn(flags=["--metadata", tmp_path / "metadata", "--mmds-size-limit", 11]).wait() == 1


def no_core() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for number in signal.SIGINT, signal.SIGQUIT:
        signal.signal(number, signal.SIG_DFL)


STATUSES = {"SYS": 148, "BUS": 149, "SEGV": 150, "XFSZ": 151, "XCPU": 154, "HUP": 156, "ILL": 157}


@pytest.mark.parametrize("name", [*STATUSES, "TERM", "INT", "QUIT", "ABRT", "USR1"])
def test_a_signal_gives_its_status_and_removes_the_sockets(spawn, name):
    number = signal.Signals["SIG" + name]
    vm = spawn(preexec_fn=no_core)
    vm.api.put("/vsock", {"guest_cid": 3, "uds_path": "vsock"})
    vm.process.send_signal(number)
    assert vm.wait() == STATUSES.get(name, -number)
    assert (number.name in vm.stderr) == (name in STATUSES)
    assert not any(path.is_socket() for path in vm.dir.iterdir())


def test_a_socket_that_has_become_anothers_is_left(spawn, tmp_path):
    first, second = spawn(), spawn()
    for vm in first, second:
        (tmp_path / "vsock").unlink(missing_ok=True)
        vm.api.put("/vsock", {"guest_cid": 3, "uds_path": tmp_path / "vsock"})
    for vm, left in (first, True), (second, False):
        vm.process.terminate()
        vm.wait()
        assert (tmp_path / "vsock").exists() == left


def test_signals_that_do_not_end_it(spawn):
    vm = spawn(preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN))
    vm.api.get("/")
    for number in signal.SIGPIPE, signal.SIGINT, signal.SIGWINCH, signal.SIGSTOP, signal.SIGCONT:
        vm.process.send_signal(number)
    assert vm.api.get("/")["state"] == "Not started"


def test_closed_streams_are_not_given_to_other_files(spawn):
    vm = spawn(preexec_fn=lambda: os.closerange(0, 3))
    vm.api.get("/")
    assert {os.readlink(f"/proc/{vm.pid}/fd/{fd}") for fd in range(3)} == {"/dev/null"}


@pytest.mark.parametrize(("flags", "filtered"), [([], True), (["--no-seccomp"], False)])
def test_the_filter_is_on_before_the_first_request(spawn, flags, filtered):
    vm = spawn(flags=flags)
    vm.api.get("/")
    count = r"Seccomp_filters:\s+(\d+)"
    ours, its = (int(re.search(count, Path(f"/proc/{pid}/status").read_text())[1]) for pid in ("self", vm.pid))
    assert (its > ours) == filtered


@pytest.mark.kvm
def test_the_guests_end_removes_the_sockets(spawn):
    for api in True, False:
        vm = spawn(small_config(args="mode=exit", vsock={"guest_cid": 3, "uds_path": "vsock"}), api=api)
        vm.finish()
        assert vm.stderr == "" and not any(path.is_socket() for path in vm.dir.iterdir())


@pytest.mark.kvm
def test_a_fault_on_a_vcpu_thread_is_cleaned_up_by_the_main_one(spawn):
    vm = spawn(small_config(vsock={"guest_cid": 3, "uds_path": "vsock"}))
    vm.expect("UP")
    vm.api.get("/")
    assert ctypes.CDLL(None).tgkill(vm.pid, thread_named(vm.pid, "fc_vcpu 0"), signal.SIGBUS) == 0
    assert vm.wait() == 149 and 'SIGBUS on the thread "fc_vcpu 0"' in vm.stderr
    assert not any(path.is_socket() for path in vm.dir.iterdir())


@pytest.mark.kvm
def test_the_main_thread_of_an_idle_vm_sleeps_with_no_timeout(spawn):
    vm = spawn(small_config())
    vm.expect("UP")
    vm.api.get("/")

    def timeout() -> int | None:
        number, *arguments = Path(f"/proc/{vm.pid}/syscall").read_text().split()
        return int(arguments[2], 16) & 0xFFFFFFFF if number == "7" else None  # poll

    assert wait_until(timeout, "the main thread to wait") == 0xFFFFFFFF


@pytest.mark.kvm
def test_snapshot_commands(spawn, tmp_path):
    (tmp_path / "disk").touch()
    vm = spawn(small_config(args="mode=tick", memory=32, drives=[drive(tmp_path / "disk", is_read_only=True)]))
    vm.expect("TICK 1")
    vm.api.snapshot(tmp_path / "full", tmp_path / "base")
    config = vm.api.get("/vm/config")
    vm.api.resume()
    vm.expect(rf"TICK {vm.console.count('TICK') + 2}\n")
    vm.api.snapshot(tmp_path / "state", tmp_path / "diff", snapshot_type="Diff")
    ticks = vm.console.count("TICK")
    vm.close()

    readable = sh(VMM, "snapshot", "inspect", tmp_path / "full")
    assert all(text in readable for text in ("Full", "32 MiB", f"disk: {tmp_path}/disk (read-only)"))
    shown = json.loads(sh(VMM, "snapshot", "inspect", "--json", tmp_path / "state"))
    assert (shown["version"], shown["snapshot_type"], shown["config"]["drives"]) == (1, "Diff", config["drives"])
    assert sh(VMM, "--describe-snapshot", tmp_path / "state") == "v1.0.0\n"

    sh(VMM, "snapshot", "merge", "--output", "merged", "base", "diff", cwd=tmp_path)
    sh(VMM, "snapshot", "merge", "base", "diff", cwd=tmp_path)
    for memory in "merged", "base":
        clone = spawn()
        clone.api.restore(tmp_path / "state", tmp_path / memory)
        assert int(clone.expect(r"TICK (\d+)\n")[1]) >= ticks
        clone.close()


def test_snapshot_commands_refuse_what_they_cannot_use():
    for words in [], ["inspect"], ["inspect", "a", "b"], ["merge", "a"], ["inspect", "--yaml", "a"], ["list", "a"]:
        assert run("snapshot", *words).returncode == 153
    done = run("snapshot", "inspect", VMM)
    assert (done.returncode, done.stdout) == (1, "") and str(VMM) in done.stderr


def test_an_error_holds_nothing_that_a_terminal_would_obey():
    for command in [], ["jail"], ["snapshot"], ["doctor"]:
        done = run(*command, "--\x1b[2J\x9b2J\n", encoding="latin-1")
        assert "no option --?[2J?\x9b2J?;" in done.stderr and done.stderr.count("\n") == 1
