"""A managed job as a head runs it: its variables, its own folder and where its results go."""

from __future__ import annotations

import posixpath
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from sky_ext.agent.jobs import outputs
from sky_ext.managed import limits
from sky_ext.state.managed import Batch, JobRecord
from sky_ext.task.spec import Bucket
from sky_ext.task.task import Task

_COPIES = "~/.sky_ext/workdirs"


def task_id(batch: Batch, job: JobRecord, stage: int) -> str:
    """As SkyPilot's. It holds across recoveries and reruns, so checkpoints may be named by it."""
    when = datetime.fromtimestamp(job.submitted, timezone.utc).strftime("%Y-%m-%d-%H-%M-%S-%f")
    own = batch.stages[stage].held.task.name or f"task{stage}"
    name = f"{batch.name}_{own}" if batch.stages[1:] else batch.name
    return f"sky-managed-{when}_{name}_{job.id}-{stage}"


def label(batch: Batch, job: JobRecord) -> str:
    """Name the folder that takes its results when another job's have their usual place."""
    stage = batch.stages[job.stage].held.task.name if batch.stages[1:] else None
    return outputs.label([batch.name, stage], job.id)


def task_of(batch: Batch, job: JobRecord, task: Task) -> Task:
    """With this job's variables and destinations."""
    envs = {
        **task.envs,
        **job.values,
        "SKYPILOT_TASK_ID": task_id(batch, job, job.stage),
        "SKYPILOT_TASK_IDS": "\n".join(task_id(batch, job, n) for n in range(len(batch.stages))),
        "SKYPILOT_MANAGED_JOB_ID": str(job.id),
        "SKYPILOT_JOB_RANK": str(job.rank),
        "SKYPILOT_NUM_JOBS": str(batch.num_jobs),
    }
    results = task.results
    if batch.kind == "sweep":
        results = {path: _inside(place, f"job-{job.id}") for path, place in results.items()}
    return replace(task, name=batch.name, envs=envs, results=results)


def extras(batch: Batch, job: JobRecord, grace: float) -> dict[str, Any]:
    """The part of its spec that only managed jobs have."""
    assert job.attempt
    stage = batch.stages[job.stage]
    task, recovery = stage.held.task, stage.recovery
    rules = {"most": recovery.max_restarts, "codes": recovery.exit_codes, "used": job.restarts}
    spec: dict[str, Any] = {
        "key": job.attempt.key,
        "workdir": None,
        "awaited": True,
        "restart": rules,
    }
    spec.update(task_id=task_id(batch, job, job.stage), share=job.attempt.share)
    spec["label"] = label(batch, job)
    # A rerun starts afresh, but for its cost. Either way, earlier attempts may have left results.
    spec["first_began"] = job.started or (job.submitted if job.cost else None)
    if batch.shares_machines:
        folder = f"{_COPIES}/job-{job.id}-{job.attempt.key[:4]}"
        spec["own_copy"] = {"folder": folder, "kept_on_failure": bool(recovery.keep_failed)}
    if seconds := limits.seconds_left(batch, job):
        reason = f"it has run for its max_duration of {task.limits.max_duration:g} s"
        spec.update(max_seconds=seconds, at_max_seconds={"reason": reason, "grace": grace})
    return spec


def _inside(place: Path | Bucket, folder: str) -> Path | Bucket:
    if isinstance(place, Path):
        return place / folder
    return replace(place, prefix=posixpath.join(place.prefix, folder))
