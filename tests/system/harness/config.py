"""Where the build's files are, and configurations that use them."""

import os
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[3]
BUILD = REPOSITORY / "build"
VMM = Path(os.environ.get("VMM_BINARY", BUILD / "vmm")).absolute()
GUEST = BUILD / "guest"


def small_guest(name: str) -> Path:
    """The build of tests/guests/NAME.c."""
    return BUILD / "tests/guests" / f"{name}.elf"


def make_config(boot: dict, vcpus: int = 1, memory: int = 128, machine: dict | None = None, **sections) -> dict:
    """`machine` adds to machine-config. Other keywords are top-level keys, with _ for -."""
    return {
        "boot-source": boot,
        "machine-config": {"vcpu_count": vcpus, "mem_size_mib": memory, **(machine or {})},
        "drives": [],
        **{key.replace("_", "-"): value for key, value in sections.items()},
    }


def small_config(name: str = "probe", args: str = "mode=idle", **more) -> dict:
    """Boots a small guest. See make_config for `more`."""
    return make_config({"kernel_image_path": str(small_guest(name)), "boot_args": args}, **more)


def drive(path: Path | str, drive_id: str = "disk", **more) -> dict:
    return {"drive_id": drive_id, "path_on_host": str(path), "is_root_device": False, "is_read_only": False, **more}
