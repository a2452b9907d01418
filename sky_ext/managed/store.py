"""Stores an approved request as records, which is all that the controller needs to run it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sky_ext.controller import snapshot
from sky_ext.errors import UsageError
from sky_ext.managed import selecting
from sky_ext.managed.jobs_request import JobsRequest
from sky_ext.managed.planning import Proposal
from sky_ext.state import jobs as cluster_jobs
from sky_ext.state import machines, managed
from sky_ext.state.machines import FailedRentals
from sky_ext.state.managed import JobRecord, Pool, Stage, Submission
from sky_ext.task.task import HeldTask


def add(
    request: JobsRequest, proposal: Proposal, held: Sequence[HeldTask], now: float
) -> Submission:
    """Store a submission and its jobs. A repeat with the same snapshot returns the first one."""
    if again := managed.with_handle(held[0].handle):
        return again
    stages = []
    for each, terms in zip(held, proposal.terms, strict=True):
        stored = replace(each.stored, task=replace(each.task, limits=terms.limits))
        kept = replace(each, stored=stored)
        stages.append(
            Stage(
                kept,
                terms.ceiling,
                terms.planned,
                terms.share,
                terms.accept_unenforced,
                terms.accounts,
                terms.approval,
                terms.code,
            )
        )
    submission = Submission(
        request.name,
        "sweep" if request.is_sweep else "job",
        tuple(stages),
        max_parallel=proposal.plan.machines,
        since=now,
    )
    if request.tasks[0].pool:
        return _store_pool(replace(submission, kind="pool"), request.blue_green)
    submission = replace(
        submission, first_job=request.first_job or managed.next_job_id(), num_jobs=request.num_jobs
    )
    submission = managed.add_submission(
        replace(submission, trial_gpus=request.trial_gpus, in_pool=request.pool)
    )
    _wake_pool(submission)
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


def reopen(
    jobs: Sequence[JobRecord], secrets: Mapping[str, str], now: float
) -> dict[str, dict[str, str]]:
    """Make ended jobs start afresh at the task that failed. Return their secrets by handle."""
    given = {}
    for submission in map(managed.submission, dict.fromkeys(job.submission for job in jobs)):
        if not submission.has_files:
            raise UsageError(
                f"The files of {submission.title} are no longer kept.", "Launch it again."
            )
        _wake_pool(submission)
        since = now if submission.ended else submission.since
        managed.change_submission(submission.id, ended=None, since=since, setup_passed=False)
        managed.change_submission(submission.id, failed=FailedRentals(), halt=None, dormant=False)
        for held in (stage.held for stage in submission.stages):
            given[held.handle] = snapshot.find_secrets(held, secrets)
        _pin_secrets(submission, given)
    for job in jobs:
        fresh = JobRecord(job.id, job.submission, job.group, job.rank, job.submitted, job.values)
        managed.put_job(replace(fresh, stage=job.stage, cost=job.cost, saves=job.saves))
    ids = {job.id for job in jobs}
    for waited in cluster_jobs.left_by_managed_jobs():
        if waited.managed in ids:
            cluster_jobs.update(replace(waited, is_rerun=True))
    for name in {job.last_machine for job in jobs if job.last_machine}:
        _end_debugging(name)
    return given


def _end_debugging(name: str) -> None:
    """Let a machine go that was kept for jobs which now run again. A lone job gets a new disk."""
    is_needed = any(job.outcome and job.outcome.exit_code for job in managed.last_on(name))
    if (found := machines.named(name)) and found.stays and not is_needed:
        with machines.changing(name) as machine:
            machine.keep_for_debugging(0)
            if machine.owner.kind == "job":
                machine.drain()


def _pin_secrets(submission: Submission, given: Mapping[str, Mapping[str, str]]) -> None:
    """Tie the submission to these values, which must not change under an unfinished trial."""
    stages = []
    for stage in submission.stages:
        held = snapshot.with_fingerprints(stage.held, given[stage.held.handle])
        marks = stage.held.fingerprints.items()
        changed = [name for name, mark in marks if held.fingerprints[name] != mark]
        if changed and managed.has_unfinished(submission):
            raise UsageError(
                f"Other trials of {submission.title} still need the {changed[0]} that they were "
                "submitted with.",
                "Wait for them or cancel them, and then rerun with the new value.",
            )
        stages.append(replace(stage, held=held))
    managed.change_submission(submission.id, stages=tuple(stages))


def _wake_pool(submission: Submission) -> None:
    """Have the controller attend to the pool that the submission's jobs go to, if any."""
    if submission.in_pool:
        latest = selecting.pool(submission.in_pool)[-1]
        if latest.pool and latest.pool.closing:
            raise UsageError(f"The pool {latest.name} is being deleted.", "Apply it again later.")
        managed.change_submission(latest.id, dormant=False)
