"""Forks of sandboxes: `vmm fork`, --from, and "from" on the API. Name this file to run its long test too."""

import os
import time

import pytest
from harness import VMM, make_tap, sh, wait_until
from harness.process import memory_layers
from harness.run import call, output, read_until, refusal, started
from manual import example
from sandboxes import SMALL, listed, plain_template

linux = pytest.mark.linux

# Answers each line on a FIFO with a count that only its memory holds. It keeps the FIFO open, since opening it
# again before the last writer has gone would end the loop.
COUNTER = """mkfifo in; exec 3<>in; n=0; echo up
while read line <&3; do n=$((n+1)); echo "$line $n"; [ $line != end ] || exit $n; done"""
# Rewrites a file and its checksum for ever, and reads both back from the disk.
CHURN = """while [ ! -e stop ]; do
    head -c 200000 /dev/urandom >data; md5sum data >sum; sync; echo 1 >/proc/sys/vm/drop_caches
    md5sum -cs sum || exit 1; echo >>rounds
done"""


@pytest.fixture
def template(sockets, tmp_path_factory) -> list[object]:
    return ["--template", plain_template(tmp_path_factory)]


def shell(name: str, script: str) -> str:
    return output("exec", name, "sh", "-c", script)


def await_log(name: str, expected: str) -> None:
    wait_until(lambda: output("logs", name) == expected, lambda: f"{expected!r} in place of {output('logs', name)!r}")


def layers(name: str) -> set[int]:
    return {link.stat().st_ino for link in memory_layers(listed()[name]["pid"])}


@linux
def test_a_fork_has_the_processes_and_files_and_an_identity_of_its_own(template, sockets, tmp_path):
    output("run", *template, "--detach", "--name", "a", "--env", "KEPT=yes", "--", "sh", "-c", COUNTER)
    await_log("a", "up\n")
    shell("a", "echo x >in; echo old >file")
    await_log("a", "up\nx 1\n")
    talker = "echo on; read line; mkfifo wake; echo >ended; read line <wake; seq 50000; echo $line >woken"
    with started("exec", "a", "sh", "-c", talker) as command:
        read_until(command.stdout.fileno(), b"on\n")
        assert output("fork", "a", "b", "c") == "b\nc\n"
        assert shell("a", "echo new >file; ls ended 2>&1; echo y >in").startswith("ls: ended")
    assert layers("a") == layers("b") == layers("c") != set()

    script = "echo $(hostname) $KEPT $(cat file); head -c 16 /dev/urandom | md5sum; date +%s; echo z >in"
    began = time.time()
    b, c = (shell(name, script).splitlines() for name in "bc")
    assert (b[0], c[0]) == ("b yes old", "c yes old")
    assert b[1] != c[1] and began - 2 < int(b[2]) < time.time() + 2
    wake = "until [ -e ended ]; do sleep .1; done; echo hello >wake; until [ -s woken ]; do sleep .1; done; cat woken"
    assert shell("b", wake) == "hello\n"
    await_log("a", "up\nx 1\ny 2\n")
    await_log("b", "z 2\n")

    output("stop", "--grace", 0, "a", "c")
    output("fork", "b", "d")
    assert layers("b") & layers("d")
    shell("d", "echo end >in")
    assert call("wait", "d").returncode == 3 and listed()["b"]["state"] == "running"
    output("fork", "d", "e")
    assert call("wait", "e").returncode == 3

    output("template", "--from", "b", tmp_path / "saved")
    output("stop", "--grace", 0, "b", "d", "e")
    assert os.listdir(sockets) == []
    script = "cat woken; echo end >in"  # which waits for a reader
    assert output("run", "--template", tmp_path / "saved", "sh", "-c", script) == "hello\n"


