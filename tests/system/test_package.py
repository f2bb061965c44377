"""The packages, unpacked outside the checkout, and the manual's examples built against them.

Compiling on the emulated host would take minutes, so these tests run here and send only their guests there.
"""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import BUILD, REPOSITORY, TIMEOUT, sh
from manual import example

FILES = [
    "bin/vmm",
    "bin/vmm-image",
    "bin/vmm-runtime",
    "bin/vmm-net-slots",
    "libexec/vmm/firecracker",
    "libexec/vmm/jailer",
    "include/vmm.h",
    "include/vmm_container.h",
    "include/vmm_fork.h",
    "include/vmm_guest.h",
    "include/vmm_sandbox.h",
    "lib/libvmm.a",
    "lib/pkgconfig/vmm.pc",
    "lib/cmake/vmm/vmm-config.cmake",
    "share/man/man1/vmm.1",
    "share/bash-completion/completions/vmm",
    "share/vmm/vmlinux",
    "share/vmm/rootfs.img",
    "share/doc/vmm/docs/packages.md",
    "share/doc/vmm/licences/libarchive",
    "share/doc/vmm/licences/libmicrohttpd",
    "share/doc/vmm/licences/LGPL-2.1",
]
WAYS = ["pkg-config", "find_package", "FetchContent"]


