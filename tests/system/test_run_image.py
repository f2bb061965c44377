"""`vmm run --image`: an image's own settings, and what its processes find beside those of Podman with runc."""

from collections.abc import Iterator
from pathlib import Path

import pytest
from harness.host import write_script
from harness.run import call, output, private_names, refusal
from images import busybox_layer, configuration, docker_save, member, tar

PROBE = Path(__file__).with_name("programs") / "container_probe.sh"
PASSWD = b"root:x:0:0::/root:/bin/sh\napp:x:1000:1001::/home/app:/bin/sh\n"
GROUP = b"root:x:0:root\nwheel:x:10:root,app\napp:x:1001:\nstaff:x:50:other,app\n"
SETTINGS = {
    "Entrypoint": ["/bin/entry", "first"],
    "Cmd": ["echo", "the image's command"],
    "User": "app",
    "WorkingDir": "/srv/app",
    "Env": ["PATH=/bin", "LINES=one\nEVIL=two", "OWN=image"],
    "Volumes": {"/srv/data": {}},
}
NET_RAW = bytes.fromhex("01000002 00200000 00000000 00000000 00000000")


def write_image(path: Path, settings: dict) -> str:
    layer = busybox_layer(
        member("bin/entry", b'#!/bin/sh\nexport ENTERED=$1; shift; exec "$@"\n'),
        member("bin/probe", PROBE.read_bytes()),
        member("capable/grep", Path("/bin/busybox").read_bytes(), {"security.capability": NET_RAW}),
        member("etc/passwd", PASSWD),
        member("etc/group", GROUP),
        member("etc/hosts", b"192.0.2.7 builder\n"),
        member("etc/resolv.conf", b"nameserver 192.0.2.7\n"),
        member("home/app", None, uid=1000, gid=1001),
        member("run/service", None, uid=1000, gid=1001),
        member("srv/app", None),
    )
    path.write_bytes(tar(docker_save([layer], configuration([layer], settings))))
    return f"docker-archive:{path}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory) -> Iterator[Path]:
    path = tmp_path_factory.mktemp("images")
    with pytest.MonkeyPatch.context() as patch, private_names():
        patch.setenv("XDG_CACHE_HOME", str(path))
        yield path


@pytest.fixture(scope="module")
def image(folder) -> str:
    return write_image(folder / "app.tar", SETTINGS)


@pytest.fixture(scope="module")
def clone(folder, image) -> list[object]:
    warm_up = ["sh", "-c", "echo $ENTERED >/tmp/warmed; sleep 1000 >/dev/null 2>&1 & echo $! >/tmp/daemon"]
    assert (
        output("template", "--image", image, "--memory", "64M", "-e", "OWN=template", folder / "warm", *warm_up) == ""
    )
    return ["run", "--template", folder / "warm"]


@pytest.mark.linux
def test_the_images_settings_apply(image):
    script = """echo $ENTERED $$ $PWD $HOME $OWN ${USER-none} ${EVIL-none}; echo "$LINES"; id; stat -c %F /srv/data
        [ $HOSTNAME = $(hostname) ] && echo 7 >/run/service/pid && cat /etc/resolv.conf && ! grep builder /etc/hosts &&
        /capable/grep CapEff /proc/self/status; ulimit -n; cat /proc/sys/vm/max_map_count
        httpd -p 127.0.0.1:80 && (exec >/dev/null; echo logged >/proc/1/fd/1); find / -xdev -name entry 2>/dev/null
        stat -c %d / /bin/entry /run/service/pid | uniq | wc -l"""
    options = ["--memory", "64M", "--kernel-args", "sysctl.vm.max_map_count=70000"]
    assert output("run", "--image", image, *options, "sh", "-c", script).splitlines() == [
        "first 1 /srv/app /home/app image none none",
        "one",
        "EVIL=two",
        "uid=1000(app) gid=1001(app) groups=10(wheel),50(staff),1001(app)",
        "directory",
        "CapEff:\t0000000000002000",
        "1048576",
        "70000",
        "logged",
        "/bin/entry",
        "1",
    ]


