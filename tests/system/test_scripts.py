"""The project's own checks can fail, and its scripts serve other distributions. scripts/test-install does the rest."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import REPOSITORY, TIMEOUT, attempt, sh
from harness.host import write_script


def script(name: str, *arguments: object, **options) -> subprocess.CompletedProcess:
    return attempt(REPOSITORY / "scripts" / name, *arguments, **options)


@pytest.mark.parametrize(
    "file, header, objection",
    [
        ("devices/block.c", "devices/virtio/queue.h", None),
        ("devices/net/tap.c", "devices/net/net.h", None),
        ("src/sandbox/job.c", "agent/protocol.h", None),
        ("src/cli/main.c", "container/runtime.h", None),
        ("src/container/create.c", "cli/options.h", None),
        ("src/cli/run/run.c", "agent/protocol.h", "later layer"),
        ("api/routes.c", "container/runtime.h", "later layer"),
        ("src/container/create.c", "sandbox/job.h", "only through vmm.h"),
        ("src/sandbox/job.c", "vm/vm.h", "only through vmm.h"),
        ("src/base/log.c", "memory/memory.h", "later layer"),
        ("devices/virtio/queue.c", "devices/block.h", "later layer"),
        ("devices/block.c", "kvm/kvm.h", "knows KVM"),
        ("devices/block.c", "devices/net/net.h", "knows another"),
        ("api/routes.c", "vm/vm.h", "only through vmm.h"),
        ("api/routes.c", "src/vm/vm.h", "only through vmm.h"),
        ("api/routes.c", "../src/vm/vm.h", "from the root"),
        ("src/agent/main.c", "cli/flags.h", "only src/base"),
        ("src/stray/file.c", "stdio.h", "no layer"),
    ],
)
def test_layer_check(tmp_path: Path, file, header, objection):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(f'#include "{header}"\n')
    done = script("check-layers", tmp_path)
    assert done.returncode == (1 if objection else 0)
    assert (objection or "") in done.stderr


@pytest.mark.parametrize(
    "name",
    sorted(path.name for path in (REPOSITORY / "scripts").iterdir() if path.is_file() and os.access(path, os.X_OK)),
)
def test_each_script_explains_itself(name: str):
    done = script(name, "--help")
    assert done.returncode == 0 and name in done.stdout.splitlines()[0]


def test_a_folder_whose_configuration_failed_is_configured_again(tmp_path: Path):
    once = ["bash", "-c", '. "$0" && configure_once "$@"', REPOSITORY / "scripts/common.sh", tmp_path]
    assert subprocess.run([*once, "-DVMM_LIBRARY_ONLY=ON", "-DVMM_SANITIZE=wrong"], timeout=TIMEOUT).returncode == 1
    sh(*once, "-DVMM_SANITIZE=")
    assert (tmp_path / "build.ninja").exists()


def test_libmicrohttpd_with_another_checksum_is_refused(tmp_path: Path):
    (tmp_path / "source.tar.xz").write_text("not the pinned source")
    done = script("build-libmicrohttpd", tmp_path / "source.tar.xz", env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)})
    assert done.returncode == 1
    assert "SHA-256" in done.stderr and done.stdout == ""


def on_distribution(folder: Path, release: str, *command: object) -> subprocess.CompletedProcess:
    """Runs it with another /etc/os-release, no Debian kernel source, an empty cache and folder/bin on its PATH."""
    (folder / "os-release").write_text(release)
    hide = 'mount --bind "$0" /etc/os-release && mount -t tmpfs none /usr/src && exec "$@"'
    env = os.environ | {"XDG_CACHE_HOME": str(folder), "PATH": f"{folder}/bin:{os.environ['PATH']}"}
    env.pop("VMM_KERNEL_SOURCE", None)
    return attempt("unshare", "--mount", "--net", "sh", "-c", hide, folder / "os-release", *command, env=env)


@pytest.mark.parametrize(
    ("release", "query", "advice"),
    [
        ('ID=linuxmint\nID_LIKE="ubuntu debian"', "dpkg-query", "sudo apt-get install liburing-dev passt"),
        ("ID=fedora", "rpm", "sudo dnf install liburing-devel passt"),
        ("ID=arch", "pacman", "sudo pacman -S --needed liburing passt"),
    ],
)
def test_setup_names_what_another_distribution_lacks(tmp_path: Path, release, query, advice):
    setup = [tmp_path, release, REPOSITORY / "scripts/setup"]
    write_script(tmp_path / "bin" / query, 'case "$*" in *liburing* | *passt) exit 1 ;; esac; printf installed')
    done = on_distribution(*setup, "--no-tests")
    assert done.returncode == 1 and done.stderr.endswith(advice + "\n")
    write_script(tmp_path / "bin" / query, "printf installed")
    assert on_distribution(*setup, "--no-tests").returncode == 0
    done = on_distribution(*setup)
    assert done.returncode == 1 and "the system tests need Debian" in done.stderr


def test_without_debians_mirror_cmake_takes_shared_libraries_and_says_so(tmp_path: Path):
    cmake = [tmp_path, "ID=arch", "cmake", "-S", REPOSITORY, "-B", tmp_path / "build", "-GNinja", "-DVMM_TESTS=OFF"]
    done = on_distribution(*cmake)
    assert done.returncode == 0 and "linking the system's shared libraries" in done.stderr
    link = sh("ninja", "-C", tmp_path / "build", "-t", "commands", "vmm").splitlines()[-1]
    assert "libmicrohttpd.so" in link and "-static" not in link
    done = on_distribution(*cmake, "-DVMM_SYSTEM_LIBRARIES=OFF")
    assert done.returncode == 1 and "-DVMM_MICROHTTPD_TARBALL" in done.stderr


def test_the_kernels_source_need_not_be_debians(tmp_path: Path):
    """A real kernel takes too long, so this tree only has Linux's targets."""
    build = [tmp_path, "ID=fedora", REPOSITORY / "scripts/build-guest", "--output", tmp_path / "guest"]
    done = on_distribution(*build)
    assert done.returncode == 1 and "kernel.org" in done.stderr and "scripts/setup" not in done.stderr
    tree = tmp_path / "linux-6.12.1"
    (tree / "arch/x86").mkdir(parents=True)
    assert "is not the source of Linux" in on_distribution(*build, "--source", tree).stderr
    (tree / "Kconfig").touch()
    (tree / "Makefile").write_text(
        "allnoconfig:; cp $(KCONFIG_ALLCONFIG) $(O)/.config\n"
        "bzImage:; cp /bin/true $(O)/vmlinux; install -D Kbuild $(O)/arch/x86/boot/bzImage\n"
    )
    for form in "tarball", "tree":
        (tree / "Kbuild").write_text(form)
        source = tree if form == "tree" else shutil.make_archive(tree, "gztar", tmp_path, tree.name)
        done = on_distribution(*build, "--source", source)
        assert done.returncode == 0 and (tmp_path / "guest/bzImage").read_text() == form, done.stderr


def test_a_release_build_that_fails_leaves_no_package(tmp_path: Path):
    write_script(tmp_path / "engine", "cat >/dev/null; exit 1")
    done = script(
        "build-release", "--output", tmp_path / "out", env=os.environ | {"VMM_ENGINE": str(tmp_path / "engine")}
    )
    assert done.returncode == 1 and "the build in the container failed" in done.stderr
    assert not list((tmp_path / "out").iterdir())


def test_the_emulated_host_takes_input(tmp_path: Path):
    done = script("emulated-host", "-i", "sh", input="echo $((6 * 7)); exit 3\n", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (3, "42\n")
