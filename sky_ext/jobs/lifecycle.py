"""Plans, submits, cancels and reruns jobs."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sky_ext.controller import snapshot
from sky_ext.controller.remote import abandoned, cleanup
from sky_ext.errors import UsageError
from sky_ext.events import Report, ignore
from sky_ext.jobs.access import logs
from sky_ext.jobs.listing import (
    Chosen,
    current_client,
    queue,
    select,
)
from sky_ext.managed import handlers, selecting, submitting
from sky_ext.managed.jobs_request import JobsRequest
from sky_ext.managed.planning import JobsPlan
from sky_ext.signatures import checked
from sky_ext.state import managed, rented
from sky_ext.state.summaries import ManagedJob
from sky_ext.task import task as task_files
from sky_ext.task import usage
from sky_ext.task.task import Task

Confirm = Callable[[JobsPlan], bool]


@checked
def read_pipeline(path: str | os.PathLike[str], **overrides: Any) -> tuple[str | None, list[Task]]:
    """Return the name and tasks of a file with several documents. Overrides reach every task."""
    return task_files.read_pipeline(Path(path), overrides)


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
    ids = submitting.submit(_request(task, name, **options), confirm, report)
    return queue(*ids) if detach else logs(*ids, report=report)


@checked
def plan(
    task: Task | Sequence[Task], name: str | None = None, *, report: Report = ignore, **options: Any
) -> JobsPlan:
    """Return what `launch` would rent, and create nothing.

    The options are `num_jobs`, `sweep` (values by variable), `max_parallel`, `trial_gpus`, `pool`
    and `accept_unenforced`.
    """
    return submitting.plan(_request(task, name, **options), report)


@checked
def cancel(*jobs: Chosen, pool: str | None = None, everything: bool = False) -> list[int]:
    """Cancel jobs, and return the ids of those that had not ended.

    Each is CANCELLED once it runs nowhere.
    """
    if bool(jobs) + bool(pool) + everything != 1:
        raise UsageError("Give either jobs, a pool or all.", "`sky-ext jobs queue` lists the jobs.")
    client, cancelled = current_client(), []
    if pool:
        client = client.of_pool(pool)
        mirrored = [each for each in rented.abandoned_jobs() if each.job.pool == pool]
        if client.is_rented or managed.pool(pool) or not mirrored:
            with client.changing():
                cancelled += client.call(handlers.cancel_in_pool, pool)
    elif everything:
        cancelled += handlers.cancel(None)
        if failure := client.catch_up():
            raise failure
        if (record := abandoned.live_controller()) and record.pending:
            with client.rented.changing():
                cancelled += client.rented.call(handlers.cancel, None)
        mirrored = rented.abandoned_jobs()
    else:
        ids, _ = select(jobs, every=True)
        for controller, its_ids in client.of_jobs(ids):
            with controller.changing():
                cancelled += controller.call(handlers.cancel, its_ids)
        mirrored = rented.jobs(ids)
    return sorted([*cancelled, *cleanup.cancel(mirrored, client.report)])


@checked
def rerun(*jobs: Chosen, secrets: Mapping[str, str] | None = None) -> list[ManagedJob]:
    """Run those again that ended without succeeding, with the files and terms that they had."""
    failed = [job.id for job in queue(*jobs, []) if job.ended and job.status != "SUCCEEDED"]
    mirrored, given, client = rented.jobs(failed), secrets or {}, current_client().rented
    there = tuple(each.job.id for each in mirrored)
    here = tuple(each for each in failed if each not in there)
    own_tasks, its_tasks = handlers.tasks_of(here), []
    if there and abandoned.live_controller():
        its_tasks = client.call(handlers.tasks_of, there)
    if {handle for each in mirrored for handle in each.handles} - {e.handle for e in its_tasks}:
        cause = "Its files went with the rented controller that ran it."
        raise UsageError(cause, "Launch it again.")
    selecting.check_secrets([*its_tasks, *own_tasks], given)
    if there:
        found = {each.handle: snapshot.find_secrets(each, given) for each in its_tasks}
        with client.changing():
            client.call(handlers.rerun, there, {}, found)
    if here:
        handlers.rerun(here, given, {})
    return queue(failed)


@checked
def rerun_plan(*jobs: Chosen, **changes: Any) -> JobsPlan:
    raise NotImplementedError


@checked
def resume(*jobs: Chosen) -> list[ManagedJob]:
    """Let those go on that wait for your word, as their `details` say, and return them."""
    resumed: list[int] = []
    for client, ids in current_client().of_jobs(select(jobs)[0]):
        with client.changing():
            resumed += client.call(handlers.resume, ids)
    return queue(resumed)


@checked
def _request(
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
    """Return the request that the arguments of `launch` and `plan` make."""
    tasks = (task,) if isinstance(task, Task) else tuple(task)
    grid = {
        key: (values,) if isinstance(values, str) else tuple(map(str, values))
        for key, values in (sweep or {}).items()
    }
    name = name or next((each.name for each in tasks if each.name), None) or "job"
    request = JobsRequest(
        name, tasks, num_jobs, grid, max_parallel, trial_gpus, pool, accept_unenforced
    )
    return reviewed(request, "pool job" if pool else "sweep" if request.is_sweep else "job")


def reviewed(request: JobsRequest, use: usage.Use) -> JobsRequest:
    """Refuse what this use cannot obey, and add notices of what it leaves unused to the tasks."""
    lone = ["Ignored here: --max-parallel. Only a sweep or a race has several machines at once."]
    may_race = any(task.race or task.race_after for task in request.tasks)
    more = lone if use == "job" and request.max_parallel and not may_race else []
    tasks = (
        replace(task, notices=(*task.notices, *usage.review(task, use, request.sweep), *more))
        for task in request.tasks
    )
    return replace(request, tasks=tuple(tasks))
