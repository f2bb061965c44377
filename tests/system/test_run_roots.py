"""Other roots than the default: a real Debian from scripts/build-debian-root, and an installed one."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import GUEST, VMM, sh
from harness.host import NOBODY, nobody_with_kvm
from harness.run import output, refusal

pytestmark = pytest.mark.linux


@pytest.fixture(scope="module")
def image() -> Path:
    assert (GUEST / "debian.img").exists(), "run scripts/build-debian-root"
    return GUEST / "debian.img"


def test_a_c_program_is_compiled_from_shared_pages(image, tmp_path):
    (tmp_path / "hello.c").write_text('#include <stdio.h>\nint main(void) { return puts("hello") < 0; }\n')
    (tmp_path / "Makefile").write_text(
        "test:\n\t@mkdir dist && cc -o dist/hello hello.c && dist/hello\n"
        "\t@ls /sys/block | xargs; awk '/^Cached/ {print $$2}' /proc/meminfo\n"
    )
    said = output("run", "--root", image, "--copy-in", ".", "--copy-out", "dist", "--", "make", "test", cwd=tmp_path)
    greeting, devices, cached_kib = said.splitlines()
    assert (greeting, devices) == ("hello", "pmem0 vda")
    # The compiler alone is 30 MiB, and with DAX none of it is in the guest's page cache.
    assert int(cached_kib) < 8192
    assert sh(tmp_path / "dist/hello") == "hello\n"


def test_an_image_that_is_large_beside_memory_is_a_block_device(image):
    assert output("run", "--root", image, "--memory", "56M", "ls", "/sys/block") == "vda\nvdb\n"


@pytest.fixture
def installed() -> Iterator[Path]:
    """An installation that anyone can read, with an image made by vmm-image."""
    prefix = Path(sh("mktemp", "-d").strip())
    for folder in "bin", "share/vmm", "root/bin", "root/etc/vmm":
        (prefix / folder).mkdir(parents=True)
    shutil.copy(VMM, prefix / "bin/vmm")
    shutil.copy(GUEST / "vmlinux", prefix / "share/vmm")
    shutil.copy("/bin/busybox", prefix / "root/bin/sh")
    (prefix / "root/etc/vmm/env").write_text("FROM_IMAGE=a=b\n")
    sh(VMM, "image", "build", prefix / "root", prefix / "share/vmm/rootfs.img")
    sh("chown", "-R", NOBODY, prefix)
    yield prefix
    shutil.rmtree(prefix)


def test_an_installation_works_without_root_until_its_image_changes(installed):
    options = {"executable": installed / "bin/vmm", "cwd": installed, "env": {"TMPDIR": installed}} | nobody_with_kvm()
    output("template", "--memory", "64M", "template", **options)
    assert output("run", "--template", "template", "sh", "-c", "echo $FROM_IMAGE", **options) == "a=b\n"
    os.utime(installed / "share/vmm/rootfs.img", (0, 0))
    assert "make the template again" in refusal("run", "--template", "template", "true", **options)
