"""A backing store that a test can stall and fail: one file on a FUSE filesystem, served by a thread of the test."""

import collections
import ctypes
import errno
import os
import stat
import struct
import threading
from pathlib import Path
from typing import Self

from .host import sh, wait_until

# From linux/fuse.h.
LOOKUP, FORGET, GETATTR, SETATTR, OPEN, READ, WRITE, RELEASE, FSYNC = 1, 2, 3, 4, 14, 15, 16, 18, 20
STATFS, FLUSH, INIT, INTERRUPT, BATCH_FORGET = 17, 25, 26, 36, 42
ASYNC_READ, BIG_WRITES = 1, 32
IN_HEADER, WRITE_HEADER = 40, 40
ROOT, FILE = 1, 2
MAX_WRITE = 128 << 10
MNT_FORCE, MNT_DETACH = 1, 2
NAMES = {READ: "read", WRITE: "write", FSYNC: "sync", FLUSH: "close"}

libc = ctypes.CDLL(None, use_errno=True)


class Store:
    """`path` is the file. `cached` is what it holds, and `durable` what it held when the last good sync began.

    Calls are named "read", "write", "sync" and "close", and `calls` counts them as they arrive.
    """

    def __init__(self, folder: Path, contents: bytes) -> None:
        self.path = folder / "image"
        self.cached, self.durable = bytearray(contents), contents
        self.calls = collections.Counter()
        self._stalled, self._held, self._failures = set(), [], {}
        self._lasting_failures = {}
        self._lock = threading.Lock()
        if not os.path.exists("/dev/fuse"):  # a module on the older emulated hosts, which have no udev
            sh(Path("/proc/sys/kernel/modprobe").read_text().strip(), "fuse")
        self._device = os.open("/dev/fuse", os.O_RDWR)
        folder.mkdir()
        options = f"fd={self._device},rootmode=40000,user_id=0,group_id=0".encode()
        assert libc.mount(b"store", bytes(folder), b"fuse", 0, options) == 0, os.strerror(ctypes.get_errno())
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def stall(self, *names: str) -> None:
        self._stalled.update(names)

    def await_stalled(self, count: int = 1) -> None:
        wait_until(lambda: len(self._held) >= count, f"{count} stalled calls")

    def step(self) -> None:
        """Answers the calls that are stalled now, and stalls later ones."""
        with self._lock:
            while self._held:
                self._answer(*self._held.pop(0))

    def release(self) -> None:
        self._stalled.clear()
        self.step()

    def fail_once(self, name: str, code: int = errno.EIO) -> None:
        """As Linux does with a write that it has lost: one sync hears of it, and the next succeeds."""
        self._failures[name] = code

    def fail_always(self, name: str, code: int) -> None:
        self._lasting_failures[name] = code

    def _serve(self) -> None:
        while True:
            try:
                message = os.read(self._device, 2 * MAX_WRITE)
            except OSError as error:
                if error.errno in (errno.ENODEV, errno.ECONNABORTED):
                    return
                continue
            opcode, unique, node = struct.unpack_from("<4xIQQ", message)
            body = bytes(self.cached) if opcode == FSYNC else message[IN_HEADER:]
            with self._lock:
                self.calls[NAMES.get(opcode)] += 1
                if NAMES.get(opcode) in self._stalled:
                    self._held.append((opcode, unique, node, body))
                elif opcode not in (FORGET, BATCH_FORGET, INTERRUPT):
                    self._answer(opcode, unique, node, body)

    def _answer(self, opcode: int, unique: int, node: int, body: bytes) -> None:
        name = NAMES.get(opcode)
        reply = self._failures.pop(name, None) or self._lasting_failures.get(name) or self._work(opcode, node, body)
        code, data = (reply, b"") if isinstance(reply, int) else (0, reply)
        try:
            os.write(self._device, struct.pack("<IiQ", 16 + len(data), -code, unique) + data)
        except FileNotFoundError:  # the caller was killed
            return

    def _attributes(self, node: int) -> bytes:
        mode = stat.S_IFDIR | 0o755 if node == ROOT else stat.S_IFREG | 0o644
        return struct.pack("<QQ44xII20x", node, len(self.cached), mode, 1)

    def _work(self, opcode: int, node: int, body: bytes) -> bytes | int:
        """The reply, or an errno."""
        if opcode == INIT:
            return struct.pack("<4I2HI40x", 7, 31, 0, ASYNC_READ | BIG_WRITES, 64, 64, MAX_WRITE)
        if opcode == LOOKUP:
            found = body == b"image\0"
            return struct.pack("<4Q8x", FILE, 0, 3600, 3600) + self._attributes(FILE) if found else errno.ENOENT
        if opcode in (GETATTR, SETATTR):
            return struct.pack("<Q8x", 3600) + self._attributes(node)
        if opcode in (READ, WRITE):
            offset, size = struct.unpack_from("<8xQI", body)
            if opcode == READ:
                return bytes(self.cached[offset : offset + size])
            self.cached[offset : offset + size] = body[WRITE_HEADER:]
            return struct.pack("<I4x", size)
        if opcode == FSYNC:
            self.durable = body
        return {OPEN: bytes(16), STATFS: bytes(80), RELEASE: b"", FSYNC: b"", FLUSH: b""}.get(opcode, errno.ENOSYS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
        libc.umount2(bytes(self.path.parent), MNT_FORCE | MNT_DETACH)
        self._thread.join()
        os.close(self._device)
