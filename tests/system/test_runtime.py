"""vmm-runtime with real guests, called as engines call it. test_runtime_network.py has the networks."""

import json
import os
import pty
import signal
import socket
import subprocess
import termios
from collections.abc import Iterator
from pathlib import Path

import pytest
from containers import CGROUPS, Container, Runtime, bind, cgroups_of, config, fields, mount, process, runtime_in
from harness import HOST_KERNEL, TIMEOUT, mounted, sh, wait_until
from harness.process import threads
from harness.run import read_until
from pods import IDLE, Network, member, pod_network, start_pod

pytestmark = pytest.mark.linux

MIB = 2**20
STATUS = "grep -E '^(Uid|Groups|Cap(Eff|Bnd|Amb)|NoNewPrivs|Seccomp|Umask):' /proc/self/status"
SECCOMP = {
    "defaultAction": "SCMP_ACT_ALLOW",
    "syscalls": [
        {"names": ["mkdir", "no_such_call"], "action": "SCMP_ACT_ERRNO", "errnoRet": 28},
        {"names": ["kill"], "action": "SCMP_ACT_ERRNO", "args": [{"index": 1, "value": 10, "op": "SCMP_CMP_EQ"}]},
    ],
}


@pytest.fixture(scope="module")
def runtime(tmp_path_factory) -> Iterator[Runtime]:
    with runtime_in(tmp_path_factory.mktemp("runtime")) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def network() -> Iterator[Network]:
    with pod_network() as network:
        yield network


@pytest.fixture(scope="module")
def pod(runtime: Runtime, network: Network) -> Container:
    """A boot costs more than all else, so most tests put their containers in this VM."""
    return start_pod(runtime, "pod", network)


def test_a_life_with_hooks(runtime: Runtime, tmp_path: Path) -> None:
    points = ["prestart", "createRuntime", "poststart", "poststop"]
    hook = {"path": "/bin/sh", "args": ["sh", "-c", f'{{ cat; echo " $AT"; }} >>{tmp_path}/hooks']}
    hooks = {point: [hook | {"env": [f"AT={point}"]}] for point in points}
    (tmp_path / "hosts").write_text("")
    mounts = [bind(tmp_path / "hosts", "/etc/hosts")]
    container = runtime.create("life", config(f"cat /etc/hosts; {IDLE}", mounts, hooks=hooks, annotations={"a": "b"}))
    state = json.loads(container("state"))
    assert (state["status"], state["pid"], state["annotations"]) == ("created", container.pid, {"a": "b"})
    assert container.sh("echo early") == "early" and container.output() == ""
    assert "container with id exists" in runtime.refusal("create", "-b", container.bundle, "life")

    (tmp_path / "hosts").write_text("written late\n")
    container("start")
    container.expect("ready")
    assert container.output() == "written late\nready\n" and container.status() == "running"
    assert "is running" in runtime.refusal("start", "life") and "--force" in runtime.refusal("delete", "life")
    assert container.pid in json.loads(container("ps", options=("--format", "json"))) and cgroups_of("life")

    container("kill")
    assert container.wait() == 7 and container.output().endswith("term\n") and container.status() == "stopped"
    assert "container not running" in runtime.refusal("kill", "life", "KILL")
    container("delete")
    assert "life" not in runtime("list", "-q").split() and not cgroups_of("life")
    seen = [line.rpartition(" ") for line in (tmp_path / "hooks").read_text().splitlines()]
    statuses = ["creating", "creating", "running", "stopped"]
    assert [(json.loads(state)["status"], point) for state, _, point in seen] == list(
        zip(statuses, points, strict=True)
    )
    assert json.loads(seen[0][0])["pid"] == container.pid


