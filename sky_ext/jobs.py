"""Managed jobs, pipelines, sweeps and pools. docs/python.md describes this API.

A job is given by its id. A name stands for all jobs of the latest submission under it. A list
stands for the jobs in it, and an empty one for none.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sky_ext import waiting
from sky_ext.controller.remote.manner import reporting
from sky_ext.errors import UsageError
from sky_ext.events import Output, Report, ignore
from sky_ext.managed import desk, following
from sky_ext.managed.jobs_request import JobsRequest
from sky_ext.managed.model import Desk, JobsPlan, ManagedJob, PoolStatus, Sweep, Worker
from sky_ext.managed.selecting import JobNotFound
from sky_ext.signatures import checked
from sky_ext.state import rented
from sky_ext.state.managed import JobStatus
from sky_ext.task import usage
from sky_ext.task.task import Task

__all__ = [
    "JobNotFound",
    "JobStatus",
    "JobsPlan",
    "ManagedJob",
    "PoolStatus",
    "Sweep",
    "Worker",
    "cancel",
    "launch",
    "logs",
    "plan",
    "pool_apply",
    "pool_down",
    "pool_logs",
    "pool_plan",
    "pool_resize",
    "pool_status",
    "queue",
    "read_pipeline",
    "reporting",
    "rerun",
    "resume",
    "sweeps",
    "wait",
]

Confirm = Callable[[JobsPlan], bool]
Chosen = int | str | Sequence[int | str]


@checked
def read_pipeline(path: str | os.PathLike[str], **overrides: Any) -> tuple[str | None, list[Task]]:
    """The name and tasks of a file with several YAML documents. Overrides reach every task."""
    from sky_ext.task.task import read_pipeline

    return read_pipeline(Path(path), overrides)


@checked
def launch(
    task: Task | Sequence[Task],
    name: str | None = None,
    *,
    detach: bool = False,
    confirm: Confirm | None = None,
    report: Report = ignore,
    **options: Any,
) -> list[ManagedJob]:
    """Hand a task, or a pipeline of them, to the controller. `options` are those of `plan`.

    Unless detached, it reports the logs until all jobs have ended.
    """
    from sky_ext.managed import submitting

    ids = submitting.submit(_order(task, name, **options), confirm, report)
    return queue(*ids) if detach else logs(*ids, report=report)


@checked
def plan(
    task: Task | Sequence[Task], name: str | None = None, *, report: Report = ignore, **options: Any
) -> JobsPlan:
    """What `launch` would rent. Creates nothing.

    Options: `num_jobs`, `sweep` (values by variable), `max_parallel`, `trial_gpus`, `pool` and
    `accept_unenforced`.
    """
    from sky_ext.managed import submitting

    return submitting.plan(_order(task, name, **options), report)


@checked
def queue(*jobs: Chosen, newest: int | None = None) -> list[ManagedJob]:
    """These jobs or all, oldest first. `newest` leaves out older ones, unless under way or next."""
    if newest is not None and newest < 1:
        raise UsageError(f"`newest` cannot be {newest}.", "Give 1 or more, or leave it out.")
    ids, names = _split(jobs)
    return _desk().jobs(ids, names, newest) if ids or names or not jobs else []


@checked
def sweeps(jobs: Sequence[ManagedJob]) -> list[Sweep]:
    """The sweeps that these jobs are trials of."""
    ids = tuple({job.sweep for job in jobs if job.sweep})
    return _desk().sweeps(ids) if ids else []


@checked
def logs(
    *jobs: Chosen, follow: bool = True, tail: int = 0, report: Report = ignore
) -> list[ManagedJob]:
    """Report the logs of these jobs, or the latest one's, over all attempts."""
    if ids := _ids(jobs):
        following.follow(_desk().news, ids, report, tail, wait=follow)
    return queue(ids)


@checked
def wait(*jobs: Chosen, report: Report = ignore) -> list[ManagedJob]:
    """Return once these jobs, or the latest one, have ended."""
    if ids := _ids(jobs):
        following.follow(_desk().news, ids, report, logs=False)
    return queue(ids)


@checked
def cancel(*jobs: Chosen, pool: str | None = None, everything: bool = False) -> list[int]:
    """Returns the ids of those that had not ended. Each is CANCELLED once it runs nowhere."""
    if bool(jobs) + bool(pool) + everything != 1:
        raise UsageError("Give either jobs, a pool or all.", "`sky-ext jobs queue` lists the jobs.")
    return _desk().cancel_all() if everything else _desk().cancel(*_split(jobs), pool)


@checked
def rerun(*jobs: Chosen, secrets: Mapping[str, str] | None = None) -> list[ManagedJob]:
    """Run those again that ended without succeeding, with the files and terms that they had."""
    return queue(_desk().rerun(*_split(jobs), secrets or {}))


@checked
def resume(*jobs: Chosen) -> list[ManagedJob]:
    """Let those go on that wait for your word, as their `details` say, and return them."""
    return queue(_desk().resume(*_split(jobs)))


