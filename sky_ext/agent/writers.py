"""Which files are open for writing, and which ones a job left half written when we ended it."""

from __future__ import annotations

import os
import re
import signal
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from . import node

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


def note_signal(pids: Iterable[int], number: int) -> None:
    """Remember the files that this signal is about to leave half written."""
    marks, may_finish = node.load(_marks()) or {}, set()
    for pid, path, flags in _descriptors(pids, "/"):
        with suppress(OSError):
            if flags & os.O_RDWR or not os.path.isfile(path):  # such as a database
                continue
            if number != signal.SIGKILL and _outlives(pid, number):
                may_finish.add(path)
            written = os.stat(path).st_mtime_ns
            marks[path] = [written, written if path in may_finish else time.time_ns() + _DYING_NS]
    if marks:
        with suppress(OSError):
            node.save(_marks(), marks)


def cut_short(shown_at: str, folder: str, names: Iterable[str]) -> set[str]:
    """Those whose writer we ended, and that nobody has written since. Jobs see them `shown_at`."""
    marks, inside = node.load(_marks()) or {}, os.path.realpath(shown_at)
    spans = {name: marks[f"{inside}/{name}"] for name in names if f"{inside}/{name}" in marks}
    return {
        name
        for name, (first, last) in spans.items()
        if first <= os.stat(f"{folder}/{name}").st_mtime_ns <= last
    }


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
