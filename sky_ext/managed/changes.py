"""Every way in which a managed job changes. Each is called inside a transaction."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from sky_ext.agent.wire import LOST_CODE
from sky_ext.state.book import Book
from sky_ext.state.managed import Batch, JobRecord, JobStatus, Machine, MachinePhase, Outcome

CANCELLED = Outcome(JobStatus.CANCELLED, 130, "cancelled")
MOST_MISHAPS = 10  # in a row. More point to the job, such as one that crashes its machine
_HEALTHY_SECONDS = 3600


def call_off(book: Book, jobs: Iterable[JobRecord], how: Outcome, now: float) -> None:
    """A job that may be on a machine ends only once it surely is not."""
    for job in jobs:
        if job.outcome or job.called_off:
            continue
        if job.attempt or how.status is JobStatus.CANCELLED:
            book.put_job(replace(job, called_off=how, status=JobStatus.CANCELLING))
        else:
            finish(book, job, how, now)


def unplaced(book: Book, crew: str, most: int = -1) -> list[JobRecord]:
    condition = "crew = ? AND live AND machine IS NULL AND status != 'CANCELLING'"
    return book.jobs(condition, crew, most=most)


def of_batch(book: Book, batch: Batch) -> list[JobRecord]:
    """Its unfinished jobs, or those that were sent to the pool."""
    if batch.pool:
        return book.jobs("crew = ? AND live", batch.crew())
    return book.jobs("batch = ? AND live", batch.id)


def finish(book: Book, job: JobRecord, outcome: Outcome, now: float) -> None:
    book.put_job(replace(job, status=outcome.status, outcome=outcome, ended=now, trouble=""))


def conclude(book: Book, job: JobRecord, machine: Machine, now: float) -> None:
    """Its attempt has an outcome, and what it left has been fetched or cannot be."""
    assert job.attempt
    outcome, batch = job.attempt.outcome, book.batch(job.batch)
    assert outcome
    job = _vacated(job, machine, now)
    more = outcome.status is JobStatus.SUCCEEDED and job.stage + 1 < len(batch.stages)
    if job.called_off and (more or outcome.cause == "cancelled"):
        book.put_job(job)  # staffing ends it, once its machine is gone
    elif more:
        job = replace(job, recoveries=job.recoveries + sum(job.restarts.values()), mishaps=0)
        job = replace(job, restarts=dict.fromkeys(job.restarts, 0), status=JobStatus.PENDING)
        book.put_job(replace(job, stage=job.stage + 1, crew=batch.crew(job.stage + 1), stage_ran=0))
    else:
        finish(book, job, outcome, now)


def note_sent(book: Book, jobs: Iterable[JobRecord]) -> None:
    """Record a submit before it is made, since the job may start and be lost unseen."""
    for job in (book.job(each.id) for each in jobs):
        if job.attempt and runs_once(book.batch(job.batch), job):
            book.put_job(replace(job, attempt=replace(job.attempt, sent=True)))


def runs_once(batch: Batch, job: JobRecord) -> bool:
    return batch.stages[job.stage].recovery.runs_once


def requeue(book: Book, job: JobRecord, machine: Machine, now: float) -> None:
    """Take a job off a machine where it surely does not run, and never will.

    It waits for another machine, unless it may have begun and is not to be recovered.
    """
    attempt = job.attempt
    assert attempt
    job, why = _vacated(job, machine, now), attempt.lost or machine.lost
    # Until its machine leaves, a job comes back only on the head's word that it never started.
    in_doubt = attempt.sent and machine.phase is MachinePhase.LEAVING
    if job.called_off or not (attempt.started or in_doubt):
        book.put_job(job)
        return
    if runs_once(book.batch(job.batch), job):
        when = "" if attempt.started else " after the job was sent to it"
        reason = f"{machine.name} was lost{when} ({why or 'it is gone'}), and job_recovery is none"
        finish(book, job, Outcome(JobStatus.FAILED, LOST_CODE, "lost", reason), now)
        return
    assert attempt.started
    healthy = machine.explained or (attempt.ended or now) - attempt.started > _HEALTHY_SECONDS
    job = replace(job, mishaps=0 if healthy else job.mishaps + 1)
    if job.mishaps > MOST_MISHAPS:
        reason = f"it lost {job.mishaps} machines in a row that no cloud took away; last, {why}"
        finish(book, job, Outcome(JobStatus.FAILED, LOST_CODE, "lost", reason), now)
    else:
        book.put_job(replace(job, status=JobStatus.RECOVERING, recoveries=job.recoveries + 1))


def _vacated(job: JobRecord, machine: Machine, now: float) -> JobRecord:
    attempt = job.attempt
    assert attempt
    if not attempt.started:
        return replace(job, attempt=None)
    ran = max(0.0, (attempt.ended or machine.seen or now) - attempt.started)
    rate = machine.placement.rate if machine.placement else 0.0
    job = replace(job, ran=job.ran + ran, stage_ran=job.stage_ran + ran)
    cost = job.cost + ran * rate * attempt.share / 3600
    return replace(job, attempt=None, cost=cost, last_machine=machine.name, trouble="")
