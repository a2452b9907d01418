"""A cluster's jobs: listing, following and cancelling."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, fields
from typing import Any

from sky_ext import errors, waiting
from sky_ext.cluster import access, logcopy, stored
from sky_ext.cluster.fleet import Fleet
from sky_ext.events import Notice, Output, Report, ignore
from sky_ext.state import database
from sky_ext.state.records import Record

RECONNECT_SECONDS = 300


@dataclass(frozen=True)
class Job:
    id: int
    name: str | None
    status: str  # PENDING, SETTING_UP, RUNNING, SUCCEEDED, FAILED, FAILED_SETUP or CANCELLED
    user: str
    num_nodes: int
    gpus: float  # per node
    submitted: float  # times are Unix seconds, by the head's clock
    started: float | None
    ended: float | None
    exit_code: int | None  # None until it has ended
    reason: str
    setup_skipped: bool | None = None

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Job:
        return cls(**{item.name: data[item.name] for item in fields(cls) if item.name in data})


def queue(name: str, *, report: Report = ignore) -> list[Job]:
    """All of a cluster's jobs, oldest first."""
    with access.reach(stored.find(name), [0], report) as nodes:
        return [Job.from_json(job) for job in nodes.head.call("queue")]


def job(name: str, job_id: int | None = None, *, report: Report = ignore) -> Job:
    """One job, by default the latest."""
    with access.reach(stored.find(name), [0], report) as nodes:
        return Job.from_json(nodes.head.call("job", job_id=job_id))


def cancel(
    name: str, job_ids: Sequence[int] | None = None, *, report: Report = ignore
) -> list[int]:
    """End these jobs, or all, on every node. Returns those that had not ended already."""
    ids = None if job_ids is None else list(job_ids)
    with access.reach(stored.find(name), [0], report) as nodes:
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
        nodes = access.reach(stored.find(name), [0], report)
    except errors.ClusterError as error:
        record = database.cluster(name) or database.last_closed(name)
        job_id = job_id or (logcopy.latest(record) if record else 0)
        if not (record and _replay(record, job_id, tail, report)):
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
        return stream(nodes, found["id"], secrets, report, offset, follow)


def stream(
    nodes: Fleet,
    job_id: int,
    secrets: Iterable[str] | None,
    report: Report,
    offset: int = 0,
    follow: bool = True,
) -> Job:
    """Resumes at the same byte after a lost connection. Keeps a copy unless `secrets` is None."""
    record = nodes.record
    with ExitStack() as stack:
        copy = None
        if secrets is not None:
            copy = stack.enter_context(closing(logcopy.LogCopy(record, job_id, secrets)))
        while True:
            try:
                for data in nodes.head.stream("log", job_id=job_id, offset=offset, follow=follow):
                    offset += len(data)
                    if copy:
                        copy.add(data)
                    report(Output(data))
                return Job.from_json(nodes.head.reply())
            except errors.NodeUnreachable:
                report(Notice(f"Lost the connection to {record.name}; reconnecting."))
                nodes.close()
                nodes = stack.enter_context(_reconnect(record, job_id, report))


def _reconnect(record: Record, job_id: int, report: Report) -> Fleet:
    for _ in waiting.poll(RECONNECT_SECONDS, 0.5, 15):
        try:
            return access.reach(record, [0], report)
        except (errors.NodeUnreachable, errors.CloudUnreachable) as error:
            problem = error.message
    raise errors.NodeUnreachable(
        f"No connection to {record.name} for {RECONNECT_SECONDS} s. {problem}",
        f"The job may still be running. Reattach with `sky-ext logs {record.name} {job_id}`.",
    )


def _replay(record: Record, job_id: int, tail: int, report: Report) -> bool:
    from sky_ext.agent.joblog import tail_offset

    if not (path := logcopy.path(record, job_id)).exists():
        return False
    with path.open("rb") as file:
        file.seek(tail_offset(str(path), tail) if tail else 0)
        while data := file.read(1 << 16):
            report(Output(data))
    return True
