"""Container images for the tests: making their archives, converting them without root, and reading the result."""

import contextlib
import gzip
import io
import json
import os
import shutil
import stat
import subprocess
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from hashlib import sha256
from pathlib import Path

from harness import TIMEOUT, VMM, mounted, sh
from harness.host import NOBODY

AS_NOBODY = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
Member = tuple[tarfile.TarInfo, bytes]


def member(name: str, content: bytes | Path | None = b"", xattrs: dict | None = None, **fields) -> Member:
    """Bytes make a file, a path a symbolic link, and None a directory. The fields are TarInfo's."""
    info = tarfile.TarInfo(name)
    info.mode = 0o755
    if isinstance(content, bytes):
        info.size = len(content)
    else:
        info.type, info.linkname = (tarfile.SYMTYPE, str(content)) if content else (tarfile.DIRTYPE, "")
    for key, value in fields.items():
        setattr(info, key, value)
    for key, value in (xattrs or {}).items():
        info.pax_headers[f"SCHILY.xattr.{key}"] = value.decode(errors="surrogateescape")
    return info, content if isinstance(content, bytes) else b""


def hard_link(name: str, target: str) -> Member:
    return member(name, type=tarfile.LNKTYPE, linkname=target)


def tar(members: dict[str, bytes | Path | None] | Iterable[Member], **options) -> bytes:
    stream = io.BytesIO()
    if isinstance(members, dict):
        members = [member(*item) for item in members.items()]
    with tarfile.open(fileobj=stream, mode="w", **options) as archive:
        for info, data in members:
            archive.addfile(info, io.BytesIO(data))
    return stream.getvalue()


def digest(data: bytes) -> str:
    return f"sha256:{sha256(data).hexdigest()}"


def configuration(layers: list[bytes], settings: dict | None = None, **more) -> bytes:
    rootfs = {"type": "layers", "diff_ids": list(map(digest, layers))}
    return json.dumps(
        {"architecture": "amd64", "os": "linux", "config": settings or {}, "rootfs": rootfs} | more
    ).encode()


class Layout:
    """The files of an OCI layout."""

    def __init__(self) -> None:
        self.files = {"oci-layout": b'{"imageLayoutVersion": "1.0.0"}'}
        self.tagged: list[dict] = []

    def blob(self, kind: str, content: bytes | dict, **more) -> dict:
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.files[f"blobs/{digest(data).replace(':', '/')}"] = data
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest(data), "size": len(data), **more}

    def manifest(self, layers: list[bytes], config: bytes | None = None, pack=None, **more) -> dict:
        pack = pack or (lambda data: gzip.compress(data, 1, mtime=0))
        content = {
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": self.blob("config.v1+json", config or configuration(layers)),
            "layers": [self.blob("layer.v1.tar+gzip", pack(layer)) for layer in layers],
        }
        return self.blob("manifest.v1+json", content, **more)

    def index(self, *manifests: dict) -> dict:
        content = {"schemaVersion": 2, "mediaType": "application/vnd.oci.image.index.v1+json", "manifests": manifests}
        return self.blob("index.v1+json", content)

    def tag(self, descriptor: dict, name: str = "latest") -> dict[str, bytes]:
        self.tagged.append(descriptor | {"annotations": {"org.opencontainers.image.ref.name": name}})
        self.files["index.json"] = json.dumps({"schemaVersion": 2, "manifests": self.tagged}).encode()
        return self.files


def oci(layers: list[bytes], config: bytes | None = None, **options) -> dict[str, bytes]:
    layout = Layout()
    return layout.tag(layout.manifest(layers, config, **options))


def docker_save(layers: list[bytes], config: bytes | None = None) -> dict[str, bytes]:
    config = config or configuration(layers)
    files = {f"{number}/layer.tar": layer for number, layer in enumerate(layers)}
    name = f"{sha256(config).hexdigest()}.json"
    manifest = [{"Config": name, "RepoTags": ["saved:latest"], "Layers": list(files)}]
    return files | {name: config, "manifest.json": json.dumps(manifest).encode()}


def write_files(folder: Path, files: dict[str, bytes]) -> Path:
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def busybox_layer(*more: Member) -> bytes:
    """A root that commands can run in."""
    applets = sh("/bin/busybox", "--list").split()
    links = [member(f"bin/{name}", Path("busybox")) for name in applets if name != "busybox"]
    program = member("bin/busybox", Path("/bin/busybox").read_bytes())
    return tar([program, *links, member("tmp", None, mode=0o1777), *more])


