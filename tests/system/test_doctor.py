"""`vmm doctor`, and its self-test."""

import os
import re
import resource
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import GUEST, TIMEOUT, VMM, attempt, sh, small_guest
from harness.host import nobody_with_kvm, write_script
from harness.run import read_until, started
from manual import example


def doctor(*words: object, vmm: Path = VMM, **options) -> subprocess.CompletedProcess:
    return attempt(vmm, "doctor", *words, timeout=3 * TIMEOUT, **options)


def doctor_without_devices(*words: str) -> subprocess.CompletedProcess:
    script = 'mount -t tmpfs none /dev && exec "$0" doctor "$@"'
    return attempt("unshare", "--mount", "--net", "sh", "-c", script, VMM, *words)


def findings(output: str, verdict: str) -> dict[str, str]:
    return dict(re.findall(rf"(?m)^{verdict} +([^:\n]+):? ?(.*)", output))


def test_it_names_a_missing_kvm():
    done = doctor_without_devices()
    assert done.returncode == 1
    assert re.search(r"^FAILED +KVM: .*/dev/kvm", done.stdout, re.MULTILINE)
    assert re.search(r"^warning +tap devices: .*modprobe tun", done.stdout, re.MULTILINE)


def test_it_checks_a_kernel(tmp_path):
    assert {line.split()[0] for line in sh(VMM, "doctor", GUEST / "vmlinux").splitlines()} == {"ok"}
    assert "hides its options" in sh(VMM, "doctor", GUEST / "bzImage")
    assert "not Linux" in sh(VMM, "doctor", small_guest("probe"))

    (tmp_path / "vmlinux").write_bytes((GUEST / "vmlinux").read_bytes().replace(b"virtio-mmio-cmdline", bytes(19)))
    done = doctor(tmp_path / "vmlinux")
    assert done.returncode == 1 and "build the kernel with CONFIG_VIRTIO_MMIO_CMDLINE_DEVICES=y" in done.stdout
    assert "neither" in doctor(__file__).stdout


def test_it_names_what_each_feature_lacks(tmp_path, network):
    def warnings(**options) -> dict[str, str]:
        return findings(doctor(cwd=tmp_path, **options).stdout, "warning")

    assert not {"volumes", "images", "user networking"} & set(warnings()) and not list(tmp_path.iterdir())
    for name in "skopeo", "passt":
        (tmp_path / "folders" / name).mkdir(parents=True)
    bare = warnings(env={"PATH": str(tmp_path / "folders"), "HOME": str(tmp_path), "TMPDIR": "/absent"})
    assert "package skopeo" in bare["images"] and "package passt" in bare["user networking"]
    assert "/absent" in bare["sandboxes"]
    write_script(tmp_path / "passt", "echo no user namespace >&2")
    broken = warnings(env={"PATH": str(tmp_path), "XDG_CACHE_HOME": "/dev/null"})
    assert broken["user networking"] == "passt did not start: no user namespace"
    assert '"/dev/null/vmm/images": Not a directory' in broken["images"]
    assert "each run boots" in broken["bases"] and "/dev/null" in broken["bases"] and "bases" not in bare
    limited = warnings(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20)))
    assert "ulimit -f" in limited["volumes"]


def test_it_checks_what_the_runtime_needs():
    script = """for folder in /etc /sys/module /lib/modules; do [ ! -d $folder ] || mount -t tmpfs none $folder; done
        mkdir /etc/vmm; echo "$1" >/etc/vmm/runtime.json
        cd /sys/module; mkdir -p apparmor/parameters $2; echo Y >apparmor/parameters/enabled
        "$0" doctor || true"""

    def warning(settings: str, modules: str = "sch_ingress cls_u32 act_mirred act_gact") -> str:
        output = sh("unshare", "--mount", "--net", "sh", "-ec", script, VMM, settings, modules)
        return findings(output, "warning").get("vmm-runtime", "")

    assert 'unknown key "memory"' in warning('{"memory": 1}')
    assert "needs cls_u32" in warning("{}", "sch_ingress")
    assert "ignore_labels" in warning("{}") and warning('{"ignore_labels": true}') == ""


def test_a_self_test_that_cannot_boot_fails_and_still_describes_the_host():
    done = doctor_without_devices("--self-test")
    assert done.returncode == 1 and list(findings(done.stdout, "skipped")) == ["the self-test"]
    assert findings(done.stdout, "host")["Linux"] == os.uname().release
    assert doctor("--self-test", GUEST / "vmlinux").returncode == 153


@pytest.fixture
def home() -> Iterator[Path]:
    """An ordinary user's, with vmm and its guest in it, and an empty folder tmp."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for part in "guest", "tmp":
            (folder / part).mkdir()
        shutil.copy(VMM, folder / "vmm")
        for file in "vmlinux", "rootfs.img":
            shutil.copy(GUEST / file, folder / "guest")
        sh("chown", "-R", "65534:65534", folder)
        yield folder


def as_user(home: Path, path: str = os.environ["PATH"]) -> dict:
    env = {"PATH": f"{home}:{path}", "HOME": str(home), "TMPDIR": str(home / "tmp")}
    return nobody_with_kvm() | {"env": env, "cwd": home}


@pytest.mark.linux
def test_the_self_test_passes_for_an_ordinary_user_and_leaves_nothing(home, network):
    done = attempt("sh", "-ec", example("doctor"), timeout=3 * TIMEOUT, **as_user(home))
    assert done.returncode == 0, done.stdout + done.stderr
    passed = findings(done.stdout, "ok")
    assert {"KVM", "sandboxes", "bases", "user networking", "data over the network", "data in a clone's memory"} <= set(
        passed
    )
    assert done.stdout.endswith(" passed, 0 failed, 0 skipped\n")
    times = {name: float(text.split()[0]) for name, text in findings(done.stdout, "time").items()}
    assert {"vmm run true", "vmm exec NAME true"} <= set(times) and min(times.values()) > 0
    assert re.match(r"kvm_(amd .*npt|intel .*ept)=", findings(done.stdout, "host")["KVM"])
    assert sh("find", home / ".cache", "-type", "f") == "" and os.listdir(home / "tmp") == []


@pytest.mark.linux
@pytest.mark.long
def test_a_part_that_cannot_run_gives_status_2(home):
    done = doctor("--self-test", vmm=home / "vmm", **as_user(home, path="/absent"))
    assert done.returncode == 2 and list(findings(done.stdout, "skipped")) == ["data over the network"], done.stdout


@pytest.mark.linux
@pytest.mark.long
def test_the_self_test_notices_changed_data(home, network):
    write_script(home / "cat", 'busybox cat "$@" | tr a b')
    sh("debugfs", "-w", "-f", "-", "guest/rootfs.img", input="cd bin\nrm cat\nwrite cat cat\n", cwd=home)
    (home / "guest/rootfs.img").touch()
    done = doctor("--self-test", vmm=home / "vmm", **as_user(home))
    failed = findings(done.stdout, "FAILED")
    assert done.returncode == 1 and "came back changed" in failed["data over vsock"], done.stdout


@pytest.mark.linux
@pytest.mark.long
def test_an_interrupted_self_test_leaves_nothing(home, network):
    with started("doctor", "--self-test", **as_user(home), executable=home / "vmm") as process:
        read_until(process.stdout.fileno(), b"on pmem\n")
        process.terminate()
        assert process.wait(TIMEOUT) == -signal.SIGTERM
    assert os.listdir(home / "tmp") == []
