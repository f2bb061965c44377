"""vmm image build: its sources, what it keeps of them, and what it refuses."""

import bz2
import gzip
import json
import lzma
import os
import random
import re
import resource
import select
import signal
import socket
import struct
import subprocess
import tarfile
from pathlib import Path

import pytest
from harness import TIMEOUT, sh, wait_until
from images import (
    Layout,
    configuration,
    contents,
    description,
    digest,
    docker_save,
    hard_link,
    member,
    oci,
    tar,
    workshop,
    write_files,
    xattrs,
)

NET_RAW = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)
ACL = struct.pack("<I" + "HHi" * 5, 2, 1, 7, -1, 2, 5, 1000, 4, 5, -1, 16, 5, -1, 32, 5, -1)
NOISE = random.Random(1).randbytes(600_000)
FILES = {"bin/tool": NOISE, "empty": b"", "link": Path("/bin/tool")}
LAYER = tar(FILES)


def zstd(data: bytes) -> bytes:
    return subprocess.run(["zstd", "-q"], input=data, capture_output=True, check=True).stdout


def in_pieces(pack):
    return lambda data: pack(data[:1000]) + pack(data[1000:])


def flip(data: bytes, place: int) -> bytes:
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


@pytest.fixture
def work():
    with workshop() as folder:
        yield folder


def test_a_directory_is_kept_whole(work):
    root = write_files(work / "root", {"a/small": b"small\n", "noise": NOISE, "-before-dot": b"", "caf\udce9\n": b"x"})
    write_files(root, {f"many/{number:0{number % 200 + 1}}": b"" for number in range(700)})
    os.link(root / "noise", root / "a/again")
    (root / "long").symlink_to("x/" * 2040)
    os.mkfifo(root / "fifo")
    os.mknod(root / "device", 0o20600, os.makedev(300, 70000))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(root / "socket"))
    os.chown(root / "noise", 70000, 80000)
    os.chmod(root / "noise", 0o6755)
    os.setxattr(root / "noise", "security.capability", NET_RAW)
    os.setxattr(root / "a", "user.note", b"n" * 3900)
    image = work.build("root", user=0, group=0)
    assert description(work.mount(image)) == description(root)
    assert image.stat().st_size == 2 << 20 and image.read_bytes().index(b"small\n") % 4096 == 0


def test_what_the_user_owns_becomes_roots(work):
    work.shell("mkdir root && touch root/mine root/theirs")
    os.chown(work / "root/theirs", 1234, 5678)
    owners = {name: details[1:3] for name, details in description(work.tree("root")).items()}
    assert owners == {"mine": (0, 0), "theirs": (1234, 5678)}


def test_the_users_own_files_are_read_whatever_their_modes(work):
    user = {"user": 1234, "group": 1234}
    os.chmod(work.folder, 0o777)
    sh(
        "sh",
        "-c",
        "mkdir -p root/etc && echo x >root/etc/shadow && chmod 0 root/etc/shadow root/etc",
        **work.options() | user | {"env": None},
    )
    found = description(work.tree("root", **user))["etc/shadow"]
    assert (found[:3], found[-1]) == (("----------", 0, 0), b"x\n")
    (work / "root/foreign").write_text("")
    assert '"etc": cannot open it: Permission denied' in work.refusal("root", **user)


def test_an_image_inside_its_source_is_left_out(work):
    work.shell("mkdir root && echo old >root/root.img && touch root/file")
    work.output("build", "root", "root/root.img")
    assert contents(work.mount(work / "root/root.img")) == {"file": b""}


def test_a_tarball_keeps_owners_modes_times_and_attributes(work):
    kept = {"security.capability": NET_RAW, "user.a": b"\0\xff", "trusted.b": b"", "system.posix_acl_access": ACL}
    dropped = {"trusted.overlay.opaque": b"y", "security.selinux": b"label", "com.apple.provenance": b"1"}
    members = [
        member("./", None, mode=0o751),
        member("special", b"x", kept | dropped, mode=0o4755, uid=3_000_000_000, gid=5, mtime=2**33 + 0.5),
        member("shadow", b"secret", mode=0),
        member("closed", None, mode=0),
        member("closed/file"),
        member("null", type=tarfile.CHRTYPE, devmajor=1, devminor=3),
    ]
    tree = work.tree(tar(members))
    found = description(tree)
    assert found["special"][:4] == ("-rwsr-xr-x", 3_000_000_000, 5, 2**33 * 10**9 + 5 * 10**8)
    assert xattrs(tree / "special") == kept
    assert (found["shadow"][0], found["shadow"][-1], found["closed"][0]) == ("----------", b"secret", "d---------")
    assert (tree.stat().st_mode, found["null"][4], "closed/file" in found) == (0o40751, os.makedev(1, 3), True)


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_names_keep_their_bytes(work, form):
    names = ["caf\u00e9", "cafe\u0301", "latin\udce9", "\u212a", "new\nline", "deep/" * 60 + "n" * 255]
    files = {name: name.encode(errors="surrogateescape") for name in names}
    members = [member(*item) for item in files.items()]
    members += [member("link", Path("cafe\u0301")), hard_link("hard", "cafe\u0301")]
    expected = files | {"link": Path("cafe\u0301"), "hard": files["cafe\u0301"]}
    assert contents(work.tree(tar(members, format=form), env={"LC_ALL": "C.UTF-8"})) == expected


