"""vmm image pull, list and remove, against Debian's docker-registry in a network namespace of the test's own."""

import json
import os
import pty
import shutil
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import TIMEOUT, sh, wait_until
from harness.host import write_script
from images import Layout, Workshop, configuration, contents, digest, docker_save, oci, tar, workshop, write_files

ADDRESS = "127.0.0.1:5000"
NAME = f"{ADDRESS}/app"


@pytest.fixture
def work(network) -> Iterator[Workshop]:
    with workshop() as folder:
        yield folder


class Registry:
    """Also gives the workshop a skopeo, which notes each of its commands."""

    def __init__(self, work: Workshop) -> None:
        self.work = work
        settings = {"version": 0.1, "storage": {"inmemory": {}}, "http": {"addr": ADDRESS}}
        (work / "registry.json").write_text(json.dumps(settings))
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(["docker-registry", "serve", work / "registry.json"], **quiet)
        write_script(work / "bin/skopeo", f'echo $3 >>"$HOME/calls"; exec {shutil.which("skopeo")} "$@"')
        work.environment |= {"PATH": str(work / "bin"), "XDG_RUNTIME_DIR": str(work.folder)}

    def is_listening(self) -> bool:
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", 5000)) == 0

    def push(self, files: dict[str, bytes], name: str = NAME, *flags: str) -> None:
        wait_until(self.is_listening, "the registry")
        (self.work / "pushed.tar").write_bytes(tar(files))
        sh(
            "skopeo",
            "copy",
            "--dest-tls-verify=false",
            *flags,
            f"oci-archive:{self.work / 'pushed.tar'}",
            f"docker://{name}",
        )

    def calls(self) -> list[str]:
        return (self.work / "calls").read_text().split()

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


@pytest.fixture
def registry(work) -> Iterator[Registry]:
    server = Registry(work)
    yield server
    server.stop()


def version(number: int) -> list[bytes]:
    return [tar({"version": str(number).encode()})]


def pull(work: Workshop, reference: str) -> Path:
    return Path(work.output("pull", reference).strip())


def listed(work: Workshop) -> list[tuple]:
    return [(row["name"], row["id"]) for row in json.loads(work.output("list", "--json"))]


def cached(work: Workshop) -> list[str]:
    return sorted(path.suffix for path in (work / ".cache/vmm/images").iterdir())


def test_an_image_is_fetched_once_and_follows_its_tag(work, registry):
    ids = [digest(configuration(version(number))) for number in (1, 2)]
    registry.push(oci(version(1)))
    first = pull(work, NAME)
    assert contents(work.mount(first)) == {"version": b"1"}
    assert pull(work, f"docker://{NAME}:latest") == first and registry.calls() == ["copy", "inspect"]
    assert listed(work) == [(f"{NAME}:latest", ids[0])]

    registry.push(oci(version(2)))
    assert contents(work.mount(pull(work, NAME))) == {"version": b"2"}
    assert listed(work) == [(f"{NAME}:latest", ids[1]), (None, ids[0])]
    rows = [line.split() for line in work.output("list").splitlines()[1:]]
    assert [(row[0], *row[3:]) for row in rows] == [
        (ids[1][7:19], "2", "MiB", f"{NAME}:latest"),
        (ids[0][7:19], "2", "MiB", "<none>"),
    ]
    work.output("remove", ids[0][7:19], NAME)
    assert (listed(work), cached(work)) == ([], [])


def test_names_share_an_image_until_the_last_goes(work, registry):
    layout = Layout()
    arm = layout.manifest(
        version(0), configuration(version(0), architecture="arm64"), platform={"os": "linux", "architecture": "arm64"}
    )
    index = layout.index(arm, layout.manifest(version(1), platform={"os": "linux", "architecture": "amd64"}))
    registry.push(layout.tag(index), NAME, "--all", "--preserve-digests")
    image = pull(work, NAME)
    inode = image.stat().st_ino
    assert pull(work, f"{NAME}:ignored@{index['digest']}") == image and image.stat().st_ino == inode
    work.output("remove", NAME)
    assert listed(work) == [(f"{NAME}@{index['digest']}", digest(configuration(version(1))))]
    assert "there is no image" in work.failure("remove", NAME, f"{NAME}@{index['digest']}")
    assert cached(work) == []


