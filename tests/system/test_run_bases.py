"""The cache of booted guests. tests/unit/test_base_store.c has the rules of its directory."""

import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest
from containers import config, make_root, runtime_in
from harness import GUEST, TIMEOUT, Vmm, mounted, sh
from harness.process import open_files
from harness.run import call, output, read_until, refusal, started
from sandboxes import SMALL
from snapshots import StateFile

pytestmark = pytest.mark.linux

# The first line is the guest's own. Only a clone of the same base repeats the second.
PROBE = """echo $(cat /proc/sys/kernel/random/boot_id /proc/sys/kernel/random/uuid) $(hostname) $(date +%s)
    dmesg | head -100 | md5sum
    cat /proc/cmdline /proc/mounts /etc/resolv.conf; sed "s/$(hostname) */NAME/" /etc/hosts
    env | sort; ulimit -a; umask; ip -o link; ls -A / /dev /etc /run /tmp; stat -c '%n %u %a' /* /work/*; exit 3"""
JOB = ["-u", "nobody", "-w", "/work/inner"]


def bases(cache: Path) -> list[Path]:
    return sorted(seal.parent for seal in cache.glob("*/seal"))


def with_root(cache: Path) -> Path:
    return next(base for base in bases(cache) if "root: none" not in (base / "seal").read_text())


def identity(base: Path) -> int:
    return (base / "template.memory").stat().st_ctime_ns


def probe(*options: object) -> tuple[list[str], str, str]:
    done = call("run", *SMALL, *JOB, *options, "sh", "-c", PROBE)
    assert (done.returncode, done.stderr) == (3, b""), done
    own, boot, rest = done.stdout.decode().split("\n", 2)
    return own.split(), boot, rest


