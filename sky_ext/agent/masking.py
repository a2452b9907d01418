"""Hides a job's secrets in the copies of its log that leave the node. Shared with the launcher."""

from __future__ import annotations

import mmap
import os
import re
from collections.abc import Iterable

MASK = b"***"
_SHORTEST = 4  # masking "1" would only ruin the log


class Secrets:
    def __init__(self, values: Iterable[str]) -> None:
        # Each line by itself, since the log puts a node's prefix between them.
        lines = {os.fsencode(line) for value in values for line in value.splitlines()}
        hidden = sorted((line for line in lines if len(line) >= _SHORTEST), key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, hidden)))
        self._overlap = len(hidden[0]) - 1 if hidden else 0

    def mask(self, data: bytes, final: bool) -> tuple[bytes, int]:
        """The start of `data`, masked, and its length. The rest may be the start of a secret."""
        if not self._overlap:
            return data, len(data)
        cut = len(data) if final else max(0, len(data) - self._overlap, data.rfind(b"\n") + 1)
        return hide(data, [match.span() for match in self._pattern.finditer(data)], cut)

    def spans(self, path: str) -> list[tuple[int, int]]:
        with open(path, "rb") as file:
            if not (self._overlap and file.seek(0, os.SEEK_END)):
                return []
            with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as log:
                return [match.span() for match in self._pattern.finditer(log)]


def hide(data: bytes, spans: Iterable[tuple[int, int]], cut: int) -> tuple[bytes, int]:
    parts, done = [], 0
    for start, end in spans:
        if end > 0 and start < cut:
            parts += [data[done : max(start, 0)], MASK]
            done = end
    return b"".join([*parts, data[done:cut]]), max(done, cut)
