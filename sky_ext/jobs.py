"""Managed jobs, pipelines, sweeps and pools. docs/python.md describes this API.

A job is given by its id. A name stands for all jobs of the latest submission under it.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sky_ext import waiting
from sky_ext.errors import UsageError
from sky_ext.events import Output, Report, ignore
from sky_ext.managed import desk, following
from sky_ext.managed.model import Desk, JobsPlan, ManagedJob, PoolStatus, Sweep, Worker
from sky_ext.managed.selecting import JobNotFound
from sky_ext.rented.manner import reporting
from sky_ext.state import rented
from sky_ext.state.managed import JobStatus
from sky_ext.task.model import Task

if TYPE_CHECKING:
    from sky_ext.managed.order import Order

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
    "sweeps",
    "wait",
]

Confirm = Callable[[JobsPlan], bool]


def read_pipeline(path: str | os.PathLike[str], **overrides: Any) -> tuple[str | None, list[Task]]:
    """The name and tasks of a file with several YAML documents. Overrides reach every task."""
    from sky_ext.task import reader

    return reader.read_pipeline(Path(path), overrides)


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


def plan(
    task: Task | Sequence[Task], name: str | None = None, *, report: Report = ignore, **options: Any
) -> JobsPlan:
    """What `launch` would rent. Creates nothing.

    Options: `num_jobs`, `sweep` (values by variable), `max_parallel`, `trial_gpus`, `pool` and
    `accept_unenforced`.
    """
    from sky_ext.managed import submitting

    return submitting.plan(_order(task, name, **options), report)


def queue(*jobs: int | str, newest: int | None = None) -> list[ManagedJob]:
    """These jobs or all, oldest first. `newest` leaves out older ones, unless under way or next."""
    return _desk().jobs(*_split(jobs), newest)


def sweeps(jobs: Sequence[ManagedJob]) -> list[Sweep]:
    """The sweeps that these jobs are trials of."""
    ids = tuple({job.sweep for job in jobs if job.sweep})
    return _desk().sweeps(ids) if ids else []


def logs(
    *jobs: int | str, follow: bool = True, tail: int = 0, report: Report = ignore
) -> list[ManagedJob]:
    """Report the logs of these jobs, or the latest one's, over all attempts."""
    ids = _ids(jobs)
    following.follow(_desk().news, ids, report, tail, wait=follow)
    return queue(*ids)


def wait(*jobs: int | str, report: Report = ignore) -> list[ManagedJob]:
    """Return once these jobs, or the latest one, have ended."""
    ids = _ids(jobs)
    following.follow(_desk().news, ids, report, logs=False)
    return queue(*ids)


def cancel(*jobs: int | str, pool: str | None = None, everything: bool = False) -> list[int]:
    """Returns the ids of those that had not ended. Each is CANCELLED once it runs nowhere."""
    if bool(jobs) + bool(pool) + everything != 1:
        raise UsageError("Give either jobs, a pool or all.", "`sky-ext jobs queue` lists the jobs.")
    return _desk().cancel(*_split(jobs), pool)


def rerun(*jobs: int | str, secrets: Mapping[str, str] | None = None) -> list[ManagedJob]:
    """Run those again that ended without succeeding, with the files and terms that they had."""
    ids = _desk().rerun(*_split(jobs), secrets or {})
    return queue(*ids) if ids else []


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
    from sky_ext.managed import order, submitting

    wanted = order.Order(name, (task,), accept_unenforced=accept_unenforced, blue_green=blue_green)
    submitting.submit(wanted, confirm, report, is_pool=True)
    return pool_status(name)[0]


def pool_plan(
    task: Task, name: str, *, accept_unenforced: bool = False, report: Report = ignore
) -> JobsPlan:
    from sky_ext.managed import order, submitting

    wanted = order.Order(name, (task,), accept_unenforced=accept_unenforced)
    return submitting.plan(wanted, report, is_pool=True)


def pool_resize(name: str, workers: int) -> PoolStatus:
    """Give a pool a fixed size."""
    from sky_ext.task.managed import MAX_MACHINES

    if not 0 <= workers <= MAX_MACHINES:
        raise UsageError(f"A pool has 0 to {MAX_MACHINES} workers.", "Give such a number.")
    _desk().resize_pool(name, workers)
    return pool_status(name)[0]


def pool_status(*patterns: str) -> list[PoolStatus]:
    """The pools that these names or wildcards select, or all."""
    return _desk().pools(patterns)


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


def pool_down(name: str, timeout: float = 300) -> bool:
    """Cancel its jobs and delete its workers. Returns whether they are confirmed gone in time."""
    _desk().close_pool(name)
    left = (name in [pool.name for pool in pool_status()] for _ in waiting.poll(timeout, 0.1, 1))
    return not all(left)


def _desk() -> Desk:
    """Without a rented controller, past or present, none of its code is loaded."""
    if not rented.was_used():
        return desk
    from sky_ext.managed.rented import routing

    return routing


def _order(
    task: Task | Sequence[Task],
    name: str | None,
    *,
    num_jobs: int = 1,
    sweep: Mapping[str, Sequence[object]] | None = None,
    max_parallel: int | None = None,
    trial_gpus: float | None = None,
    pool: str | None = None,
    accept_unenforced: bool = False,
) -> Order:
    from sky_ext.managed.order import Order

    tasks = (task,) if isinstance(task, Task) else tuple(task)
    grid = {
        key: (values,) if isinstance(values, str) else tuple(map(str, values))
        for key, values in (sweep or {}).items()
    }
    name = name or next((each.name for each in tasks if each.name), None) or "job"
    return Order(name, tasks, num_jobs, grid, max_parallel, trial_gpus, pool, accept_unenforced)


def _split(jobs: Sequence[int | str]) -> tuple[tuple[int, ...], tuple[str, ...]]:
    ids = tuple(each for each in jobs if isinstance(each, int))
    return ids, tuple(each for each in jobs if isinstance(each, str))


def _ids(jobs: Sequence[int | str]) -> list[int]:
    found = queue(*jobs) if jobs else queue(newest=1)[-1:]
    if not found:
        raise JobNotFound("There are no managed jobs.", "`sky-ext jobs launch` starts one.")
    return [job.id for job in found]
