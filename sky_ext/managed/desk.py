"""What the `jobs` API asks of the place where the controller and its records are.

Every argument and result can go through the codec, so that place may be another computer.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace

from sky_ext import names as patterns
from sky_ext.cluster import logcopy
from sky_ext.config import reader
from sky_ext.controller import accounts
from sky_ext.errors import UsageError
from sky_ext.managed import cancels, head, outcomes, planning, selecting, store, view
from sky_ext.managed.jobs_request import JobsRequest
from sky_ext.managed.model import ManagedJob, News, PoolStatus, Sweep
from sky_ext.managed.planning import Proposal
from sky_ext.state import controller, database, machines, managed
from sky_ext.state.machines import FailedRentals, MachinePhase
from sky_ext.state.managed import JobRecord, JobStatus, Submission
from sky_ext.task.task import HeldTask

_MOST_BYTES = 4 << 20  # of logs in one answer


def propose(order: JobsRequest) -> Proposal:

    return planning.propose(order, reader.load())


def accept(
    order: JobsRequest,
    proposal: Proposal,
    held: tuple[HeldTask, ...],
    secrets: Mapping[str, Mapping[str, str]],
) -> tuple[int, ...]:
    """Store an approved order, and return its jobs' ids. Safe to repeat with the same `held`."""

    with database.transaction():
        submission = store.add(order, proposal, held, time.time())
    controller.send_secrets(secrets)
    return tuple(range(submission.first_job, submission.first_job + submission.num_jobs))


def jobs(ids: tuple[int, ...], names: tuple[str, ...], newest: int | None) -> list[ManagedJob]:
    """With no ids or names: all, or the `newest` and those that are under way or next."""
    with database.snapshot():
        if ids or names:
            found = view.jobs(selecting.jobs(ids, names))
        else:
            first = managed.next_job_id() - newest if newest else 0
            found = view.jobs(managed.recent(first))
    return found


def sweeps(first_jobs: tuple[int, ...]) -> list[Sweep]:
    with database.snapshot():
        return [
            view.sweep(managed.submission(job.submission)) for job in managed.by_ids(first_jobs)
        ]


def news(positions: Mapping[int, int], last_lines: int, with_logs: bool) -> News:

    with database.snapshot():
        records = managed.begun(positions) if len(positions) > 1 else managed.by_ids(positions)
        found, owners = view.jobs(records), {job.submission for job in records}
        tidy = not any(_is_ending(each) for each in owners)
    texts, after, room = {}, {}, _MOST_BYTES
    for number, job in enumerate(found if with_logs else ()):
        if room <= 0:
            found = found[:number]
            break
        data, after[job.id] = logcopy.read_on(head.job_log(job.id), positions[job.id], last_lines)
        texts[job.id], room = data.decode("latin-1"), room - len(data)
    controller.revive_controller()
    return News(tuple(found), texts, after, tidy)


def _is_ending(submission_id: int) -> bool:
    """Return whether a submission's jobs are over, and a machine of theirs is about to go."""
    owner = managed.submission(submission_id)
    is_due = any(m.keep_until < time.time() and not m.wait for m in machines.of(owner.owner))
    return is_due and not managed.has_unfinished(owner)


def cancel(ids: tuple[int, ...], names: tuple[str, ...], pool: str | None) -> list[int]:
    """Cancel these jobs, or the pool's. Returns the ids of those that had not ended."""
    if pool:
        return _cancel(managed.unfinished_of(selecting.pool(pool)[-1]))
    return _cancel(selecting.jobs(ids, names, every=True))


def cancel_all() -> list[int]:
    return _cancel(managed.unfinished())


def _cancel(found: list[JobRecord]) -> list[int]:
    cancels.cancel(found)
    return [job.id for job in found if not job.outcome]