@pytest.mark.parametrize("form", ["gnu", "posix"])
def test_a_sparse_file_stays_sparse(work, form):
    work.shell("echo gone >gone && echo start >file && truncate -s 40M file && echo end >>file")
    work.shell(f"tar -cSf root.tar --format={form} gone file && : >gone && tar -rf root.tar gone")
    assert contents(work.tree("root.tar")) == {"gone": b"", "file": (work / "file").read_bytes()}
    assert (work / "root.img").stat().st_blocks * 512 < 2 << 20


@pytest.mark.parametrize(
    "pack", [gzip.compress, bz2.compress, lzma.compress, zstd], ids=["gzip", "bzip2", "xz", "zstd"]
)
def test_compression_does_not_change_the_image(work, pack):
    plain = work.build(LAYER).read_bytes()
    assert work.build(pack(LAYER)).read_bytes() == plain
    assert work.build(in_pieces(pack)(LAYER)).read_bytes() == plain
    assert re.search("it is cut short|cannot unpack it", work.refusal(pack(LAYER)[:-9]))
    assert re.search("is damaged|cannot unpack it", work.refusal(flip(pack(LAYER), 300_000)))


def test_every_form_of_one_image_gives_the_same_bytes(work):
    layers = [tar({"deleted": b"a secret" * 1000} | FILES), tar({".wh.deleted": b""})]
    saved = tar(docker_save(layers))
    expected = work.build(saved).read_bytes()
    assert contents(work.mount(work / "root.img")) == FILES and b"a secret" not in expected
    for files in docker_save(layers), oci(layers), oci(layers, pack=zstd), oci(layers, pack=bytes):
        assert work.build(tar(files)).read_bytes() == expected
        assert work.build(gzip.compress(tar(files))).read_bytes() == expected
        assert work.build("-", input=tar(files)).read_bytes() == expected
        assert work.build(write_files(work / digest(tar(files)), files).name).read_bytes() == expected


def test_a_directory_gives_the_same_bytes_in_any_order(work):
    images = set()
    for name, order in ("one", "abcdef"), ("two", "fdbeca"):
        write_files(work / name, {letter: letter.encode() for letter in order})
        sh("find", work / name, "-exec", "touch", "-d", "@5", "{}", "+")
        images.add(work.build(name).read_bytes())
    assert len(images) == 1


def test_the_other_name_takes_release_1s_arguments(work):
    (work / "vmm-image").symlink_to("vmm")
    (work / "host:root.tar").write_bytes(LAYER)
    sh("./vmm-image", "host:root.tar", "root.img", umask=0o077, **work.options())
    assert (work / "root.img").stat().st_mode & 0o777 == 0o644
    assert contents(work.mount(work / "root.img")) == FILES
    assert "SOURCE IMAGE" in sh("./vmm-image", "--help", **work.options())
    assert subprocess.run(["./vmm-image", "alone"], capture_output=True, **work.options()).returncode == 1


def test_an_archive_may_link_equal_layers_and_say_little(work):
    manifest = json.dumps([{"Config": "config", "Layers": ["a/layer.tar", "b/layer.tar"]}]).encode()
    files = {"manifest.json": manifest, "config": b"{}", "a/layer.tar": LAYER, "b/layer.tar": Path("../a/layer.tar")}
    assert contents(work.tree(tar(files))) == FILES


def test_the_environment_is_kept_for_the_agent(work):
    config = configuration([LAYER], {"Env": ["PATH=/opt/bin", "KEY=one\nEVIL=two"]})
    assert (work.tree(tar(oci([LAYER], config))) / "etc/vmm/env").read_bytes() == b"PATH=/opt/bin\nKEY=one\0EVIL=two\n"


def test_this_machines_image_is_chosen_from_an_index(work):
    layout = Layout()
    platforms = {"arm": "linux/arm64", "note": "unknown/unknown", "win": "windows/amd64", "old": "linux/386"}
    platforms |= {"new": "linux/amd64/v3", "ours": "linux/amd64"}
    manifests = [
        layout.manifest(
            [tar({name: b""})], platform=dict(zip(("os", "architecture", "variant"), text.split("/"), strict=False))
        )
        for name, text in platforms.items()
    ]
    layout.tag(layout.index(*manifests[:3]), "foreign")
    source = tar(layout.tag(layout.index(*manifests), "all"))
    assert "only for linux/arm64, unknown/unknown, windows/amd64" in work.refusal(source, "--tag", "foreign")
    assert contents(work.tree(source, "--tag", "all")) == {"ours": b""}


