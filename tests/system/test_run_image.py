"""vmm-image. The images are read back with fsck.erofs."""

import io
import json
import os
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

import pytest
from harness import REPOSITORY, TIMEOUT, sh

NOBODY = {"user": 65534, "group": 65534, "extra_groups": []}


@pytest.fixture
def work() -> Iterator[Path]:
    """A folder in which the script runs without root."""
    with tempfile.TemporaryDirectory(prefix="vmm-") as folder:
        os.chown(folder, NOBODY["user"], NOBODY["group"])
        shutil.copy(REPOSITORY / "scripts/vmm-image", folder)
        yield Path(folder)


def tar(members: dict[str, bytes | Path | None], compression: str = "") -> bytes:
    """Bytes make a file, a path a symbolic link, and None a directory."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode=f"w:{compression}") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.mode, member.uid = (0o4755, 1234) if "special" in name else (0o755, 0)
            if isinstance(content, bytes):
                member.size = len(content)
            else:
                member.type, member.linkname = (tarfile.SYMTYPE, str(content)) if content else (tarfile.DIRTYPE, "")
            archive.addfile(member, io.BytesIO(content) if member.isfile() else None)
    return stream.getvalue()


def oci(layers: list[bytes], config: bytes) -> dict[str, bytes]:
    members = {"oci-layout": b"{}"}

    def blob(content: bytes | dict, **more: object) -> dict:
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        members[f"blobs/sha256/{sha256(data).hexdigest()}"] = data
        return {"digest": f"sha256:{sha256(data).hexdigest()}", **more}

    manifest = blob({"config": blob(config), "layers": list(map(blob, layers))}, platform={"architecture": "amd64"})
    index = blob({"manifests": [blob({}, platform={"architecture": "arm64"}), manifest]})
    return members | {"index.json": json.dumps({"manifests": [index]}).encode()}


def docker_save(layers: list[bytes], config: bytes) -> dict[str, bytes]:
    members = {f"{number}/layer.tar": layer for number, layer in enumerate(layers)}
    manifest = [{"Config": "config.json", "Layers": list(members)}]
    return members | {"config.json": config, "manifest.json": json.dumps(manifest).encode()}


def convert(work: Path, source: str) -> Path:
    sh("./vmm-image", source, "root.img", cwd=work, **NOBODY)
    assert not list(work.glob(".vmm-image*"))
    sh("fsck.erofs", f"--extract={work}/tree", "--preserve", work / "root.img")
    return work / "tree"


def listing(tree: Path) -> set[str]:
    return {str(path.relative_to(tree)) for path in tree.rglob("*") if not path.is_dir()}


def test_a_directory_becomes_roots_and_is_not_inlined(work):
    sh("sh", "-c", "mkdir -p root/etc && echo small > root/etc/file", cwd=work, **NOBODY)
    file = convert(work, "root") / "etc/file"
    assert (file.read_text(), file.stat().st_uid) == ("small\n", 0)
    assert (work / "root.img").read_bytes().index(b"small\n") % 4096 == 0


def test_a_tarball_keeps_owners_and_modes(work):
    (work / "root.tgz").write_bytes(tar({"bin/special": b"x", "link": Path("/bin/special")}, "gz"))
    tree = convert(work, "root.tgz")
    assert (tree / "bin/special").stat().st_uid == 1234
    # Extracting clears the setuid bit, so look for the inode's mode itself.
    assert (0o104755).to_bytes(2, "little") in (work / "root.img").read_bytes()
    assert (tree / "link").readlink() == Path("/bin/special")


@pytest.mark.parametrize("pack", [oci, docker_save])
def test_layers_are_flattened_and_stay_inside(work, pack):
    sh("sh", "-c", "mkdir outside && touch outside/victim", cwd=work, **NOBODY)
    lower = {"gone": b"", "kept": b"old", "opaque/old": b"", "was-dir/x": b"", "special": b"", "etc": work / "outside"}
    lower |= {"escape": work / "outside", "bin": Path("usr/bin"), "usr/bin/sh": b""}
    upper = {".wh.gone": b"", "kept": b"new", "opaque/.wh..wh..opq": b"", "opaque/new": b"", "was-dir": b""}
    upper |= {"escape/.wh.victim": b"", "escape/new": b"", "usr/bin/special": b""}
    config = b'{"config": {"Env": ["PATH=/opt/bin"]}}'
    (work / "image.tar").write_bytes(tar(pack([tar(lower, "gz"), tar(upper)], config)))
    tree = convert(work, "image.tar")
    assert listing(tree) == set(
        ["kept", "opaque/new", "was-dir", "special", "escape/new", "etc/vmm/env", "usr/bin/sh", "usr/bin/special"]
    )
    assert [(tree / name).read_text() for name in ("kept", "etc/vmm/env")] == ["new", "PATH=/opt/bin\n"]
    assert [(tree / name).stat().st_uid for name in ("kept", "special", "bin/special")] == [0, 1234, 1234]
    assert os.listdir(work / "outside") == ["victim"]


@pytest.mark.parametrize("marker", [".wh.victim", ".wh..wh..opq"])
def test_a_folder_that_ends_in_a_newline_is_not_the_link_beside_it(work, marker):
    sh("sh", "-c", "mkdir outside && touch outside/victim", cwd=work, **NOBODY)
    lower = {"e": work / "outside", "e\n/victim": b""}
    (work / "image.tar").write_bytes(tar(docker_save([tar(lower), tar({f"e\n/{marker}": b""})], b"{}")))
    tree = convert(work, "image.tar")
    assert (os.listdir(work / "outside"), os.listdir(tree / "e\n")) == (["victim"], [])


def test_a_member_that_ends_in_a_newline_is_not_the_link_beside_it(work):
    (work / "outside.tar").write_bytes(tar({"private": b""}))
    members = docker_save([b""], b"{}") | {"0/layer.tar": Path("../e\n"), "e\n": tar({}), "e": work / "outside.tar"}
    (work / "image.tar").write_bytes(tar(members))
    subprocess.run(["./vmm-image", "image.tar", "root.img"], cwd=work, timeout=TIMEOUT, **NOBODY)
    assert not (work / "root.img").exists() or b"private" not in (work / "root.img").read_bytes()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"not an archive" * 100, "cannot unpack"),
        (tar({"manifest.json": b'[{"Config": "c", "Layers": ["../../source"]}]'}), "which its manifest names"),
        (tar(docker_save([tar({"a/.wh...": b""})], b"{}")), "invalid whiteout"),
    ],
    ids=["text", "layer-outside", "whiteout-of-parent"],
)
def test_a_bad_source_leaves_the_old_image(work, content, message):
    (work / "source").write_bytes(content)
    (work / "root.img").write_text("old")
    done = subprocess.run(
        ["./vmm-image", "source", "root.img"], cwd=work, capture_output=True, timeout=TIMEOUT, **NOBODY
    )
    assert done.returncode == 1 and message in done.stderr.decode()
    assert (work / "root.img").read_text() == "old" and not list(work.glob(".vmm-image*"))
