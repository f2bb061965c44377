"""The sandbox's routes, with real guests. Most tests share one clone of one template."""

import base64
import contextlib
import hashlib
import http.client
import json
import random
import re
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import GUEST, HOST_KERNEL, REPOSITORY, TIMEOUT, VMM, Vmm, drive, sh, small_config, wait_until
from harness.host import ip
from harness.process import status, threads
from harness.run import output
from jails import Jailed, assert_unprivileged, jail_base

from devices import MIB, own_kib

SMALL = {"memory_mib": 128, "disk_size_mib": 64}
ZEROS = "dd if=/dev/zero bs=1M 2>/dev/null"
linux = pytest.mark.linux


def dial(vm) -> contextlib.closing[http.client.HTTPConnection]:
    """A connection of its own, with Python's client."""
    connection = http.client.HTTPConnection("localhost")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.settimeout(TIMEOUT)
    wait_until(lambda: connection.sock.connect_ex(str(vm.api.path)) == 0, "the API")
    return contextlib.closing(connection)


def shell(vm, script: str, **more) -> dict:
    return vm.api.must("POST", "/sandbox/exec", {"argv": ["sh", "-c", script], **more})


def begin(connection, script: str, **more) -> None:
    connection.request("POST", "/sandbox/exec", json.dumps({"argv": ["sh", "-c", script], **more}))


def files(vm, method: str, query: str, body=None) -> tuple[int, bytes]:
    with dial(vm) as connection:
        connection.request(method, "/sandbox/files?" + query, body)
        reply = connection.getresponse()
        return reply.status, reply.read()


def wait_for(vm, condition: str) -> None:
    wait_until(lambda: shell(vm, condition)["status"] == 0, condition)


@pytest.fixture(scope="module")
def template(tmp_path_factory) -> Path:
    folder = tmp_path_factory.mktemp("sandbox") / "template"
    with Vmm() as vm:
        vm.api.put("/sandbox", SMALL | {"env": {"KEPT": "yes"}, "for_template": True})
        assert shell(vm, "echo warm > warmed")["status"] == 0
        vm.api.put("/sandbox/template", {"path": folder})
        assert shell(vm, "echo later > warmed")["status"] == 0
    return folder


@pytest.fixture(scope="module")
def box(template) -> Iterator[Vmm]:
    with Vmm({"sandbox": {"template": template, "name": "box"}}) as vm:
        yield vm


