"""Looks into a volume that is not in use."""

import re
from pathlib import Path

from harness import sh


def superblock(volume: Path) -> dict[str, str]:
    return dict(re.findall(r"^([^:\n]+):\s+(.*)$", sh("dumpe2fs", "-h", volume), re.MULTILINE))


def assert_clean(volume: Path) -> None:
    features = superblock(volume)["Filesystem features"].split()
    assert "has_journal" in features and "needs_recovery" not in features
    assert "? no" not in sh("e2fsck", "-fn", volume)


def read(volume: Path, name: str) -> str:
    return sh("debugfs", "-R", f"cat {name}", volume)
