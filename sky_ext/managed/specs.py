"""A managed job as a head runs it: its variables, its own folder and where its results go."""

from __future__ import annotations

import posixpath
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from sky_ext.agent.jobs import outputs
from sky_ext.managed import budget
from sky_ext.state.managed import JobRecord, Submission
from sky_ext.task.spec import Bucket
from sky_ext.task.task import Task

_COPIES = "~/.sky_ext/workdirs"


def task_id(submission: Submission, job: JobRecord, stage: int) -> str:
    """As SkyPilot's. It holds across recoveries and reruns, so checkpoints may be named by it."""
    when = datetime.fromtimestamp(job.submitted, timezone.utc).strftime("%Y-%m-%d-%H-%M-%S-%f")
    own = submission.stages[stage].held.task.name or f"task{stage}"
    name = f"{submission.name}_{own}" if submission.stages[1:] else submission.name
    return f"sky-managed-{when}_{name}_{job.id}-{stage}"


def label(submission: Submission, job: JobRecord) -> str:
    """Name the folder that takes its results when another job's have their usual place."""
    stage = submission.stages[job.stage].held.task.name if submission.stages[1:] else None
    return outputs.label([submission.name, stage], job.id)


def task_of(submission: Submission, job: JobRecord, task: Task) -> Task:
    """With this job's variables and destinations."""
    envs = {
        **task.envs,
        **job.values,
        "SKYPILOT_TASK_ID": task_id(submission, job, job.stage),
        "SKYPILOT_TASK_IDS": "\n".join(
            task_id(submission, job, n) for n in range(len(submission.stages))
        ),
        "SKYPILOT_MANAGED_JOB_ID": str(job.id),
        "SKYPILOT_JOB_RANK": str(job.rank),
        "SKYPILOT_NUM_JOBS": str(submission.num_jobs),
    }
    results = task.results
    if submission.kind == "sweep":
        results = {path: _inside(place, f"job-{job.id}") for path, place in results.items()}
    return replace(task, name=submission.name, envs=envs, results=results)


def extras(submission: Submission, job: JobRecord, grace: float) -> dict[str, Any]:
    """The part of its spec that only managed jobs have."""
    assert job.attempt
    stage = submission.stages[job.stage]
    task, recovery = stage.held.task, stage.recovery
    rules = {"most": recovery.max_restarts, "codes": recovery.exit_codes, "used": job.restarts}
    spec: dict[str, Any] = {
        "key": job.attempt.key,
        "workdir": None,
        "awaited": True,
        "restart": rules,
    }
    spec.update(task_id=task_id(submission, job, job.stage), share=job.attempt.share)
    spec["label"] = label(submission, job)
    # A rerun starts afresh, but for its cost. Either way, earlier attempts may have left results.
    spec["first_began"] = job.started or (job.submitted if job.cost else None)
    if submission.shares_machines:
        folder = f"{_COPIES}/job-{job.id}-{job.attempt.key[:4]}"
        spec["own_copy"] = {"folder": folder, "kept_on_failure": bool(recovery.keep_failed)}
    if seconds := budget.seconds_left(submission, job):
        reason = f"it has run for its max_duration of {task.limits.max_duration:g} s"
        spec.update(max_seconds=seconds, at_max_seconds={"reason": reason, "grace": grace})
    return spec


def _inside(place: Path | Bucket, folder: str) -> Path | Bucket:
    if isinstance(place, Path):
        return place / folder
    return replace(place, prefix=posixpath.join(place.prefix, folder))