@pytest.mark.parametrize(
    ("method", "route", "body", "words"),
    [
        ("POST", "/sandbox/exec", {"argv": ["true"]}, "needs a VM that PUT /sandbox has started"),
        ("PUT", "/sandbox/files?path=a", b"x" * 1000000, "needs a VM that PUT /sandbox has started"),
        ("GET", "/sandbox/files?path=a%00b", None, "path holds a NUL"),
        ("GET", "/sandbox/files?path=a&path=b", None, "path is given twice"),
        ("GET", "/sandbox/files?a+b&path=c=d&a+b=&", None, "parameter a b is given twice"),
        ("PUT", "/sandbox", {"root": "absent"}, 'root: cannot open "absent"'),
        ("PUT", "/sandbox", {"template": "absent"}, "template: "),
        ("PUT", "/sandbox", {"pull": "missing", "memory_mib": 1}, "pull: it needs an image"),
        ("PUT", "/sandbox", {"memory_mib": 1}, "memory_mib: "),
        ("PUT", "/sandbox", {"env": {"A": 1}}, "env.A: expected a string"),
        ("PUT", "/sandbox", {"allow": []}, "allow: "),
        ("PUT", "/sandbox", {"net": "user"}, "--allow-helpers"),
        ("PUT", "/vm/config", {"sandbox": {}, "entropy": {}}, "entropy cannot be set too"),
        ("PUT", "/vm/config", {"sandbox": {}, "snapshot": {}}, "either snapshot or sandbox"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals_before_there_is_a_sandbox(spawn, method, route, body, words):
    vm = spawn()
    before = vm.api.get("/vm/config")
    assert words in vm.api.refused(method, route, body)
    assert vm.api.get("/vm/config") == before and len(threads(vm.pid)) == 1


@pytest.mark.parametrize("key", [{"memory_mib": 1}, {"workdir": "relative"}, {"env": {"A": "x" * (1 << 17)}}])
def test_a_sandbox_that_is_refused_makes_no_volume(spawn, tmp_path, key):
    volume = {"host_path": str(tmp_path / "new"), "guest_path": "/a", "size_mib": 16}
    vm = spawn(flags=["--http-api-max-payload-size", 1 << 20])
    assert vm.api.refused("PUT", "/sandbox", key | {"disks": [volume], "no_cache": True}).startswith(*key)
    assert not (tmp_path / "new").exists()


def test_no_guest_gets_a_share_through_which_it_could_write_to_a_cache(spawn, tmp_path):
    vm = spawn()
    share = {"host_path": str(tmp_path), "guest_path": "/a"}
    body = {"kernel": "absent", "cache_dir": str(tmp_path / "bases")}
    assert "from which other sandboxes start" in vm.api.refused("PUT", "/sandbox", body | {"shares": [share]})
    assert '"absent"' in vm.api.refused("PUT", "/sandbox", body | {"shares": [share | {"read_only": True}]})


def test_a_sandbox_does_not_go_with_a_machine_or_without_the_api(spawn):
    vm = spawn()
    vm.api.put("/drives/disk", drive(VMM, is_read_only=True))
    assert "drives cannot be set too" in vm.api.refused("PUT", "/sandbox", {})
    deaf = spawn({"sandbox": {}}, api=False)
    assert deaf.wait() == 1 and "--no-api" in deaf.stderr


@pytest.mark.kvm
def test_a_plain_vm_has_no_sandbox(spawn):
    vm = spawn(small_config())
    assert "PUT /sandbox has started" in vm.api.refused("POST", "/sandbox/exec", {"argv": ["true"]})
    assert "vmm_encoder" not in threads(vm.pid).values()


@linux
def test_the_manuals_example(spawn):
    example = re.search(r"```python\n(.*?)```", (REPOSITORY / "docs/sandbox-api.md").read_text(), re.DOTALL)[1]
    assert len(example.splitlines()) < 40
    vm = spawn()
    vm.api.get("/")
    assert (
        sh(sys.executable, "-I", "-S", "-c", example, vm.api.path)
        == "0 ['apple', 'pear']\nb'apple\\npear\\n'\none\ntwo\n"
    )
    assert vm.wait() == 0 and not vm.api.path.exists() and not vm.stderr


@linux
def test_a_command_and_its_settings(box):
    script = 'cat; echo "$A $KEPT $(id -u) $PWD $(hostname) $(cat /work/warmed)"; echo err >&2; exit 7'
    for env in {"A": "b=c"}, ["A=b=c"]:
        result = shell(box, script, stdin="in\n", env=env, user="1000", workdir="/tmp/x")
        assert result == {"status": 7, "stdout": "in\nb=c yes 1000 /tmp/x box warm\n", "stderr": "err\n"}
    assert shell(box, "stty size; echo err >&2", tty=True)["stdout"] == "24 80\r\nerr\r\n"
    assert shell(box, "touch /tmp/runs; sleep 1000", background=True) == {"status": 0, "stdout": "", "stderr": ""}
    wait_for(box, "test -e /tmp/runs")
    limited = {"argv": ["true"], "background": True, "timeout_ms": 1000}
    assert "no time limit" in box.api.refused("POST", "/sandbox/exec", limited)


@linux
def test_the_ways_in_which_a_command_fails(box):
    absent = box.api.must("POST", "/sandbox/exec", {"argv": ["absent"]})
    assert absent["status"] == 127 and "absent" in absent["error"]
    stranger = shell(box, "true", user="stranger")
    assert stranger["status"] == 125 and "stranger" in stranger["error"]
    assert shell(box, "kill -9 $$")["status"] == 137
    assert shell(box, "sleep 1000", timeout_ms=200) == {"status": 124, "timed_out": True, "stdout": "", "stderr": ""}
    for body, words in [
        ({"argv": []}, "argv: "),
        ({"argv": ["a", 1]}, "argv[1]: expected a string"),
        ({"argv": ["a"], "env": ["A"]}, "env: "),
        ({"argv": ["a"], "workdir": "x"}, "workdir: "),
        ({"argv": ["a"], "encoding": "base64", "stdin": "!"}, "stdin: it is not base64"),
    ]:
        assert words in box.api.refused("POST", "/sandbox/exec", body)


@linux
def test_bytes_as_base64_and_as_text(box):
    data = bytes(range(256)) + "é€😀".encode() + b"\xe2\x82 \xed\xa0\x80 \xc0\xaf \xf4\x90\x80\x80 \xf0\x9f"
    encoded = base64.b64encode(data).decode()
    assert shell(box, "tee /tmp/bytes", stdin=encoded, encoding="base64")["stdout"] == encoded
    assert shell(box, "cat /tmp/bytes")["stdout"] == data.decode(errors="replace")


@linux
def test_the_limit_on_output(box):
    whole = {"status": 0, "stdout": base64.b64encode(bytes(MIB)).decode(), "stderr": ""}
    assert shell(box, f"{ZEROS} count=1", encoding="base64") == whole
    result = shell(box, f"{ZEROS} count=1; echo; printf end >&2", encoding="base64")
    assert result == whole | {"truncated": True, "stderr": "ZW5k"}


@linux
def test_the_memory_of_large_replies_goes_back_to_the_host(template):
    with Vmm({"sandbox": {"template": template}}) as vm:
        shell(vm, "true")
        before = own_kib(vm)
        for _ in range(3):
            assert shell(vm, f"{ZEROS} count=1", encoding="base64")["status"] == 0
        wait_until(lambda: own_kib(vm) < before + 512, lambda: f"a fall from {own_kib(vm)} KiB to about {before}")


@linux
def test_output_streams_as_it_comes_and_has_no_limit(box):
    script = r"""mkfifo /tmp/go; printf 'a\342\202'; cat /tmp/go; printf '\254'; echo err >&2
        cat /tmp/lines; exit 3"""
    assert files(box, "PUT", "path=/tmp/lines", b"y" * MIB + b"\n")[0] == 204
    with dial(box) as connection:
        begin(connection, script, stream=True)
        reply = connection.getresponse()
        assert reply.headers["Content-Type"] == "application/x-ndjson"
        assert json.loads(reply.readline()) == {"stdout": "a"}
        shell(box, ": > /tmp/go")
        lines = [json.loads(line) for line in reply]
        assert "".join(line.get("stdout", "") for line in lines) == "€" + "y" * MIB + "\n"
        assert "".join(line.get("stderr", "") for line in lines) == "err\n"
        assert [line["status"] for line in lines if "status" in line] == [lines[-1]["status"]] == [3]

        begin(connection, "echo again")
        assert json.load(connection.getresponse())["stdout"] == "again\n"


@linux
def test_several_at_once_beside_a_client_that_does_not_read(box):
    """None of the commands can end before all have begun."""
    count = 4
    script = f"mkdir -p /tmp/met/$N; until [ $(ls /tmp/met | wc -l) -gt {count} ]; do sleep 1; done; echo $N"
    with contextlib.ExitStack() as stack:
        stalled, *connections = (stack.enter_context(dial(box)) for _ in range(count + 1))
        begin(stalled, "yes", stream=True)
        for number, connection in enumerate(connections):
            begin(connection, script, env={"N": str(number)})
        wait_for(box, f"[ $(ls /tmp/met | wc -l) = {count} ]")
        assert box.api.get("/")["state"] == "Running"
        assert files(box, "PUT", "path=/tmp/met/last", b"")[0] == 204
        assert [json.load(one.getresponse())["stdout"] for one in connections] == [f"{n}\n" for n in range(count)]


@linux
@pytest.mark.parametrize(("last", "stream"), [("wait", False), ("wait", True), ("yes", True)])
def test_a_client_that_goes_away_ends_its_command(box, last, stream):
    with dial(box) as connection:
        begin(connection, f"trap '' TERM HUP PIPE; setsid tail -f /etc/passwd & {last}", stream=stream)
        wait_for(box, "pidof tail" + (" && pidof yes" if last == "yes" else ""))
    wait_for(box, "! pidof tail yes")


@linux
def test_a_client_that_only_stops_sending_gets_its_reply(box):
    with dial(box) as connection:
        begin(connection, "sleep 0.2; echo here")
        connection.sock.shutdown(socket.SHUT_WR)
        assert json.load(connection.getresponse())["stdout"] == "here\n"


@linux
def test_files_and_their_names(box):
    assert files(box, "PUT", "path=new/a%20%2B%26%FF&mode=750&user=1000", b"\0one") == (204, b"")
    assert shell(box, "stat -c '%a %u %s' /work/new/a\\ +\\&?")["stdout"] == "750 1000 4\n"
    assert files(box, "GET", "path=/work/new/a+%2b%26%ff") == (200, b"\0one")
    assert files(box, "PUT", "path=empty", b"")[0] == 204 and files(box, "GET", "path=empty") == (200, b"")
    for method, query, code, words in [
        ("GET", "path=absent", 404, "No such file"),
        ("GET", "path=/etc", 400, "is a directory"),
        ("GET", "", 400, "path: this key is required"),
        ("GET", "path=", 400, "path: "),
        ("PUT", "path=a&mode=8", 400, "mode: "),
        ("PUT", "path=fresh/", 400, "add the file's name"),
        ("PUT", "path=empty/below", 400, "Not a directory"),
    ]:
        seen, body = files(box, method, query, bytes(MIB) if method == "PUT" else None)
        assert seen == code and words in json.loads(body)["fault_message"], (query, body)


@linux
def test_a_large_file_passes_through_little_memory(box):
    data = random.Random(1).randbytes(8 * MIB)
    sizes = [own_kib(box)]

    def pieces() -> Iterator[bytes]:
        for start in range(0, len(data), 2 * MIB):
            yield data[start : start + 2 * MIB]
            sizes.append(own_kib(box))

    assert files(box, "PUT", "path=large", pieces())[0] == 204
    digest = hashlib.sha256()
    with dial(box) as connection:
        connection.request("GET", "/sandbox/files?path=large")
        reply = connection.getresponse()
        while piece := reply.read(2 * MIB):
            digest.update(piece)
            sizes.append(own_kib(box))
    assert digest.digest() == hashlib.sha256(data).digest()
    assert max(sizes) - sizes[0] < 2048, sizes


@linux
def test_a_put_that_is_cut_short_leaves_the_old_file(box):
    assert files(box, "PUT", "path=/tmp/kept/file", b"old")[0] == 204
    with dial(box) as connection:
        connection.request("PUT", "/sandbox/files?path=/tmp/kept/file", bytes(MIB), {"Content-Length": str(MIB + 1)})
    wait_for(box, '[ "$(ls -A /tmp/kept)" = file ]')
    assert files(box, "GET", "path=/tmp/kept/file") == (200, b"old")


@linux
def test_a_template_from_the_api_serves_the_command_line(template):
    assert output("run", "--template", template, "--", "sh", "-c", "cat warmed; echo $KEPT") == "warm\nyes\n"


@linux
def test_the_guests_end_is_told_to_those_who_wait(spawn, template):
    vm = spawn({"sandbox": {"template": template}})
    assert shell(vm, "truncate -s 1G sparse")["status"] == 0
    with dial(vm) as connection:
        connection.request("GET", "/sandbox/files?path=sparse")
        download = connection.getresponse()
        result = shell(vm, "poweroff -f")
        assert result["status"] == 125 and result["error"]
        assert vm.wait() == 0 and not vm.api.path.exists()
        with pytest.raises(http.client.IncompleteRead):
            download.read()


@linux
def test_a_stop_gives_the_guests_processes_their_grace(spawn, template):
    vm = spawn({"sandbox": {"template": template}})
    with dial(vm) as connection:
        begin(connection, "trap 'echo tidied; exit 5' TERM; echo up; while :; do sleep 1000 & wait; done", stream=True)
        reply = connection.getresponse()
        assert json.loads(reply.readline()) == {"stdout": "up\n"}
        assert "grace_ms: " in vm.api.refused("DELETE", "/sandbox?grace_ms=-1")
        vm.api.pause()
        assert "resume it" in vm.api.refused("PUT", "/sandbox/template", {"path": "unmade"})
        vm.api.must("DELETE", "/sandbox?grace_ms=100000")
        lines = [json.loads(line) for line in reply]
    assert "".join(line.get("stdout", "") for line in lines) == "tidied\n" and lines[-1]["status"] == 5
    assert vm.wait() == 0 and not vm.api.path.exists() and not vm.stderr


@linux
def test_a_sandbox_that_is_stopping_takes_no_more_work(spawn, template):
    vm = spawn({"sandbox": {"template": template}})
    with dial(vm) as command, dial(vm) as stop:
        begin(command, "trap 'echo ending' TERM; echo up; while :; do sleep 1000 & wait; done", stream=True)
        reply = command.getresponse()
        assert json.loads(reply.readline()) == {"stdout": "up\n"}
        stop.request("DELETE", "/sandbox?grace_ms=1000000")
        assert json.loads(reply.readline()) == {"stdout": "ending\n"}
        assert "is stopping" in vm.api.refused("POST", "/sandbox/exec", {"argv": ["true"]})
        assert b"is stopping" in files(vm, "PUT", "path=late", b"lost")[1]


@linux
def test_the_rest_of_the_api_in_a_sandbox(box, template):
    assert box.api.get("/vm/config") == {"sandbox": {"template": str(template), "name": "box"}}
    assert box.api.get("/machine-config")["mem_size_mib"] == SMALL["memory_mib"]
    assert "vsock" in box.api.get("/prometheus")
    assert "only before the VM starts" in box.api.refused("PUT", "/sandbox", {})
    assert "/sandbox/template" in box.api.refused(
        "PUT", "/snapshot/create", {"snapshot_path": "s", "mem_file_path": "m"}
    )
    assert "DELETE /sandbox" in box.api.refused("PUT", "/actions", {"action_type": "SendCtrlAltDel"})
    assert "No such file" in box.api.refused("PUT", "/sandbox/template", {"path": "absent/below"})
    assert shell(box, "true")["status"] == 0


@linux
def test_every_thread_is_confined_before_the_guests_first_instruction(spawn, template, tmp_path):
    trace = ["strace", "-D", "-f", "-o", tmp_path / "calls", "-e", "trace=landlock_restrict_self,seccomp,ioctl"]
    vm = spawn({"sandbox": {"template": template}}, prefix=trace)
    assert shell(vm, "true")["status"] == 0
    names = threads(vm.pid)
    assert {"sandbox", "vmm_encoder"} < set(names.values())
    before, _ = wait_until(lambda: re.findall(r"(?s)^(.*?)(KVM_RUN)", (tmp_path / "calls").read_text()), "the trace")[0]
    for tid, name in names.items():
        done = set(re.findall(rf"(?m)^{tid} +(?:<\.\.\. )?(\w+)\b.* = 0$", before)) - {"ioctl"}
        landlock = {"landlock_restrict_self"} if tid != vm.pid and HOST_KERNEL >= (5, 13) else set()
        assert name == "sandbox job" or done == {"seccomp"} | landlock, name


@linux
def test_a_guest_that_fails_as_it_starts_is_the_reply(spawn, template):
    vm = spawn()
    code, reply = vm.api.call("PUT", "/sandbox", {"template": template, "user": "stranger"})
    assert code == 500 and re.match("user: .*stranger", reply["fault_message"])
    assert vm.wait() == 1 and "stranger" in vm.stderr


@linux
def test_a_guest_that_cannot_boot_ends_the_process_with_the_cause(spawn):
    vm = spawn({"sandbox": SMALL | {"kernel_args": "rdinit=/absent"}})
    assert vm.wait() == 3 and "console: " in vm.stderr and "panic" in vm.stderr


@linux
def test_user_networking_needs_its_flag_and_then_is_confined_too(network, spawn, template):
    dead_end = ["link add one type veth peer name two", "address add 192.0.2.1/24 dev one", "link set one up"]
    ip(*dead_end, "link set two up", "route add default via 192.0.2.2")
    vm = spawn(flags=["--allow-helpers"])
    vm.api.put("/sandbox", {"template": template, "net": "user", "publish": ["8080:80"]})
    assert shell(vm, "echo hello > index.html; httpd -p 80")["status"] == 0
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", 8080, timeout=TIMEOUT)) as client:
        client.request("GET", "/")
        assert client.getresponse().read() == b"hello\n"
    assert {status(tid)["Seccomp"][0] for tid in threads(vm.pid)} == {"2"}


@linux
def test_under_a_jail():
    with jail_base() as base, Jailed(base) as vm:
        kernel, root = (vm.give(name, GUEST / name) for name in ("vmlinux", "rootfs.img"))
        vm.api.put("/sandbox", SMALL | {"kernel": kernel, "root": root, "for_template": True})
        assert files(vm, "PUT", "path=a", b"jailed")[0] == 204
        assert shell(vm, "cat a")["stdout"] == "jailed"
        vm.api.put("/sandbox/template", {"path": "template"})
        assert {"sandbox", "vmm_encoder"} <= set(threads(vm.pid).values())
        assert_unprivileged(vm.pid)
