"""Stores an approved request as records, which is all that the controller needs to run it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sky_ext.controller import snapshot
from sky_ext.errors import UsageError
from sky_ext.managed import dependencies, selecting
from sky_ext.managed.jobs_request import JobsRequest
from sky_ext.managed.planning import Proposal
from sky_ext.state import managed
from sky_ext.state.managed import JobRecord, Pool, Submission
from sky_ext.task.task import HeldTask


def add(
    request: JobsRequest, proposal: Proposal, held: Sequence[HeldTask], now: float
) -> Submission:
    """Store a submission and its jobs. A repeat with the same snapshot returns the first one."""
    if again := managed.with_handle(held[0].handle):
        return again
    stages = [terms.stage(each) for each, terms in zip(held, proposal.terms, strict=True)]
    submission = Submission(
        request.name,
        "sweep" if request.is_sweep else "job",
        tuple(stages),
        max_parallel=proposal.plan.machines,
        since=now,
        hands_on=True,
        depends_on=request.depends_on,
        waits_for=dependencies.waiting_text(request.depends_on),
    )
    if request.tasks[0].pool:
        return _store_pool(replace(submission, kind="pool"), request.blue_green)
    submission = replace(
        submission, first_job=request.first_job or managed.next_job_id(), num_jobs=request.num_jobs
    )
    submission = managed.add_submission(
        replace(submission, trial_gpus=request.trial_gpus, in_pool=request.pool)
    )
    wake_pool(submission)
    for rank, values in enumerate(request.grid()):
        managed.put_job(
            JobRecord(
                submission.first_job + rank, submission.id, submission.group(), rank, now, values
            )
        )
    return submission


def _store_pool(submission: Submission, blue_green: bool) -> Submission:
    """Store a pool's first or next version, or resize the latest if nothing else differs."""
    task, versions = submission.stages[0].held.task, managed.pool(submission.name)
    assert task.pool
    pool = Pool(task.pool, task.pool.start, blue_green=blue_green)
    if not versions:
        return managed.add_submission(replace(submission, pool=pool))
    latest = versions[-1]
    assert latest.pool
    if latest.pool.closing:
        raise UsageError(
            f"The pool {submission.name} is being deleted.", "Apply it again once it is gone."
        )
    pool = replace(pool, target=min(max(latest.pool.target, pool.target), task.pool.most))
    before = latest.stages[0].held
    # With files or secrets, what is unchanged here may still differ.
    if replace(before.task, pool=task.pool) == task and not (before.sources or latest.halt):
        kept = replace(pool, version=latest.pool.version)
        snapshot.release(submission.stages[0].held)
        new = submission.stages[0]
        ceiling = latest.stages[0].ceiling if new.ceiling is None else new.ceiling
        managed.change_stage(
            latest.id, 0, accounts=new.accounts, ceiling=ceiling, approval=new.approval
        )
        return managed.change_submission(
            latest.id, pool=kept, max_parallel=task.pool.most, dormant=False
        )
    managed.change_submission(latest.id, pool=replace(latest.pool, superseded=True), dormant=False)
    pool = replace(pool, version=latest.pool.version + 1)
    return managed.add_submission(
        replace(submission, pool=pool, machines_made=latest.machines_made)
    )


def wake_pool(submission: Submission) -> None:
    """Have the controller attend to the pool that the submission's jobs go to, if any."""
    if latest := open_pool(submission):
        managed.change_submission(latest.id, dormant=False)


def open_pool(submission: Submission) -> Submission | None:
    """Return the latest version of the pool that its jobs go to. Raise if that takes no jobs."""
    if not submission.in_pool:
        return None
    latest = selecting.pool(submission.in_pool)[-1]
    if latest.pool and latest.pool.closing:
        raise UsageError(f"The pool {latest.name} is being deleted.", "Apply it again later.")
    return latest
