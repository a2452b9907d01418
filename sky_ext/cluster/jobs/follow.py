"""Step 5 of a launch: report a job's log until it ends, whatever happens to the connection."""

from __future__ import annotations

import time
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import replace

from sky_ext import errors
from sky_ext.agent.wire import LOST_CODE
from sky_ext.cluster import reach
from sky_ext.cluster.jobs import logcopy
from sky_ext.cluster.jobs.model import Job, JobCause, Result
from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.events import Output, Report
from sky_ext.state import locks, rentals
from sky_ext.state.records import BY_USER, Phase, Rental
from sky_ext.task.model import Task


def follow(nodes: Fleet, job: Job | None, task: Task, detach: bool, report: Report) -> Result:
    for rank in [rank for rank in nodes.by_rank if rank]:  # an open connection counts as busy
        nodes.by_rank.pop(rank).close()
    if job and not detach:
        job = stream(nodes, job, task.secrets.values(), report)
    return Result(nodes.rental.name, job)


def stream(
    nodes: Fleet,
    job: Job,
    secrets: Iterable[str] | None,
    report: Report,
    offset: int = 0,
    follow: bool = True,
) -> Job:
    """Resumes at the same byte after a lost connection. Keeps a copy unless `secrets` is None."""
    with ExitStack() as stack:
        copy = None
        if secrets is not None:
            copy = stack.enter_context(closing(logcopy.LogCopy(nodes.rental, job.id, secrets)))
        while True:
            try:
                for data in nodes.head.stream("log", job_id=job.id, offset=offset, follow=follow):
                    offset += len(data)
                    if copy:
                        copy.add(data)
                    report(Output(data))
                return Job.from_json(nodes.head.reply())
            except errors.NodeUnreachable:
                if ended := _reconnect(nodes, job, report):
                    return ended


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
