"""The API's transport, its messages, and the routes that Firecracker lacks."""

import contextlib
import json
import signal
import socket
import subprocess

import pytest
from harness import TIMEOUT, VMM, Api, attempt, drive, make_tap, small_config, small_guest, wait_until

from devices import descriptors

MACHINE = b'{"vcpu_count": 2, "mem_size_mib": 64}'
BUCKET = {"size": 1000, "one_time_burst": None, "refill_time": 100}


@pytest.fixture
def vm(spawn):
    vm = spawn()
    vm.api.get("/")
    return vm


@pytest.fixture
def dial(vm):
    """Opens another connection, and sends it some bytes."""
    with contextlib.ExitStack() as stack:

        def connect(data: bytes = b"") -> socket.socket:
            client = stack.enter_context(socket.socket(socket.AF_UNIX))
            client.connect(str(vm.api.path))
            client.settimeout(TIMEOUT)
            client.sendall(data)
            return client

        yield connect


@pytest.fixture
def disk(tmp_path):
    (tmp_path / "disk").write_bytes(bytes(4096))
    return tmp_path / "disk"


def put_machine(*headers: str) -> bytes:
    return "\r\n".join(["PUT /machine-config HTTP/1.1", "Host: localhost", *headers, "", ""]).encode()


def status_of(client: socket.socket) -> int:
    return int(client.recv(4096).split()[1])


def test_expect_continue_is_answered_before_the_body(vm, dial):
    client = dial(put_machine(f"Content-Length: {len(MACHINE)}", "Expect: 100-continue"))
    assert status_of(client) == 100
    client.sendall(MACHINE)
    assert status_of(client) == 204
    assert vm.api.get("/machine-config")["vcpu_count"] == 2


@pytest.mark.parametrize(
    "request_bytes",
    [
        put_machine(f"content-length: {len(MACHINE)}", "content-type: application/x-www-form-urlencoded") + MACHINE,
        put_machine("Transfer-Encoding: chunked")
        + b"1\r\n{\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(MACHINE) - 1, MACHINE[1:]),
        b"PUT http://localhost/machine-config HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(MACHINE), MACHINE),
    ],
    ids=["curl's type in lower case", "chunked", "a whole URL"],
)
def test_other_forms_of_a_request(vm, dial, request_bytes):
    assert status_of(dial(request_bytes)) == 204
    assert vm.api.get("/machine-config")["vcpu_count"] == 2


def test_pipelined_requests_are_all_answered(dial):
    client = dial(b"GET /nothing HTTP/1.1\r\n\r\n" * 20 + b"GET /version HTTP/1.1\r\nConnection: close\r\n\r\n")
    replies = client.makefile("rb").read()
    assert (replies.count(b"HTTP/1.1 400"), replies.count(b"HTTP/1.1 200")) == (20, 1)


@pytest.mark.parametrize("length", range(2000, 7000, 700))
def test_a_query_that_nearly_fills_the_buffer_needs_no_value_and_no_header(dial, length):
    first = b"GET /version?%s HTTP/1.1\r\n\r\n" % (b"a" * length)
    client = dial(first + b"GET /version HTTP/1.1\r\nConnection: close\r\n\r\n")
    assert client.makefile("rb").read().count(b"HTTP/1.1 200") == 2


def test_a_client_that_has_finished_sending_gets_its_reply_and_a_close(vm, dial):
    vm.process.send_signal(signal.SIGSTOP)  # so that the end arrives together with the request
    client = dial(b"GET /version HTTP/1.1\r\n\r\n")
    client.shutdown(socket.SHUT_WR)
    vm.process.send_signal(signal.SIGCONT)
    assert b"firecracker_version" in client.makefile("rb").read()


def test_idle_and_stalled_clients_hold_nobody_up(vm, dial):
    idle = [dial() for _ in range(50)]
    stalled = dial(put_machine(f"Content-Length: {len(MACHINE)}") + MACHINE[:9])
    assert status_of(dial(b"GET / HTTP/1.1\r\n\r\n")) == 200
    assert vm.api.get("/machine-config")["vcpu_count"] == 1
    stalled.sendall(MACHINE[9:])
    assert status_of(stalled) == 204
    for client in idle:
        client.sendall(b"GET / HTTP/1.1\r\n\r\n")
    assert [status_of(client) for client in idle] == [200] * 50


def test_a_client_that_leaves_changes_nothing_and_leaks_nothing(vm, dial):
    before = descriptors(vm)
    for length in len(MACHINE) + 1, 10**6:
        dial(put_machine(f"Content-Length: {length}") + MACHINE).close()
    assert status_of(dial(b"GET / HTTP/1.0\r\n\r\n")) == 200
    wait_until(lambda: descriptors(vm) == before, "the connections to be closed")
    assert vm.api.get("/machine-config")["vcpu_count"] == 1


@pytest.mark.parametrize("length", ["-1", "many", "1x", "51201", str(2**63), str(2**64 + len(MACHINE)), "5"])
def test_a_bad_length_is_refused(vm, dial, length):
    assert status_of(dial(put_machine(f"Content-Length: {length}") + MACHINE)) in (400, 413)
    assert vm.api.get("/machine-config")["vcpu_count"] == 1