def test_the_process_gets_what_it_asks_for(runtime: Runtime, pod: Container) -> None:
    script = f"""{STATUS}; echo pid: $$; echo env: $HOME $A; echo cwd: $PWD; echo files: $(ulimit -Sn) $(ulimit -Hn)
        echo core: $(ulimit -c); echo score: $(cat /proc/self/oom_score_adj); echo input: $(cat)
        echo mkdir: $(mkdir /x 2>&1); echo usr1: $(kill -USR1 1 2>&1); echo usr2: $(kill -USR2 1 2>&1)
        echo cgroup: $(cd /sys/fs/cgroup; cat memory.max pids.max cpu.max /proc/self/cgroup)
        echo to stderr >&2; exit 3"""
    sets = dict.fromkeys(["bounding", "effective", "permitted", "inheritable", "ambient"], ["CAP_NET_BIND_SERVICE"])
    sets["bounding"] = ["CAP_NET_BIND_SERVICE", "CAP_KILL"]
    limits = [
        {"type": "RLIMIT_NOFILE", "soft": 100, "hard": 200},
        {"type": "RLIMIT_CORE", "soft": 2**64 - 1, "hard": 2**64 - 1},
    ]
    user = {"uid": 1000, "gid": 5, "additionalGids": [6, 7], "umask": 0o27}
    wanted = process(
        script, user=user, env=["PATH=/bin", "A=b"], cwd="/new/dir", capabilities=sets, rlimits=limits, oomScoreAdj=9
    )
    resources = {"memory": {"limit": 32 * MIB}, "pids": {"limit": 20}, "cpu": {"quota": 90000, "period": 100000}}
    done = runtime.run(
        "asks", member(pod, process=wanted, linux={"seccomp": SECCOMP, "resources": resources}), input="fed"
    )
    assert (done.returncode, done.stderr) == (3, "to stderr\n")
    assert fields(done.stdout) == {
        "Umask": "0027",
        "Uid": "1000 1000 1000 1000",
        "Groups": "6 7",
        "CapEff": "0000000000000400",
        "CapBnd": "0000000000000420",
        "CapAmb": "0000000000000400",
        "NoNewPrivs": "0",
        "Seccomp": "2",
        "pid": "1",
        "env": "/home/user b",
        "cwd": "/new/dir",
        "files": "100 200",
        "core": "unlimited",
        "score": "9",
        "input": "fed",
        "mkdir": "mkdir: can't create directory '/x': No space left on device",
        "usr1": "sh: can't kill pid 1: Operation not permitted",
        "usr2": "",
        "cgroup": f"{32 * MIB} 20 90000 100000 0::/",
    }


def test_its_files(runtime: Runtime, pod: Container, tmp_path: Path) -> None:
    for name in "rw", "ro":
        (tmp_path / name).mkdir()
    (tmp_path / "file").write_text("single\n")
    root = runtime.bundle("files", {}) / "rootfs"
    (root / "etc/link").symlink_to("../run/made/later")
    (root / "escape").symlink_to(tmp_path)
    mounts = [
        bind(tmp_path / "rw", "/escape/rw"),
        bind(tmp_path / "ro", "/ro", "ro"),
        mount("/etc", "tmpfs", "tmpcopyup"),
    ]
    mounts += [bind(tmp_path / "file", "/etc/link"), mount("/tmp", "tmpfs", "size=1m", "noexec")]
    script = """echo new >/escape/rw/new; chown 5:6 /escape/rw/new; echo kept >/kept; echo lost >/etc/lost
        echo link: $(cat /etc/link); echo copied: $(grep -c user /etc/passwd)
        echo tmp: $(grep -o ' /tmp .*' /proc/mounts)
        echo ro: $(touch /ro/x 2>&1); echo masked: $(cat /proc/version; ls /sys/kernel)
        echo sysctl: $(cat /proc/sys/kernel/shmmni; { echo 1 >/proc/sys/kernel/shmmni; } 2>&1)
        mknod /dev/disk b 254 0; echo disk: $(head -c1 /dev/disk 2>&1); echo zero: $(head -c3 /dev/zero | wc -c)"""
    linux = {"maskedPaths": ["/proc/version", "/sys/kernel", "/none"], "readonlyPaths": ["/proc/sys", "/none"]}
    linux["sysctl"] = {"kernel.shmmni": "77"}
    done = runtime.run("files", member(pod, script, mounts=mounts, linux=linux))
    assert (done.returncode, done.stderr) == (0, "")
    assert fields(done.stdout) == {
        "link": "single",
        "copied": "1",
        "tmp": "/tmp tmpfs rw,noexec,relatime,size=1024k 0 0",
        "ro": "touch: /ro/x: Read-only file system",
        "masked": "",
        "sysctl": "77 sh: can't create /proc/sys/kernel/shmmni: Read-only file system",
        "disk": "head: /dev/disk: Operation not permitted",
        "zero": "3",
    }
    made = tmp_path / "rw/new"
    assert (made.read_text(), made.stat().st_uid, made.stat().st_gid) == ("new\n", 5, 6)
    assert (root / "kept").read_text() == "kept\n" and not (root / "etc/lost").exists()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "ro", "rw"]


