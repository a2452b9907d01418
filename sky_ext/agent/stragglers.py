"""Waits for the processes that a job's script left behind, which may be writing its results."""

from __future__ import annotations

import os
import time
from collections.abc import Collection
from contextlib import suppress

from . import results, signatures

_QUIET_SECONDS = 30  # A process that has not touched the results for this long is a daemon.
_TRICKLE_SECONDS = 90  # One that has only trickled into them for this long is a logger.
_LONGEST_SECONDS = 3600
_BULK_BYTES = 1 << 20  # Each further amount like this shows that real work is under way.
_GAP = 1.0


class Stragglers:
    def __init__(self, job_id: int) -> None:
        self._job_id = job_id
        self._began = self._last_write = self._last_bulk = time.monotonic()
        self._next_look = self._began + _GAP
        self._seen = results.current_files(job_id)
        self._bytes = 0
        self._was_told = False
        self.have_written = False

    def is_news(self) -> bool:
        """Return True once, when the wait has become long enough to mention."""
        is_due = not self._was_told and time.monotonic() - self._began > 2 * _GAP
        self._was_told = self._was_told or is_due
        return is_due

    def may_finish(self, pids: Collection[int]) -> bool:
        """Tell whether these processes, which still run, are worth waiting for."""
        if (now := time.monotonic()) >= self._next_look:
            self._look(pids)
            self._next_look = time.monotonic() + max(_GAP, 4 * (time.monotonic() - now))
        return (
            now - self._last_write < _QUIET_SECONDS
            and now - self._last_bulk < _TRICKLE_SECONDS
            and now - self._began < _LONGEST_SECONDS
        )

    def _look(self, pids: Collection[int]) -> None:
        before, self._seen = self._seen, results.current_files(self._job_id)
        for path, signature in self._seen.items():
            if signature != (old := before.get(path, "?")):
                self._bytes += abs(signatures.size(signature) - signatures.size(old))
        if self._seen != before or _open_for_writing(pids) & self._seen.keys():
            self._last_write, self.have_written = time.monotonic(), True
        if self._bytes >= _BULK_BYTES:
            self._last_bulk, self._bytes = time.monotonic(), 0


def _open_for_writing(pids: Collection[int]) -> set[str]:
    found = set()
    for folder in (f"/proc/{pid}/fd" for pid in pids):
        with suppress(OSError):
            for link in (f"{folder}/{name}" for name in os.listdir(folder)):
                with suppress(OSError):
                    if os.lstat(link).st_mode & 0o200:  # The link's mode tells how it was opened.
                        found.add(os.readlink(link))
    return found
