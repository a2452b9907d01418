"""Step 5 of a launch: report a job's log until it ends, whatever happens to the connection."""

from __future__ import annotations

import time
from contextlib import nullcontext
from dataclasses import replace

from sky_ext import errors, home
from sky_ext.agent.masking import Secrets
from sky_ext.agent.wire import LOST_CODE
from sky_ext.cluster import reach
from sky_ext.cluster.jobs import collect, logcopy
from sky_ext.cluster.jobs.model import Result
from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.events import Output, Report
from sky_ext.state import jobs, locks, rentals
from sky_ext.state.controller import revive_controller
from sky_ext.state.jobs import Job, JobCause
from sky_ext.state.records import BY_USER, Phase, Rental
from sky_ext.task.task import Task


def follow(nodes: Fleet, job: Job | None, task: Task, detach: bool, report: Report) -> Result:
    """What this leaves uncollected, as after Ctrl-C, is the controller's."""
    nodes.close_workers()
    try:
        if job and not detach:
            job = stream(nodes, job, Secrets(task.secrets.values()), report)
        elif job:
            jobs.save(nodes.rental.name_on_cloud, [job])
    finally:
        revive_controller()
    return Result(nodes.rental.name, job)


def stream(
    nodes: Fleet,
    job: Job,
    secrets: Secrets | None,
    report: Report,
    offset: int = 0,
    follow: bool = True,
) -> Job:
    """Resumes at the same byte after a lost connection, and collects the job once it has ended.

    Given the job's secrets, it keeps a copy of the log as it goes.
    """
    with logcopy.opened(logcopy.path(nodes.rental, job.id)) if secrets else nullcontext() as copy:
        while True:
            try:
                for data in nodes.head.stream("log", job_id=job.id, offset=offset, follow=follow):
                    if copy and secrets:
                        copy.follow(data, offset, secrets)
                    offset += len(data)
                    report(Output(data))
                job = Job.from_json(nodes.head.reply())
                break
            except errors.NodeUnreachable:
                if ended := _reconnect(nodes, job, report):
                    job = ended
                    break
        if copy and secrets and job.ended and follow:
            copy.follow(b"", offset, secrets, final=True)
    with home.writes_optional():
        jobs.save(nodes.rental.name_on_cloud, [job])
        if job.ended and nodes.by_rank:
            _collect(nodes, job, report)
    return job


def _collect(nodes: Fleet, job: Job, report: Report) -> None:
    try:
        try:
            collect.awaited(nodes, report, only=job.id)
        except errors.NodeUnreachable:
            if collect.unfetched(nodes.rental):
                reach.again(nodes, report)
                collect.awaited(nodes, report, only=job.id)
    except errors.Cancelled:
        raise
    except collect.Unfetched as error:
        ending = f"Job {job.id} has ended with exit code {job.exit_code}."
        raise collect.Unfetched(f"{ending} {error.message}", error.hint) from error
    except errors.SkyExtError as error:
        if waiting := jobs.at_risk(nodes.rental):
            name = nodes.rental.name
            raise collect.Unfetched(
                f"Job {job.id} has ended with exit code {job.exit_code}, but its results are not "
                f"here. {error.message}",
                f"While {name} has its disk, `{waiting[0].command(name)}` fetches them.",
            ) from error


def _reconnect(nodes: Fleet, job: Job, report: Report) -> Job | None:
    """Returns the job as it ended, if the cloud says that its head is no longer running."""
    lost_at, name = time.time(), nodes.rental.name
    try:
        reach.again(nodes, report)
    except locks.Busy:
        raise
    except (reach.NodeDown, errors.ClusterError) as error:
        if job.ended:
            raise
        cause, reason = cause_of_death(rentals.current(nodes.rental)), error.message.rstrip(".")
        ended = replace(job, ended=lost_at, cause=cause, reason=reason)
        return replace(ended, status="FAILED", exit_code=LOST_CODE)
    except errors.NodeUnreachable as error:
        hint = f"The job may still be running. Reattach with `sky-ext logs {name} {job.id}`."
        raise errors.NodeUnreachable(error.message, hint) from error
    return None


def cause_of_death(rental: Rental) -> JobCause:
    """Of the jobs that were running when its head went off."""
    if rental.phase is Phase.DELETING or rental.stop == BY_USER:
        return "stopped"
    return "limit" if rental.stop and rental.stop.causes and rental.stop.certain else "lost"
