"""Sandboxes in a program that embeds libvmm.a."""

import subprocess

import pytest
from harness import BUILD, GUEST, TIMEOUT


@pytest.mark.linux
def test_sandboxes_and_their_jobs(tmp_path):
    command = [BUILD / "tests/library/test_sandbox", GUEST / "vmlinux", GUEST / "rootfs.img"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=6 * TIMEOUT)
    assert done.returncode == 0 and "OK ] nothing_is_left" in done.stdout, done.stdout + done.stderr
