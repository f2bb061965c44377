"""Snapshot files as docs/snapshots.md describes them, a guest to fill them, and a page-fault handler."""

import contextlib
import errno
import os
import struct
import subprocess
from collections.abc import Iterator
from pathlib import Path

from harness import BUILD, VMM, Vmm, attempt, sh, small_config

HEADER = struct.Struct("<8sIIQQ")
MARK_OFFSET = 0xA0000
MIB = 1 << 20


def obey(vm: Vmm, commands: str) -> None:
    """See tests/guests/pages.c."""
    for command in commands.split():
        vm.send(command)
        assert vm.expect("(OK|WRONG)\n")[1] == "OK", command


def pages_config(track: bool = False, memory: int = 32, **more) -> dict:
    return small_config("pages", "", memory=memory, machine={"track_dirty_pages": track}, **more)


def load_request(state: Path, memory: Path, **more) -> dict:
    return {"snapshot_path": state, "mem_file_path": memory, "resume_vm": True, **more}


def create_request(state: Path, memory: Path, kind: str = "Full") -> dict:
    return {"snapshot_path": state, "mem_file_path": memory, "snapshot_type": kind}


def image(path: Path) -> Path:
    path.write_bytes(bytes(4096))
    os.truncate(path, 64 * MIB)
    return path


def merge(*arguments: object) -> None:
    sh(VMM, "snapshot", "merge", *arguments)


def copy(source: Path, folder: Path, sparse: str) -> Path:
    """With "never" all holes are filled, and with "always" all zeros become holes."""
    sh("cp", f"--sparse={sparse}", "--reflink=never", source, folder)
    return folder / source.name


def refused_merge(*arguments: object) -> str:
    done = attempt(VMM, "snapshot", "merge", *arguments)
    assert done.returncode == 1, done
    return done.stderr


def mark_id(memory: Path) -> bytes:
    with open(memory, "rb") as file:
        return os.pread(file.fileno(), 16, MARK_OFFSET + 8)


def _crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [entry >> 1 ^ (0x82F63B78 if entry & 1 else 0) for entry in table]
    return table


def crc32c(data: bytes) -> int:
    table, crc = _crc_table(), 0xFFFFFFFF
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ crc >> 8
    return crc ^ 0xFFFFFFFF


def records(body: memoryview) -> Iterator[tuple[memoryview, memoryview]]:
    """Each record's name and body."""
    while body:
        start = 1 + body[0] + 4
        end = start + int.from_bytes(body[start - 4 : start], "little")
        yield body[1 : start - 4], body[start:end]
        body = body[end:]


class StateFile:
    """A state file whose fields can be changed in place, and which is saved with a good checksum."""

    def __init__(self, path: Path) -> None:
        self.bytes = bytearray(path.read_bytes())
        self.end = HEADER.size + HEADER.unpack_from(self.bytes)[3]

    def fields(self, path: str) -> list[memoryview]:
        """The bodies of all records at a path such as "vcpu/state/regs"."""
        bodies = [memoryview(self.bytes)[HEADER.size : self.end]]
        for wanted in path.encode().split(b"/"):
            bodies = [inner for body in bodies for name, inner in records(body) if name == wanted]
        return bodies

    def field(self, path: str) -> memoryview:
        return self.fields(path)[0]

    def append(self, name: str, body: bytes) -> None:
        """Adds a top-level record to a file that holds no images."""
        self.bytes += bytes([len(name)]) + name.encode() + len(body).to_bytes(4, "little") + body
        self.end = len(self.bytes)
        struct.pack_into("<QQ", self.bytes, 16, self.end - HEADER.size, self.end)

    def save(self, path: Path) -> Path:
        self.bytes[12:16] = crc32c(self.bytes[16 : self.end]).to_bytes(4, "little")
        path.write_bytes(self.bytes)
        return path


def extents(path: Path) -> Iterator[tuple[int, int]]:
    """The start and end of each run of data."""
    with open(path, "rb", buffering=0) as file:
        end = 0
        try:
            while True:
                start = file.seek(end, os.SEEK_DATA)
                end = file.seek(start, os.SEEK_HOLE)
                yield start, end
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise


def overlay(source: Path, target: Path) -> None:
    """Merges by the holes, as Firecracker's rebase-snap and snapshot-editor do."""
    with open(source, "rb") as reader, open(os.open(target, os.O_WRONLY | os.O_CREAT), "wb") as writer:
        writer.truncate(source.stat().st_size)
        for start, end in extents(source):
            writer.seek(start)
            assert os.sendfile(writer.fileno(), reader.fileno(), start, end - start) == end - start


def data_bytes(path: Path) -> int:
    return sum(end - start for start, end in extents(path))


def assert_same_memory(first: Path, second: Path) -> None:
    assert first.stat().st_size == second.stat().st_size
    with open(first, "rb") as a, open(second, "rb") as b:
        for start, end in {*extents(first), *extents(second)}:
            for at in range(start, end, 1 << 20):
                size = min(end - at, 1 << 20)
                same = os.pread(a.fileno(), size, at) == os.pread(b.fileno(), size, at)
                assert same, f"the files differ within {size} bytes at {at:#x}"


@contextlib.contextmanager
def fault_handler(socket: Path, memory: Path) -> Iterator[subprocess.Popen]:
    """Serves one restore from `memory`. The next line of its stdout is the handshake."""
    with subprocess.Popen(
        [BUILD / "tests/guests/linux/fault_handler", socket, memory], stdout=subprocess.PIPE
    ) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            yield process
        finally:
            process.kill()