@linux
def test_forks_under_load_with_a_volume_and_shares(template, tmp_path):
    for name in "read", "write", "other":
        (tmp_path / name).mkdir()
        (tmp_path / name / "which").write_text(name + "\n")
    volume = tmp_path / "volume.img"
    mounts = ["--disk", f"{volume}:/data:size=32M", "-v", f"{tmp_path}/read:/read:ro", "-v", f"{tmp_path}/write:/write"]
    output("run", *template, "--detach", "--name", "a", "--workdir", "/data", *mounts, "--", "sh", "-c", CHURN)
    other = ["-v", f"{tmp_path}/other:/write"]
    assert 'its share at "/write"' in refusal("fork", "a", "b")
    assert "has a volume" in refusal("template", "--from", "a", *other, tmp_path / "saved")
    assert "another path" in refusal("fork", *other, "--disk", f"{tmp_path}/new.img:/data:size=16M", "a", "b")
    assert set(listed("--all")) == {"a"} and not (tmp_path / "saved").exists()

    (tmp_path / "read").rename(tmp_path / "moved")
    output("fork", *other, "a", "b")
    output("fork", *other, "b", "c")
    finish = "rm -f rounds; until [ -e rounds ]; do sleep .1; done; hostname >>owner; touch stop; cat /[rw]*/which"
    for name, which in ("b", "other"), ("c", "other"), ("a", "write"):
        assert shell(name, finish) == f"read\n{which}\n"
        assert output("wait", name) == "0\n"
        output("stop", name)
    sh("/sbin/e2fsck", "-fn", volume)
    assert sh("/sbin/debugfs", "-R", "cat owner", volume) == "a\n"


@linux
def test_forks_keep_writers_off_a_volume_that_they_read(template, tmp_path):
    writer = ["run", *template, "--disk", f"{tmp_path}/volume.img:/data:size=16M", "true"]
    output(*writer)
    output("run", *template, "--detach", "--name", "a", "--disk", f"{tmp_path}/volume.img:/data:ro")
    output("fork", "a", "b")
    output("fork", "b", "c")
    output("stop", "a", "b")
    assert "is in use" in refusal(*writer)
    output("stop", "c")
    output(*writer)


@linux
def test_the_api_forks_sandboxes_and_named_vms(template, spawn):
    def run(vm, script: str) -> str:
        return vm.api.must("POST", "/sandbox/exec", {"argv": ["sh", "-c", script]})["stdout"]

    output("run", *template, "--detach", "--name", "a")
    shell("a", "echo a >line")
    first, second = spawn(), spawn()
    assert "no VM named b" in first.api.refused("PUT", "/sandbox", {"from": "b"})
    assert "its parent's root" in first.api.refused("PUT", "/sandbox", {"from": "a", "cpus": 2})
    first.api.put("/sandbox", {"from": "a", "name": "first"})
    run(first, "hostname >>line")
    assert "not a fork of a plain VM" in second.api.refused("PUT", "/snapshot/load", {"from": first.api.path})
    second.api.put("/sandbox", {"from": first.api.path, "name": "second"})
    first.close()
    run(second, "hostname >>line")
    assert output("run", "--from", second.api.path, "cat", "line") == "a\nfirst\nsecond\n"


@linux
@pytest.mark.long
def test_a_fork_gets_an_interface_that_its_parent_lacks(sockets, network):
    output("run", *SMALL, "--no-cache", "--detach", "--name", "a")
    assert shell("a", "ls /sys/class/net") == "lo\n"
    output("fork", "--net", f"tap:{make_tap()}", "--ip", "192.0.2.2/24", "a", "b")
    assert "1 packets received" in shell("b", "ping -c 1 192.0.2.1")
    assert "needs one of its own" in refusal("fork", "b", "c")


@linux
def test_the_manuals_example(sockets, tmp_path):
    path = {"PATH": f"{VMM.parent}:{os.defpath}"}
    printed = sh("sh", "-ec", example("fork"), cwd=tmp_path, env=os.environ | path, input="")
    assert printed.startswith("parent\nleft\nright\none\nvmm-") and (tmp_path / "saved/template.state").exists()
    assert os.listdir(sockets) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fork a", "needs the name of a VM and a new name"),
        ("fork a b", "no VM named a is running"),
        ("fork a b b", "given twice"),
        ("fork a b/c", "is not a name"),
        ("fork -p 80 a b c", "fork one at a time"),
        ("fork --cpus 2 a b", "--cpus"),
        ("run --from a --memory 1G", "--memory cannot go with --from"),
        ("template --from a --template b c", "--template cannot go with --from"),
        ("run --from ./missing", "cannot connect"),
    ],
)
def test_refusals(sockets, tmp_path, arguments, message):
    assert message in refusal(*arguments.split(), cwd=tmp_path)
    assert os.listdir(sockets) == os.listdir(tmp_path) == []
