"""Sandboxes in a program that embeds libvmm.a."""

import pytest
from harness import BUILD, GUEST, TIMEOUT, attempt


@pytest.mark.linux
def test_sandboxes_and_their_jobs(tmp_path):
    command = [BUILD / "tests/library/test_sandbox", GUEST / "vmlinux", GUEST / "rootfs.img"]
    done = attempt(*command, cwd=tmp_path, timeout=6 * TIMEOUT)
    assert done.returncode == 0 and "OK ] nothing_is_left" in done.stdout, done.stdout + done.stderr
