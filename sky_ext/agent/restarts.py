"""Runs a managed job or a replica's server again on the same machine. It needs no controller."""

from __future__ import annotations

import os
import time
from typing import Any

from . import jobs, node
from .joblog import JobLog

MOST_BY_CODE = 100  # restarts that `recover_on_exit_codes` may cause
_LONGEST_PAUSE = 60
# Stamps on a replica, by which its supervisor and its probe tell each other what has happened.
RUN_BEGAN, RUN_RETURNED, RUN_ENDED = "run-began", "run-returned", "run-ended"
SERVER_GONE, SERVED = "server-gone", "served"
_SERVER_TRIES = 3  # in a row, with no request served in between
_SERVER_CRASHES = 10  # in all, after which it may well be the machine's fault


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
    _wait(job, min(2**count / 16, _LONGEST_PAUSE) - ran)


class Server:
    """Counts the restarts of a replica's server."""

    def __init__(self) -> None:
        self._tries = self._crashes = 0

    def prepare(self, job: dict[str, Any], why: str, log: JobLog) -> bool:
        """Return whether the server is to run again, after a pause that grows."""
        _wait(job, 1)  # by then the gateway has told of the last requests
        self._tries = 1 if node.age(SERVED) < node.age(RUN_BEGAN) else self._tries + 1
        self._crashes += 1
        is_hopeless = self._tries > _SERVER_TRIES or self._crashes > _SERVER_CRASHES
        if is_hopeless or os.path.exists(jobs.cancel_path(job["id"])):
            return False
        log.remark(f"{why}; restart {self._crashes}, on the same machine")
        _wait(job, 2 ** (self._tries - 1) - 1)
        return True


def server_is_gone() -> bool:
    """Return whether a server that was ready in this run has stopped listening."""
    return node.age(SERVER_GONE) < node.age(RUN_BEGAN)


def _wait(job: dict[str, Any], seconds: float) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end and not os.path.exists(jobs.cancel_path(job["id"])):
        time.sleep(0.1)
