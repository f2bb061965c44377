"""How an image's layers become one tree. VMM_IMAGE_SEEDS=N compares N random stacks with umoci's result."""

import os
import random
import tarfile
from pathlib import Path

import pytest
from harness import sh
from images import Member, contents, description, docker_save, hard_link, member, oci, tar, workshop, write_files

OPAQUE = ".wh..wh..opq"


@pytest.fixture
def work():
    with workshop() as folder:
        yield folder


STACKS = {
    "whiteouts": (
        {"a": b"1", "d/x": b"2", "kept": b"3"},
        {".wh.a": b"", ".wh.d": b"", ".wh.absent": b""},
        {"kept": b"3"},
    ),
    "other-kinds": (
        {"d/x": b"", "f": b"", "l": Path("d")},
        {"d": b"1", "f/x": b"2", "l": None},
        {"d": b"1", "f/x": b"2", "l": None},
    ),
    "nested-opaque": (
        {"a/old": b"", "a/b/old": b""},
        {"a": None, f"a/{OPAQUE}": b"", "a/b": None, f"a/b/{OPAQUE}": b""},
        {"a/b": None},
    ),
    "opaque-last": ({"a/b/old": b""}, {"a/b/new": b"", f"a/{OPAQUE}": b""}, {"a/b/new": b""}),
    "opaque-root": ({"old": b""}, {"new": b"", OPAQUE: b""}, {"new": b""}),
    "whiteout-spares-its-layer": ({"d/old": b""}, {"d/new": b"", ".wh.d": b""}, {"d/new": b""}),
    "whiteout-in-new-directory": ({}, {"a/b/.wh.x": b""}, {"a/b": None}),
    "odd-paths": (
        {},
        {"/a": b"", "./b//c/./d": b"", "../../e": b"", "x/../f": b""},
        dict.fromkeys(["a", "b/c/d", "e", "f"], b""),
    ),
    "through-own-link": (
        {},
        {"lib": Path("/../usr/lib"), "lib/x": b""},
        {"lib": Path("/../usr/lib"), "usr/lib/x": b""},
    ),
    "through-lower-link": (
        {"bin": Path("usr/bin"), "usr/bin/sh": b"", "usr/bin/ls": b""},
        {"bin/new": b"", "bin/.wh.ls": b""},
        {"bin": Path("usr/bin"), "usr/bin/sh": b"", "usr/bin/new": b""},
    ),
    "over-dangling-link": ({"a": Path("nowhere")}, {"a/x": b""}, {"a/x": b""}),
    "etc-is-a-link": (
        {"etc": Path("real"), "real/x": b""},
        {},
        {"etc": Path("real"), "real/x": b"", "real/vmm/env": b""},
    ),
}


@pytest.mark.parametrize("case", STACKS)
def test_a_layer_changes_the_one_below(work, case):
    lower, upper, expected = STACKS[case]
    assert contents(work.flatten(lower, upper)) == expected


def test_a_layer_never_touches_the_host(work):
    work.shell("mkdir outside && touch outside/victim")
    lower = dict.fromkeys(["e", "etc", "escape"], work / "outside")
    upper = {"e\n/.wh.victim": b"", f"e\n/{OPAQUE}": b"", "escape/.wh.victim": b"", "escape/new": b""}
    upper |= {"own": work / "outside", "own/victim": b"changed", f"{work.folder}/outside/other": b""}
    assert contents(work.flatten(lower, upper))[f"{work.folder}/outside/other"[1:]] == b""
    assert contents(work / "outside") == {"victim": b""}


def test_a_directory_that_a_layer_omits_keeps_its_metadata(work):
    lower = [member("tmp", None, mode=0o1777), member("home/app", None, {"user.a": b"1"}, uid=1000, mtime=7)]
    found = description(work.flatten(lower, {"tmp/seed": b"", "home/app/settings": b""}))
    assert [found[name][:2] for name in ("tmp", "home", "home/app")] == [
        ("drwxrwxrwt", 0),
        ("drwxr-xr-x", 0),
        ("drwxr-xr-x", 1000),
    ]
    assert (found["home/app"][3], found["home/app"][7]) == (7 * 10**9, {"user.a": b"1"})