def test_the_sender_of_a_huge_body_learns_the_limit(vm, dial):
    assert "51200" in vm.api.refused("PUT", "/mmds", "x" * 2_000_000)
    chunk = b"8000\r\n" + b" " * 0x8000 + b"\r\n"
    assert b"51200" in dial(put_machine("Transfer-Encoding: chunked") + 2 * chunk + b"0\r\n\r\n").recv(4096)
    vm.api.put("/mmds", "x" * 51198)


def test_the_limits_follow_their_flags(spawn):
    api = spawn(flags=["--http-api-max-payload-size", 100_000, "--mmds-size-limit", 60_000]).api
    api.put("/mmds", "x" * 59_998)
    assert api.call("PUT", "/mmds", "x" * 59_999)[0] == 413
    assert "100000" in api.refused("PUT", "/mmds", "x" * 99_999)


@pytest.mark.parametrize(
    ("method", "route", "body", "message"),
    [
        ("PUT", "/entropy", b'{"rate_limiter": {"ops": {"size": 9223372036854775808}}}', "size: the number is beyond"),
        (
            "PUT",
            "/entropy",
            {"rate_limiter": {"ops": {"size": 1}}},
            "rate_limiter.ops.refill_time: this key is required",
        ),
        ("PUT", "/entropy", {"limiter": 1}, "limiter: unknown key; the keys here are rate_limiter"),
        ("PUT", "/boot-source", {"kernel_image_path": "no"}, 'kernel_image_path: cannot open "no": No such file'),
        ("PUT", "/boot-source", {"kernel_image_path": "no/" * 999}, "No such file or directory"),
        ("PUT", "/boot-source", {"kernel_image_path": "a\0b"}, "a string cannot hold \\u0000"),
        ("PUT", "/mmds", b"[" * 50000, "nested at most 128 deep"),
        ("PUT", "/mmds", b'"\xff"', "not UTF-8"),
        ("PUT", "/pmem/a", {"id": "b", "path_on_host": "x"}, '"a" in the path but "b" in the body'),
        ("POST", "/mmds", {}, "takes GET, PUT, PATCH, not POST"),
        ("PATCH", "/mmds/key", {}, "there is no route /mmds/key"),
        ("GET", "/version%00x", None, "there is no route"),
        ("PUT", "/drives/a", {"drive_id": "a", "is_root_device": False, "socket": "s"}, "vhost-user is not supported"),
        ("PUT", "/hotplug/memory", {"total_size_mib": 128}, "memory hot-plug is not supported"),
        ("PUT", "/vm/config", {"memory-hotplug": {}}, "memory hot-plug is not supported"),
        ("PUT", "/cpu-config", {"reg_modifiers": []}, "Arm"),
        ("PATCH", "/machine-config", {"cpu_template": "V1N1"}, "Arm"),
        ("DELETE", "/drives/a", None, "PCI"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(vm, method, route, body, message):
    before = vm.api.get("/vm/config")
    assert message in vm.api.refused(method, route, body)
    assert vm.api.get("/vm/config") == before


def test_odd_bytes_leave_replies_and_the_log_well_formed(spawn):
    vm = spawn(flags=["--level", "Info"])
    assert "\n" in vm.api.refused("PUT", "/boot-source", {"kernel_image_path": '"\n\x1b'})
    for padding in range(2):
        assert vm.api.refused("PUT", "/boot-source", {"kernel_image_path": "x" * padding + "é" * 2000})
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(vm.api.path))
        client.sendall(b'GET /\xff"\xfe HTTP/1.0\r\n\r\n')
        assert "no route" in json.loads(client.makefile("rb").read().split(b"\r\n\r\n")[1].decode())["fault_message"]
    lines = vm.stderr.splitlines()
    assert lines and all("[anonymous-instance:main]" in line for line in lines)


def test_a_deprecated_key_is_marked_in_the_reply(dial):
    for body, marked in (b'{"cpu_template": "None"}', True), (b'{"smt": false}', False):
        reply = dial(b"PATCH /machine-config HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)).recv(4096)
        assert b" 204 " in reply and (b"Deprecation: true" in reply) == marked


def try_socket(path) -> str:
    done = attempt(VMM, "--api-sock", path)
    assert done.returncode == 1
    return done.stderr


def test_a_socket_that_cannot_be_had_is_left_alone(vm, disk):
    assert "at most 107 bytes" in try_socket("s" * 108)
    assert "is not a socket" in try_socket(disk) and disk.stat().st_size == 4096
    assert "in use" in try_socket(vm.api.path)
    assert Api(vm.api.path).get("/")["state"] == "Not started"


def test_a_killed_process_socket_is_replaced(vm):
    vm.process.kill()
    vm.wait()
    assert vm.api.path.is_socket()
    with subprocess.Popen([VMM, "--api-sock", vm.api.path, "--id", "second"]) as second:
        try:
            assert Api(vm.api.path).get("/")["id"] == "second"
        finally:
            second.kill()


@pytest.fixture
def whole(disk, tmp_path, network):
    """A configuration that holds everything that only one VM at a time can have."""
    return small_config(
        vcpus=2,
        drives=[drive(disk, direct=False, rate_limiter={"ops": BUCKET})],
        network_interfaces=[{"iface_id": "net", "host_dev_name": make_tap()}],
        mmds_config={"network_interfaces": ["net"], "ipv4_address": "169.254.77.77"},
        vsock={"guest_cid": 3, "uds_path": tmp_path / "vsock"},
        balloon={"amount_mib": 1, "deflate_on_oom": True},
        entropy={},
        serial={"serial_out_path": tmp_path / "console"},
    )


def test_put_config_replaces_everything(whole, vm, tmp_path):
    vm.api.put("/vm/config", whole)
    shown = vm.api.get("/vm/config")
    assert shown["drives"][0]["rate_limiter"] == {"bandwidth": None, "ops": BUCKET}
    assert shown["mmds-config"]["network_interfaces"] == ["net"]

    vm.api.put("/vm/config", shown)
    assert vm.api.get("/vm/config") == shown and (tmp_path / "vsock").is_socket()

    vm.api.put("/vm/config", small_config())
    rest = vm.api.get("/vm/config")
    assert (rest["drives"], rest["vsock"], rest["machine-config"]["vcpu_count"]) == ([], None, 1)
    assert not (tmp_path / "vsock").exists()


@pytest.mark.parametrize("overlapping", [False, True])
def test_a_refused_put_config_changes_nothing(whole, vm, tmp_path, overlapping):
    vm.api.put("/vm/config", whole)
    before = vm.api.get("/vm/config")
    wrong = (whole if overlapping else small_config(vsock={"guest_cid": 4, "uds_path": tmp_path / "other"})) | {
        "logger": {"log_path": tmp_path / "log"},
        "metrics": {"metrics_path": tmp_path / "metrics"},
        "pmem": [{"id": "last"}],
    }
    assert "pmem[0].path_on_host: this key is required" in vm.api.refused("PUT", "/vm/config", wrong)
    assert vm.api.get("/vm/config") == before
    assert (tmp_path / "vsock").is_socket() and not (tmp_path / "other").exists()
    assert not (tmp_path / "log").exists()
    vm.api.put("/metrics", {"metrics_path": tmp_path / "metrics"})


@pytest.mark.kvm
def test_put_config_boots_and_restores(spawn, disk, tmp_path):
    first = spawn()
    config = small_config(args="mode=tick", machine={"no_polling": True}, drives=[drive(disk)], entropy={})
    first.api.put("/vm/config", config)
    first.api.action("InstanceStart")
    first.expect("TICK 1")
    assert "before the VM starts" in first.api.refused("PUT", "/vm/config", config)

    first.api.patch("/entropy", {"rate_limiter": {"ops": BUCKET}})
    first.api.patch("/serial", {"rate_limiter": BUCKET})
    shown = first.api.get("/vm/config")
    assert shown["entropy"]["rate_limiter"]["ops"] == shown["serial"]["rate_limiter"] == BUCKET
    assert shown["machine-config"]["no_polling"]
    first.api.snapshot(tmp_path / "state", tmp_path / "memory")

    second = spawn()
    second.api.put("/boot-source", {"kernel_image_path": small_guest("probe")})
    load = {"snapshot_path": tmp_path / "state", "mem_file_path": tmp_path / "memory", "resume_vm": True}
    assert "snapshot" in second.api.refused("PUT", "/vm/config", {"snapshot": load})
    load["drive_overrides"] = [{"drive_id": "disk", "shared": True}]
    second.api.put("/vm/config", {"snapshot": load})
    second.expect("TICK")
    assert "UP" not in second.console and second.api.get("/vm/config")["drives"][0]["shared"]


def test_a_drives_newer_keys_are_kept_and_shown_only_when_given(vm, disk):
    topology = {"physical_block_exp": 1, "alignment_offset": 0, "min_io_size": 2, "opt_io_size": 128}
    for keys in {"blk_size": 4096, "topology": topology, "discard": False}, {"discard": True}, {}:
        vm.api.put("/drives/disk", drive(disk, **keys))
        [shown] = vm.api.get("/vm/config")["drives"]
        assert {key: shown[key] for key in ("blk_size", "topology", "discard") if key in shown} == keys
    assert "blk_size" in vm.api.refused("PUT", "/drives/disk", drive(disk, blk_size=1000))
    assert "topology.min_io_size" in vm.api.refused("PUT", "/drives/disk", drive(disk, topology={"min_io_size": 65536}))


def test_the_refusal_of_a_former_key_names_its_successor(vm):
    for route, body, cure in [
        ("/drives/disk", drive("disk", permissions="rw"), "use is_read_only"),
        ("/actions", {"action_type": "BlockDeviceRescan"}, "PATCH /drives"),
    ]:
        assert cure in vm.api.refused("PUT", route, body)
