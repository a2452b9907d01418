"""Creates, resizes, lists and deletes pools."""

from __future__ import annotations

from collections.abc import Sequence

from sky_ext import waiting
from sky_ext.controller.listings import merged
from sky_ext.controller.remote import abandoned, cleanup
from sky_ext.errors import UsageError
from sky_ext.events import Report, ignore
from sky_ext.jobs.lifecycle import Confirm, reviewed
from sky_ext.jobs.listing import (
    current_client,
    queue,
    split,
    warn_if_stale,
)
from sky_ext.managed import handlers, submitting
from sky_ext.managed.jobs_request import JobsRequest
from sky_ext.managed.planning import JobsPlan
from sky_ext.signatures import checked
from sky_ext.state import managed, rented
from sky_ext.state.summaries import Keeper, PoolStatus
from sky_ext.task.policies import MAX_MACHINES
from sky_ext.task.task import Task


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
    wanted = JobsRequest(name, (task,), accept_unenforced=accept_unenforced, blue_green=blue_green)
    submitting.submit(reviewed(wanted, "pool"), confirm, report, is_pool=True)
    return pool_status(name)[0]


@checked
def pool_plan(
    task: Task, name: str, *, accept_unenforced: bool = False, report: Report = ignore
) -> JobsPlan:
    """Return what `pool_apply` would rent, and create nothing."""
    wanted = JobsRequest(name, (task,), accept_unenforced=accept_unenforced)
    return submitting.plan(reviewed(wanted, "pool"), report, is_pool=True)


@checked
def pool_resize(name: str, workers: int) -> PoolStatus:
    """Give a pool a fixed size."""
    if not 0 <= workers <= MAX_MACHINES:
        raise UsageError(f"A pool has 0 to {MAX_MACHINES} workers.", "Give such a number.")
    client = current_client().of_pool(name)
    with client.changing():
        client.call(handlers.resize_pool, name, workers)
    return pool_status(name)[0]


@checked
def pool_status(*patterns: str | Sequence[str]) -> list[PoolStatus]:
    """Return the pools that these names or wildcards select, or all."""
    _, names = split(patterns)
    if patterns and not names:
        return []
    warn_if_stale(current_client().catch_up())
    mirrored = {each.name: each for each in abandoned.pools() if not managed.pool(each.name)}
    mirrored.update({each.name: each for each in rented.pools()})
    return merged(names, handlers.pools, list(mirrored.values()))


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
    current_client().of_pool(name).follow_log(
        handlers.worker_log, name, worker, report, follow, tail
    )


@checked
def pool_down(name: str, timeout: float = 300) -> bool:
    """Cancel its jobs and delete its workers. Return whether they are confirmed gone in time.

    A worker that is kept for a job's files is not gone.
    """
    client = current_client().of_pool(name)
    leftovers = abandoned.leftovers([Keeper("pool", name)])
    if client.is_rented or managed.pool(name) or not leftovers:
        with client.changing():
            client.call(handlers.close_pool, name, client.report)
    cleanup.end(leftovers, True, False, client.report)
    for _ in waiting.poll(timeout, 0.1, 1):
        if not (found := [pool for pool in pool_status() if pool.name == name]):
            return not any(job.pool == name and job.kept_on for job in queue())
        if {worker.status for worker in found[0].workers} == {"KEPT"}:
            break
    return False
