"""critest, Kubernetes's validation of a runtime, under runc and under vmm-runtime. See scripts/test-engines."""

import contextlib
import http.server
import json
import os
import re
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import pytest
from engines import DEBIAN, Containerd, containerd_in, engine_folder
from harness import BUILD, sh, wait_until
from harness.host import libraries
from images import Layout, Member, configuration, hard_link, member, tar

pytestmark = [pytest.mark.emulated, pytest.mark.long]

RESULTS = BUILD / "cri-results"
BATCH = 8  # cases between two savings of the results
HOST_NAMESPACES = ("HostPID", "HostIpc is true", "HostNetwork is true", "portforward in host network")
BEYOND_THIS_BED = (
    "AppArmor",  # the emulated host has no tools for it
    "with digest",  # no stand-in can have a real image's
    "StopPodSandbox should not return an error if not",  # containerd 1.6 does
    "StopContainer should not return an error if not",
)
# docs/containers.md gives the reasons.
KNOWN_FAILURES = ("mount with 'rshared'", "should support non-recursive readonly mounts")


def among(name: str, parts: tuple[str, ...]) -> bool:
    return any(part in name for part in parts)


def script(name: str, text: str) -> Member:
    return member(name, f"#!/bin/sh\n{text}\n".encode())


def stand_in_root() -> bytes:
    """Does what the cases ask of BusyBox, nginx, Apache and the image nonewprivs."""
    busybox = DEBIAN / "bin/busybox"  # the shell of the static one would not look at a masked /bin/ls
    shared = libraries(busybox, "/usr/bin/id", "/usr/bin/ipcs")
    folders = {folder for path in shared for folder in Path(path).parents[:-1]}
    return tar(
        [
            *(member(str(path).lstrip("/"), None) for path in [*sorted(folders), "bin", "etc", "var", "var/run"]),
            *(member(path.lstrip("/"), Path(path).read_bytes()) for path in shared),
            member("tmp", None, mode=0o1777),
            member("bin/busybox", busybox.read_bytes()),
            *(hard_link(f"bin/{name}", "bin/busybox") for name in sh(busybox, "--list").split() if name != "busybox"),
            member("bin/setuid-id", Path("/usr/bin/id").read_bytes(), mode=0o4755),
            member("bin/ipcs", Path("/usr/bin/ipcs").read_bytes()),
            member("etc/passwd", b"root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n"),
            member("etc/group", b"root:x:0:\nnogroup:x:65534:\n"),
            member("etc/index.html", b"served\n"),
            script("bin/pgrep", 'pidof "$@"'),
            script("bin/nginx", "echo $$ >/var/run/nginx.pid; echo httpd; httpd -f -p $PORT -h /etc"),
        ]
    )


def stand_in_images() -> dict[str, bytes]:
    """Each path of a registry that has critest's images by their names, with its content."""
    layout, root, paths = Layout(), stand_in_root(), {}
    server = {"Cmd": ["nginx", "master process"], "StopSignal": "SIGKILL"}
    images = {
        "busybox:1.29-2": {"Cmd": ["sh"]},
        "nginx:1.14-2 httpd:2.4.39-4": server | {"Env": ["PATH=/bin", "PORT=80"]},
        "hostnet-nginx-amd64:latest": server | {"Env": ["PATH=/bin", "PORT=12003"]},
        "nonewprivs:1.3": {"Cmd": ["sh", "-c", "echo Effective uid: $(setuid-id -u)"]},
        "test-image-user-uid:latest": {"User": "1002"},
        "test-image-user-username:latest": {"User": "www-data"},
        "test-image-user-uid-group:latest": {"User": "1003:users"},
        "test-image-user-username-group:latest": {"User": "www-data:users"},
        "test-image-tags:1 test-image-tags:2 test-image-tags:3": {},
    }
    for name in "1:latest", "2:latest", "3:latest", "latest:latest", "tag:test", "tag:all":
        images[f"test-image-{name}"] = {}
    for names, settings in images.items():
        layers = [root if "Cmd" in settings else tar({"name": names.encode()})]
        digest = layout.manifest(layers, configuration(layers, {"Env": ["PATH=/bin"]} | settings))["digest"]
        for name in names.split():
            paths[name.replace(":", "/manifests/")] = layout.files[f"blobs/{digest.replace(':', '/')}"]
    return paths | {name.removeprefix("blobs/").replace("/", ":"): data for name, data in layout.files.items()}