class Workshop:
    """A folder in which an ordinary user runs a copy of vmm, with no other program on the PATH."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self.folder, self.stack = folder, stack
        self.environment = {"HOME": str(folder), "PATH": "/nonexistent"}
        os.chown(folder, NOBODY, NOBODY)
        shutil.copy(VMM, folder / "vmm")

    def __truediv__(self, name: str) -> Path:
        return self.folder / name

    def options(self) -> dict:
        return {"cwd": self.folder, "env": self.environment, **AS_NOBODY}

    def shell(self, script: str) -> str:
        return sh("sh", "-ec", script, cwd=self.folder, **AS_NOBODY)

    def call(self, *arguments: object, **options) -> subprocess.CompletedProcess:
        command = ["./vmm", "image", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, timeout=TIMEOUT, **self.options() | options)

    def output(self, *arguments: object, **options) -> str:
        done = self.call(*arguments, **options)
        assert (done.returncode, done.stderr.decode()) == (0, ""), done.stderr
        return done.stdout.decode()

    def failure(self, *arguments: object, **options) -> str:
        done = self.call(*arguments, **options)
        assert done.returncode == 1 and done.stderr.startswith(b"vmm: ") and done.stderr.count(b"\n") == 1, done
        return done.stderr.decode(errors="replace")

    def source(self, source: str | bytes) -> str:
        if isinstance(source, str):
            return source
        (self / "source").write_bytes(source)
        return "source"

    def build(self, source: str | bytes, *flags: object, **options) -> Path:
        self.output("build", *flags, self.source(source), "root.img", **options)
        return self / "root.img"

    def refusal(self, source: str | bytes, *flags: object, **options) -> str:
        """A failed build leaves the old image, and nothing else."""
        source = self.source(source)
        (self / "root.img").write_text("old")
        before = set(os.listdir(self.folder))
        message = self.failure("build", *flags, source, "root.img", **options)
        assert ((self / "root.img").read_text(), set(os.listdir(self.folder))) == ("old", before)
        return message

    def mount(self, image: Path) -> Path:
        """The image as fsck.erofs passes it and as this machine's kernel reads it."""
        assert sh("sh", "-c", 'fsck.erofs --extract "$0" 2>&1', image) == ""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        return self.stack.enter_context(mounted(folder, "-t", "erofs", "-o", "loop,ro,nodev,nosuid", image))

    def tree(self, source: str | bytes, *flags: object, **options) -> Path:
        return self.mount(self.build(source, *flags, **options))

    def flatten(self, *layers: dict | list[Member]) -> Path:
        return self.tree(tar(oci(list(map(tar, layers)))))


@contextlib.contextmanager
def workshop() -> Iterator[Workshop]:
    with tempfile.TemporaryDirectory(prefix="vmm-") as folder, contextlib.ExitStack() as stack:
        yield Workshop(Path(folder), stack)


def paths(tree: Path) -> list[Path]:
    return [Path(folder, name) for folder, folders, files in os.walk(tree) for name in folders + files]


def contents(tree: Path) -> dict[str, bytes | Path | None]:
    """In the form that tar() takes, without what the builder adds and without directories that are not empty."""
    found = {}
    for path in paths(tree):
        name = str(path.relative_to(tree))
        if path.is_symlink():
            found[name] = path.readlink()
        elif path.is_file():
            found[name] = path.read_bytes()
        elif not os.listdir(path):
            found[name] = None
    found.pop("etc/vmm/env", None)
    return found


def xattrs(path: Path) -> dict[str, bytes]:
    return {name: os.getxattr(path, name, follow_symlinks=False) for name in os.listxattr(path, follow_symlinks=False)}


def description(tree: Path) -> dict[str, tuple]:
    """Everything about each file that an image keeps. A file with several names is described by the first."""
    found, first_names = {}, {}
    for path in sorted(paths(tree)):
        name, status = str(path.relative_to(tree)), path.lstat()
        data = path.read_bytes() if stat.S_ISREG(status.st_mode) else path.is_symlink() and path.readlink()
        links = None if stat.S_ISDIR(status.st_mode) else status.st_nlink
        found[name] = (stat.filemode(status.st_mode), status.st_uid, status.st_gid, status.st_mtime_ns, status.st_rdev)
        found[name] += (links, first_names.setdefault(status.st_ino, name), xattrs(path), data)
    return found
