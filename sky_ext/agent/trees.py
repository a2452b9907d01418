"""The processes of each job on this node, found without the agent that started them.

A script leads a session of its own, so its process id names all that it has started.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Collection

from . import node, processes, writers

_PREFIX = "tree-"  # the timer reads these too


def note(job_id: int, script_pid: int) -> None:
    node.write(_path(job_id), f"{script_pid}\n")


def forget(job_id: int) -> None:
    node.remove(_path(job_id))


def members(job_id: int) -> list[int]:
    leader = node.load(_path(job_id))
    return processes.session(leader) if leader else []


def any_lives() -> bool:
    names = [name[len(_PREFIX) :] for name in os.listdir(node.MEMORY) if name.startswith(_PREFIX)]
    return any(members(int(name)) for name in names if name.isdigit())


def end(job_id: int, grace: float) -> None:
    """SIGTERM, and SIGKILL to what is left after `grace`."""
    deadline = time.monotonic() + grace
    signal_job(known := set(members(job_id)), signal.SIGTERM)
    while known := {*members(job_id), *(known & processes.table().keys())}:
        if time.monotonic() > deadline + 10:
            return
        if time.monotonic() > deadline:
            signal_job(known, signal.SIGKILL)
        time.sleep(0.1)
    forget(job_id)


def _path(job_id: int) -> str:
    return f"{node.MEMORY}/{_PREFIX}{job_id}"


def signal_job(pids: Collection[int], number: int) -> None:
    """Signal a job's processes, and note which files that leaves half written."""
    writers.note_signal(pids, number)
    processes.signal_all(pids, number)