def resume(ids: tuple[int, ...], names: tuple[str, ...]) -> tuple[int, ...]:
    """Let the jobs go on that wait for the user's word, and return their ids."""
    found = [job for job in selecting.jobs(ids, names) if not job.outcome]
    resumed = set()
    for submission in map(managed.submission, {job.submission for job in found}):
        owners = managed.pool(submission.in_pool) if submission.in_pool else [submission]
        if [owner for owner in owners if _resume(owner)]:
            resumed.add(submission.id)
    controller.send_secrets({})
    return tuple(job.id for job in found if job.submission in resumed)


def _resume(owner: Submission) -> bool:
    """Waive any doubt about the budget, a disk or an account. Return whether there was one."""
    held = machines.of(owner.owner)
    keyless = [m for m in held if m.wait and m.wait.cause == "credentials" and not m.placement]
    unasked = [m for m in held if view.is_unaskable(m)]
    with database.transaction():
        for each in machines.of(owner.owner, past_too=True) if owner.is_budget_in_doubt else ():
            with machines.changing(each.name) as machine:
                machine.waive_unproven()
        for each in unasked:
            with machines.changing(each.name) as machine:
                machine.leave()
        managed.change_submission(owner.id, dormant=False, is_budget_in_doubt=False)
    for stage in {machine.stage for machine in keyless}:
        task, known = owner.stages[stage].held.task, owner.stages[stage].accounts or {}
        managed.change_stage(owner.id, stage, accounts=accounts.ask(known, task, reader.load()))
    return bool(owner.is_budget_in_doubt or keyless or unasked)


def rerun(
    ids: tuple[int, ...], names: tuple[str, ...], secrets: Mapping[str, str]
) -> tuple[int, ...]:
    """Those that have ended without succeeding."""

    with database.transaction():
        found = selecting.jobs(ids, names)
        failed = [job for job in found if job.outcome and job.status is not JobStatus.SUCCEEDED]
        submissions = map(managed.submission, {job.submission for job in failed})
        selecting.check_secrets([each.held for one in submissions for each in one.stages], secrets)
        given = store.reopen(failed, secrets, time.time())
    controller.send_secrets(given)
    return tuple(job.id for job in failed)


def pools(wanted: tuple[str, ...]) -> list[PoolStatus]:
    """By names or wildcards, or all."""
    with database.snapshot():
        for name in wanted:
            if not patterns.is_wildcard(name):
                selecting.pool(name)
        every = dict.fromkeys(each.name for each in managed.live_submissions() if each.pool)
        return [view.pool(managed.pool(n)) for n in every if patterns.selects(wanted, n)]


def resize_pool(name: str, workers: int) -> None:
    with database.transaction():
        latest = selecting.pool(name)[-1]
        assert latest.pool
        if latest.pool.closing:
            raise UsageError(
                f"The pool {name} is being deleted.", "Apply it again once it is gone."
            )
        size = replace(latest.pool.size, start=workers, least=workers, most=workers)
        pool = replace(latest.pool, size=size, target=workers)
        managed.change_submission(latest.id, pool=pool, max_parallel=workers, dormant=False)
        managed.change_submission(latest.id, failed=FailedRentals(), halt=None)
    controller.send_secrets({})


def close_pool(name: str) -> None:
    with database.transaction():
        selecting.pool(name)
        how = replace(outcomes.CANCELLED, reason=f"the pool {name} was deleted")
        outcomes.close_pool(name, how, time.time())
    controller.send_secrets({})


def worker_log(
    name: str, worker: int | None, position: int, last_lines: int
) -> tuple[str, int, bool]:
    """Its next bytes as Latin-1, the position after them, and whether more may come."""

    with database.snapshot():
        versions = selecting.pool(name)
        every = sorted(
            machines.in_group(versions[-1].group(), past_too=True), key=lambda each: each.created
        )
    if not (found := [each for each in every if worker in (None, each.number)]):
        which = "no worker yet" if worker is None else f"no worker {worker}"
        raise selecting.JobNotFound(
            f"The pool {name} has {which}.", "See `sky-ext jobs pool status`."
        )
    data, position = logcopy.read_on(head.worker_log(found[-1]), position, last_lines)
    controller.revive_controller()
    return data.decode("latin-1"), position, found[-1].phase < MachinePhase.READY
