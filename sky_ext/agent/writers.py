"""Which files are open for writing, and which ones a job left half written as it was killed."""

from __future__ import annotations

import os
import re
import signal
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from . import node, processes

_LOOK_SECONDS = 0.9
_DYING_NS = 10**9  # for which a process that is about to be killed may still write


def being_written(folder: str) -> dict[str, bool]:
    """The files in a folder that are open for writing, and whether only for appending."""
    inside = os.path.realpath(folder) + "/"
    found: dict[str, bool] = {}
    pids = filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ())
    for _, path, flags in _descriptors(map(int, pids), inside):
        name = path[len(inside) :]
        found[name] = found.get(name, True) and bool(flags & os.O_APPEND)
    return found


class Watch:
    """Follows a job's open files, in case it is killed from elsewhere, as for lack of memory."""

    def __init__(self) -> None:
        self._looked = 0.0
        self._open: dict[str, tuple[int, int]] = {}  # the writer and the time of each file
        self._unclosed: dict[str, int] = {}  # of writers that ended since the previous look

    def tick(self) -> None:
        if time.monotonic() - self._looked > _LOOK_SECONDS:
            self._looked = time.monotonic()
            self.look()

    def look(self) -> None:
        """Note the open files. A dying process shows none, which is no proof that it finished."""
        before, self._unclosed = self._open, {}
        self._open = {path: (pid, at) for pid, path, at in _written(processes.descendants())}
        for path in before.keys() - self._open.keys():
            pid, at = before[path]
            try:
                if processes.is_exiting(pid):
                    self._open[path] = pid, at
            except OSError:
                self._unclosed[path] = at

    def note_death(self) -> None:
        """They may have been finished since the last look, so the marks are not certain."""
        times = {**self._unclosed, **{path: at for path, (_, at) in self._open.items()}}
        _mark({path: [at, time.time_ns(), False] for path, at in times.items()})


def note_signal(pids: Iterable[int], number: int) -> None:
    """Remember the files that this signal is about to leave half written."""
    marks, may_finish = {}, set()
    for pid, path, at in _written(pids):
        with suppress(OSError):
            if number != signal.SIGKILL and _outlives(pid, number):
                may_finish.add(path)
            marks[path] = [at, at if path in may_finish else time.time_ns() + _DYING_NS, True]
    _mark(marks)


def cut_short(shown_at: str, folder: str, saved: dict[str, int]) -> set[str]:
    """The files whose writer was killed, and that nobody has written since.

    `saved` has the sizes of their whole versions, and jobs see the folder `shown_at`.
    """
    marks, inside, found = node.load(_marks()) or {}, os.path.realpath(shown_at), set()
    for name, size in saved.items():
        if mark := marks.get(f"{inside}/{name}"):
            (first, last, is_certain), status = mark, os.stat(f"{folder}/{name}")
            if first <= status.st_mtime_ns <= last and (is_certain or status.st_size < size):
                found.add(name)
    return found


def _mark(marks: dict[str, list[int]]) -> None:
    """Each has the span of times at which its file is a fragment, and whether that is certain."""
    if marks:
        with suppress(OSError):
            node.save(_marks(), {**(node.load(_marks()) or {}), **marks})


def _written(pids: Iterable[int]) -> Iterator[tuple[int, str, int]]:
    """The process, path and time of each file that is open only for writing, unlike a database."""
    for pid, path, flags in _descriptors(pids, "/"):
        with suppress(OSError):
            if not flags & os.O_RDWR and stat.S_ISREG((status := os.stat(path)).st_mode):
                yield pid, path, status.st_mtime_ns


def _descriptors(pids: Iterable[int], inside: str) -> Iterator[tuple[int, str, int]]:
    """The process, path and flags of each descriptor that is open for writing."""
    for pid in pids:
        with suppress(OSError):
            for number in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    link = f"/proc/{pid}/fd/{number}"
                    path = os.readlink(link)
                    if path.startswith(inside) and os.lstat(link).st_mode & stat.S_IWUSR:
                        yield pid, path, _field(f"/proc/{pid}/fdinfo/{number}", "flags", 8)


def _outlives(pid: int, number: int) -> bool:
    masks = (_field(f"/proc/{pid}/status", name, 16) for name in ("SigCgt", "SigIgn"))
    return any(mask >> (number - 1) & 1 for mask in masks)


def _field(path: str, name: str, base: int) -> int:
    with open(path, encoding="utf-8", errors="replace") as file:
        found = re.search(rf"^{name}:\s*(\w+)", file.read(), re.MULTILINE)
    return int(found[1], base) if found else 0


def _marks() -> str:
    return f"{node.MEMORY}/cut-short"
