"""The head's job queue. No daemon runs it: whoever changes it calls `advance`."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from . import activity, disk, handover, jobs, node, notice, spare, trees
from .wire import CHUNK, Refusal

_ROUNDING = 1e-6


def submit(spec: dict[str, Any]) -> dict[str, Any]:
    """A key that was submitted before gives that job again."""
    disk.reserve()
    os.makedirs(jobs.KEYS, exist_ok=True)
    with node.locked("queue"):
        job_id = node.load(f"{jobs.KEYS}/{spec['key']}") or _add(spec)
    activity.touch()
    activity.release()  # the job is the activity now, and following its log is none
    advance()
    return jobs.get(job_id)


def _add(spec: dict[str, Any]) -> int:
    if halting := node.load(jobs.HALTING):
        raise Refusal(
            f"The cluster is shutting itself off ({halting['reason']}).",
            "Wait a minute, then launch or start it again.",
        )
    job_id = max(jobs.ids(), default=0) + 1
    job = {key: spec[key] for key in ("name", "user", "num_nodes", "gpus", "has_secrets")}
    job.update(id=job_id, status=jobs.QUEUED, submitted=time.time(), started=None, ended=None)
    job.update(exit_code=None, reason="", devices={})
    job.update(command=spec["run"], envs=spec["given_envs"], workdir=spec["workdir"])
    job["hourly_cost"] = spec.get("hourly_cost")
    job["share"] = spec.get("share", 0)  # of the machine; only managed jobs reserve any
    if own := spec.get("own_copy"):
        job["workdir"] = own["folder"]
    job["places"] = _declare_results(job, spec)
    handover.expect(job_id, spec)
    node.save(jobs.spec_path(job_id), spec)
    node.write(jobs.log_path(job_id), "")
    node.save(jobs.record_path(job_id), job)
    spare.add(jobs.record_path(job_id), jobs.log_path(job_id))
    node.save(f"{jobs.KEYS}/{spec['key']}", job_id)
    return job_id


def _declare_results(job: dict[str, Any], spec: dict[str, Any]) -> list[str] | None:
    """Returns those of its results' places that other jobs share, or None if it has no results."""
    if not (spec["local_results"] or spec["bucket_results"]):
        return None
    from . import results

    return results.declare(job, spec)


def listing() -> list[dict[str, Any]]:
    advance()  # in case a supervisor was killed before it could
    return jobs.listing()


def unfinished() -> list[dict[str, Any]]:
    with node.locked("queue"):
        return jobs.unfinished()


def find(job: int | str | None) -> dict[str, Any]:
    """By id, the latest of a name, or the latest of all."""
    if not isinstance(job, str):
        return jobs.get(job)
    if not (named := [each for each in jobs.listing() if each["name"] == job]):
        raise Refusal(f"There is no job named {job!r}.", "`sky-ext queue` lists the jobs.")
    return named[-1]


def advance() -> None:
    """Start the waiting jobs that can start, in order."""
    from . import supervisor

    if notice.heard():
        return
    with node.locked("queue"):
        queue = jobs.unfinished()
        started = [job for job in queue if job["status"] in jobs.STARTED]
        setting_up = any(job["status"] == "SETTING_UP" for job in started)
        gpus_awaited = False
        for job in queue:
            if setting_up:  # a later job usually needs what a setup is installing
                return
            if job["status"] != "PENDING" or (job["gpus"] and gpus_awaited):
                continue
            if sum(each.get("share", 0) for each in (job, *started)) > 1 + _ROUNDING:
                return
            spec = node.load(jobs.spec_path(job["id"]))
            if "places" not in job:  # An agent of protocol 1 queued it.
                job["places"] = _declare_results(job, spec)
            if _waits_for_place(job, started):
                continue
            if not (devices := _allocate(job, started)):
                gpus_awaited = True
                continue
            status = "SETTING_UP" if spec["setup"] else "RUNNING"
            job.update(status=status, started=time.time(), devices=devices, reason="")
            setting_up = status == "SETTING_UP"
            started.append(job)
            node.save(jobs.record_path(job["id"]), job)
            alive = node.lock(f"job-{job['id']}")
            node.detach(partial(supervisor.supervise, job, spec, advance), alive)
            os.close(alive)


def cancel(
    job_ids: list[int | str] | None,
    reason: str,
    cause: str = "cancelled",
    grace: float = jobs.CANCEL_GRACE,
) -> list[int]:
    """End the jobs of these ids or names, or all. Returns the ids of those that had not ended."""
    for each in job_ids or ():
        find(each)
    wanted = None if job_ids is None else set(job_ids)
    with node.locked("queue"):
        chosen = [
            job for job in jobs.unfinished() if wanted is None or wanted & {job["id"], job["name"]}
        ]
        for job in chosen:
            if job["status"] == "PENDING":
                jobs.finish(job, "CANCELLED", 130, reason, cause)
            else:
                node.save(jobs.cause_path(job["id"]), cause)
                node.save(jobs.cancel_path(job["id"]), {"reason": reason, "grace": grace})
                if not jobs.is_watched(job["id"]):
                    node.detach(partial(trees.end, job["id"], grace))
    deadline = time.monotonic() + grace + 45
    while left := [job["id"] for job in chosen if jobs.get(job["id"])["status"] in jobs.UNFINISHED]:
        if time.monotonic() > deadline:
            raise Refusal(f"Job {left[0]} is still ending.", "Watch it with `sky-ext queue`.")
        time.sleep(0.05)
    advance()
    return [job["id"] for job in chosen]


def read_log(job_id: int, offset: int, follow: bool) -> Iterator[bytes]:
    with open(jobs.log_path(job_id), "rb", buffering=0) as file:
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
                status = jobs.get(job_id)["status"]
                ended = status not in jobs.UNFINISHED
                if status == "PENDING":
                    advance()  # in case the supervisor ahead of it was killed


def _waits_for_place(job: dict[str, Any], started: list[dict[str, Any]]) -> bool:
    """Jobs that write results to one place take turns, or nobody could tell whose a file is."""
    if not job["places"]:
        return False
    from .filesystem import overlap

    for other in started:
        if any(overlap(a, b) for a in job["places"] for b in _places_of(other)):
            reason = f"it waits for job {other['id']}, whose results have the same path"
            if job["reason"] != reason:
                node.save(
                    jobs.record_path(job["id"]), {**job, "status": jobs.QUEUED, "reason": reason}
                )
            return True
    return False


def _places_of(job: dict[str, Any]) -> list[str]:
    if "places" in job:
        return job["places"] or []
    from .outputs import shared_place

    left = handover.uncollected().get(job["id"], {})  # An agent of protocol 1 started it.
    paths = [*left.get("local", ()), *(place["path"] for place in left.get("buckets", ()))]
    return list(filter(None, (shared_place(job.get("workdir"), path, []) for path in paths)))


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
        elif rank == "0" and job["places"] is not None:  # Results are taken from the head.
            return None
        if len(chosen) == job["num_nodes"]:
            return chosen
    return None
