"""A cluster's jobs: listing, following and cancelling. When it is off, the local copies answer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sky_ext import errors, home
from sky_ext.agent.masking import Secrets
from sky_ext.cluster import lookup
from sky_ext.cluster.jobs import collect, logcopy
from sky_ext.cluster.jobs.follow import stream
from sky_ext.cluster.reach import NodeDown, reach
from sky_ext.events import Notice, Output, Report, ignore
from sky_ext.state import jobs, rentals
from sky_ext.state.jobs import Job
from sky_ext.state.records import Rental

_OFF = (errors.ClusterError, NodeDown)


def queue(name: str, *, report: Report = ignore) -> list[Job]:
    """All of a cluster's jobs, oldest first."""
    try:
        nodes = reach(lookup.find(name), [0], report)
    except _OFF as error:
        if not (copies := _copies(name)[1]):
            raise
        report(Notice(f"{error.message} These are its jobs as they were last seen."))
        return copies
    with nodes, home.writes_optional():
        listed = [Job.from_json(job) for job in nodes.head.call("queue")]
        jobs.save(nodes.rental.name_on_cloud, listed)
    return listed


def job(name: str, job_id: int | str | None = None, *, report: Report = ignore) -> Job:
    """One job, by id or name; by default the latest."""
    try:
        nodes = reach(lookup.find(name), [0], report)
    except _OFF:
        if (found := _chosen(_copies(name)[1], job_id)) and found.ended:
            return found
        raise
    with nodes:
        return Job.from_json(nodes.head.call("job", job=job_id))


def cancel(
    name: str,
    job_ids: Sequence[int | str] | None = None,
    *,
    everything: bool = False,
    report: Report = ignore,
) -> list[int]:
    """End the jobs of these ids or names, or `everything`. Returns those that had not ended."""
    if (job_ids is not None) == everything:
        raise errors.UsageError(
            "Give either a list of jobs or everything=True.", "`queue` lists a cluster's jobs."
        )
    ids = None if job_ids is None else list(job_ids)
    with reach(lookup.find(name), [0], report) as nodes:
        return list(nodes.head.call("cancel", job_ids=ids, reason="cancelled by the user"))


def logs(
    name: str,
    job_id: int | str | None = None,
    *,
    follow: bool = True,
    tail: int = 0,
    report: Report = ignore,
) -> Job | None:
    """Report a job's log as `Output` events, or only its last `tail` lines.

    For a cluster that is stopped or gone, the local copy is reported, and None is returned if
    the job's end was not seen.
    """
    try:
        nodes = reach(lookup.find(name), [0], report)
    except _OFF as error:
        return _replay(name, job_id, tail, error, report)
    with nodes:
        found, offset = nodes.head.call("job", job=job_id), 0
        if tail:
            for data in nodes.head.stream("tail", job_id=found["id"], lines=tail):
                report(Output(data))
            offset = nodes.head.reply()
        if found["status"] == "PENDING" and follow:
            report(Notice(f"Job {found['id']} is waiting for its turn."))
        # Secrets are not known here, so only the head can mask a copy.
        secrets = None if offset or found["has_secrets"] else Secrets(())
        was_collected = logcopy.remarks_path(nodes.rental, found["id"]).exists()
        ended = stream(nodes, Job.from_json(found), secrets, report, offset, follow)
        if was_collected:
            collect.recall(nodes.rental, ended, report)
        return ended


def _copies(name: str) -> tuple[Rental | None, list[Job]]:
    rental = rentals.named(name) or rentals.last_closed(name)
    unknown = "how it ended is not known here"
    copies = jobs.saved(rental.name_on_cloud) if rental else []
    return rental, [job if job.ended else replace(job, reason=unknown) for job in copies]


def _chosen(copies: list[Job], wanted: int | str | None) -> Job | None:
    return next((job for job in reversed(copies) if wanted in (None, job.id, job.name)), None)


def _replay(
    name: str, wanted: int | str | None, tail: int, error: errors.SkyExtError, report: Report
) -> Job | None:
    rental, copies = _copies(name)
    if not rental:
        raise error
    found = _chosen(copies, wanted)
    job_id = found.id if found else wanted or logcopy.latest(rental)  # older copies have no job
    if isinstance(job_id, str) or not (found or logcopy.path(rental, job_id).exists()):
        raise error
    for data in filter(None, logcopy.read(logcopy.path(rental, job_id), tail)):
        report(Output(data))
    what = f"That was the local copy of job {job_id}'s log"
    if not logcopy.path(rental, job_id).exists():
        what = f"There is no local copy of job {job_id}'s log"
    if found and found.ended:
        report(Notice(f"{error.message} {what}."))
        collect.recall(rental, found, report)
        return found
    report(Notice(f"{error.message} {what}; how it ended, and later jobs, are not known here."))
    return None