def test_the_host_keeps_a_read_only_tree_so(runtime: Runtime, pod: Container, tmp_path: Path) -> None:
    script = """cat /etc/passwd; touch /a
        mount -o remount,rw,bind /ro && mount -o remount,rw,bind / && touch /b /ro/c /ro/below/d"""
    admin = dict.fromkeys(["bounding", "effective", "permitted"], ["CAP_SYS_ADMIN", "CAP_DAC_OVERRIDE"])
    wanted = {"process": process(script, capabilities=admin), "root": {"path": "rootfs", "readonly": True}}
    mounts = [bind(tmp_path, "/ro", "ro"), bind("/dev/null", "/etc/passwd")]
    with mounted(tmp_path / "below", "-t", "tmpfs", "tmpfs"):
        done = runtime.run("sealed", member(pod, mounts=mounts, **wanted))
    refused = ["/a", "/ro/c", *(["/ro/below/d"] if HOST_KERNEL >= (5, 12) else [])]
    assert done.stderr.splitlines() == [f"touch: {path}: Read-only file system" for path in refused]
    assert done.stdout == "" and sorted(os.listdir(runtime.folder / "sealed/rootfs")) == ["bin", "etc"]


@pytest.mark.parametrize(
    ("program", "status", "words"),
    [
        ("nope", 127, "executable file not found"),
        ("/nope", 127, "no such file"),
        ("/etc/passwd", 126, "permission denied"),
    ],
)
def test_a_program_that_cannot_start(runtime: Runtime, pod: Container, program: str, status: int, words: str) -> None:
    trees = os.listdir(runtime.root / "pod/share")
    done = runtime.run("unstarted", member(pod, process=process("", args=[program])))
    assert done.returncode == status and words in done.stderr
    assert os.listdir(runtime.root / "pod/share") == trees and not cgroups_of("unstarted")


def test_a_slow_hook_does_not_hide_why_a_program_cannot_start(runtime: Runtime, pod: Container) -> None:
    script = "pid=$(grep -oP '\"pid\":\\K\\d+'); sleep 3; readlink /proc/$pid/ns/net"
    hooks = {"prestart": [{"path": "/bin/sh", "args": ["sh", "-c", script]}]}
    done = runtime.run("hooked", member(pod, process=process("", args=["nope"]), hooks=hooks))
    assert done.returncode == 127 and "executable file not found" in done.stderr


def test_a_pod(runtime: Runtime, pod: Container, tmp_path: Path) -> None:
    with mounted(tmp_path / "shm", "-t", "tmpfs", "-o", "size=2m", "shm") as shm:
        (volume := tmp_path / "volume").mkdir()
        os.mkfifo(volume / "fifo")
        first = runtime.start("first", member(pod, mounts=[bind(volume, "/in", "ro"), bind(shm, "/dev/shm")]))
        second = runtime.start(
            "second", member(pod, share_pid=True, mounts=[bind(volume, "/out"), bind(shm, "/dev/shm")])
        )
    first.sh("echo memory >/dev/shm/a; touch /mine; httpd -p 127.0.0.1:8081 -h /dev/shm")
    assert (
        second.sh("hostname; wget -qO- 127.0.0.1:8081/a; cat /dev/shm/a; ls /mine 2>/dev/null; :")
        == "pod\nmemory\nmemory"
    )
    assert "2048" in second.sh("df -k /dev/shm")
    second.sh("echo piped >/out/fifo 2>&- &")
    assert first.sh("cat /in/fifo; touch /in/x 2>&-; ls /in") == "piped\nfifo"
    each = "for kind in pid ipc; do readlink /proc/self/ns/$kind; done"
    assert second.sh(each) == pod.sh(each) and first.sh(each).split()[0] != pod.sh(each).split()[0]

    foreign = member(pod)
    foreign["linux"]["namespaces"][0]["path"] = f"/proc/{first.pid}/ns/pid"
    assert "pid namespace is not that of its pod" in runtime.run("foreign", foreign).stderr

    # Each ends and comes back by itself, and takes its children along even in a shared PID namespace.
    second.sh("sleep 777 >&- 2>&- &")
    second("kill", "KILL")
    assert second.wait() == 137 and "sleep 777" not in pod.sh("ps")
    second("delete")
    assert runtime.run("second", member(pod, "echo again >/out/b", mounts=[bind(volume, "/out")])).returncode == 0
    assert first.sh("cat /in/b") == "again"
    first("delete", options=("--force",))
    assert first.wait() == 137 and len(os.listdir(runtime.root / "pod/share")) == 1