@pytest.fixture(scope="module")
def cache(tmp_path_factory) -> Iterator[Path]:
    """The default cache, with the one base that two runs at once have made."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.delenv("VMM_CACHE_DIR")
        patch.setenv("XDG_CACHE_HOME", str(home))
        job = ["-e", "A=hidden-value", "--name", "hidden-name", "-v", f"{home}:/hidden-path:ro", "echo", "hidden-word"]
        runs = [
            stack.enter_context(started("run", *SMALL, *job, env=os.environ | {"XDG_RUNTIME_DIR": home})) for _ in "ab"
        ]
        assert [run.communicate(timeout=TIMEOUT) for run in runs] == [(b"hidden-word\n", b"")] * 2
        yield home / "vmm/bases"


def test_a_base_is_private_and_holds_nothing_of_the_job(cache):
    (base,) = cache.iterdir()
    assert sorted(os.listdir(base)) == ["seal", "template.memory", "template.pages", "template.state"]
    assert [path.stat().st_mode & 0o777 for path in (cache, base)] == [0o700, 0o700]
    assert (
        sh("sh", "-c", 'grep -rlF -e hidden-value -e hidden-name -e hidden-path -e hidden-word "$0"; echo $?', base)
        == "1\n"
    )


def test_a_clone_looks_like_a_boot_and_has_its_own_identity(cache):
    start = time.time()
    cold, first, second = probe("--no-cache"), probe(), probe()
    assert first[1] == second[1] != cold[1]
    assert first[2] == cold[2]
    assert all(len({run[0][field] for run in (cold, first, second)}) == 3 for field in range(3))
    assert start - 1 <= int(second[0][3]) <= time.time()


def test_a_clone_can_only_read_its_base_and_has_huge_pages_for_the_rest(cache):
    script = "dd if=/dev/zero of=/dev/shm/fill bs=1M count=24 2>/dev/null; echo ready; read go"
    with started("run", *SMALL, "sh", "-c", script) as run:
        read_until(run.stdout.fileno(), b"ready")
        held = open_files(run.pid)
        modes = {Path(path).name: link.lstat().st_mode & 0o700 for link, path in held.items() if str(cache) in path}
        rollup = Path(f"/proc/{run.pid}/smaps_rollup").read_text()
    assert modes == {"template.memory": 0o500}
    assert int(re.findall(r"AnonHugePages: +(\d+)", rollup)[0]) >= 16 * 1024


def test_every_root_is_attached_to_one_bare_base(cache, tmp_path):
    before, image = bases(cache), ["--root", GUEST / "rootfs.img"]
    mounts = ["-v", f"{tmp_path}:/share", "--disk", f"{tmp_path}/volume:/volume:size=16M"]
    script = "cp /proc/mounts /share; echo kept >/volume/note"
    first = probe(*image)
    assert first[2] == probe()[2]
    output("run", *SMALL, *mounts, *image, "--root-device", "block", "sh", "-c", script)
    assert "/dev/vdc /volume ext4" in (tmp_path / "mounts").read_text()
    assert output("run", *SMALL, *mounts, "--root", make_root(tmp_path / "root"), "cat", "/volume/note") == "kept\n"
    (bare,) = set(bases(cache)) - set(before)
    assert "root: none" in (bare / "seal").read_text()

    broken = tmp_path / "broken.img"
    broken.write_bytes((GUEST / "rootfs.img").read_bytes()[:4096].ljust(4 << 20, b"\0"))
    assert refusal("run", *SMALL, "--root", broken, "true").startswith("vmm: the guest cannot mount /dev/pmem0 as ext4")


def test_the_api_has_the_same_cache_and_a_damaged_base_is_made_again(cache):
    base = with_root(cache)
    with open(base / "template.memory", "r+b") as memory:
        os.pwrite(memory.fileno(), bytes(8 << 20), 16 << 20)
    damaged = identity(base)
    with Vmm() as vm:
        assert "turned off" in vm.api.refused("PUT", "/sandbox", {"cache_dir": cache, "no_cache": True})
        vm.api.put("/sandbox", {"memory_mib": 96, "disk_size_mib": 64})
        assert vm.api.must("POST", "/sandbox/exec", {"argv": ["echo", "well"]})["stdout"] == "well\n"
        assert f"{base}/template.memory\n" in Path(f"/proc/{vm.pid}/maps").read_text()
    assert identity(base) != damaged


def test_a_base_that_names_another_file_is_not_run(cache, tmp_path):
    """As a guest could leave it, if it had the cache as a share."""
    (tmp_path / "copy").mkdir(0o700)
    sh("cp", "-a", with_root(cache), tmp_path / "copy")
    (base,) = bases(tmp_path / "copy")
    (tmp_path / "other").symlink_to(GUEST / "rootfs.img")
    state = StateFile(base / "template.state")
    path = state.field("pmem/config/path_on_host")
    length = len(bytes(path).rstrip(b"\0"))
    path[:length] = b"." + b"other".rjust(length - 1, b"/")
    state.save(base / "template.state")

    def stamp(name: re.Match) -> str:
        now = os.stat(base / name[1])
        changed = "{}.{:09}".format(*divmod(now.st_ctime_ns, 10**9))
        return f"{name[1]}: {now.st_dev:x}:{now.st_ino:x}, {now.st_size} bytes, changed {changed}"

    (base / "seal").write_text(re.sub(r"(?m)^(template\.\w+): .*", stamp, (base / "seal").read_text()))
    assert "has rewritten a base" in refusal("run", *SMALL, "--cache-dir", "copy", "true", cwd=tmp_path)
    assert not base.exists()


@pytest.mark.parametrize("no_cache", [False, True])
def test_the_runtime_has_the_cache_too(tmp_path, tmp_path_factory, no_cache):
    shared = str(tmp_path_factory.getbasetemp() / "bases")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VMM_CACHE_DIR", shared)
        with runtime_in(tmp_path, cache_dir=shared, no_cache=no_cache) as runtime:
            container = runtime.start("one", config("echo up; sleep 1000"))
            container.expect("up")
            assert ("template.memory" in Path(f"/proc/{container.pid}/maps").read_text()) != no_cache


def test_a_wrong_option_leaves_the_base_and_gets_the_boot_s_message(cache, tmp_path):
    before = {base: identity(base) for base in bases(cache)}
    absent = os.environ | {"TMPDIR": str(tmp_path / "absent")}
    assert refusal("run", *SMALL, "true", env=absent) == refusal("run", "--no-cache", *SMALL, "true", env=absent)
    assert "the guest's disk needs" in refusal("run", *SMALL, "true", prefix=["prlimit", f"--fsize={1 << 20}"])
    assert {base: identity(base) for base in bases(cache)} == before


def test_another_kernel_needs_a_named_cache_and_a_changed_one_gets_a_new_base(cache, tmp_path):
    kernel = shutil.copy(GUEST / "vmlinux", tmp_path)
    run, before = ["run", *SMALL, "--kernel", kernel], bases(cache)
    output(*run, "true")
    output(*run, "--cache-dir", tmp_path / "own", "true")
    assert len(bases(tmp_path / "own")) == 1 and bases(cache) == before
    times = os.stat(kernel)
    with open(kernel, "r+b") as file:
        file.write(b"no more")
    os.utime(kernel, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert "cannot boot" in refusal(*run, "--cache-dir", tmp_path / "own", "true")


def test_no_guest_gets_a_share_through_which_it_could_write_to_a_cache(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    usual = os.environ | {"VMM_CACHE_DIR": f"{tmp_path}/link/not/yet"}
    share = ["run", "-v", f"{tmp_path}:/a", "--kernel", "absent"]
    assert "from which other sandboxes start" in refusal(*share, "--no-cache", env=usual)
    assert "from which other sandboxes start" in refusal(*share, "--cache-dir", "inner", cwd=tmp_path)
    assert '"absent"' in refusal(*share, env=usual | {"HOME": str(tmp_path)})


def test_a_cache_with_no_room_means_a_boot(tmp_path):
    with mounted(tmp_path / "small", "-t", "tmpfs", "-o", "size=1M,mode=700", "tmpfs") as small:
        assert output("run", *SMALL, "--cache-dir", small, "echo", "booted") == "booted\n"
        assert os.listdir(small) == []
