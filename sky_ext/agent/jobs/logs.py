"""A job's log: merging its nodes' output, finding its end, and masking its secrets.

Secrets are masked in the copies that leave the node. The launcher uses this too.
"""

from __future__ import annotations

import bisect
import mmap
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress

from ..wire import CHUNK
from . import log_times
from .log_times import Mark, Timed

_HOLD_SECONDS = 0.25  # The start of a line waits this long for its end.
_RETURN = re.compile(rb"\r(?=[^\n])")

MASK = b"***"
_SHORTEST = 4  # Masking "1" would only ruin the log.


class JobLog:
    """A job's log, in which lines stay whole and carry their node's prefix.

    An empty prefix leaves bytes as they are.
    """

    def __init__(self, path: str) -> None:
        self._path, self._file = path, os.open(path, os.O_WRONLY | os.O_APPEND)
        self._second = log_times.UNKNOWN  # This is the time of the last write.
        self._held: dict[bytes, tuple[bytes, float]] = {}
        self._open: bytes | None = None  # This is the prefix of the line that the log ends in.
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
        with suppress(OSError):  # A full disk costs the log, not the job.
            if (second := int(time.time())) != self._second:
                self._second = second
                log_times.write(self._path, os.fstat(self._file).st_size, [(0, second)])
            os.write(self._file, lead + data)


class Secrets:
    def __init__(self, values: Iterable[str]) -> None:
        # Each line by itself, since the log puts a node's prefix between them.
        lines = {os.fsencode(line) for value in values for line in value.splitlines()}
        hidden = sorted((line for line in lines if len(line) >= _SHORTEST), key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, hidden)))
        self._overlap = len(hidden[0]) - 1 if hidden else 0

    def mask(self, data: bytes, final: bool) -> tuple[bytes, int]:
        """Return the start of `data`, masked, and its length.

        The rest may be the start of a secret.
        """
        masked, taken = self.mask_timed(Timed(data), final)
        return masked.data, taken

    def mask_timed(self, piece: Timed, final: bool) -> tuple[Timed, int]:
        """Do what `mask` does, and move the marks along with their text."""
        data = piece.data
        if not self._overlap:
            return piece, len(data)
        cut = len(data) if final else max(0, len(data) - self._overlap, data.rfind(b"\n") + 1)
        return hide(piece, [match.span() for match in self._pattern.finditer(data)], cut)

    def spans(self, path: str) -> list[tuple[int, int]]:
        with open(path, "rb") as file:
            if not (self._overlap and file.seek(0, os.SEEK_END)):
                return []
            with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as log:
                return [match.span() for match in self._pattern.finditer(log)]


def tail(path: str, lines: int) -> tuple[bytes, int]:
    """Return a log's last lines, each as a terminal would leave it, and the log's size."""
    found, size = _last_lines(path, lines)
    return b"".join(line for _, line in found), size


def timed_tail(path: str, lines: int, log: str, base: int = 0) -> tuple[Timed, int]:
    """Do what `tail` does, with times. `path` holds the part of `log` that begins at `base`."""
    found, size = _last_lines(path, lines)
    first = found[0][0] if found else size
    marks = log_times.read(log, base + first, size - first)
    starts = [first + at for at, _ in marks]
    timed = (Timed(line, [(0, marks[bisect.bisect(starts, at) - 1][1])]) for at, line in found)
    return log_times.joined(timed), size


def _last_lines(path: str, lines: int) -> tuple[list[tuple[int, bytes]], int]:
    """Return the position and the text of each of the last lines, and the log's size."""
    with open(path, "rb") as file:
        if not (size := file.seek(0, os.SEEK_END)):
            return [], 0
        with mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ) as log:
            found: list[tuple[int, bytes]] = []
            end = size
            while end and len(found) < lines:
                start = log.rfind(b"\n", 0, end - 1) + 1
                text_end = end
                while text_end > start and log[text_end - 1] in b"\r\n":
                    text_end -= 1
                shown = max(start, log.rfind(b"\r", start, text_end) + 1)
                found.append((shown, log[shown:end]))
                end = start
    return found[::-1], size


def hide(piece: Timed, spans: Iterable[tuple[int, int]], cut: int) -> tuple[Timed, int]:
    """Return a piece up to `cut` with these spans masked, and how much of it that has taken."""
    parts, done, shrunk = [], 0, 0
    waiting: list[Mark] = list(piece.marks)[::-1]
    marks = {}
    for start, end in spans:
        if end > 0 and start < cut:
            start = max(start, 0)
            parts += [piece.data[done:start], MASK]
            while waiting and waiting[-1][0] < end:
                at, second = waiting.pop()
                marks[(at if at <= start else start + len(MASK)) - shrunk] = second
            done, shrunk = end, shrunk + end - start - len(MASK)
    data = b"".join([*parts, piece.data[done:cut]])
    marks.update((at - shrunk, second) for at, second in reversed(waiting))
    return Timed(data, [mark for mark in marks.items() if mark[0] < len(data)]), max(done, cut)