def test_exec(runtime: Runtime, pod: Container, tmp_path: Path) -> None:
    first = process(IDLE, user={"uid": 0, "gid": 0, "additionalGids": [5], "umask": 0o27})
    container = runtime.start("execs", member(pod, linux={"seccomp": SECCOMP}, process=first))
    done = runtime.call(
        "exec",
        "-u",
        "1000:2",
        "-e",
        "A=b",
        "--cwd",
        "/etc",
        "execs",
        "sh",
        "-c",
        "echo $A $PWD $(id -u) $(id -G) $(umask); mkdir /x",
    )
    assert (done.returncode, done.stdout) == (1, "b /etc 1000 2 5 0027\n") and "No space left" in done.stderr
    assert runtime.call("exec", "execs", "nope").returncode == 127
    for user in (2**32, f"1:{2**32}", "1:", "root"):
        assert "is not UID[:GID]" in runtime.refusal("exec", "-u", user, "execs", "true")

    wanted = {
        "args": ["sh", "-c", f"{STATUS}; exec sleep 888"],
        "env": ["PATH=/bin"],
        "cwd": "/",
        "noNewPrivileges": True,
    }
    (tmp_path / "process").write_text(json.dumps(wanted))
    with open(tmp_path / "output", "w") as output:
        options = ["--process", tmp_path / "process", "--detach", "--pid-file", tmp_path / "pid"]
        assert runtime.call("exec", *options, "execs", stdout=output, stderr=output).returncode == 0
    wait_until(lambda: "sleep 888\n" in container.sh("ps -o args | grep ^sleep; :") + "\n", "the process")
    status = fields((tmp_path / "output").read_text())
    assert (status["CapEff"], status["NoNewPrivs"]) == ("0000000008002021", "1")
    os.kill(pid := int((tmp_path / "pid").read_text()), signal.SIGKILL)
    os.waitpid(pid, 0)
    wait_until(lambda: "sleep 888" not in container.sh("ps -o args | grep ^sleep; :"), "the end of the process")

    container("pause")
    assert container.status() == "paused" and "paused" in runtime.refusal("exec", "execs", "true")
    container("kill", "SIGTERM")
    pod.sh("true")
    assert "term" not in container.output()
    container("resume")
    assert container.wait() == 7


def test_update_and_a_kill_for_memory(runtime: Runtime, pod: Container) -> None:
    container = runtime.start("hungry", member(pod, "trap 'exec tail /dev/zero' USR1; " + IDLE))
    container.expect("ready")
    bystander = runtime.start("bystander", member(pod, linux={"resources": {"memory": {"limit": 16 * MIB}}}))
    assert "cannot grow" in runtime.refusal(
        "update", "-r", "-", "hungry", input=json.dumps({"memory": {"limit": 2**32}})
    )
    container("update", options=("--resources=-",), input=json.dumps({"cpu": {"period": 50000}}))
    for half, limit in ({"quota": 40000}, "40000 50000"), ({"period": 60000}, "40000 60000"):
        container("update", options=("--resources=-",), input=json.dumps({"cpu": half}))
        assert container.sh("cat /sys/fs/cgroup/cpu.max") == limit
    container("update", options=("--resources=-",), input=json.dumps({"memory": {"limit": 8 * MIB}}))
    os.kill(container.pid, signal.SIGUSR1)
    assert container.wait() == 137 and pod.status() == "running"
    bystander("kill", "KILL")
    assert bystander.wait() == 137
    if (CGROUPS / "cgroup.controllers").exists():
        assert "oom_kill 1\n" in (CGROUPS / "vmm-hungry/memory.events").read_text()
        assert "oom_kill 0\n" in (CGROUPS / "vmm-bystander/memory.events").read_text()


def test_a_container_that_makes_cgroups_of_its_own(runtime: Runtime, pod: Container) -> None:
    script = f"""cd /sys/fs/cgroup; mkdir init; echo $$ >init/cgroup.procs; echo +pids >cgroup.subtree_control || exit
        trap 'exit 9' USR1; {IDLE}"""
    configuration = member(pod, script, linux={"resources": {"pids": {"limit": 50}}})
    configuration["mounts"][-1] = mount("/sys/fs/cgroup", "cgroup", "rw")
    container = runtime.start("manager", configuration)
    container.expect("ready")
    assert container.sh("cat /proc/self/cgroup") == "0::/init"
    container("kill", "USR1", options=("--all",))
    assert container.wait() == 9
    container("delete")
    assert runtime.run("manager", member(pod, "true")).returncode == 0


@pytest.mark.also_on("amd-6.1")
def test_the_mode_of_a_fifo_or_a_socket_can_be_set(runtime: Runtime, pod: Container) -> None:
    """PostgreSQL does not start otherwise."""
    done = runtime.run("modes", member(pod, "mknod /fifo p && busybox chmod 751 /fifo"))
    assert (done.returncode, done.stderr) == (0, "")
    assert (runtime.folder / "modes/rootfs/fifo").stat().st_mode & 0o777 == 0o751


