"""A client for the API on its Unix socket. It is written out because importing http.client is slow when emulated."""

import json
import socket
from pathlib import Path
from typing import Any

from .host import TIMEOUT, wait_until


def restore_body(state: Path, memory: Path, **more) -> dict:
    backend = {"backend_type": "File", "backend_path": memory}
    return {"snapshot_path": state, "mem_backend": backend, "resume_vm": True, **more}


class Api:
    """Connects at its first call, waiting for the socket if need be, and keeps the connection."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self._stream = None

    def connect(self) -> bool:
        """Tries once."""
        if not self._stream:
            with socket.socket(socket.AF_UNIX) as connection:
                if connection.connect_ex(str(self.path)) == 0:
                    connection.settimeout(TIMEOUT)
                    self._stream = connection.makefile("rwb")
        return bool(self._stream)

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None

    def call(self, method: str, route: str, body: Any = None) -> tuple[int, Any]:
        """Returns the status and the reply: parsed if it is JSON, else text, or None. A body in bytes goes as it is."""
        self.send(method, route, body)
        return self.receive()

    def send(self, method: str, route: str, body: Any = None) -> None:
        wait_until(self.connect, f"the API at {self.path}")
        data = b"" if body is None else body if isinstance(body, bytes) else json.dumps(body, default=str).encode()
        head = f"{method} {route} HTTP/1.1\r\nHost: localhost\r\nAccept: application/json\r\n"
        if data:
            head += f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n"
        self._stream.write(head.encode() + b"\r\n" + data)
        self._stream.flush()

    def receive(self) -> tuple[int, Any]:
        status = self._stream.readline()
        assert status, "the VMM closed the connection"
        headers = {}
        while line := self._stream.readline().decode().strip().lower():
            name, _, value = line.partition(":")
            headers[name] = value.strip()
        reply = self._stream.read(int(headers.get("content-length", 0))).decode() or None
        if headers.get("connection") == "close":
            self.close()
        return int(status.split()[1]), json.loads(reply) if reply and "json" in headers["content-type"] else reply

    def must(self, method: str, route: str, body: Any = None) -> Any:
        status, reply = self.call(method, route, body)
        assert status < 300, f"{method} {route}: {status} {reply}"
        return reply

    def refused(self, method: str, route: str, body: Any = None) -> str:
        """The message of a request that must get a 400."""
        status, reply = self.call(method, route, body)
        assert status == 400, f"{method} {route}: {status} {reply}"
        return reply["fault_message"]

    def get(self, route: str) -> Any:
        return self.must("GET", route)

    def put(self, route: str, body: Any) -> Any:
        return self.must("PUT", route, body)

    def patch(self, route: str, body: Any) -> Any:
        return self.must("PATCH", route, body)

    def action(self, action_type: str) -> None:
        self.put("/actions", {"action_type": action_type})

    def pause(self) -> None:
        self.patch("/vm", {"state": "Paused"})

    def resume(self) -> None:
        self.patch("/vm", {"state": "Resumed"})

    def snapshot(self, state: Path, memory: Path, **more) -> None:
        """Pauses the VM and leaves it paused."""
        self.pause()
        self.put("/snapshot/create", {"snapshot_path": state, "mem_file_path": memory, **more})

    def restore(self, state: Path, memory: Path, **more) -> None:
        self.put("/snapshot/load", restore_body(state, memory, **more))
