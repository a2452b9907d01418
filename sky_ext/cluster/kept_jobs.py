"""Corrects the managed jobs of a machine that the controller has kept and left to the user.

Such a job has ended on what was known then. Its disk may later tell how it really ended, or be
lost with results that the job's success had counted on.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sky_ext import home
from sky_ext.agent.wire import LOST_CODE
from sky_ext.state import database, jobs, machines, managed, rented
from sky_ext.state.jobs import Awaited, Job
from sky_ext.state.managed import JobRecord, JobStatus, Outcome
from sky_ext.state.readings import Reading
from sky_ext.state.records import Rental


def note_collected(waited: Awaited, said: Job) -> None:
    """Give a job whose machine could not be asked the outcome that its head now tells."""
    if not (waited.managed and waited.is_unasked and said.cause == "exit") or waited.is_rerun:
        return
    with home.writing(), database.transaction():
        job, outcome = managed.job(waited.managed), Outcome.of(said)
        submission = managed.submission(job.submission)
        if job.history and (last := job.history[-1]).machine == job.last_machine:
            last = replace(last, end=outcome.status.value, exit_code=outcome.exit_code)
            last = replace(last, reason=outcome.reason, lost_seconds=None)
            job = replace(job, history=(*job.history[:-1], last))
        if outcome.status is JobStatus.SUCCEEDED and job.stage + 1 < len(submission.stages):
            _store(job.at_stage(submission, job.stage + 1))  # A rerun goes on from there.
        else:
            ended = job.ended or said.ended
            _store(replace(job, status=outcome.status, outcome=outcome, ended=ended))


def note_reading(waited: Awaited, said: Job, answer: Mapping[str, Any]) -> None:
    """Give such a job the metrics and the last error that its head now tells."""
    if waited.managed and waited.is_unasked and said.cause == "exit" and not waited.is_rerun:
        with home.writing(), database.transaction():
            job = managed.job(waited.managed)
            path = managed.submission(job.submission).stages[job.stage].held.task.metrics
            _store(Reading.from_json(answer).applied(job, Outcome.of(said), path))


def note_results(waited: Awaited, paths: Mapping[str, str]) -> None:
    """Record where the results that had waited on a kept disk have arrived."""
    if waited.managed and paths and not waited.is_rerun:
        with home.writing(), database.transaction():
            job = managed.job(waited.managed)
            _store(replace(job, result_paths={**job.result_paths, **paths}))


def note_closed(rental: Rental) -> None:
    """Fail the jobs whose results went with this rental, so that they can be run again."""
    with home.writing():
        if not (rental.claimed and (machine := machines.named(rental.name))):
            return
        with database.transaction():
            stages = {
                each.managed: machine.stage
                for each in jobs.awaited(rental.name_on_cloud)
                if each.managed and each.paths and not (each.is_unasked or each.is_rerun)
            }
            last = managed.last_on(rental.name) if machine.keep or machine.must_save else []
            rented.mark_undelivered(job.submission for job in last)  # It is no longer kept.
            for job in last:
                if job.outcome and job.outcome.unsaved_mounts and not rental.saved:
                    stages[job.id] = job.stage
            for job in managed.by_ids(stages):
                _store(_without_results(job, stages[job.id], rental.name))


def _without_results(job: JobRecord, stage: int, name: str) -> JobRecord:
    remark = (f"The results of job {job.id} were lost with {name}.", True)
    job = replace(job, remarks=(*job.remarks, remark), results_lost=True)
    if job.status is not JobStatus.SUCCEEDED:
        return job
    outcome = Outcome(JobStatus.FAILED, LOST_CODE, "lost", f"{name} went with its results")
    job = job.at_stage(managed.submission(job.submission), stage)
    return replace(job, status=outcome.status, outcome=outcome)


def _store(job: JobRecord) -> None:
    managed.put_job(job)
    rented.mark_undelivered([job.submission])
