"""The protocol between the launcher and agents, and between agents.

After a greeting line, both sides send frames: a kind byte, a length, and JSON or raw data.
An empty data frame ends a stream. An empty JSON object is a heartbeat.
"""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

# Raise this when a message or a stored file changes in a way that an older agent cannot read,
# or when its daemons must be replaced: see takeover/.
PROTOCOL = 2
GREETING = "sky-ext-agent"
HEARTBEAT_SECONDS = 5
LOST_CODE = 75  # A job exits with this when its machine went away under it.
TRAFFIC_MARK = "sky-ext: traffic: "  # A halting head logs the dollars by rank after this.
SAVED_MARK = ", buckets saved"  # This follows the cause that a node logs when it stops itself.
CHUNK = 1 << 16
_LARGEST_FRAME = 1 << 28
_LONGEST_PREAMBLE = 1 << 16


class Refusal(Exception):
    """What was asked cannot be done. The arguments are a message and, optionally, a hint."""


class Link:
    """One end of a connection, which raises EOFError or OSError when the other side is gone."""

    def __init__(self, read: Callable[[int], bytes], write: Callable[[bytes], object]) -> None:
        self._read = read
        self._write = write
        self._writing = threading.Lock()

    @classmethod
    def over(cls, reader: int, writer: int) -> Link:
        """Make a link over two descriptors.

        It is unbuffered, so that `select` tells the truth about `reader`.
        """

        def write(data: bytes) -> None:
            while data:
                data = data[os.write(writer, data) :]

        return cls(lambda size: os.read(reader, size), write)

    def greet(self) -> None:
        self._write(f"\n{GREETING} ready {PROTOCOL}\n".encode())

    def greeting(self) -> tuple[str, str]:
        """Return the greeting's word and the rest of its line.

        Login scripts may print before it.
        """
        line = b""
        for _ in range(_LONGEST_PREAMBLE):
            line += self._exactly(1)
            if line.endswith(b"\n"):
                first, _, rest = line.decode(errors="replace").strip().partition(" ")
                if first == GREETING:
                    word, _, detail = rest.partition(" ")
                    return word, detail
                line = b""
        raise EOFError("no greeting")

    def send(self, message: dict[str, Any] | bytes) -> None:
        if isinstance(message, bytes):
            kind, body = b"D", message
        else:
            kind, body = b"J", json.dumps(message).encode()
        header = kind + len(body).to_bytes(4, "big")
        with self._writing:
            for part in (header, body) if len(body) > CHUNK else (header + body,):
                self._write(part)

    def receive(self) -> dict[str, Any] | bytes:
        header = self._exactly(5)
        size = int.from_bytes(header[1:], "big")
        if header[:1] not in b"DJ" or size > _LARGEST_FRAME:
            raise EOFError("garbled frame")
        body = self._exactly(size)
        return body if header[:1] == b"D" else dict(json.loads(body))

    def stream(self) -> Iterator[bytes]:
        """Yield the data frames up to the empty one. An error reply in their place is raised."""
        while (frame := self.receive()) != b"":
            if isinstance(frame, bytes):
                yield frame
            elif "error" in frame:
                raise Refusal(*frame["error"])

    def reply(self) -> Any:
        while True:
            frame = self.receive()
            if isinstance(frame, dict) and "error" in frame:
                raise Refusal(*frame["error"])
            if isinstance(frame, dict) and "result" in frame:
                return frame["result"]

    def _exactly(self, size: int) -> bytes:
        parts = []
        while size:
            if not (part := self._read(size)):
                raise EOFError("the connection closed")
            parts.append(part)
            size -= len(part)
        return b"".join(parts)
