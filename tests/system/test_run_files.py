"""Copies, users and variables in a real guest: the cases in which a plain copy goes wrong."""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import pytest
from harness import VMM, mounted, sh
from harness.run import call, output, private_names, refusal
from sandboxes import files_below, plain_template

pytestmark = pytest.mark.linux


@pytest.fixture(scope="module")
def template(tmp_path_factory) -> Path:
    return plain_template(tmp_path_factory)


@pytest.fixture(scope="module")
def vm(template) -> Iterator[None]:
    with private_names():
        output("run", "--template", template, "--detach", "--name", "vm")
        yield


@pytest.fixture
def there(vm, tmp_path, monkeypatch) -> list[object]:
    """The start of a `vmm exec`. The test has an empty current directory on each side."""
    monkeypatch.chdir(tmp_path)
    return ["exec", "vm", "--workdir", f"/{tmp_path.name}"]


def make_files(*names: str) -> None:
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)


def test_a_full_tmpdir_fails_whatever_is_made_from_the_disk(template, tmp_path):
    fill = ["sh", "-c", "dd if=/dev/zero of=file bs=1M count=6 2>/dev/null; sync; true"]
    with mounted(tmp_path / "full", "-t", "tmpfs", "-o", "size=3m", "small") as full:
        for verb, rest in ("run", ["--copy-out", "file"]), ("template", ["next", "--"]):
            message = refusal(verb, "--template", template, *rest, *fill, cwd=tmp_path, env={"TMPDIR": full})
            assert message == f'vmm: cannot keep the guest\'s disk in "{full}": No space left on device\n'
            assert files_below(tmp_path) == ["full"]


def test_holes_stay_holes(there):
    with open("sparse", "wb") as sparse:
        for offset in 1 << 20, 5 << 30:
            os.pwrite(sparse.fileno(), b"data", offset)
        sparse.truncate(6 << 30)
    assert int(output(*there, "--copy-in", "sparse", "--copy-out", "sparse:back", "stat", "-c", "%b", "sparse")) < 64
    with open("back", "rb") as back:
        assert [os.pread(back.fileno(), 5, offset) for offset in (1 << 20, 5 << 30)] == 2 * [b"data\0"]
    assert os.stat("back").st_size == 6 << 30 and os.stat("back").st_blocks < 64


def test_templates_and_images_are_left_out_with_a_notice(there, template):
    make_files("source/etc/motd", "lone/template.state")
    output("image", "build", "source", "root.img")
    os.mkdir("warm")
    for path in template.iterdir():
        os.link(path, Path("warm", path.name))
    copies = ["--copy-in", ".", "--copy-out", ".", "--mirror", "--exclude", "source"]
    before = files_below(Path())
    done = call(*there, *copies, "find", ".", "-type", "f")
    assert (done.returncode, done.stdout) == (0, b"./lone/template.state\n")
    named = sorted(line.split('"')[1] for line in done.stderr.decode().splitlines() if "leaving out" in line)
    assert named == ["./root.img", "./warm/template.memory", "./warm/template.pages", "./warm/template.state"]
    assert files_below(Path()) == before
    assert output(*there, "--copy-in", "root.img", "ls", "root.img") == "root.img\n"


def test_a_mirror_removes_the_journal_that_would_undo_a_commit(there):
    def value(folder: str) -> int:
        with closing(sqlite3.connect(f"{folder}/app.db")) as database:
            return database.execute("select max(n) from t").fetchone()[0]

    os.mkdir("new")
    with closing(sqlite3.connect("new/app.db", isolation_level=None)) as database:
        database.executescript("pragma synchronous=off; create table t(n); insert into t values (1)")
        database.executescript("begin; update t set n = 2")
        shutil.copytree("new", "merged")
        shutil.copytree("new", "mirrored")
        database.execute("commit")
    output(*there, "--copy-in", "new:db", "--copy-out", "db:merged", "true")
    output(*there, "--mirror", "--copy-out", "db:mirrored", "true")
    assert (value("merged"), value("mirrored")) == (1, 2)


def test_a_mirror_going_in_deletes_all_but_what_is_excluded(there):
    make_files("src/kept", "src/deleted", "src/was_folder/inner", "src/docs/build/page", "src/lib/build/code")
    output(*there, "--copy-in", "src", "touch", "beside", "src/lib/made.o")
    os.unlink("src/deleted")
    shutil.rmtree("src/was_folder")
    make_files("src/was_folder", "src/.git/config", "src/docs/build/new", "src/lib/build/new")
    excluded = ["--exclude", "*.o", "--exclude", ".git/", "--exclude", "docs/build"]
    assert sorted(output(*there, "--mirror", *excluded, "--copy-in", "src", "find", "-type", "f").split()) == [
        "./beside",
        "./src/docs/build/page",
        "./src/kept",
        "./src/lib/build/code",
        "./src/lib/build/new",
        "./src/lib/made.o",
        "./src/was_folder",
    ]


def test_a_directory_that_became_a_file_does_not_keep_the_rest_in(there):
    make_files("out/changed/precious")
    message = refusal(*there, "--copy-out", "out", "sh", "-c", "mkdir out; cd out; touch a b c changed x y z")
    assert message == 'vmm: --copy-out: cannot write "out/changed": Is a directory\n'
    assert files_below(Path("out")) == ["a", "b", "c", "changed", "changed/precious", "x", "y", "z"]


def test_a_read_only_directory_is_copied_again_without_privilege(there):
    script = "mkdir -p out/cache; echo $0 >out/cache/file; chmod 555 out/cache out"
    powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", shutil.copy(VMM, Path.cwd())]
    for word in "first", "second":
        sh(*powerless, *there, "--copy-out", "out", "sh", "-c", script, word, input="")
    assert Path("out/cache/file").read_text() == "second\n"
    assert sh("stat", "-c", "%a", "out", "out/cache") == "555\n555\n"


def test_a_numbered_user_owns_what_is_made_for_them(there):
    make_files("src/lib/file")
    script = "stat -c %u . src src/lib src/lib/file; touch src/new ~/.cache; echo $HOME"
    assert output(*there, "-u", 1000, "--copy-in", "src/lib", "sh", "-ec", script) == 4 * "1000\n" + "/home/1000\n"


@pytest.mark.parametrize("text", ["\ufeffA=1\r\nB=café\r\n", "A=1\rB=café\r", "# note\n\n  A=1\nB=café"])
def test_an_env_file_is_read_however_its_lines_end(there, text):
    Path("env").write_bytes(text.encode())
    assert output(*there, "--env-file", "env", "sh", "-c", 'echo "$A,$B,"') == "1,café,\n"


def test_a_timeout_ends_children_in_other_sessions_and_no_others(there):
    spared = output(*there, "sh", "-c", "setsid sleep 1000 & echo $!")
    done = call(*there, "--timeout", 8, "sh", "-c", "setsid sh -c 'echo started; exec sleep 1000' & sleep 1000")
    assert (done.returncode, done.stdout) == (124, b"started\n")
    assert output(*there, "pidof", "sleep") == spared