def test_hard_links_cross_layers_and_outlive_their_first_name(work):
    lower = [member("a", b"old"), hard_link("b", "a"), member("gone", b"kept"), hard_link("left", "./gone")]
    tree = work.flatten(lower, [hard_link("c", "/b"), member("a", b"new"), member(".wh.gone")])
    assert contents(tree) == {"a": b"new", "b": b"old", "c": b"old", "left": b"kept"}
    assert [(tree / name).stat().st_nlink for name in ("a", "b", "left")] == [1, 2, 1]


def test_layers_from_aufs_and_overlayfs_are_understood(work):
    aufs = [member(".wh..wh.aufs"), member(".wh..wh.plnk", None), member(".wh..wh.plnk/1.2", b"data")]
    overlay = [member("gone", type=tarfile.CHRTYPE)]
    tree = work.flatten({"gone": b""}, [*aufs, hard_link("file", ".wh..wh.plnk/1.2")], overlay)
    assert sorted(os.listdir(tree)) == ["etc", "file"] and (tree / "file").read_bytes() == b"data"


@pytest.mark.parametrize("pack", [oci, docker_save])
def test_layers_may_be_empty_or_lack_their_end(work, pack):
    layers = [b"", tar({}), tar({"unpadded": b"abc"})[:515], tar({"unended": b"abc"})[:1024]]
    assert contents(work.tree(tar(pack(layers)))) == {"unpadded": b"abc", "unended": b"abc"}


class RandomStack:
    """Makes layers that every engine accepts. It follows only which paths exist, and which are directories."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.kinds = {".": "directory"}

    def paths(self, kind: str) -> list[str]:
        return [path for path, its in self.kinds.items() if its == kind]

    def forget_below(self, path: str) -> None:
        self.kinds = {name: kind for name, kind in self.kinds.items() if not name.startswith(f"{path}/")}

    def whiteout(self, path: str) -> Member:
        self.forget_below(path)
        if path == "." or (self.kinds[path] == "directory" and self.random.random() < 0.5):
            return member(f"{path}/{OPAQUE}")
        del self.kinds[path]
        return member("{}/.wh.{}".format(*path.rsplit("/", 1)))

    def entry(self, path: str, kind: str) -> Member:
        choose = self.random.choice
        fields = {"mode": self.random.randrange(0o10000), "uid": choose([0, 1000, 70000]), "gid": choose([0, 5])}
        fields["mtime"] = self.random.randrange(1, 2**31)
        attributes = {f"user.{name}": self.random.randbytes(choose([1, 5, 900])) for name in "ab" if choose([0, 0, 1])}
        if kind == "hard" and (targets := [name for name in self.paths("file") if name != path]):
            return hard_link(path, choose(targets))
        if kind == "link":
            return member(path, Path(choose(["a", "../b", "/a/c", "x" * 200])), **fields)
        if kind == "special":
            return member(path, type=choose([tarfile.FIFOTYPE, tarfile.BLKTYPE]), devmajor=7, devminor=300, **fields)
        data = None if kind == "directory" else self.random.randbytes(choose([0, 1, 4095, 4096, 4097, 300_000]))
        return member(path, data, attributes, **fields)

    def layer(self) -> bytes:
        doomed = sorted(self.random.sample(list(self.kinds), len(self.kinds) // 10))
        members = [self.whiteout(path) for path in doomed if path in self.kinds]
        # What a layer has named stays: engines differ on a directory that one layer both fills and replaces.
        taken = [info.name for info, _ in members]
        for _ in range(self.random.randrange(60)):
            path = (
                self.random.choice(self.paths("directory")) + "/" + self.random.choice(["a", "b", "c", "-", "é", "d\n"])
            )
            kind = self.random.choice(["directory"] * 3 + ["file"] * 3 + ["hard", "link", "special"])
            if any(f"{name}/".startswith(f"{path}/") for name in taken):
                continue
            if kind != "directory":
                self.forget_below(path)
            members.append(self.entry(path, kind))
            self.kinds[path] = "file" if kind == "hard" else kind
            taken.append(path)
        return tar(members)


@pytest.mark.parametrize("seed", range(int(os.environ.get("VMM_IMAGE_SEEDS", 20))))
def test_a_random_stack_gives_umocis_tree(work, seed):
    stack = RandomStack(seed)
    write_files(work / "layout", oci([stack.layer() for _ in range(6)]))
    sh("umoci", "raw", "unpack", "--image", "layout:latest", "theirs", cwd=work.folder)
    ours = {name: details for name, details in description(work.tree("layout")).items() if not name.startswith("etc")}
    assert ours == description(work / "theirs")