def test_one_of_several_images_is_chosen_by_its_tag(work):
    layout, saved, listed = Layout(), {}, []
    for name in "one", "two":
        layout.tag(layout.manifest([tar({name: b""})]), name)
        saved |= {f"{name}.tar": tar({name: b""}), "config": b"{}"}
        listed.append({"Config": "config", "RepoTags": [f"docker.io/library/{name}:latest"], "Layers": [f"{name}.tar"]})
    for source in tar(layout.files), tar(saved | {"manifest.json": json.dumps(listed).encode()}):
        message = work.refusal(source)
        assert "several images" in message and "one" in message and "two" in message
        assert 'no image with the tag "three"' in work.refusal(source, "--tag", "three")
        assert contents(work.tree(source, "--tag", "@1")) == {"two": b""}
    assert contents(work.tree(source, "--tag", "two")) == {"two": b""}
    assert contents(work.tree(tar(layout.files), "--tag", "two")) == {"two": b""}


def test_a_configurations_keys_count_in_any_letter_case(work):
    tree = work.tree(tar(oci([LAYER], configuration([LAYER], {"env": ["A=b"]}))))
    assert "A=b\n" in (tree / "etc/vmm/env").read_text()


def test_a_directory_has_the_owners_and_devices_of_fakeroot(work):
    work.shell("""mkdir root; touch root/file
        fakeroot sh -ec 'chown 999 root/file; mknod root/null c 1 3; ./vmm image build root root.img'""")
    tree = work.mount(work / "root.img")
    assert (tree / "file").stat().st_uid == 999 and (tree / "null").is_char_device()


def test_a_file_that_fakeroot_cannot_read_leaves_the_old_image(work):
    work.shell("mkdir root; echo secret >root/file; chmod 0 root/file; echo old >root.img")
    said = work.shell("! fakeroot ./vmm image build root root.img 2>&1")
    assert "could not read all" in said and (work / "root.img").read_text() == "old\n"