@contextlib.contextmanager
def registry(settings: Path) -> Iterator[None]:
    """Serves them on loopback, and has containerd ask there in place of the real registries."""
    paths = stand_in_images()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self) -> bytes:
            parts = self.path.partition("?")[0].split("/")
            data = paths.get(parts[-1]) or paths.get("/".join(parts[-3:]), b"")
            self.send_response(200 if data else 404)
            self.send_header("Content-Type", "application/vnd.oci.image.manifest.v1+json")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return data

        def do_GET(self) -> None:
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_: object) -> None:
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        for host in "registry.k8s.io", "gcr.io":
            (settings / host).mkdir(parents=True)
            (settings / host / "hosts.toml").write_text(f'server = "http://127.0.0.1:{server.server_port}"\n[host]\n')
        threading.Thread(target=server.serve_forever).start()
        try:
            yield
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def containerd(tmp_path_factory) -> Iterator[Containerd]:
    with (
        engine_folder(tmp_path_factory.mktemp("critest")) as folder,
        registry(folder / "registries"),
        containerd_in(folder) as daemon,
    ):
        wait_until(lambda: "Start streaming server" in (folder / "containerd.log").read_text(), "the CRI")
        yield daemon


def critest(containerd: Containerd, handler: str, *options: str) -> dict[str, dict]:
    """The report of each case that the options select."""
    report = containerd.folder / "report.json"
    command = [BUILD / "critest", f"--runtime-endpoint=unix://{containerd.socket}", f"--runtime-handler={handler}"]
    done = subprocess.run([*command, f"--ginkgo.json-report={report}", *options], capture_output=True, check=False)
    assert report.exists(), done
    cases = [case for case in json.loads(report.read_text())[0]["SpecReports"] if case["LeafNodeType"] == "It"]
    report.unlink()
    return {
        " ".join([*case["ContainerHierarchyTexts"], case["LeafNodeText"]]): case
        for case in cases
        if case["State"] != "skipped" or "Failure" in case
    }


def outcomes(containerd: Containerd, handler: str, names: list[str]) -> dict[str, str]:
    """Runs those cases that have not passed before. VMM_CRITEST_FOCUS is a pattern that selects among them."""
    RESULTS.mkdir(exist_ok=True)
    path = RESULTS / f"{handler}.json"
    states = json.loads(path.read_text()) if path.exists() else {}
    focus = os.environ.get("VMM_CRITEST_FOCUS", "")
    left = [name for name in names if states.get(name, "failed") == "failed" and re.search(focus, name)]
    left.sort(key=states.__contains__)
    for start in range(0, len(left), BATCH):
        patterns = [f"--ginkgo.focus={re.escape(name)}$".replace("\\ ", " ") for name in left[start : start + BATCH]]
        for name, case in critest(containerd, handler, *patterns).items():
            states[name] = case["State"] if case["State"] in ("passed", "skipped") else "failed"
            print(time.strftime("%T"), handler, states[name], f"{case['RunTime'] / 1e9:.0f} s", name, flush=True)
            if states[name] == "failed":
                print(case["Failure"]["Location"]["LineNumber"], case["Failure"]["Message"], flush=True)
        path.write_text(json.dumps(states, indent=1))
    return states


def test_runc(containerd: Containerd) -> None:
    states = outcomes(containerd, "runc", list(critest(containerd, "runc", "--ginkgo.dry-run")))
    assert [name for name, state in states.items() if state == "failed" and not among(name, BEYOND_THIS_BED)] == []


def test_vmm(containerd: Containerd) -> None:
    by_runc = [name for name, state in json.loads((RESULTS / "runc.json").read_text()).items() if state == "passed"]
    wanted = [name for name in by_runc if not among(name, HOST_NAMESPACES)]
    states = outcomes(containerd, "vmm", wanted)
    failed = [name for name in wanted if states.get(name) != "passed"]
    print(f"runc passes {len(by_runc)}, {len(wanted)} without host namespaces; vmm-runtime {len(wanted) - len(failed)}")
    assert [name for name in failed if not among(name, KNOWN_FAILURES)] == []
    assert len(failed) == len(KNOWN_FAILURES) <= len(wanted) / 10
