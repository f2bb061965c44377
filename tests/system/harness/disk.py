"""The host's side of tests/guests/disk.c."""

import array
from collections.abc import Sequence
from pathlib import Path

from .config import VMM, drive, small_config
from .vmm import Vmm

SECTOR = 512
SECTORS = 4096  # of the usual image
BURST = 256  # sectors that the burst and load commands cover
OK, IOERR, UNSUPP = 0, 1, 2
T_IN, T_FLUSH = 0, 4
F_RO, F_FLUSH = 1 << 5, 1 << 9


def pattern(seed: int, sector: int = 0, count: int = SECTORS) -> bytes:
    """The data that the guest means by a seed."""
    first = seed << 48 | sector * SECTOR // 8
    return array.array("Q", range(first, first + count * SECTOR // 8)).tobytes()


class DiskGuest(Vmm):
    """Boots on one image, with `options` for its drive. Without an image it waits for a snapshot."""

    def __init__(
        self,
        image: Path | str | None,
        *,
        others: Sequence[dict] = (),
        memory: int = 128,
        binary: Path = VMM,
        prefix: Sequence[object] = (),
        **options,
    ) -> None:
        drives = [drive(image, **{"cache_type": "Writeback"} | options), *others]
        super().__init__(image and small_config("disk", drives=drives, memory=memory), binary=binary, prefix=prefix)
        if image:
            self.expect_or_close("READY\n")

    def answer(self) -> list[int]:
        return [int(number) for number in self.expect(r"=([\d ]*)\n")[1].split()]

    def do(self, command: str, *numbers: int) -> list[int]:
        self.send(f"{command} {' '.join(map(str, numbers))}\n")
        return self.answer()
