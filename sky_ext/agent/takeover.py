"""Takes over a node that an agent of an older protocol has left running.

Its daemons are replaced. A job that has started keeps its supervisor, which cannot see the jobs
that today's agent queues, and so neither runs them by the old rules nor starts them when it ends.
"""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from functools import partial
from glob import glob

from . import buckets, guard, jobs, node, scheduler
from .wire import PROTOCOL

_GAP = 0.25
_ENDING_SECONDS = 5


def begin() -> None:
    """Does nothing after the first time. From then on an older agent refuses the node."""
    settings = node.settings()
    if not settings or settings.get("protocol", 1) >= PROTOCOL:
        return
    node.save(node.SETTINGS, {**settings, "protocol": PROTOCOL})
    with node.locked("queue"):  # under which the guard decides
        older = {job["id"] for job in jobs.unfinished()}
        _end_daemon("guard")
    guard.wake()
    if older:
        node.detach(partial(_advance_behind, older))
    if node.daemon_runs("write-back"):
        node.detach(_replace_write_back)


def _advance_behind(older: set[int]) -> None:
    """Start the jobs that wait for these, until all of these have ended."""
    while older:
        time.sleep(_GAP)
        older &= {job["id"] for job in scheduler.unfinished()}
        with suppress(OSError):  # such as a full disk, which may pass
            scheduler.advance()


def _replace_write_back() -> None:
    with node.locked("buckets"):  # so that an upload is not cut short
        _end_daemon("write-back")
    buckets.start_write_back()


def _end_daemon(name: str) -> None:
    """Kill the process that has the daemon's lock open, since no daemon records its pid."""
    lock = f"{node.MEMORY}/{name}.lock"
    with node.locked("daemons"):  # so that nobody else has it open
        for descriptor in glob("/proc/[0-9]*/fd/*"):
            with suppress(OSError):
                if os.readlink(descriptor) == lock:
                    os.kill(int(descriptor.split("/")[2]), signal.SIGKILL)
        deadline = time.monotonic() + _ENDING_SECONDS
        while node.is_held(name) and time.monotonic() < deadline:
            time.sleep(0.01)
