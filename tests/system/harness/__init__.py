"""Starts VMM processes and talks to them and their guests. docs/development.md has an example."""

from .api import Api
from .config import BUILD, GUEST, REPOSITORY, VMM, drive, small_config, small_guest
from .host import HOST_KERNEL, TIMEOUT, attempt, cpu_seconds, make_tap, mounted, private_network, sh, wait_until
from .linux import LINUX_ARGS, Linux, linux_config
from .vmm import Vmm

__all__ = [
    "BUILD",
    "GUEST",
    "HOST_KERNEL",
    "LINUX_ARGS",
    "REPOSITORY",
    "TIMEOUT",
    "VMM",
    "Api",
    "Linux",
    "Vmm",
    "attempt",
    "cpu_seconds",
    "drive",
    "linux_config",
    "make_tap",
    "mounted",
    "private_network",
    "sh",
    "small_config",
    "small_guest",
    "wait_until",
]
