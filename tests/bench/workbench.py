"""What the benchmarks of sandboxes and containers share."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import BUILD


@contextlib.contextmanager
def workbench() -> Iterator[None]:
    """Enters a new folder with vmm, vmm-runtime, runc and the guest, since the emulated host reads ours slowly.

    The cache of bases is there too, and starts empty."""
    with tempfile.TemporaryDirectory(prefix="vmm-bench-") as folder:
        os.chdir(folder)
        shutil.copytree(BUILD / "guest", "guest", ignore=lambda _, names: set(names) - {"vmlinux", "rootfs.img"})
        shutil.copy(BUILD / "vmm", "vmm")
        shutil.copy(shutil.which("runc") or "/usr/sbin/runc", "runc")
        os.symlink("vmm", "vmm-runtime")
        os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"
        os.environ |= {"XDG_RUNTIME_DIR": f"{folder}/guest", "VMM_CACHE_DIR": f"{folder}/bases"}
        Path("runtime.json").write_text(json.dumps({"cache_dir": f"{folder}/bases", "scratch_dir": folder}))
        yield


def make_bundle(bundle: Path, command: list[str]) -> None:
    """What `runc spec` makes, with BusyBox and no terminal."""
    (bundle / "rootfs/bin").mkdir(parents=True)
    shutil.copy("/bin/busybox", bundle / "rootfs/bin")
    (bundle / "rootfs/bin" / command[0]).symlink_to("busybox")
    subprocess.run(["runc", "spec"], cwd=bundle, check=True)
    config = json.loads((bundle / "config.json").read_text())
    config["process"] |= {"terminal": False, "args": command}
    (bundle / "config.json").write_text(json.dumps(config))