def listing(folder: Path) -> set[str]:
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def outside(tmp_path_factory) -> Path:
    folder = tmp_path_factory.mktemp("outside")
    sh("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", folder, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def prefix(outside) -> Path:
    sh("dpkg-deb", "--extract", *outside.glob("vmm_*_amd64.deb"), outside / "root")
    return outside / "root/usr"


def write_examples(folder: Path) -> Path:
    """Writes out the blocks of the manual that begin with a file's name."""
    folder.mkdir()
    for page in ("libvmm.md", "functions.md", "sandboxes.md"):
        text = (REPOSITORY / "docs" / page).read_text()
        for block, name in re.findall(r"```\w+\n((?:/\*|#) (\S+\.\w+)(?: \*/)?\n.*?)```", text, re.DOTALL):
            (folder / name).write_text(block)
    return folder


def make_repository(folder: Path) -> str:
    """A git repository of the sources as they are now, committed or not."""
    unwanted = shutil.ignore_patterns(".git", "build", "build-address", "build-thread", "build-fuzz", "tests")
    shutil.copytree(REPOSITORY, folder, ignore=unwanted)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    sh(*git, "init", "--initial-branch=main")
    sh(*git, "add", ".")
    sh(*git, "commit", "--message=Sources")
    return folder.as_uri()


def build_with_cmake(folder: Path, *options: str) -> None:
    sh("cmake", "-G", "Ninja", "-DCMAKE_C_FLAGS=-Wall -Wextra -Werror", *options, ".", cwd=folder)
    sh("cmake", "--build", folder)


@pytest.fixture(scope="module")
def projects(outside, prefix) -> dict[str, Path]:
    folders = {way: write_examples(outside / way) for way in WAYS}
    installed = os.environ | {"PKG_CONFIG_PATH": prefix / "lib/pkgconfig"}
    sh("sh", "-ec", example("library"), cwd=folders["pkg-config"], env=installed)
    build_with_cmake(folders["find_package"], f"-DCMAKE_PREFIX_PATH={prefix}")
    repository = make_repository(outside / "repository")
    build_with_cmake(folders["FetchContent"], "-DCMAKE_DISABLE_FIND_PACKAGE_vmm=ON", f"-DVMM_REPOSITORY={repository}")
    return folders


@pytest.fixture(scope="module")
def outputs(outside, prefix, projects) -> dict[str, str]:
    """What each command printed on a host that can run Linux guests, with its status as the last line."""
    guest = [prefix / "share/vmm/vmlinux", prefix / "share/vmm/rootfs.img"]
    arguments = 'console=ttyS0 quiet reboot=k init=/bin/sh -- -c "echo booted-$((6*7)); reboot -f"'
    commands = {"run": [prefix / "bin/vmm", "run", "--", "uname", "-s"]}
    commands["sort"] = [projects["pkg-config"] / "sort", *guest]
    (outside / "words").write_text("pear\napple\n")
    for way, folder in projects.items():
        commands[f"boot-{way}"] = [folder / "boot", *guest, arguments]
        commands[f"call-{way}"] = [folder / "call", folder / "upper", "Hello, world"]
    lines = [
        f"{shlex.join(map(str, words))} >{name}.out 2>&1; echo $? >>{name}.out" for name, words in commands.items()
    ]
    kind = sh("bash", "-c", '. "$0" && kvm_kind', REPOSITORY / "scripts/common.sh").strip()
    host = [] if kind == "hardware" else [REPOSITORY / "scripts/emulated-host"]
    if host:
        lines.insert(0, "mount -t tmpfs scratch /var/tmp")  # it is read-only there
    sh(*host, "sh", "-c", "\n".join(lines), cwd=outside, input="")
    return {name: (outside / f"{name}.out").read_text() for name in commands}


def test_both_packages_and_the_installation_hold_the_same_files(outside, prefix):
    sh("tar", "--extract", "--file", *outside.glob("vmm-*.tar.gz"), "--one-top-level=tarball", "--strip=1", cwd=outside)
    sh("cmake", "--install", BUILD, "--prefix", outside / "installed")
    assert set(FILES) <= listing(prefix) == listing(outside / "tarball") == listing(outside / "installed")
    assert listing(prefix / "bin") == {"vmm", "vmm-image", "vmm-net-slots", "vmm-runtime"}


def test_the_other_names_behave_as_those_programs(prefix):
    assert sh(prefix / "libexec/vmm/firecracker", "--version").startswith("Firecracker v")
    assert "--exec-file" in sh(prefix / "libexec/vmm/jailer", "--help")
    assert "--max-size" in sh(prefix / "bin/vmm-image", "--help")


def test_nothing_for_builders_points_into_the_checkout(prefix):
    files = [*(prefix / "lib/pkgconfig").iterdir(), *(prefix / "lib/cmake/vmm").iterdir()]
    assert [file.name for file in files if str(REPOSITORY) in file.read_text()] == []


def test_the_installed_executable_runs_a_command_in_linux(outputs):
    assert outputs["run"] == "Linux\n0\n"


@pytest.mark.parametrize("way", WAYS)
def test_the_examples_run(outputs, way):
    assert outputs[f"call-{way}"] == "HELLO, WORLD\n0\n"
    assert "booted-42\n" in outputs[f"boot-{way}"] and outputs[f"boot-{way}"].endswith("\n0\n")


def test_the_sandbox_example_runs(outputs, outside):
    assert outputs["sort"] == "2\n0\n" and (outside / "sorted").read_text() == "apple\npear\n"


def test_the_library_alone_needs_no_http_json_or_seccomp_package(projects):
    folder = projects["FetchContent"]
    headers = sh("ninja", "-C", folder, "-t", "deps")
    commands = sh("ninja", "-C", folder, "-t", "commands") + (folder / "CMakeCache.txt").read_text()
    assert "liburing.h" in headers and "liburing.a" in commands
    assert not re.findall(r"\b(?:microhttpd|jansson|include/seccomp|sys/capability)\.h", headers)
    assert not re.findall(r"(?:lib|-l)(?:microhttpd|jansson|seccomp|cap)\.?(?:a|so)?\b(?!'s)", commands)


def test_the_library_alone_builds_without_a_static_c_library(projects, tmp_path):
    flags = ["-DVMM_LIBRARY_ONLY=ON", "-DVMM_HAS_STATIC_LIBC=OFF", "-DCMAKE_BUILD_TYPE=None"]
    sh("cmake", "-G", "Ninja", "-S", REPOSITORY, "-B", tmp_path, *flags)
    sh("cmake", "--build", tmp_path, timeout=10 * TIMEOUT)
    program = tmp_path / "sort"
    sh(
        "cc",
        "-I",
        REPOSITORY / "include",
        "-o",
        program,
        projects["pkg-config"] / "sort.c",
        tmp_path / "libvmm.a",
        "-luring",
    )
    done = subprocess.run([program, "vmlinux", "rootfs.img"], capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode and "static glibc" in done.stderr
