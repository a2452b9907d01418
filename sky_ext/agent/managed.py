"""The head's side of managed jobs: what the controller asks of it."""

from __future__ import annotations

import os
import time
from functools import partial
from typing import Any

from . import activity, handover, jobs, node, notice, scheduler, trees

_GAP = 0.05


def submit(specs: list[dict[str, Any]]) -> None:
    with node.locked("managed"):
        for spec in specs:
            if not os.path.exists(_bar(spec["key"])):
                scheduler.submit(spec)


def watch(keys: list[str], since: str, seconds: float, stay_awake: bool) -> dict[str, Any]:
    """The jobs of these keys, once they differ from the answer marked `since`, or time is up."""
    if stay_awake:
        activity.touch()
    ids = [node.load(f"{jobs.KEYS}/{key}") for key in keys]
    deadline = time.monotonic() + seconds
    while (mark := _mark(ids)) == since and all(ids) and time.monotonic() < deadline:
        time.sleep(_GAP)
    found = handover.by_keys(keys)
    for job in found.values():
        job.update(command=None, envs={})
    halting = os.path.exists(jobs.HALTING) or notice.heard()
    return {"jobs": found, "mark": mark, "now": time.time(), "halting": halting}


def withdraw(keys: list[str], started_too: bool) -> list[str]:
    """Cancel these jobs, without waiting. Returns the keys whose job has not run and never will.

    A key that has not arrived is barred, since its submit may still be on the wire.
    """
    grace = jobs.CANCEL_GRACE
    os.makedirs(jobs.KEYS, exist_ok=True)
    with node.locked("managed"), node.locked("queue"):
        by_id = {job["id"]: job for job in jobs.unfinished()}
        taken_back = []
        for key in keys:
            if not (job_id := node.load(f"{jobs.KEYS}/{key}")):
                node.write(_bar(key), "")
                taken_back.append(key)
            elif (job := by_id.get(job_id)) and job["status"] == "PENDING":
                jobs.finish(job, "CANCELLED", 130, "taken back", "cancelled")
                handover.forget(job_id)
                taken_back.append(key)
            elif job and started_too:
                node.save(jobs.cancel_path(job_id), {"reason": "cancelled", "grace": grace})
                if not jobs.is_watched(job_id):
                    node.detach(partial(trees.end, job_id, grace))
    scheduler.advance()
    return taken_back


def settle(job_ids: list[int], discarded: list[str]) -> None:
    """The controller has all of these jobs. `discarded` are copies of the workdir."""
    for job_id in job_ids:
        handover.collected(job_id)
    for folder in discarded:
        from . import isolation

        isolation.release(folder)
    if discarded and node.settings()["rank"] == 0:
        from . import peers

        peers.ask_all("settle_managed", job_ids=[], discarded=discarded)


def _bar(key: str) -> str:
    return f"{jobs.KEYS}/{key}.barred"


def _mark(ids: list[int | None]) -> str:
    paths = [path(each) for each in ids if each for path in (jobs.record_path, jobs.log_path)]
    found = [os.stat(path) for path in paths if os.path.exists(path)]
    return str(hash(tuple((each.st_ino, each.st_size, each.st_mtime_ns) for each in found)))