@checked
def pool_apply(
    task: Task,
    name: str,
    *,
    blue_green: bool = False,
    accept_unenforced: bool = False,
    confirm: Confirm | None = None,
    report: Report = ignore,
) -> PoolStatus:
    """Create or update a pool, from a task with `pool`. Its workers come up in the background."""
    from sky_ext.managed import submitting

    wanted = JobsRequest(name, (task,), accept_unenforced=accept_unenforced, blue_green=blue_green)
    submitting.submit(_reviewed(wanted, "pool"), confirm, report, is_pool=True)
    return pool_status(name)[0]


@checked
def pool_plan(
    task: Task, name: str, *, accept_unenforced: bool = False, report: Report = ignore
) -> JobsPlan:
    from sky_ext.managed import submitting

    wanted = JobsRequest(name, (task,), accept_unenforced=accept_unenforced)
    return submitting.plan(_reviewed(wanted, "pool"), report, is_pool=True)


@checked
def pool_resize(name: str, workers: int) -> PoolStatus:
    """Give a pool a fixed size."""
    from sky_ext.task.policies import MAX_MACHINES

    if not 0 <= workers <= MAX_MACHINES:
        raise UsageError(f"A pool has 0 to {MAX_MACHINES} workers.", "Give such a number.")
    _desk().resize_pool(name, workers)
    return pool_status(name)[0]


@checked
def pool_status(*patterns: str | Sequence[str]) -> list[PoolStatus]:
    """The pools that these names or wildcards select, or all."""
    _, names = _split(patterns)
    return _desk().pools(names) if names or not patterns else []


@checked
def pool_logs(
    name: str,
    worker: int | None = None,
    *,
    follow: bool = True,
    tail: int = 0,
    report: Report = ignore,
) -> None:
    """Report how a worker, or the latest one, was rented and set up."""
    position = 0
    while True:
        text, position, growing = _desk().worker_log(name, worker, position, tail)
        if text:
            report(Output(text.encode("latin-1")))
        elif not (follow and growing):
            return
        tail = 0
        waiting.sleep(0 if text else 0.2)


@checked
def pool_down(name: str, timeout: float = 300) -> bool:
    """Cancel its jobs and delete its workers. Returns whether they are confirmed gone in time.

    A worker that is kept for a job's files is not gone.
    """
    _desk().close_pool(name)
    for _ in waiting.poll(timeout, 0.1, 1):
        if not (found := [pool for pool in pool_status() if pool.name == name]):
            return not any(job.pool == name and job.kept_on for job in queue())
        if {worker.status for worker in found[0].workers} == {"KEPT"}:
            break
    return False


def _desk() -> Desk:
    """Without a rented controller, past or present, none of its code is loaded."""
    if not rented.was_used():
        return desk
    from sky_ext.managed.rented import routing

    return routing


@checked
def _order(
    task: Task | Sequence[Task],
    name: str | None,
    *,
    num_jobs: int = 1,
    sweep: Mapping[str, Sequence[object] | str] | None = None,
    max_parallel: int | None = None,
    trial_gpus: float | None = None,
    pool: str | None = None,
    accept_unenforced: bool = False,
) -> JobsRequest:
    tasks = (task,) if isinstance(task, Task) else tuple(task)
    grid = {
        key: (values,) if isinstance(values, str) else tuple(map(str, values))
        for key, values in (sweep or {}).items()
    }
    name = name or next((each.name for each in tasks if each.name), None) or "job"
    order = JobsRequest(
        name, tasks, num_jobs, grid, max_parallel, trial_gpus, pool, accept_unenforced
    )
    return _reviewed(order, "pool job" if pool else "sweep" if order.is_sweep else "job")


def _reviewed(order: JobsRequest, use: usage.Use) -> JobsRequest:
    """Refuse what this use cannot obey, and add notices of what it leaves unused to the tasks."""
    lone = ["Ignored here: --max-parallel. Only a sweep has several machines at once."]
    more = lone if use == "job" and order.max_parallel else []
    tasks = (
        replace(task, notices=(*task.notices, *usage.review(task, use, order.sweep), *more))
        for task in order.tasks
    )
    return replace(order, tasks=tuple(tasks))


def _split(chosen: Sequence[Chosen]) -> tuple[tuple[int, ...], tuple[str, ...]]:
    jobs = [each for some in chosen for each in ([some] if isinstance(some, int | str) else some)]
    ids = tuple(each for each in jobs if isinstance(each, int))
    return ids, tuple(each for each in jobs if isinstance(each, str))


def _ids(jobs: Sequence[Chosen]) -> list[int]:
    found = queue(*jobs) if jobs else queue(newest=1)[-1:]
    if not (found or jobs):
        raise JobNotFound("There are no managed jobs.", "`sky-ext jobs launch` starts one.")
    return [job.id for job in found]
