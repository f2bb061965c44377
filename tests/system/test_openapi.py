"""api/openapi.yaml, held to the route table and to what the server does."""

import contextlib
import re
import select
import shutil
import socket
import subprocess
import sys
import threading

import pytest
from harness import REPOSITORY, TIMEOUT, VMM, Api, attempt
from harness.host import libraries

DESCRIPTION = REPOSITORY / "api/openapi.yaml"
PHASES = {"ANY_TIME": "any", "BEFORE_START": "before", "AFTER_START": "after", "IN_SANDBOX": "sandbox"}


@pytest.fixture(scope="module")
def description():
    import yaml

    return yaml.safe_load(DESCRIPTION.read_text())


def operations(description):
    for path, methods in description["paths"].items():
        for method, operation in methods.items():
            if method != "parameters":
                yield method.upper(), path, operation


def test_the_description_and_the_route_table_agree(description):
    sources = "".join(path.read_text() for path in (REPOSITORY / "api").glob("*.c"))
    rows = re.findall(r'{ (\w+), "(/[^"]*)", \w+, (\w+),', sources)
    described = {(method, path, operation["x-phase"]) for method, path, operation in operations(description)}
    assert described == {(method, path, PHASES[phase]) for method, path, phase in rows}


def test_each_body_has_the_keys_described(description, spawn):
    """The server lists the keys that it knows when it meets one that it does not."""
    vm = spawn()
    checked = 0
    for method, path, operation in operations(description):
        if operation["x-phase"] != "before":
            continue
        name = operation["requestBody"]["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
        schema = description["components"]["schemas"][name]
        status, reply = vm.api.call(method, re.sub(r"{\w+}", "a", path), {"surplus": 1})
        strict = schema.get("additionalProperties") is False
        known = re.findall(r"the keys here are ([-\w, ]+)", reply["fault_message"] if strict else vm.stderr)[-1]
        unlisted = {"socket", "memory-hotplug", "vsock_id"}
        assert set(known.split(", ")) == set(schema["properties"]) - unlisted, (path, status)
        checked += 1
    assert checked > 10


def relay(listener: socket.socket, path) -> None:
    """Carries each TCP connection to the Unix socket, until the listener is shut down."""

    def carry(client: socket.socket) -> None:
        with client, socket.socket(socket.AF_UNIX) as server, contextlib.suppress(OSError):
            server.connect(str(path))
            while data := (source := select.select([client, server], [], [])[0][0]).recv(65536):
                (server if source is client else client).sendall(data)

    with contextlib.suppress(OSError):
        while True:
            threading.Thread(target=carry, args=[listener.accept()[0]], daemon=True).start()


def test_schemathesis_finds_nothing(network, tmp_path):
    """The requests name any path at all, so the server has a root of its own, with no devices."""
    root = tmp_path / "root"
    root.mkdir()
    shutil.copy(VMM, root / "vmm")
    for library in libraries(VMM):
        (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, root / library[1:])

    with contextlib.ExitStack() as stack:
        command = ["chroot", root, "/vmm", "--api-sock", "/api.sock", "--level", "Off"]
        vmm = stack.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL))
        stack.callback(vmm.kill)
        api = Api(root / "api.sock")
        api.get("/")
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        stack.callback(listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=relay, args=[listener, api.path], daemon=True).start()

        checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
        command = [sys.executable, "-m", "schemathesis.cli", "run", DESCRIPTION, "--checks", checks]
        command += ["--url", f"http://127.0.0.1:{listener.getsockname()[1]}", "--phases", "examples,coverage,fuzzing"]
        command += ["--max-examples", "10", "--generation-deterministic", "--suppress-health-check", "all"]
        done = attempt(*command, cwd=tmp_path, env={}, timeout=10 * TIMEOUT)
        assert done.returncode == 0, done.stdout + done.stderr
        assert int(re.search(r"(\d+) generated", done.stdout)[1]) > 500
        assert api.get("/")["state"] == "Not started"