@pytest.mark.linux
def test_a_clone_has_the_images_command_and_options_override_it(clone):
    assert output(*clone) == "the image's command\n"
    script = "kill -0 $(cat /tmp/daemon) && echo $(cat /tmp/warmed) $ENTERED $OWN $PWD $(grep -c sandbox /etc/hosts)"
    assert output(*clone, "sh", "-c", script) == "first first template /srv/app 1\n"
    assert output(*clone, "--entrypoint", "echo") == "\n"
    options = ["--entrypoint", "", "-u", "1234", "-w", "/tmp", "-e", "OWN=option"]
    assert output(*clone, *options, "sh", "-c", "echo ${ENTERED-no} $(id -G) $PWD $OWN") == "no 0 /tmp option\n"


@pytest.mark.linux
def test_exec_joins_a_detached_images_command(folder):
    command = "trap 'echo stopped; exit 3' TERM; echo $$ >/tmp/pid; sleep 1000 & wait"
    image = write_image(folder / "service.tar", {"Cmd": ["sh", "-c", command]})
    name = output("run", "--image", image, "--memory", "64M", "--detach").strip()
    script = "until [ -s /tmp/pid ]; do sleep 0.1; done; echo $PWD $(id -G) $(cat /proc/$(cat /tmp/pid)/comm)"
    assert output("exec", name, "sh", "-c", script + "; echo logged >/proc/1/fd/1") == "/ 0 10 sh\n"
    call("exec", name, "kill", "1")
    assert call("wait", name).returncode == 3
    assert output("logs", name) == "logged\nstopped\n"
    assert output("exec", name, "cat", "/proc/1/comm") == "init\n"


@pytest.mark.linux
def test_init_makes_it_an_ordinary_process(image):
    done = call("run", "--image", image, "--memory", "64M", "--init", "sh", "-c", "kill $$; echo survived")
    assert (done.returncode, done.stdout) == (143, b"")


@pytest.mark.linux
def test_root_takes_only_the_environment(image):
    root = output("image", "pull", image).strip()
    script = 'echo ${ENTERED-no} $(id -u) $PWD $OWN $USER "$LINES"; grep -c -e builder -e ip6-localhost /etc/hosts'
    assert (
        output("run", "--root", root, "--memory", "64M", "sh", "-c", script)
        == "no 0 /work image root one\nEVIL=two\n2\n"
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--image debian --root a.img", "--image cannot go with --root"),
        ("--image debian --template warm", "--image cannot go with --template"),
        ("--pull never", "--pull needs --image"),
        ("--image debian --pull newer", '--pull: "newer" is not missing, always or never'),
        ("--image debian --pull never", "--image: docker.io/library/debian:latest is not in the cache"),
        ("--image docker-archive:absent", '--image: cannot open "absent"'),
    ],
)
def test_a_bad_option_is_named(folder, line, message):
    assert message in refusal("run", *line.split(), env={"PATH": "/nonexistent", "HOME": folder})


def test_the_timeout_covers_a_pull(tmp_path):
    write_script(tmp_path / "skopeo", "exec /bin/sleep 600")
    done = call("run", "--image", "localhost/app", "--timeout", "0.2", env={"PATH": tmp_path, "HOME": tmp_path})
    assert (done.returncode, done.stderr) == (124, b"vmm: --timeout: the image had not been pulled yet\n")


def test_the_api_pulls_only_with_helpers(spawn, folder, tmp_path):
    image = write_image(tmp_path / "new.tar", {})
    api = spawn().api
    for body in {"image": image}, {"image": "debian"}, {"image": "debian", "pull": "always"}:
        assert "image: pulling needs --allow-helpers: " in api.refused("PUT", "/sandbox", body)


@pytest.mark.linux
@pytest.mark.parametrize("pulls", [False, True])
def test_the_api_runs_an_image(spawn, folder, tmp_path, pulls):
    image = write_image(tmp_path / "new.tar", SETTINGS)
    if pulls:
        api = spawn({"sandbox": {"image": image, "memory_mib": 64}}).api
    else:
        output("image", "pull", image)
        api = spawn().api
        api.put("/sandbox", {"image": image, "memory_mib": 64})

    def run(**body: object) -> str:
        return api.must("POST", "/sandbox/exec", body)["stdout"]

    argv = ["sh", "-c", "echo ${ENTERED-no} $(($$ == 1)) $(id -un) $PWD $OWN"]
    assert run(argv=argv) == "no 0 app /srv/app image\n"
    assert run(argv=argv, run_image=True) == "first 1 app /srv/app image\n"
    assert run(argv=argv, run_image=True, entrypoint="", init=True) == "no 0 app /srv/app image\n"
    assert run(argv=[], run_image=True) == "the image's command\n"
