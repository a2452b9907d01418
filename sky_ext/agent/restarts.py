"""Runs a managed job again on the same machine after its own error. It needs no controller."""

from __future__ import annotations

import os
import time
from typing import Any

from . import jobs, node
from .joblog import JobLog

MOST_BY_CODE = 100  # restarts that `recover_on_exit_codes` may cause
_LONGEST_PAUSE = 60


def prepare(job: dict[str, Any], spec: dict[str, Any], code: int, why: str, log: JobLog) -> bool:
    """Returns whether the job is to run again. If so, that is counted and logged."""
    if not (rules := spec.get("restart")) or os.path.exists(jobs.cancel_path(job["id"])):
        return False
    used = job.setdefault("restarts", dict(rules["used"]))
    kind, most = ("codes", MOST_BY_CODE) if code in rules["codes"] else ("errors", rules["most"])
    if used[kind] >= most:
        return False
    used[kind] += 1
    with node.locked("queue"):
        path = jobs.record_path(job["id"])
        node.save(path, {**node.load(path), "restarts": used})
    log.remark(f"{why}; restart {used[kind]} of at most {most}, on the same machine")
    return True


def pause(job: dict[str, Any], ran: float) -> None:
    """A job that keeps failing at once waits longer each time. A cancel ends the wait."""
    count = min(sum(job["restarts"].values()), 20)
    end = time.monotonic() + min(2**count / 16, _LONGEST_PAUSE) - ran
    while time.monotonic() < end and not os.path.exists(jobs.cancel_path(job["id"])):
        time.sleep(0.1)
