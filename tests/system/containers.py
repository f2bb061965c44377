"""Bundles, and vmm-runtime as an engine calls it."""

import contextlib
import ctypes
import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from harness import TIMEOUT, VMM, wait_until
from harness.host import write_script

BUSYBOX = Path("/bin/busybox")
CGROUPS = Path("/sys/fs/cgroup")
CRI = "io.kubernetes.cri."
APPLETS = """cat chown df grep head hostname httpd id ip kill ls mkdir mknod mount nslookup ping ps readlink
    sh sleep stty tail touch true tty wc wget"""
PR_SET_CHILD_SUBREAPER = 36
NAMESPACES = ["pid", "network", "ipc", "uts", "mount"]
CAPABILITIES = ["CAP_CHOWN", "CAP_KILL", "CAP_MKNOD", "CAP_NET_RAW"]


def mount(target: str, kind: str, *options: str, source: object = None) -> dict:
    return {"destination": target, "type": kind, "source": str(source or kind), "options": list(options)}


def bind(source: object, target: str, *options: str) -> dict:
    return mount(target, "bind", "rbind", *options, source=source)


def process(script: str, **more) -> dict:
    sets = dict.fromkeys(["bounding", "effective", "permitted"], CAPABILITIES)
    usual = {"args": ["sh", "-c", script], "env": ["PATH=/bin"], "cwd": "/", "user": {"uid": 0, "gid": 0}}
    return usual | {"capabilities": sets} | more


def namespaces(**paths: object) -> list[dict]:
    return [{"type": kind} | ({"path": str(paths[kind])} if kind in paths else {}) for kind in NAMESPACES]


def config(script: str = "true", mounts: list | None = None, linux: dict | None = None, **more) -> dict:
    usual = [
        mount("/proc", "proc"),
        mount("/dev", "tmpfs", "nosuid", "mode=755"),
        mount("/dev/pts", "devpts", "newinstance", "ptmxmode=0666", "mode=0620", "gid=5"),
        mount("/sys", "sysfs", "ro"),
        mount("/sys/fs/cgroup", "cgroup", "ro"),
    ]
    return {
        "ociVersion": "1.2.0",
        "root": {"path": "rootfs"},
        "process": process(script),
        "mounts": usual + (mounts or []),
        "linux": {"namespaces": namespaces()} | (linux or {}),
    } | more


def make_root(root: Path) -> Path:
    (root / "bin").mkdir(parents=True)
    (root / "etc").mkdir()
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\nuser:x:1000:1000::/home/user:/bin/sh\n")
    shutil.copy(BUSYBOX, root / "bin")
    for applet in APPLETS.split():
        os.symlink("busybox", f"{root}/bin/{applet}")
    return root


def install_runtime(folder: Path, **settings) -> Path:
    """A program for an engine to call, with small VMs unless the settings say otherwise."""
    (folder / "bin").mkdir(exist_ok=True)
    (folder / "bin/vmm-runtime").symlink_to(VMM)
    usual = {"memory_mib": 128, "scratch_dir": str(folder), "cache_dir": os.environ.get("VMM_CACHE_DIR")}
    (folder / "runtime.json").write_text(json.dumps(usual | settings))
    script = f'exec {folder}/bin/vmm-runtime --config {folder}/runtime.json "$@"'
    return write_script(folder / "vmm-runtime", script)


class Container:
    """One that was made with `create`. Its stdout and stderr are in one file."""

    def __init__(self, runtime: "Runtime", name: str) -> None:
        self.runtime, self.name, self.bundle = runtime, name, runtime.folder / name
        self.pid = int((self.bundle / "pid").read_text())

    def __call__(self, command: str, *more: object, options: tuple = (), **keywords) -> str:
        return self.runtime(command, *options, self.name, *more, **keywords)

    def status(self) -> str:
        return json.loads(self("state"))["status"]

    def sh(self, script: str) -> str:
        return self("exec", "sh", "-c", script).strip()

    def output(self) -> str:
        return (self.bundle / "output").read_text()

    def expect(self, text: str) -> None:
        wait_until(lambda: text in self.output(), lambda: f"{text!r} in {self.output()!r}")

    def wait(self) -> int:
        """As an engine reports it."""
        status = os.waitstatus_to_exitcode(
            wait_until(lambda: (ended := os.waitpid(self.pid, os.WNOHANG))[0] and ended, "its end")[1]
        )
        return 128 - status if status < 0 else status


class Runtime:
    def __init__(self, folder: Path, **settings) -> None:
        self.folder, self.root = folder, folder / "state"
        self.argv = [str(install_runtime(folder, **settings)), "--root", str(self.root)]

    def call(self, *arguments: object, **options) -> subprocess.CompletedProcess:
        usual = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "input": "", "text": True, "timeout": TIMEOUT}
        return subprocess.run([*self.argv, *map(str, arguments)], **usual | options)

    def __call__(self, *arguments: object, **options) -> str:
        done = self.call(*arguments, **options)
        assert (done.returncode, done.stderr) == (0, ""), done
        return done.stdout

    def refusal(self, *arguments: object, **options) -> str:
        done = self.call(*arguments, **options)
        assert done.returncode and done.stderr.startswith("vmm: "), done
        return done.stderr

    def bundle(self, name: str, configuration: dict) -> Path:
        bundle = self.folder / name
        if not (bundle / "rootfs").exists():
            make_root(bundle / "rootfs")
        (bundle / "config.json").write_text(json.dumps(configuration))
        return bundle

    def run(self, name: str, configuration: dict, **options) -> subprocess.CompletedProcess:
        return self.call("run", "--bundle", self.bundle(name, configuration), name, **options)

    def create(self, name: str, configuration: dict, *options: object) -> Container:
        bundle = self.bundle(name, configuration)
        with open(bundle / "output", "w") as output:
            arguments = ["create", "--bundle", bundle, "--pid-file", bundle / "pid", *options, name]
            done = self.call(*arguments, stdout=output, stderr=output)
        assert done.returncode == 0, (bundle / "output").read_text()
        return Container(self, name)

    def start(self, name: str, configuration: dict) -> Container:
        container = self.create(name, configuration)
        container("start")
        return container


@contextlib.contextmanager
def runtime_in(folder: Path, **settings) -> Iterator[Runtime]:
    """Makes this process the reaper of containers, as an engine's shim is, and deletes those that are left."""
    libc, runtime = ctypes.CDLL(None), Runtime(folder, **settings)
    assert libc.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    try:
        yield runtime
    finally:
        libc.prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
        for name in runtime("list", "--quiet").split():
            runtime("delete", "--force", name)


def fields(text: str) -> dict[str, str]:
    """Of lines in the form "key: value"."""
    return {key: " ".join(value.split()) for key, _, value in (line.partition(":") for line in text.splitlines())}


def cgroups_of(name: str) -> list[Path]:
    return [*CGROUPS.glob(f"vmm-{name}"), *CGROUPS.glob(f"*/vmm-{name}")]
