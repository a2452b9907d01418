"""When the head got each part of a log. The launcher uses this too.

The times are in a file beside the log, so the log's own bytes stay as the job wrote them. That file
has one *mark* for each second in which there was output, however much: a position in the log, and
the Unix time that holds from there on.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import BinaryIO, NamedTuple, Tuple

SUFFIX = ".times"
UNKNOWN = 0  # This is the time of output that was logged without one.

Mark = Tuple[int, int]

_MARK = struct.Struct(">QI")
_HEADER = b"log times 1\n"  # It names the format, and is as long as a mark.


class Timed(NamedTuple):
    """A piece of a log. Its marks count from its own start."""

    data: bytes
    marks: Sequence[Mark] = ()

    def after(self, start: int) -> Timed:
        """Return the piece without its first `start` bytes."""
        marks = {max(0, at - start): second for at, second in self.marks}
        return Timed(self.data[start:], list(marks.items()) if start < len(self.data) else [])

    def split(self, size: int) -> Iterator[Timed]:
        """Yield the piece in parts of at most `size` bytes."""
        rest = self
        while rest.data:
            yield Timed(rest.data[:size], [mark for mark in rest.marks if mark[0] < size])
            rest = rest.after(size)

    def pack(self) -> bytes:
        return _packed([(len(self.marks), 0), *self.marks]) + self.data

    @classmethod
    def unpack(cls, frame: bytes) -> Timed:
        """Read what `pack` made. A node may send anything, so marks that do not fit are dropped."""
        count = sum(first for first, _ in _unpacked(frame[: _MARK.size]))
        end = (count + 1) * _MARK.size
        data, marks = frame[end:], dict(_unpacked(frame[_MARK.size : end]))
        return cls(data, sorted(mark for mark in marks.items() if mark[0] < len(data)))


def joined(pieces: Iterable[Timed]) -> Timed:
    parts, size = [], 0
    marks: list[Mark] = []
    for piece in pieces:
        parts.append(piece.data)
        marks += [(size + at, second) for at, second in piece.marks]
        size += len(piece.data)
    return Timed(b"".join(parts), marks)


def read(log: str, start: int, size: int) -> list[Mark]:
    """Return the marks of `size` bytes of a log, counted from `start`. The first one is at 0."""
    marks = {0: UNKNOWN}
    with suppress(OSError), open(log + SUFFIX, "rb") as file:
        if file.read(_MARK.size) == _HEADER:
            first, end = max(1, _find(file, start + 1) - 1), _find(file, start + size)
            marks.update((max(0, at - start), second) for at, second in _load(file, first, end))
    return list(marks.items()) if size else []


def write(log: str, start: int, marks: Sequence[Mark]) -> None:
    """Record the marks of a log from `start` on, in place of any that it had from there.

    A full disk costs only the times.
    """
    flags = os.O_RDWR | os.O_CREAT
    with suppress(OSError), open(os.open(log + SUFFIX, flags, 0o600), "r+b") as file:
        if not _HEADER.startswith(file.read(_MARK.size)):  # A newer release wrote it.
            return
        file.seek(0)
        file.write(_HEADER)
        end = _find(file, start)
        last = sum(second for _, second in _load(file, max(1, end - 1), end))
        file.truncate(file.seek(end * _MARK.size))
        for at, second in {0: UNKNOWN, **dict(marks)}.items():
            if second != last:
                file.write(_MARK.pack(start + at, last := second))


def forget(log: str, end: int) -> None:
    """Drop the marks of the part before `end`, which is no longer kept."""
    with suppress(OSError), open(log + SUFFIX, "rb") as file:
        if file.read(_MARK.size) == _HEADER:
            file.seek(max(1, _find(file, end + 1) - 1) * _MARK.size)
            draft = f"{log}{SUFFIX}.part"
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as kept:
                kept.write(_HEADER + file.read())
            os.replace(draft, log + SUFFIX)


def _find(file: BinaryIO, position: int) -> int:
    """Return the number of the first mark at or after `position`. The header is number 0."""
    low, high = 1, file.seek(0, os.SEEK_END) // _MARK.size
    while low < high:
        middle = (low + high) // 2
        if any(at < position for at, _ in _load(file, middle, middle + 1)):
            low = middle + 1
        else:
            high = middle
    return low


def _load(file: BinaryIO, first: int, end: int) -> list[Mark]:
    file.seek(first * _MARK.size)
    return _unpacked(file.read(max(0, end - first) * _MARK.size))


def _packed(marks: Iterable[Mark]) -> bytes:
    return b"".join(_MARK.pack(*mark) for mark in marks)


def _unpacked(data: bytes) -> list[Mark]:
    return list(_MARK.iter_unpack(data[: len(data) - len(data) % _MARK.size]))