def test_a_terminal(runtime: Runtime, pod: Container, tmp_path: Path) -> None:
    script = """tty; ls /dev/console; stty size; read word
        until [ "$(stty size)" = '40 90' ]; do sleep .1; done; echo got $word"""
    wanted = process(script, terminal=True, consoleSize={"height": 30, "width": 70})
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(tmp_path / "console"))
        listener.listen()
        container = runtime.create("terminal", member(pod, process=wanted), "--console-socket", tmp_path / "console")
        with listener.accept()[0] as connection:
            master = socket.recv_fds(connection, 100, 1)[1][0]
    container("start")
    assert read_until(master, b"30 70\r\n").startswith(b"/dev/pts/0\r\n")
    termios.tcsetwinsize(master, (40, 90))
    os.write(master, b"typo\x7fed\r")
    read_until(master, b"got typed\r\n")
    assert container.wait() == 0
    os.close(master)

    master, slave = pty.openpty()
    command = [*runtime.argv, "exec", "--tty", "pod", "sh", "-c", "echo on $(tty); exec sleep 1000"]
    with subprocess.Popen(command, stdin=slave, stdout=slave, stderr=slave) as foreground:
        read_until(master, b"on /dev/pts/")
        os.write(master, b"\x03")
        assert foreground.wait(TIMEOUT) == 130
    assert termios.tcgetattr(slave)[3] & termios.ECHO
    os.close(master)
    os.close(slave)


def test_the_vmm_is_confined(pod: Container, network: Network) -> None:
    process_folder = Path(f"/proc/{pod.pid}")
    assert (process_folder / "ns/net").stat().st_ino == network.inside.stat().st_ino
    for kind in "mnt", "pid", "ipc", "uts":
        assert os.readlink(process_folder / "ns" / kind) != os.readlink(f"/proc/self/ns/{kind}")
    assert "/vmm-pod\n" in (process_folder / "cgroup").read_text()
    for name in set(pod.runtime("list", "-q").split()) - {"pod"}:
        pod.runtime("delete", "--force", name)
    (tree,) = (process_folder / "root").iterdir()
    assert tree.samefile(pod.bundle / "rootfs")
    ours = [fields(Path(f"/proc/{tid}/status").read_text()) for tid in threads(pod.pid)]
    assert {(thread["Seccomp"], thread["CapBnd"]) for thread in ours} == {("2", "0" * 16)}
    assert {thread["CapPrm"] for thread in ours} == {"0" * 16, "000000008000001b"}
    assert all("share" in thread["Name"] for thread in ours if int(thread["CapPrm"], 16))


def test_a_killed_vmm_and_then_a_panic(runtime: Runtime, pod: Container, network: Network, tmp_path: Path) -> None:
    """It ends the module's pod, so no later test may use that."""
    inside = runtime.start("inside", member(pod))
    os.kill(pod.pid, signal.SIGKILL)
    assert (pod.wait(), inside.wait(), pod.status(), inside.status()) == (137, 137, "stopped", "stopped")
    assert "has no VM that runs" in runtime.refusal("create", "-b", inside.bundle, "late")

    # A restart in the same namespace, before the old one is deleted.
    with runtime_in(tmp_path, scratch_root=True) as other:
        again = start_pod(other, "again", network)
        pod("delete")
        inside("delete")
        again.sh("ping -c1 -W60 192.0.2.1 && echo gone >/file")
        assert sorted(os.listdir(again.bundle / "rootfs")) == ["bin", "etc"]
        other.call("exec", "again", "sh", "-c", "echo c >/proc/sysrq-trigger")
        assert again.wait() == 255 and "sysrq triggered crash" in again.output()
    assert "vmm0" not in sh("ip", "-netns", network.inside.name, "link")
    assert sh("tc", "-netns", network.inside.name, "filter", "show", "dev", "net1", "ingress") == ""
    assert not cgroups_of("pod") and not cgroups_of("again")


def test_a_confined_proxy_takes_back_a_line_that_does_not_fit_into_the_log(runtime: Runtime, tmp_path: Path) -> None:
    earlier = "x" * 4080 + "\n"
    bundle = runtime.bundle("torn", config("echo lost"))
    with mounted(tmp_path / "small", "-t", "tmpfs", "-o", "size=4k", "tmpfs") as small, open("/dev/full", "w") as full:
        (small / "log").write_text(earlier)
        said = runtime.refusal("--log", small / "log", "run", "--bundle", bundle, "torn", stdout=full)
        assert said.count("\n") == 1 and "cannot write the command's output" in said
        assert (small / "log").read_text() == earlier
