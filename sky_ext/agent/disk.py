"""Keeps the agent at work on a disk that a job has filled, and tells that it is full."""

from __future__ import annotations

import os
from contextlib import suppress

from . import node

_RESERVE_BYTES = 1 << 18
_LEAST_FREE = 1 << 20


def full() -> list[str]:
    """The mount points, of the workdir's disk and the home's, that have no room."""
    found = set()
    for path in map(os.path.realpath, (node.LASTING, node.HOME)):
        with suppress(OSError):
            status = os.statvfs(path)
            no_bytes = status.f_blocks and status.f_bavail * status.f_frsize < _LEAST_FREE
            if no_bytes or (status.f_files and not status.f_favail):
                while not os.path.ismount(path):
                    path = os.path.dirname(path)
                found.add(path)
    return sorted(found)


def reserve() -> None:
    """Set room aside for records and logs or, on a full disk, give some of it up."""
    if full():
        node.use_reserve()
        return
    with suppress(OSError), open(node.DISK_RESERVE, "ab", buffering=0) as file:
        file.write(os.urandom(max(0, _RESERVE_BYTES - file.tell())))  # zeros may take no room
