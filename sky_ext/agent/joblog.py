"""Merges the output of a job's nodes into one log, and finds its end."""

from __future__ import annotations

import mmap
import os
import re
import time
from contextlib import suppress

from .wire import CHUNK

_HOLD_SECONDS = 0.25  # how long the start of a line waits for its end
_RETURN = re.compile(rb"\r(?=[^\n])")


class JobLog:
    """Lines stay whole and carry their node's prefix. An empty prefix leaves bytes as they are."""

    def __init__(self, path: str) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND)
        self._held: dict[bytes, tuple[bytes, float]] = {}
        self._open: bytes | None = None  # the prefix of the line that the log ends in
        self._open_is_bar = False

    def add(self, prefix: bytes, data: bytes) -> None:
        held, since = self._held.pop(prefix, (b"", time.monotonic()))
        data = held + data
        cut = data.rfind(b"\n") + 1
        if not prefix or len(data) - cut > CHUNK:
            cut = len(data)
        if cut:
            self._write(prefix, data[:cut])
        if data[cut:]:
            self._held[prefix] = (data[cut:], time.monotonic() if cut else since)

    def flush(self, older_than: float = _HOLD_SECONDS) -> None:
        for prefix, (data, since) in list(self._held.items()):
            if time.monotonic() - since >= older_than:
                del self._held[prefix]
                self._write(prefix, data)

    def remark(self, text: str) -> None:
        self.flush(0)
        self._write(b"sky-ext: ", text.encode(errors="replace") + b"\n")

    def _write(self, prefix: bytes, data: bytes) -> None:
        lead = b""
        # Progress bars of several nodes take turns on one line, and do not scroll the log away.
        if self._open not in (None, prefix) and not (self._open_is_bar and data[:1] == b"\r"):
            lead = b"\n"
        if self._open != prefix and not _RETURN.match(data):
            lead += prefix
        self._open_is_bar = b"\r" in data[data.rfind(b"\n") + 1 :]
        self._open = None if data.endswith((b"\n", b"\r")) else prefix
        if prefix:
            data = data[:-1].replace(b"\n", b"\n" + prefix) + data[-1:]
            data = _RETURN.sub(lambda _: b"\r" + prefix, data)
        with suppress(OSError):  # a full disk costs the log, not the job
            os.write(self._file, lead + data)


def tail(path: str, lines: int) -> tuple[bytes, int]:
    """A log's last lines, each as a terminal would show it in the end, and the log's size."""
    with open(path, "rb") as file:
        if not (size := file.seek(0, os.SEEK_END)):
            return b"", 0
        with mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ) as log:
            found: list[bytes] = []
            end = size
            while end and len(found) < lines:
                start = log.rfind(b"\n", 0, end - 1) + 1
                text_end = end
                while text_end > start and log[text_end - 1] in b"\r\n":
                    text_end -= 1
                found.append(log[max(start, log.rfind(b"\r", start, text_end) + 1) : end])
                end = start
    return b"".join(reversed(found)), size