def test_dockers_manifests_and_zstd_layers_are_read(work, registry):
    registry.push(oci(version(1)), f"{NAME}:docker", "--format=v2s2")
    # skopeo 1.9 cuts off a tarball's last padding when it makes chunks, and so would spoil the layer's digest.
    registry.push(oci([version(2)[0][:2048]]), f"{NAME}:zstd", "--dest-compress-format=zstd:chunked")
    assert [contents(work.mount(pull(work, f"{NAME}:{tag}")))["version"] for tag in ("docker", "zstd")] == [b"1", b"2"]


def test_parallel_pulls_fetch_once(work, registry):
    registry.push(oci(version(1)))
    pulls = [
        subprocess.Popen(["./vmm", "image", "pull", NAME], stdout=subprocess.PIPE, **work.options()) for _ in range(4)
    ]
    results = {(process.communicate(timeout=TIMEOUT)[0], process.returncode) for process in pulls}
    assert [status for _, status in results] == [0]
    assert (registry.calls().count("copy"), cached(work)) == (1, [".img", ".name"])


def test_a_failed_pull_gives_the_cause_and_keeps_the_cache(work, registry):
    registry.push(oci(version(1)))
    pull(work, NAME)
    assert "manifest unknown" in work.failure("pull", f"{NAME}:absent")
    registry.stop()
    message = work.failure("pull", NAME)
    assert f"cannot pull {NAME}:latest" in message and "connection refused" in message
    assert cached(work) == [".img", ".name"]


def test_what_a_killed_pull_left_is_removed(work):
    write_script(work / "bin/skopeo", ': >"${5#dir:}"; exec /bin/sleep 600')
    (work / "image.tar").write_bytes(tar(oci(version(1))))
    work.environment["PATH"] = str(work / "bin")
    with subprocess.Popen(["./vmm", "image", "pull", NAME], **work.options()) as process:
        wait_until(lambda: list(work.folder.glob(".cache/vmm/images/*.work/download")), "the download")
        pull(work, "oci-archive:image.tar")
        assert cached(work) == [".img", ".name", ".work"]
        process.kill()
    work.output("remove", "oci-archive:image.tar")
    assert cached(work) == []


def test_a_terminal_sees_progress(work, registry):
    registry.push(oci(version(1)))
    master, terminal = pty.openpty()
    subprocess.run(["./vmm", "image", "pull", NAME], stderr=terminal, check=True, timeout=TIMEOUT, **work.options())
    os.close(terminal)
    with open(master, "rb", 0) as screen:
        assert screen.read(4096).strip()


@pytest.mark.parametrize("transport", ["docker-archive", "oci-archive", "oci"])
def test_files_need_no_skopeo_and_are_converted_when_they_change(work, transport):
    def write(number: int) -> None:
        files = (docker_save if transport == "docker-archive" else oci)(version(number))
        write_files(work / "a:b", files) if transport == "oci" else (work / "a:b").write_bytes(tar(files))

    tag = "saved" if transport == "docker-archive" else "latest"
    write(1)
    first = pull(work, f"{transport}:a:b")
    assert pull(work, f"{transport}:a:b:{tag}") == first
    assert "no image with the tag" in work.failure("pull", f"{transport}:a:b:other")
    write(2)
    assert contents(work.mount(pull(work, f"{transport}:a:b"))) == {"version": b"2"}
    (work / "a:b").rename(work / "moved")
    work.output("remove", f"{transport}:{work.folder}/a:b")


def test_images_with_one_configuration_and_no_digests_stay_apart(work):
    write_files(work.folder, {f"{number}.tar": tar(docker_save(version(number), b"{}")) for number in (1, 2)})
    assert pull(work, "docker-archive:1.tar") != pull(work, "docker-archive:2.tar")


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("debian", "cannot pull docker.io/library/debian:latest: skopeo is not installed"),
        ("docker:24", "cannot pull docker.io/library/docker:24:"),
        ("index.docker.io/user/app:1", "cannot pull docker.io/user/app:1:"),
        ("localhost/app", "cannot pull localhost/app:latest:"),
        ("docker-daemon:app:1", "cannot pull docker-daemon:app:1:"),
        ("Debian", "is not an image's name"),
        ("./image.tar", "is not an image's name"),
        ("debian@sha256:12", "is not an image's name"),
        ("", "is not an image's name"),
        ("docker-archive:absent", 'cannot open "absent": No such file'),
        ("docker-archive:root.tar", "it is no container image"),
    ],
)
def test_a_reference_is_read_as_docker_reads_it(work, reference, message):
    (work / "root.tar").write_bytes(version(1)[0])
    assert message in work.failure("pull", reference)
