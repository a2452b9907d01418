"""The head's job queue. No daemon runs it: whoever changes it calls `advance`.

A job's record and log last. Its scripts and secrets are in memory until it ends, and its
supervisor holds a lock while it lives. A record that lacks either one is of a job that died.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from . import activity, node
from .wire import CHUNK, Refusal

FOLDER = f"{node.LASTING}/jobs"
HALTING = f"{node.MEMORY}/halting"
STARTED = ("SETTING_UP", "RUNNING")
UNFINISHED = ("PENDING", *STARTED)
CANCEL_GRACE = 5.0
_ROUNDING = 1e-6


def record_path(job_id: int) -> str:
    return f"{FOLDER}/{job_id}.json"


def log_path(job_id: int) -> str:
    return f"{FOLDER}/{job_id}.log"


def spec_path(job_id: int) -> str:
    return f"{node.MEMORY}/job-{job_id}.json"


def cancel_path(job_id: int) -> str:
    return f"{node.MEMORY}/job-{job_id}.cancel"


def submit(spec: dict[str, Any]) -> int:
    os.makedirs(FOLDER, exist_ok=True)
    with node.locked("queue"):
        if halting := node.load(HALTING):
            raise Refusal(
                f"The cluster is shutting itself off ({halting['reason']}).",
                "Wait a minute, then launch or start it again.",
            )
        job_id = max(_ids(), default=0) + 1
        job = {key: spec[key] for key in ("name", "user", "num_nodes", "gpus", "has_secrets")}
        job.update(id=job_id, status="PENDING", submitted=time.time(), started=None, ended=None)
        job.update(exit_code=None, reason="", devices={})
        node.save(spec_path(job_id), spec)
        node.write(log_path(job_id), "")
        node.save(record_path(job_id), job)
    activity.touch()
    activity.release()  # the job is the activity now, and following its log is none
    advance()
    return job_id


def listing() -> list[dict[str, Any]]:
    with node.locked("queue"):
        return [job for job in map(_checked, _ids()) if job]


def get(job_id: int | None) -> dict[str, Any]:
    """One job; the latest when `job_id` is None."""
    with node.locked("queue"):
        job = _checked(max(_ids(), default=0) if job_id is None else job_id)
    if not job:
        message = "The cluster has no jobs." if job_id is None else f"There is no job {job_id}."
        raise Refusal(message, "`sky-ext queue` lists the jobs, and `sky-ext exec` adds one.")
    return job


def unfinished() -> list[dict[str, Any]]:
    """Call with the queue locked. Reads only memory when nothing runs."""
    names = [name for name in os.listdir(node.MEMORY) if name.endswith(".json")]
    ids = sorted(int(name[4:-5]) for name in names if name.startswith("job-"))
    return [job for job in map(_checked, ids) if job and job["status"] in UNFINISHED]


def advance() -> None:
    """Start the waiting jobs that can start, in order."""
    from . import supervisor

    with node.locked("queue"):
        queue = unfinished()
        gpus_awaited = False
        for job in queue:
            # A later job usually needs what a setup is installing.
            if any(other["status"] == "SETTING_UP" for other in queue):
                return
            if job["status"] != "PENDING" or (job["gpus"] and gpus_awaited):
                continue
            if not (devices := _allocate(job, queue)):
                gpus_awaited = True
                continue
            spec = node.load(spec_path(job["id"]))
            status = "SETTING_UP" if spec["setup"] else "RUNNING"
            job.update(status=status, started=time.time(), devices=devices)
            node.save(record_path(job["id"]), job)
            alive = node.lock(f"job-{job['id']}")
            node.detach(partial(supervisor.supervise, job, spec), alive)
            os.close(alive)


def finish(job: dict[str, Any], status: str, exit_code: int, reason: str) -> None:
    """Call with the queue locked."""
    job.update(status=status, exit_code=exit_code, reason=reason, ended=time.time())
    with suppress(OSError):  # on a full disk, the next reader finds the job dead
        node.save(record_path(job["id"]), job)
    for path in (spec_path(job["id"]), cancel_path(job["id"])):
        node.remove(path)


def cancel(job_ids: list[int] | None, reason: str, grace: float = CANCEL_GRACE) -> list[int]:
    """End these jobs, or all, and return the ids of those that had not ended already."""
    for job_id in job_ids or ():
        get(job_id)
    with node.locked("queue"):
        chosen = [job for job in unfinished() if job_ids is None or job["id"] in job_ids]
        for job in chosen:
            if job["status"] == "PENDING":
                finish(job, "CANCELLED", 130, reason)
            else:
                node.save(cancel_path(job["id"]), {"reason": reason, "grace": grace})
    deadline = time.monotonic() + grace + 45
    while left := [job["id"] for job in chosen if get(job["id"])["status"] in UNFINISHED]:
        if time.monotonic() > deadline:
            raise Refusal(f"Job {left[0]} is still ending.", "Watch it with `sky-ext queue`.")
        time.sleep(0.05)
    advance()
    return [job["id"] for job in chosen]


def read_log(job_id: int, offset: int, follow: bool) -> Iterator[bytes]:
    with open(log_path(job_id), "rb", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(offset)
        pause, ended = 0.002, not follow
        while follow or file.tell() < size:
            if data := file.read(CHUNK):
                pause = 0.002
                yield data
            elif ended:
                return
            else:
                time.sleep(pause)
                pause = min(pause * 1.1, 0.1)
                status = get(job_id)["status"]
                ended = status not in UNFINISHED
                if status == "PENDING":
                    advance()  # in case the supervisor ahead of it was killed


def _ids() -> list[int]:
    names = os.listdir(FOLDER) if os.path.isdir(FOLDER) else []
    return sorted(int(name[:-5]) for name in names if name.endswith(".json"))


def _checked(job_id: int) -> dict[str, Any] | None:
    job: dict[str, Any] | None = node.load(record_path(job_id))
    if job and job["status"] in UNFINISHED:
        if not os.path.exists(spec_path(job_id)):
            finish(job, "FAILED", 1, "the head stopped or restarted before the job ended")
        elif job["status"] in STARTED and not node.is_held(f"job-{job_id}"):
            finish(job, "FAILED", 1, "the process that watched it on the head was killed")
    return job


def _allocate(job: dict[str, Any], queue: list[dict[str, Any]]) -> dict[str, list[int]] | None:
    """GPU numbers by node rank, on the first nodes that have enough free."""
    settings = node.settings()
    whole, share = -int(-job["gpus"] // 1), min(job["gpus"], 1)
    chosen = {}
    for rank in map(str, range(len(settings["nodes"]))):
        used = [0.0] * settings["gpus"]
        for other in queue:
            for device in other["devices"].get(rank, ()):
                used[device] += min(other["gpus"], 1)
        free = [device for device, load in enumerate(used) if load + share <= 1 + _ROUNDING]
        if len(free) >= whole:
            chosen[rank] = free[:whole]
        if len(chosen) == job["num_nodes"]:
            return chosen
    return None
