"""Holds jobs back until those that they depend on have succeeded, and cancels them otherwise.

A submission that waits has no machine, so it spends neither money nor its max_wait. It is dormant
too, since only a round for one of its dependencies can change anything for it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from sky_ext.errors import UsageError
from sky_ext.managed import outcomes, views
from sky_ext.names import job_ids
from sky_ext.state import machines, managed
from sky_ext.state.managed import JobRecord, JobStatus, Submission


def waiting_text(ids: Sequence[int]) -> str | None:
    """Return what a submission says while it waits for these jobs, or None if there are none."""
    return f"waiting for {job_ids(ids)} to succeed" if ids else None


def review(now: float) -> None:
    """Let the submissions go on whose dependencies have succeeded. Call it in a transaction."""
    for submission in managed.blocked():
        if not managed.has_unfinished(submission, cancelling_too=False):
            continue
        statuses = managed.statuses_of(submission.depends_on)
        left = [each for each, status in statuses.items() if status is not JobStatus.SUCCEEDED]
        if failed := [each for each in left if statuses[each].is_final]:
            _cancel(submission, failed[0], f"ended as {statuses[failed[0]]}", now)
        elif left:
            _wait(submission, waiting_text(left))
        else:
            _start(submission, now)


def _start(submission: Submission, now: float) -> None:
    """Let a submission start, once all files of its dependencies are where they belong."""
    done = managed.by_ids(submission.depends_on)
    if saving := [job.id for job in done if _is_saving(job)]:
        _wait(submission, f"waiting for the files of {job_ids(saving)} to reach their bucket")
    elif unsaved := _unsaved(done):
        _cancel(submission, unsaved[0], "succeeded, but its files did not all arrive", now)
    else:
        for each in (submission, *managed.pool(submission.in_pool or "")):
            managed.change_submission(each.id, waits_for=None, dormant=False)


def _wait(submission: Submission, text: str | None) -> None:
    placed = (job for job in managed.unfinished_of(submission) if job.attempt or job.called_off)
    is_idle = submission.dormant or not (machines.of(submission.owner) or any(placed))
    managed.change_submission(submission.id, waits_for=text, dormant=is_idle)


def _cancel(submission: Submission, cause: int, what: str, now: float) -> None:
    how = replace(outcomes.CANCELLED, reason=f"its dependency, job {cause}, {what}")
    waiting = [job for job in managed.unfinished_of(submission) if not job.attempt]
    outcomes.call_off(waiting, how, now)


def _is_saving(job: JobRecord) -> bool:
    """Return whether an ended job's machine is about to make the last save of its buckets."""
    if not ((machine := machines.named(job.last_machine or "")) and machine.is_held):
        return False
    owner = managed.owner_of(machine)
    is_written = any(each.mode != "COPY" for each in owner.stages[machine.stage].held.task.buckets)
    return is_written and not (machine.stays or machine.keep)


def _unsaved(done: Sequence[JobRecord]) -> list[int]:
    """Return those of these succeeded jobs whose results or bucket files have not arrived."""
    return [
        job.id
        for job in views.jobs(done)
        if job.unfetched or (job.kept_on and _holds_bucket_files(job.kept_on))
    ]


def _holds_bucket_files(name: str) -> bool:
    keep = machines.find(name).keep
    return bool(keep and keep.cause is machines.KeepCause.UNSAVED_FILES)


def check_rerun(submission: Submission, rerun: Collection[int]) -> None:
    """Refuse a rerun that would be cancelled at once, unless its dependencies are rerun too."""
    others = managed.statuses_of(each for each in submission.depends_on if each not in rerun)
    failed = [e for e, status in others.items() if status.is_final and status != "SUCCEEDED"]
    if failed:
        both = " ".join(map(str, [*failed[:20], *sorted(rerun)[:20]]))
        raise UsageError(
            f"The {submission.title} depends on {job_ids(failed)}, which did not succeed.",
            f"Rerun that first, or together with it: `sky-ext jobs rerun {both}`.",
        )


def left_behind(ids: Iterable[int], rerun: Collection[int]) -> list[int]:
    """Return the cancelled jobs that depend on these, and are not rerun with them."""
    found = (job for each in managed.dependents(ids) for job in managed.jobs_of(each))
    return [job.id for job in found if job.status is JobStatus.CANCELLED and job.id not in rerun]


def yet_to_run(ids: Iterable[int], rerun: Collection[int] = ()) -> list[JobRecord]:
    """Return those of these jobs, and of their own dependencies, that may still make results."""
    found: dict[int, JobRecord] = {}
    while new := [
        job
        for job in managed.by_ids(ids)
        if job.id not in found and (job.status is not JobStatus.SUCCEEDED or job.id in rerun)
    ]:
        found.update((job.id, job) for job in new)
        owners = map(managed.submission, {job.submission for job in new})
        ids = {each for owner in owners for each in owner.depends_on}
    return list(found.values())
