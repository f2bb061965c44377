"""Shares, volumes and a root directory in sandboxes."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import GUEST, VMM, mounted, sh
from harness.host import NOBODY, nobody_with_kvm
from harness.run import call, output, private_names, read_until, refusal, started
from harness.store import Store
from manual import example
from volumes import assert_clean, read

SMALL = ("--memory", "64M")


@pytest.fixture(scope="module")
def template(tmp_path_factory) -> Path:
    folder = tmp_path_factory.mktemp("mounts") / "template"
    output("template", *SMALL, folder)
    return folder


@pytest.fixture
def open_folder() -> Iterator[Path]:
    """An installation that is nobody's."""
    folder = Path(sh("mktemp", "-d").strip())
    (folder / "guest").mkdir()
    shutil.copy(VMM, folder)
    for name in "vmlinux", "rootfs.img":
        shutil.copy(GUEST / name, folder / "guest")
    (folder / "project").mkdir()
    sh("chown", "-R", NOBODY, folder)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.linux
def test_directories_files_and_volumes_are_mounted_inside_each_other(tmp_path):
    for name in "a:b", "kept":
        (tmp_path / name).mkdir()
    (tmp_path / "kept/file").write_text("kept\n")
    (tmp_path / "hosts").write_text("mine\n")
    mounts = ["--disk", "data.img:/work/data", "-v", "kept:/work//kept/:ro", "--volume", "a:b:/work"]
    script = """
        cat kept/file /etc/hosts; ls -A data; echo new >new; echo more >>/etc/hosts; echo unsynced >data/file
        mount -o remount,rw kept; touch kept/file 2>&1
        (trap 'echo ended >data/last; exit' TERM; touch /tmp/up; while :; do sleep 9 & wait; done) >/dev/null 2>&1 &
        until [ -e /tmp/up ]; do usleep 1000; done; exit 3
    """
    done = call("run", *SMALL, *mounts, "-v", "hosts:/etc/hosts", "sh", "-c", script, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (3, b"")
    assert done.stdout.decode().splitlines() == ["kept", "mine", "touch: kept/file: Read-only file system"]
    assert ((tmp_path / "a:b/new").read_text(), (tmp_path / "hosts").read_text()) == ("new\n", "mine\nmore\n")
    volume = tmp_path / "data.img"
    assert_clean(volume)
    assert (read(volume, "file"), read(volume, "last")) == ("unsynced\n", "ended\n")
    assert volume.stat().st_size == 16 << 30 and volume.stat().st_blocks * 512 < 4 << 20


@pytest.mark.linux
def test_without_root_the_sandboxs_user_owns_the_share_and_a_new_volume(open_folder):
    options = {
        "executable": open_folder / "vmm",
        "cwd": open_folder,
        "env": {"TMPDIR": open_folder},
        **nobody_with_kvm(),
    }
    script = """
        ! grep dirsync /proc/mounts && mkdir -p a/b && touch a/file /data/file && mv a/file a/b &&
        stat -c %u:%g . a/b/file /data
    """
    mounts = ["-v", "project:/work", "--disk", "data.img:/data:size=32M,nodirsync"]
    assert output("run", *SMALL, "-u", "1000:100", *mounts, "sh", "-c", script, **options).split() == ["1000:100"] * 3
    made = open_folder / "project/a/b/file"
    assert (made.stat().st_uid, os.listxattr(made), os.listxattr(open_folder / "project")) == (NOBODY, [], [])
    assert (open_folder / "data.img").stat().st_size == 32 << 20


@pytest.mark.linux
def test_a_share_crosses_mounts_that_the_host_makes_later(template, tmp_path):
    share, source = tmp_path / "share", tmp_path / "source"
    for folder in share, source:
        folder.mkdir()
    (source / "file").write_text("bound\n")
    os.chown(source / "file", 7, 8)
    script = """
        echo up; read go; cat ro/file single; stat -c %u:%g rw/file; stat -c %i one/file two/file | uniq | wc -l
        echo x >>rw/file; echo y 2>&1 >>ro/file; cat single | wc -l
    """
    with started("run", "--template", template, "-u", "7", "-v", f"{share}:/work", "sh", "-c", script) as run:
        read_until(run.stdout.fileno(), b"up\n")
        (share / "single").touch()
        with (
            mounted(share / "rw", "--bind", source),
            mounted(share / "ro", "--bind", "-o", "ro", source),
            mounted(share / "one", "-t", "tmpfs", "tmpfs") as one,
            mounted(share / "two", "-t", "tmpfs", "tmpfs") as two,
        ):
            for folder in one, two:
                (folder / "file").touch()
            assert (one / "file").stat().st_ino == (two / "file").stat().st_ino
            sh("mount", "--bind", source / "file", share / "single")
            try:
                said = run.communicate(b"\n")[0].decode().splitlines()
            finally:
                sh("umount", share / "single")
    assert said[:4] == ["bound", "bound", "7:8", "2"] and "Read-only file system" in said[4]
    assert ((source / "file").read_text(), share.stat().st_uid) == ("bound\nx\n", 0)


@pytest.mark.linux
def test_a_clone_has_only_the_shares_that_it_names(tmp_path):
    for name in "first", "second", "secret":
        (tmp_path / name).mkdir()
        (tmp_path / name / "name").write_text(name + "\n")
        (tmp_path / name / "log").touch()
    (tmp_path / "hosts").write_text("mine\n")
    daemon = "mkfifo /tmp/in /tmp/out; (read _ </tmp/in; cat name >&3; echo >/tmp/out) 3>log >/dev/null 2>&1 & cat name"
    shares = ["-v", "first:/work", "-v", "secret:/secret", "-v", "hosts:/etc/hosts"]
    assert (
        output("template", *SMALL, *shares, "t", "sh", "-c", daemon + " /secret/name", cwd=tmp_path)
        == "first\nsecret\n"
    )

    script = """
        cat name; echo >/tmp/in; read _ </tmp/out; ls /secret
        for tag in $(cat /sys/fs/virtiofs/*/tag); do mount -t virtiofs $tag /mnt && cat /mnt/name; umount /mnt; done
    """
    clone = ["run", "--template", "t", "-v", "hosts:/etc/hosts"]
    done = call(*clone, "-v", "second:/work", "sh", "-c", script, cwd=tmp_path)
    assert done.stdout == b"second\nsecond\n", done
    assert [(tmp_path / name).read_text() for name in ("first/log", "second/log", "hosts")] == [
        "",
        "second\n",
        "mine\n",
    ]
    assert output("run", "--template", "t", "ls", "/work", "/secret", cwd=tmp_path).split() == ["/secret:", "/work:"]
    assert 'has "log" open' in refusal(*clone, "-v", ".:/work", "true", cwd=tmp_path)


@pytest.mark.linux
def test_the_api_has_both_and_unmounts_at_sigterm(template, spawn, tmp_path):
    (tmp_path / "name").write_text("shared")
    share = {"host_path": str(tmp_path / "name"), "guest_path": "/name", "read_only": True}
    disk = {"host_path": str(tmp_path / "data.img"), "guest_path": "/work", "size_mib": 16}
    vm = spawn()
    assert "disks[0]" in vm.api.refused("PUT", "/sandbox", {"disks": [{"host_path": "a"}]})
    assert "not an ext4 image" in vm.api.refused("PUT", "/sandbox", {"disks": [share]})
    vm.api.put("/sandbox", {"template": template, "shares": [share], "disks": [disk]})
    assert vm.api.must("POST", "/sandbox/exec", {"argv": ["cp", "/name", "."]})["status"] == 0
    assert "cannot hold a volume" in vm.api.refused("PUT", "/sandbox/template", {"path": tmp_path / "t"})
    os.kill(vm.pid, signal.SIGTERM)
    vm.finish()
    assert_clean(tmp_path / "data.img")
    assert read(tmp_path / "data.img", "name") == "shared"


@pytest.mark.linux
def test_no_copy_harms_a_volume_or_a_share(template, tmp_path):
    project, data = tmp_path / "project", tmp_path / "data"
    (project / "data").mkdir(parents=True)
    data.mkdir()
    (data / "kept").touch()
    run = ["run", "--template", template, "--mirror", "--copy-out", "."]
    mounts = ["-v", f"{data}:/work/data", "--disk", "volume.img:/volume", "--copy-in", "."]
    done = call(*run, *mounts, "sh", "-c", "echo new >/volume/file", cwd=project)
    assert done.returncode == 0 and b"volume.img" in done.stderr and (data / "kept").exists()
    assert "is a volume" in refusal(*run, "touch", "volume.img", cwd=project)
    assert read(project / "volume.img", "file") == "new\n"
    (data / "link").symlink_to("/nowhere")
    assert "cannot make" in refusal(
        "run", "--template", template, "-v", f"{data}:/a", "-v", f"{project}:/a/link", "true"
    )
    assert (data / "link").is_symlink()


@pytest.mark.linux
def test_a_volume_is_no_destination_and_one_in_use_is_spared_whoever_made_it(template, tmp_path):
    run = ["run", "--template", template]
    new = ["--disk", "new.img:/data:size=16M", "--copy-out", "/data:new.img"]
    said = refusal(*run, *new, "true", cwd=tmp_path)
    assert said == 'vmm: --copy-out: "new.img" is a volume, which no copy replaces\n'
    sh("/sbin/mke2fs", "-q", "-t", "ext4", tmp_path / "foreign.img", "8M")
    with private_names():
        output(*run, "-d", "--name", "db", "--disk", "foreign.img:/data", cwd=tmp_path)
        output("exec", "--mirror", "--copy-out", ".", "db", "sh", "-c", "echo kept >/data/file", cwd=tmp_path)
        for name in "new.img", "foreign.img":
            assert "is a volume" in refusal("cp", "db:/data/file", name, cwd=tmp_path)
        output("stop", "db")
        assert read(tmp_path / "foreign.img", "file") == "kept\n"
    assert_clean(tmp_path / "new.img")
    # At rest it is a file like any other, such as a build's earlier result.
    output(*run, "--copy-out", "/etc/hostname:foreign.img", "true", cwd=tmp_path)
    assert (tmp_path / "foreign.img").stat().st_size < 100


@pytest.mark.linux
def test_a_write_that_the_host_loses_at_close_fails_in_the_guest(template, tmp_path):
    with Store(tmp_path / "remote", b"") as store:
        run = ["run", "--template", template, "-v", f"{store.path}:/file", "dd", "if=/etc/hostname", "of=/file"]
        assert call(*run).returncode == 0
        store.fail_always("close", errno.EDQUOT)
        done = call(*run)
    assert done.returncode == 1 and b"quota exceeded" in done.stderr


@pytest.mark.linux
def test_a_full_disk_under_a_volume_fails_the_run(template, tmp_path):
    with mounted(tmp_path / "small", "-t", "tmpfs", "-o", "size=1M", "tmpfs") as small:
        run = ["run", "--template", template, "--disk", f"{small}/data.img:/work"]
        said = refusal(*run, "sh", "-c", "head -c 2000000 /dev/zero >file")
    assert "data.img" in said and "No space left" in said


@pytest.mark.linux
def test_a_directory_is_a_root_that_is_never_written(tmp_path):
    root = tmp_path / "root"
    (root / "bin").mkdir(parents=True)
    shutil.copy("/bin/busybox", root / "bin/sh")
    (root / "file").write_text("host\n")
    output("template", *SMALL, "--root", root, tmp_path / "t", "sh", "-c", "echo guest >>/file")
    assert output("run", "--template", tmp_path / "t", "sh", "-c", "cat /file; rm /bin/sh") == "host\nguest\n"
    assert sorted(path.name for path in root.rglob("*")) == ["bin", "file", "sh"]
    assert (root / "file").read_text() == "host\n"


def test_a_bad_share_or_volume_is_refused_and_left_alone(tmp_path):
    (tmp_path / "notes").write_text("not an image")
    (tmp_path / "empty").touch()
    (tmp_path / "link").symlink_to("/etc")
    os.mkfifo(tmp_path / "fifo")
    for name, features in ("plain", "^has_journal"), ("short", "64bit"), ("held", "64bit"):
        subprocess.run(["mke2fs", "-q", "-t", "ext4", "-O", features, tmp_path / name, "8M"], check=True)
    os.truncate(tmp_path / "short", 1 << 20)
    before = {path: (path.lstat().st_size, path.lstat().st_mtime_ns) for path in tmp_path.iterdir()}
    with open(tmp_path / "held") as held:
        fcntl.flock(held, fcntl.LOCK_SH)
        for arguments, said in (
            ("-v .", "is not HOST:GUEST"),
            ("-v :/a", "is not HOST:GUEST"),
            ("-v .:work", "neither an absolute path nor an option"),
            ("-v .:work:ro", "not an absolute path"),
            ("-v .:/a:size=1G", "only a volume has a size"),
            ("-v .:/a/../b", 'has ".."'),
            ("-v .://.", "nothing can be mounted"),
            ("-v missing:/a --disk new:/b", '--share: cannot open "missing"'),
            ("-v fifo:/a", "neither a directory nor a regular file"),
            ("-v link:/a", "symbolic link"),
            ("--disk link/new:/a", "symbolic link"),
            ("-v .:/a --disk new:/a/", 'two things are to be mounted on "/a"'),
            (" ".join(f"-v .:/{n} --disk {n}:/d{n}" for n in range(8)), "at most 14"),
            ("--disk notes:/a", '--disk: "notes" is not an ext4 image'),
            ("--disk empty:/a", "not an ext4 image"),
            ("--disk .:/a", '"."'),
            ("--disk plain:/a", "has no journal"),
            ("--disk short:/a", "cut short"),
            ("--disk held:/a", "is in use"),
            ("--disk new:/a:ro", "No such file"),
            ("--disk new:/a:size=1M", "not between"),
            ("--disk missing/new:/a", 'cannot make "missing/new"'),
        ):
            assert said in refusal("run", *arguments.split(), "true", cwd=tmp_path), arguments
    assert "cannot hold a volume" in refusal("template", "--disk", "new:/a", "t", cwd=tmp_path)
    assert {path: (path.lstat().st_size, path.lstat().st_mtime_ns) for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--root", "missing"], '--root: cannot open "missing"'),
        (["--kernel", "missing"], '--kernel: cannot open "missing"'),
        (["--template", "missing"], '"missing" is not a template'),
        (["--disk", "missing:/b:ro"], "No such file"),
        (["--disk", "missing/new:/b"], 'cannot make "missing/new"'),
    ],
)
def test_a_run_that_is_refused_makes_no_volume(tmp_path, arguments, said):
    assert said in refusal("run", "--disk", "new:/a:size=16M", *arguments, "true", cwd=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("disk", "volume", "what"), [("1G", "16M", "the guest's disk"), ("16M", "1G", "a new volume")])
def test_a_disk_beyond_the_limit_on_a_files_size_is_refused(tmp_path, disk, volume, what):
    options = ["--disk-size", disk, "--disk", f"new:/a:size={volume}"]
    said = refusal("run", "--no-cache", *options, "true", cwd=tmp_path, prefix=["prlimit", f"--fsize={64 << 20}"])
    assert f"{what} needs a file of" in said and "ulimit -f" in said
    assert not list(tmp_path.iterdir())


@pytest.mark.linux
def test_the_manuals_examples(template, tmp_path):
    """From a template, which saves their boots."""
    for script in example("shares"), example("volumes"):
        assert sh("sh", "-ec", script.replace("vmm run", f"{VMM} run --template {template}"), cwd=tmp_path) == "hello\n"