def test_a_signal_ends_a_build_whose_draft_has_a_name(work):
    """As on NFS, where no file can be made without one."""
    (work / "root.img").write_text("old")
    no_linking = ["strace", "-D", "-o", "/dev/null", "-e", "trace=linkat", "-e", "inject=linkat:error=ENOENT"]
    command = [*no_linking, work / "vmm", "image", "build", "-", work / "root.img"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as build:
        wait_until((work / ".root.img.vmm-new").exists, "the draft")
        build.terminate()
        assert build.wait(TIMEOUT) == -signal.SIGTERM
    assert (work / "root.img").read_text() == "old"


def test_a_failed_build_leaves_a_file_with_two_names_empty(work):
    work.shell("touch root.img; ln root.img other.img")
    work.failure("build", work.source(tar({"file": os.urandom(3 << 20)})[: 5 << 19]), "root.img")
    assert (work / "other.img").stat().st_size == 0


@pytest.mark.parametrize("files", [oci([LAYER]), oci([LAYER], pack=bytes), docker_save([LAYER])])
def test_damage_to_any_blob_is_found(work, files):
    for name in set(files) - {"oci-layout", "index.json", "manifest.json"}:
        assert "it is damaged" in work.refusal(tar(files | {name: flip(files[name], len(files[name]) // 2)}))
        assert "which its manifest names" in work.refusal(tar({key: files[key] for key in set(files) - {name}}))


def saved_as(*names: str) -> dict[str, bytes]:
    return {"manifest.json": json.dumps([{"Config": "config", "Layers": names}]).encode(), "config": b"{}"}


BAD = {
    "text": (b"not an archive" * 100, "cannot unpack it"),
    "empty": (b"", "it is empty"),
    "cut": (LAYER[:5000], "cannot unpack it"),
    "cut-image": (tar({"config": b"{}"} | saved_as("layer") | {"layer": LAYER})[:100_000], '"layer": cannot unpack it'),
    "arm64": (tar(docker_save([LAYER], configuration([LAYER], architecture="arm64"))), "only for linux/arm64"),
    "windows": (tar(oci([LAYER], configuration([LAYER], os="windows"))), "only for windows/amd64"),
    "other-layer": (tar(oci([LAYER], configuration([tar({})]))), "it is damaged"),
    "layer-count": (tar(oci([LAYER], configuration([]))), "has 1 layers, and its configuration 0"),
    "settings": (tar(oci([], configuration([], {"Env": [1]}))), "Env holds something that is not text"),
    "no-json": (tar({"manifest.json": b"[{"}), "manifest.json: it is not JSON"),
    "huge-json": (tar({"manifest.json": b" " * (4 << 20) + b"[]"}), "larger than 4 MiB"),
    "digest-path": (
        tar({"oci-layout": b"", "index.json": b'{"manifests": [{"digest": "sha256:../x"}]}'}),
        "in place of",
    ),
    "many-layers": (tar(saved_as(*["layer"] * 1025)), "more than 1024 layers"),
    "layer-outside": (tar(saved_as("../../source")), "which its manifest names"),
    "whiteout-of-parent": (tar(docker_save([tar({"a/.wh...": b""})])), "invalid whiteout"),
    "link-loop": (tar({"a": Path("a"), "a/file": b""}), '"a/file": its path leads through too many links'),
    "below-file": (tar({"a": b"", "a/file": b""}), "leads through a file"),
    "hard-link-to-host": (tar([hard_link("a", "/etc/passwd")]), "no file of the image"),
    "hard-link-to-directory": (tar([member("d", None), hard_link("d/a", "d")]), "no file of the image"),
    "file-as-root": (tar({".": b""}), "the root must be a directory"),
    "long-name": (tar({"n" * 256: b""}), "longer than 255 bytes"),
    "long-path": (tar({"n/" * 2048 + "n": b""}), "longer than 4095 bytes"),
    "owner": (tar([member("a", uid=2**32)]), "out of range"),
    "attributes": (tar([member("a", b"", {f"user.{n}": b"v" * 60000 for n in range(3)})]), "more than 128 KiB"),
    "huge-file": (member("a", size=2**50)[0].tobuf(), "more than 65536 MiB"),
    "escape-codes": (tar({"\x1b[2J\n": b"", "\x1b[2J\n/a": b""}), '"?[2J?/a"'),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_source_is_named_and_leaves_the_old_image(work, case):
    source, message = BAD[case]
    assert message in work.refusal(source)


def test_a_layout_reads_nothing_outside_its_directory(work):
    (work / "outside.tar").write_bytes(LAYER)
    folder = write_files(work / "layout", saved_as("layer"))
    (folder / "layer").symlink_to(work / "outside.tar")
    assert 'lacks "layer"' in work.refusal("layout")
    write_files(folder, saved_as("../outside.tar"))
    assert 'lacks "../outside.tar"' in work.refusal("layout")


def test_the_limits_hold_and_can_be_raised(work):
    zeros = gzip.compress(tar({"zeros": bytes(3 << 20)}))
    assert "more than 2 MiB; --max-size" in work.refusal(zeros, "--max-size", "2M")
    assert "more than 2 MiB; --max-size" in work.refusal(gzip.compress(LAYER + bytes(3 << 20)), "--max-size", "2M")
    tiny = tar({str(number): b"x" for number in range(600)})
    assert "more than 2 MiB; --max-size" in work.refusal(tiny, "--max-size", "2M")
    assert "more than 599 entries; --max-entries" in work.refusal(tiny, "--max-entries", 599)
    assert "more than 9 entries" in work.refusal(tar({"d/" * 20 + "file": b""}), "--max-entries", 9)
    links = tar({str(number): Path("x" * 4000) for number in range(600)})
    assert "take more than 1 MiB; --max-entries" in work.refusal(links, "--max-entries", 600)
    work.build(tiny, "--max-entries", 600, "--max-size", "3M")
    work.build(zeros, "--max-size", "4M")


def test_memory_does_not_grow_with_the_data(work):
    with open(work / "file", "wb") as file:
        file.truncate(100 << 20)
    work.shell("tar -c file | zstd -q >root.tar.zst")
    work.build("root.tar.zst", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (16 << 20, 16 << 20)))


def test_the_output_is_never_the_source_or_half_written(work):
    work.source(LAYER)
    assert "is the source" in work.failure("build", "source", "source")
    assert "is a directory" in work.failure("build", "source", ".")
    assert "No such file" in work.refusal("absent")
    small = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))}
    assert "cannot write the image: File too large" in work.refusal(LAYER, **small)


def test_the_converter_is_confined_and_ends_with_its_parent(work):
    with subprocess.Popen(
        ["./vmm", "image", "build", "-", "root.img"], stdin=subprocess.PIPE, **work.options()
    ) as build:
        children = Path(f"/proc/{build.pid}/task/{build.pid}/children")
        child = Path("/proc", wait_until(children.read_text, "the converter").strip())
        wait_until(lambda: "Seccomp:\t2" in (child / "status").read_text(), "its filter")
        # The source, the image and a pipe to the parent.
        assert len(os.listdir(child / "fd")) == 3
        ended = os.pidfd_open(int(child.name))
        build.kill()
        assert select.select([ended], [], [], TIMEOUT)[0]
        os.close(ended)
    assert os.listdir(work.folder) == ["vmm"]
