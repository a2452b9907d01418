"""Takes over a node that an agent of an older protocol has left running.

Its daemons are replaced. A job that has started keeps its supervisor, which cannot see the jobs
that wait, and so does not run them by the old rules when its own job ends.
"""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from functools import partial
from glob import glob

from . import node
from .buckets import attachments
from .jobs import outcomes, records, scheduler
from .limits import guard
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
        older = _withhold_waiting_jobs()
        _end_daemon("guard")
    guard.wake()
    node.make_backup()
    _key_uncollected_jobs()
    if older:
        node.detach(partial(_advance_behind, older))
    if node.daemon_runs("write-back"):
        node.detach(_replace_write_back)


def _withhold_waiting_jobs() -> set[int]:
    """Hide them from older supervisors. Returns the ids of the jobs that have such a one."""
    unfinished = records.unfinished()
    for job in unfinished:
        if job["status"] == "PENDING":
            node.save(records.record_path(job["id"]), {**job, "status": records.QUEUED})
    return {job["id"] for job in unfinished if job["status"] in records.STARTED}


def _key_uncollected_jobs() -> None:
    """Let a managed job be found by its id, since an older controller kept no key once it ended."""
    for job_id in sorted(outcomes.uncollected()):
        record = node.load(records.record_path(job_id)) or {}
        if (managed := record.get("envs", {}).get("SKYPILOT_MANAGED_JOB_ID", "")).isdigit():
            node.save(f"{records.KEYS}/managed-{managed}", job_id)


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
    attachments.start_write_back()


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
