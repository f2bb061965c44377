"""What `vmm run` and its relatives say before there is a guest."""

import contextlib
import json
import os
import resource
import signal
import socket
import struct
import subprocess
from collections.abc import Iterator

import pytest
from harness import TIMEOUT, small_guest, wait_until
from harness.host import write_script
from harness.run import output, private_names, refusal, started
from sandboxes import listed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --frobnicate", "no option --frobnicate"),
        ("run --mem 1G", "run has no option --mem"),
        ("run --memory", "--memory needs a value"),
        ("run --memory 512", '--memory: "512" is not a size such as 512M'),
        ("run --memory 1M", "--memory: 1M is not between"),
        ("run --memory 17592186044928M", "is not between"),
        ("run --disk-size -1G", "--disk-size: "),
        ("run --cpus 65", '--cpus: "65" is not a number from 1 to 64'),
        ("run --timeout soon", '--timeout: "soon" is not a time'),
        ("run -e =x", '--env: "=x" is neither NAME=VALUE nor NAME'),
        ("run --env-file absent", '--env-file: cannot open "absent"'),
        ("run --env-file text", '--env-file: text:2: "export A=1" is neither'),
        ("run --workdir src", "is not an absolute path"),
        ("run --name ../x", "is not a name"),
        ("run --root absent", '--root: cannot open "absent"'),
        ("run --root text", "vmm image build makes one"),
        ("run --root-device nvme", "is not pmem, block or auto"),
        ("run --kernel absent", '"absent"'),
        ("run --copy-in absent", '--copy-in: cannot read "absent"'),
        ("run --copy-in text:", "is neither FROM nor FROM:TO"),
        ("run --copy-out x:/dev/null", "special file"),
        ("run --net bridge", "is not none, user or tap:NAME"),
        ("run --net tap:absent0", 'there is no interface "absent0"'),
        ("run -p 80", "--publish needs --net user"),
        ("run --net user -p 53/sctp", "other than /tcp or /udp"),
        ("run --allow example.org", "--allow needs --net user"),
        ("run --net user --allow https://example.org", '--allow: "https://example.org": give the name and port'),
        ("run --net user -p 70000:80", "is not a number from 1 to 65535"),
        ("run --net user -p localhost:80:80", "is not an IPv4 address"),
        ("run --ip 10.0.0.2/24", "need --net tap:NAME"),
        ("run --net tap:t --ip 10.0.0.2/24 --gateway 10.0.1.1", "in the same subnet"),
        ("run --template absent", '"absent" is not a template'),
        ("run --template absent --cpus 2", "--cpus cannot go with --template"),
        ("run --detach --copy-out x", "cannot go with --detach"),
        ("run --detach --root absent", '--root: cannot open "absent"'),
        ("template", "template needs a directory"),
        ("template text", 'cannot make the directory "text"'),
        ("template new --root absent", '--root: cannot open "absent"'),
        ("exec", "exec needs the name of a VM"),
        ("exec --memory 1G x", "exec has no option --memory"),
        ("exec absent -- true", "no VM named absent is running"),
        ("run --mirror", "--mirror needs --copy-in or --copy-out"),
        ("run --copy-out x --root absent", '--root: cannot open "absent"'),
        ("run --env-file /dev/zero", "is larger than 1 MiB"),
        ("cp text other", "one is NAME:PATH"),
        ("cp a:x b:y", "one is NAME:PATH"),
        ("cp absent:x y", "no VM named absent is running"),
        ("logs absent", "no VM named absent is running"),
        ("logs a b", '"b" is one word too many'),
        ("wait", "wait needs the name of a VM"),
        ("stop --grace soon x", "is not a time"),
        ("stop absent", "no VM named absent is running"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(tmp_path, network, line, message):
    (tmp_path / "text").write_text("# fine\nexport A=1\n")
    with private_names() as sockets:
        assert message in refusal(*line.split(), cwd=tmp_path)
        assert [path.name for path in (*tmp_path.iterdir(), *sockets.iterdir())] == ["text"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32", "latin-1"])
def test_an_env_file_that_is_not_utf8_is_refused(tmp_path, encoding):
    (tmp_path / "env").write_text("A=caf\xe9\n", encoding)
    assert "is not UTF-8 text" in refusal("run", "--env-file", tmp_path / "env")


def test_a_runtime_folder_too_long_for_a_socket_is_refused(tmp_path):
    long = tmp_path / ("x" * 250)
    long.mkdir()
    assert "XDG_RUNTIME_DIR is too long" in refusal("run", "--detach", env={"XDG_RUNTIME_DIR": long})
    assert list(tmp_path.rglob("*")) == [long]


def test_what_user_networking_lacks_is_named(network):
    assert "install the package passt" in refusal("run", "--net", "user", env={"PATH": "/nonexistent"})
    with socket.create_server(("127.0.0.1", 8080)):
        assert "cannot listen on 127.0.0.1:8080" in refusal("run", "--net", "user", "-p", "8080:80")
    with socket.socket(type=socket.SOCK_DGRAM) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 8080))
        assert "cannot listen on 127.0.0.1:8080/udp" in refusal("run", "--net", "user", "-p", "8080:80/udp")


def test_a_helper_that_fails_is_quoted(network, tmp_path):
    write_script(tmp_path / "passt", "echo out of sorts >&2")
    message = refusal("run", "--net", "user", env={"PATH": str(tmp_path)})
    assert message == "vmm: --net: passt did not start: out of sorts\n"


def test_a_folder_of_sockets_that_others_can_enter_is_refused():
    with private_names() as sockets:
        sockets.chmod(0o755)
        assert "mode 700" in refusal("ps")


def test_the_socket_of_a_killed_vm_is_swept_away():
    with private_names() as sockets, socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(sockets / "dead"))
        assert output("ps", "-q") == ""
        assert list(sockets.iterdir()) == []


def test_a_cause_that_is_not_utf8_is_still_listed():
    header = struct.pack("<3Q6Ii", 0, 1, 512, 1, 1, 0, 0, 4, 0, 125)  # of a record, in the state "failed"
    with private_names() as sockets:
        (sockets / ".web").write_bytes(header.ljust(1024, b"\0") + b"caf\xe9".ljust(8192, b"\0"))
        assert [vm["cause"] for vm in json.loads(output("ps", "--all", "--json"))] == ["caf?"]


@contextlib.contextmanager
def never_ready(**options) -> Iterator[tuple[subprocess.Popen, int]]:
    """`vmm run --detach` with a guest that has no agent, and the id of the VM's process."""
    guest = ["--no-cache", "--kernel", small_guest("probe"), "--kernel-args", "mode=idle", "--memory", "64M"]
    with private_names(), started("run", "--detach", "--name", "web", *guest, **options) as parent:
        wait_until(lambda: listed().get("web", {}).get("cpus"), "the guest to start")
        yield parent, listed()["web"]["pid"]


@pytest.mark.kvm
def test_a_detached_vm_that_is_killed_before_it_is_ready_is_reported():
    with never_ready() as (parent, pid):
        os.kill(pid, signal.SIGKILL)
        said = b"vmm: the process of the VM named web was killed by signal 9 before the VM was ready\n"
        assert parent.communicate(timeout=TIMEOUT) == (b"", said) and parent.returncode == 125


@pytest.mark.kvm
def test_a_run_may_use_all_the_descriptors_that_the_hard_limit_allows():
    with never_ready(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1000))) as (_, pid):
        assert resource.prlimit(pid, resource.RLIMIT_NOFILE) == (1000, 1000)
