"""Real software on shares and volumes. The guest's root is this machine's own, so it runs our git, make and sqlite3."""

import signal
from pathlib import Path

import pytest
from harness import sh
from harness.run import output, read_until, started

pytestmark = pytest.mark.linux

GIT = ["git", "-c", "user.name=a", "-c", "user.email=a@a.invalid"]


@pytest.fixture(scope="module")
def template(tmp_path_factory) -> Path:
    folder = tmp_path_factory.mktemp("software") / "template"
    output("template", "--root", "/", "--memory", "192M", folder, "sqlite3", ":memory:", "select 1")
    return folder


def test_git_and_a_build_on_a_shared_checkout(template, tmp_path):
    (tmp_path / "hello.s").write_text(".globl _start\n_start: mov $60, %eax; xor %edi, %edi; syscall\n")
    (tmp_path / "Makefile").write_text("hello: hello.o\n\tld -o $@ $<\n")
    (tmp_path / ".gitignore").write_text("hello\n*.o\n")
    (tmp_path / "link").symlink_to("hello.s")
    for command in ["init", "-q"], ["add", "."], ["commit", "-qm", "host"]:
        sh(*GIT, *command, cwd=tmp_path)
    git = " ".join(GIT)
    script = f"""
        unset HOME  # an ordinary user's emulated host cannot look into /root
        git status --short; make -s; ./hello; make -q; chmod +x Makefile; git mv link other
        {git} commit -qam guest; git repack -adq
    """
    assert output("run", "--template", template, "-v", f"{tmp_path}:/work", "sh", "-ec", script) == ""
    assert sh("git", "log", "--format=%s", cwd=tmp_path).split() == ["guest", "host"]
    assert sh("sh", "-ec", "git fsck --strict; git status --short; make -q; ./hello", cwd=tmp_path) == ""


def test_two_writers_use_sqlite_in_wal_mode_on_a_share(template, tmp_path):
    inserts = "".join(f"insert into t values ({number}, randomblob(3000));\n" for number in range(20))
    (tmp_path / "inserts").write_text(".timeout 600000\n" + inserts)
    script = """
        sqlite3 db 'pragma journal_mode = wal; create table t (number, data)'
        sqlite3 -bail db <inserts & sqlite3 -bail db <inserts; wait $!
    """
    assert output("run", "--template", template, "-v", f"{tmp_path}:/work", "sh", "-ec", script) == "wal\n"
    assert sh("sqlite3", tmp_path / "db", "pragma integrity_check; select count(*) from t").split() == ["ok", "40"]


def test_sqlite_on_a_volume_keeps_every_commit_through_kill_9(template, tmp_path):
    run = ["run", "--template", template, "--disk", f"{tmp_path}/data.img:/work"]
    start = "create table if not exists t (data); pragma integrity_check; select count(*) from t;\n"
    commit = "insert into t values (randomblob(9000)); select last_insert_rowid();\n"
    told = 0
    for mode, commits in ("delete", 7), ("wal", 12), ("wal", 0):
        with started(*run, "sqlite3", "-bail", "db") as process:
            process.stdin.write(f"{start}pragma journal_mode = {mode};\n".encode())
            health, kept, _ = read_until(process.stdout.fileno(), f"{mode}\n".encode()).split()
            assert health == b"ok" and int(kept) >= told
            process.stdin.write(commit.encode() * 500)
            said = read_until(process.stdout.fileno(), b"%d\n" % (int(kept) + commits)) if commits else kept
            process.kill()
            assert process.wait() == -signal.SIGKILL
            told = int((said + process.stdout.read()).split()[-1])
    assert told >= 19
