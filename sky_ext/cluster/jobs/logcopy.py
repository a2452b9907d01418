"""The local copy of an attached job's log, which outlives the cluster."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from sky_ext import home
from sky_ext.state.records import Rental

_MASK = b"***"
_SHORTEST_SECRET = 4  # masking "1" would only ruin the log


def folder(rental: Rental) -> Path:
    return home.path() / "logs" / rental.name_on_cloud


def path(rental: Rental, job_id: int) -> Path:
    return folder(rental) / f"{job_id}.log"


def latest(rental: Rental) -> int:
    return max((int(file.stem) for file in folder(rental).glob("[0-9]*.log")), default=0)


class LogCopy:
    """Masks secrets, even across pieces. A full disk ends the copy and not the stream."""

    def __init__(self, rental: Rental, job_id: int, secrets: Iterable[str]) -> None:
        # Each line by itself, since the log puts a node's prefix between them.
        lines = {os.fsencode(line) for secret in secrets for line in secret.splitlines()}
        hidden = sorted((line for line in lines if len(line) >= _SHORTEST_SECRET), key=len)
        self._pattern = re.compile(b"|".join(map(re.escape, reversed(hidden)))) if hidden else None
        self._overlap = len(hidden[-1]) - 1 if hidden else 0
        self._held = b""
        home.folder("logs", rental.name_on_cloud)
        home.write(path(rental, job_id), "")
        self._file = path(rental, job_id).open("ab", buffering=0)

    def add(self, data: bytes) -> None:
        if self._pattern:
            data = self._held + data
            cut = max(0, len(data) - self._overlap, data.rfind(b"\n") + 1)
            for match in self._pattern.finditer(data):
                if match.start() < cut < match.end():
                    cut = match.end()
            data, self._held = self._pattern.sub(_MASK, data[:cut]), data[cut:]
        with suppress(OSError):
            self._file.write(data)

    def close(self) -> None:
        with suppress(OSError), self._file:
            if self._pattern:
                self._file.write(self._pattern.sub(_MASK, self._held))
