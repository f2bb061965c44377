"""What a volume keeps, however its sandbox ends."""

import fcntl
import os
import signal
from pathlib import Path

import pytest
from harness import TIMEOUT, mounted, private_network, sh, wait_until
from harness.process import open_files, status
from harness.run import call, output, private_names, read_until, refusal, started
from sandboxes import listed
from volumes import assert_clean, read

pytestmark = pytest.mark.linux

# It leaves behind a process that holds up the sandbox's stop, and then writes to the volume.
LINGERING = "trap 'touch /host/ending' TERM; touch /up; until [ -e /host/go ]; do sleep .1; done; echo last >file"
JOB = ["sh", "-c", f"({LINGERING}) >/dev/null 2>&1 & until [ -e /up ]; do sleep .1; done"]


@pytest.fixture(scope="module")
def template(tmp_path_factory) -> Path:
    folder = tmp_path_factory.mktemp("ends") / "template"
    output("template", "--memory", "64M", folder)
    return folder


@pytest.fixture
def host(tmp_path) -> Path:
    """The folder to share with JOB."""
    (tmp_path / "host").mkdir()
    return tmp_path / "host"


def heed_hang_ups() -> None:
    """The tests may run under nohup."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def deliver(pid: int, *signals: signal.Signals) -> None:
    for number in signals:
        os.kill(pid, number)
        wait_until(lambda: not int(status(pid)["ShdPnd"][0], 16), "the signal to be taken")


def test_a_volume_is_clean_after_every_orderly_end_and_keeps_what_was_synced_after_a_kill(template, tmp_path):
    volume = tmp_path / "data.img"
    run = ["run", "--template", template, "--disk", f"{volume}:/work:size=64M"]
    reader = ["run", "--template", template, "--disk", f"{volume}:/work:ro"]
    assert call(*run, "missing").returncode == 127
    assert_clean(volume)
    with started(*run, "sh", "-c", "echo signal >>log; echo up; sleep 99") as process:
        read_until(process.stdout.fileno(), b"up\n")
        assert "is in use" in refusal(*run, "true") and "is in use" in refusal(*reader, "true")
        process.terminate()
        assert process.wait() == 143
    assert_clean(volume)
    with private_names():
        output(*run, "-d", "--name", "db")
        # The mount is also elsewhere, and the kernel keeps a file on it open for writing.
        output(
            "exec", "db", "sh", "-c", "echo stop >>log; mount --bind . /mnt; head -c 9999 /dev/zero >a; losetup -f a"
        )
        output("stop", "db")
    assert_clean(volume)
    with started(*run, "sh", "-c", "echo kill >>log; sync log; echo up; sleep 99") as process:
        read_until(process.stdout.fileno(), b"up\n")
    assert "not unmounted cleanly" in refusal(*reader, "true")
    assert call(*run, "--timeout", 2, "sleep", 999).returncode == 124
    assert_clean(volume)
    assert output(*reader, "sh", "-c", "cat log; ! touch log 2>/dev/null").split() == ["signal", "stop", "kill"]


@pytest.mark.parametrize("where", ["/mnt", "/data/mnt"])
def test_a_filesystem_in_a_file_on_a_volume_is_written_too(template, tmp_path, where):
    (tmp_path / "tree/mnt").mkdir(parents=True)
    sh("/sbin/mke2fs", "-q", "-t", "ext4", tmp_path / "tree/inner.img", "4M")
    sh("/sbin/mke2fs", "-q", "-t", "ext4", "-d", tmp_path / "tree", tmp_path / "v.img", "16M")
    run = ["run", "--template", template, "--disk", f"{tmp_path}/v.img:/data", "sh", "-ec"]
    output(*run, f"mount -o loop /data/inner.img {where}; echo kept >{where}/file")
    assert_clean(tmp_path / "v.img")
    assert output(*run, "mount -o loop /data/inner.img /mnt; cat /mnt/file") == "kept\n"


def test_wait_returns_when_the_volume_of_a_job_is_written(template, tmp_path):
    job = ["sh", "-c", "until [ -e /go ]; do sleep .1; done; head -c 2000000 /dev/zero >file"]
    with private_names(), mounted(tmp_path / "small", "-t", "tmpfs", "-o", "size=1M", "tmpfs") as small:
        for name, folder, expected in ("roomy", tmp_path, 0), ("full", small, 125):
            output("run", "--template", template, "-d", "--rm", "--name", name, "--disk", f"{folder}/v.img:/work", *job)
            with started("wait", name) as waiter:
                wait_until(lambda: any(name in path for path in open_files(waiter.pid).values()), "vmm wait")  # noqa: B023
                call("exec", name, "touch", "/go")
                assert waiter.wait(TIMEOUT) == expected
            if not expected:
                with open(folder / "v.img") as volume:
                    fcntl.flock(volume, fcntl.LOCK_EX | fcntl.LOCK_NB)
                assert_clean(folder / "v.img")


def kill_passt(parent: int) -> None:
    children = Path(f"/proc/{parent}/task/{parent}/children").read_text().split()
    (helper,) = (child for child in children if "passt" in Path(f"/proc/{child}/comm").read_text())
    os.kill(int(helper), signal.SIGKILL)


def test_a_run_whose_passt_is_killed_fails_but_keeps_everything(template, tmp_path):
    volume = tmp_path / "data.img"
    run = ["run", "--template", template, "--net", "user", "--grace", TIMEOUT, "--disk", f"{volume}:/work:size=16M"]
    lines = "trap 'echo $0 >>log; exit 0' TERM; echo up; while :; do sleep 1000 & wait; done"
    with private_network(), private_names():
        with started(*run, "--copy-out", f"log:{tmp_path}/log", "sh", "-c", lines, "foreground") as process:
            read_until(process.stdout.fileno(), b"up\n")
            kill_passt(process.pid)
            assert process.wait(TIMEOUT) == 125 and process.stderr.read().count(b"passt has ended") == 1
        assert_clean(volume)
        assert (tmp_path / "log").read_text() == "foreground\n"
        output(*run, "-d", "--name", "db", "sh", "-c", lines, "detached")
        wait_until(lambda: output("logs", "db") == "up\n", "the trap")
        kill_passt(listed()["db"]["pid"])
        done = call("wait", "db")
        assert done.returncode == 125 and b"passt has ended" in done.stderr
    assert_clean(volume)
    assert read(volume, "log").split() == ["foreground", "detached"]


def test_the_api_unmounts_when_its_passt_is_killed(template, spawn, tmp_path):
    disk = {"host_path": str(tmp_path / "data.img"), "guest_path": "/work", "size_mib": 16}
    with private_network():
        vm = spawn(flags=["--allow-helpers"])
        vm.api.put("/sandbox", {"template": template, "net": "user", "disks": [disk]})
        assert vm.api.must("POST", "/sandbox/exec", {"argv": ["sh", "-c", "echo kept >file"]})["status"] == 0
        kill_passt(vm.pid)
        assert vm.wait() == 1 and "passt has ended" in vm.stderr
    assert_clean(tmp_path / "data.img")
    assert read(tmp_path / "data.img", "file") == "kept\n"


def test_the_api_unmounts_when_its_terminal_hangs_up_twice(template, spawn, host, tmp_path):
    disk = {"host_path": str(tmp_path / "v.img"), "guest_path": "/work", "size_mib": 16}
    vm = spawn()
    share = {"host_path": str(host), "guest_path": "/host"}
    vm.api.put("/sandbox", {"template": template, "disks": [disk], "shares": [share]})
    assert vm.api.must("POST", "/sandbox/exec", {"argv": JOB})["status"] == 0
    deliver(vm.pid, signal.SIGHUP, signal.SIGHUP)
    (host / "go").touch()
    vm.finish()
    assert_clean(tmp_path / "v.img")


@pytest.mark.parametrize("names", ["TERM HUP", "HUP HUP TERM", "TERM TERM"])
def test_only_a_second_signal_cuts_short_the_end_of_a_run_and_hang_ups_do_not_count(template, host, tmp_path, names):
    mounts = ["--disk", f"{tmp_path}/v.img:/work:size=16M", "-v", f"{host}:/host"]
    run = ["run", "--template", template, "--grace", 2 * TIMEOUT, *mounts, *JOB]
    with started(*run, preexec_fn=heed_hang_ups) as process:
        wait_until((host / "ending").exists, "the run's end to begin")
        deliver(process.pid, *(signal.Signals[f"SIG{name}"] for name in names.split()))
        if names == "TERM TERM":
            assert process.wait(TIMEOUT) == 143 and b"had not finished" in process.stderr.read()
        else:
            (host / "go").touch()
            assert process.wait(TIMEOUT) == 0
            assert read(tmp_path / "v.img", "file") == "last\n"


def test_the_first_signal_does_not_cut_short_a_job_that_is_ending(template, host, tmp_path):
    mounts = ["--disk", f"{tmp_path}/v.img:/work:size=16M", "-v", f"{host}:/host"]
    with private_names():
        run = ["run", "--template", template, "-d", "--rm", "--name", "job", "--grace", TIMEOUT, *mounts, *JOB]
        output(*run, preexec_fn=heed_hang_ups)
        wait_until((host / "ending").exists, "the job's end to begin")
        deliver(listed()["job"]["pid"], signal.SIGHUP, signal.SIGTERM)
        (host / "go").touch()
        wait_until(lambda: not listed(), "the VM's end")
        assert not listed("--all")
    assert read(tmp_path / "v.img", "file") == "last\n"
