"""A cluster's jobs: listing, following and cancelling."""

from __future__ import annotations

from collections.abc import Sequence

from sky_ext import errors
from sky_ext.cluster import lookup
from sky_ext.cluster.jobs import logcopy
from sky_ext.cluster.jobs.follow import stream
from sky_ext.cluster.jobs.model import Job
from sky_ext.cluster.reach import reach
from sky_ext.events import Notice, Output, Report, ignore
from sky_ext.state import rentals
from sky_ext.state.records import Rental


def queue(name: str, *, report: Report = ignore) -> list[Job]:
    """All of a cluster's jobs, oldest first."""
    with reach(lookup.find(name), [0], report) as nodes:
        return [Job.from_json(job) for job in nodes.head.call("queue")]


def job(name: str, job_id: int | None = None, *, report: Report = ignore) -> Job:
    """One job, by default the latest."""
    with reach(lookup.find(name), [0], report) as nodes:
        return Job.from_json(nodes.head.call("job", job_id=job_id))


def cancel(
    name: str, job_ids: Sequence[int] | None = None, *, report: Report = ignore
) -> list[int]:
    """End these jobs, or all, on every node. Returns those that had not ended already."""
    ids = None if job_ids is None else list(job_ids)
    with reach(lookup.find(name), [0], report) as nodes:
        return list(nodes.head.call("cancel", job_ids=ids, reason="cancelled by the user"))


def logs(
    name: str,
    job_id: int | None = None,
    *,
    follow: bool = True,
    tail: int = 0,
    report: Report = ignore,
) -> Job | None:
    """Report a job's log as `Output` events, or only its last `tail` lines.

    For a cluster that is stopped or gone, the local copy is reported and None is returned.
    """
    try:
        nodes = reach(lookup.find(name), [0], report)
    except errors.ClusterError as error:
        rental = rentals.named(name) or rentals.last_closed(name)
        job_id = job_id or (logcopy.latest(rental) if rental else 0)
        if not (rental and _replay(rental, job_id, tail, report)):
            raise
        seen = f"That was the local copy of job {job_id}'s log, as far as it was followed"
        report(Notice(f"{error.message} {seen}; how it ended, and later jobs, are not known here."))
        return None
    with nodes:
        found = nodes.head.call("job", job_id=job_id)
        offset = nodes.head.call("tail_offset", job_id=found["id"], lines=tail) if tail else 0
        if found["status"] == "PENDING" and follow:
            report(Notice(f"Job {found['id']} is waiting for its turn."))
        # Secrets are not known here, so a copy could not be masked.
        secrets = None if offset or found["has_secrets"] or not follow else ()
        return stream(nodes, Job.from_json(found), secrets, report, offset, follow)


def _replay(rental: Rental, job_id: int, tail: int, report: Report) -> bool:
    from sky_ext.agent.joblog import tail_offset

    if not (path := logcopy.path(rental, job_id)).exists():
        return False
    with path.open("rb") as file:
        file.seek(tail_offset(str(path), tail) if tail else 0)
        while data := file.read(1 << 16):
            report(Output(data))
    return True
