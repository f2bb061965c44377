"""Templates that must survive a mishap, and those that release 1 made."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from harness import BUILD, GUEST, TIMEOUT, sh
from harness.run import call, output, private_names, read_until, refusal, started
from sandboxes import SMALL, files_below, listed, plain_template

pytestmark = pytest.mark.linux


def test_an_image_that_is_rebuilt_during_the_warm_up_makes_no_template(tmp_path):
    image = shutil.copy(GUEST / "rootfs.img", tmp_path)
    with started("template", *SMALL, "--root", image, tmp_path / "warm", "sh", "-c", "echo ready; read go") as maker:
        read_until(maker.stdout.fileno(), b"ready")
        os.replace(shutil.copy2(image, tmp_path / "rebuilt"), image)
        message = maker.communicate(b"\n", TIMEOUT)[1].decode()
    assert (maker.returncode, os.listdir(tmp_path)) == (125, ["rootfs.img"])
    assert message == f'vmm: "{image}" has changed since the guest started, so no template was made\n'


def test_a_kill_while_a_template_is_remade_leaves_a_whole_one(tmp_path, tmp_path_factory):
    remake = ["template", "--template", plain_template(tmp_path_factory), tmp_path, "--", "touch"]
    output(*remake, "old")
    seen = []
    for rename in 1, 2:
        killer = ["strace", "-o", "/dev/null", "-e", "trace=rename", "-e", f"inject=rename:signal=KILL:when={rename}"]
        assert call(*remake, "new", prefix=killer).returncode == -signal.SIGKILL
        seen.append(output("run", "--template", tmp_path, "ls"))
    assert seen[0] == "old\n" and seen[1] in ("old\n", "new\n")
    # As a kill leaves the first template in a folder, between its two renames.
    (tmp_path / "template.state").rename(tmp_path / ".template.state.vmm-new")
    assert output("run", "--template", tmp_path, "ls") == seen[1]


def test_a_template_has_a_working_set_and_runs_with_a_wrong_one(tmp_path, tmp_path_factory):
    template = plain_template(tmp_path_factory)
    used = int.from_bytes((template / "template.pages").read_bytes()[40:][: 96 * 256 // 8], "little").bit_count()
    assert 500 < used < 96 * 256 // 4
    for name in "template.state", "template.memory":
        (tmp_path / name).symlink_to(template / name)
    (tmp_path / "template.pages").write_bytes(b"\xff" * 8192)
    assert output("run", "--template", tmp_path, "echo", "well") == "well\n"


@pytest.fixture(scope="module")
def old_template(tmp_path_factory) -> Path:
    """Made by release 1, from an image of its own, with a user and a variable."""
    if (absent := BUILD / "release-1/absent").exists():
        pytest.skip(absent.read_text())
    folder = tmp_path_factory.mktemp("release-1")
    guest = ["--kernel", GUEST / "vmlinux", "--root", shutil.copy(GUEST / "rootfs.img", folder), *SMALL]
    warm_up = ["-e", "KEPT=yes", "-u", "nobody", folder / "template", "--", "sh", "-c", "echo warm >note"]
    sh(BUILD / "release-1/vmm", "template", *guest, *warm_up, input="")
    return folder / "template"


def test_a_template_of_release_1_runs_commands_and_copies(old_template, tmp_path):
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/left.o").touch()
    with open(tmp_path / "tree/sparse", "wb") as sparse:
        os.pwrite(sparse.fileno(), b"end", 100_000)
    script = "cat note -; echo $KEPT $USER tree/*; touch tree/made tree/made.o; exit 4"
    copies = ["--exclude", "*.o", "--copy-in", "tree", "--copy-out", "tree:back"]
    done = call("run", "--template", old_template, *copies, "sh", "-c", script, input=b"in\n", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (4, b"warm\nin\nyes nobody tree/sparse\n", b"")
    assert files_below(tmp_path / "back") == ["made", "sparse"]
    assert (tmp_path / "back/sparse").read_bytes() == bytes(100_000) + b"end"


def test_it_serves_detached_and_refuses_what_its_agent_lacks(old_template, tmp_path):
    with private_names():
        output("run", "--template", old_template, "-d", "--name", "old", "sleep", 1000)
        assert output("exec", "old", "pidof", "sleep").strip().isdigit()
        output("cp", "old:note", tmp_path)
        assert (tmp_path / "note").read_text() == "warm\n"
        assert call("exec", "--timeout", 1, "old", "sleep", 1000).returncode == 124
        for arguments in ["cp", "--mirror", tmp_path, "old:"], ["logs", "old"], ["wait", "old"]:
            assert "make the template again" in refusal(*arguments)
        assert "make the template again" in refusal("run", "--template", old_template, "-v", f"{tmp_path}:/a", "true")
        output("stop", "old")
        assert listed("-a") == {}


def test_a_template_is_built_on_it_and_both_notice_a_changed_image(old_template, tmp_path):
    output("template", "--template", old_template, tmp_path, "--", "sh", "-c", "echo again >>note")
    assert output("run", "--template", tmp_path, "cat", "note") == "warm\nagain\n"
    image = old_template.parent / "rootfs.img"
    before = image.stat().st_mtime_ns
    os.utime(image, ns=(0, before + 10**9))
    messages = [refusal("run", "--template", template, "true") for template in (old_template, tmp_path)]
    os.utime(image, ns=(0, before))
    assert all("has changed since" in message for message in messages)
