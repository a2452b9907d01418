"""The one log follower, and a cluster's jobs: following (step 5 of a launch), listing, cancelling.

Following a cluster's job outlasts a lost connection. When the cluster is off, the local copies
answer.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from sky_ext import errors, home, waiting
from sky_ext.agent.jobs.log_times import Mark, Timed
from sky_ext.agent.jobs.logs import Secrets
from sky_ext.agent.wire import LOST_CODE
from sky_ext.cluster import cloud_state, collect, logcopy, lookup, reach, traffic
from sky_ext.cluster.fleet import Fleet
from sky_ext.cluster.log_output import LogOutput
from sky_ext.events import Notice, Report, ignore
from sky_ext.state import jobs, locks, rentals
from sky_ext.state.controller import revive_controller
from sky_ext.state.jobs import Job
from sky_ext.state.records import Rental
from sky_ext.task.task import Task

_OFF = (errors.ClusterError, reach.NodeDown)
_GONE_HINT = "They went with its disk. `sky-ext jobs launch` would have run the job again."
_CENT = 0.01


@dataclass(frozen=True)
class LogPiece:
    """The next bytes of a log."""

    log: int  # This is the id of its job, worker or replica.
    data: bytes
    position: int  # The next read begins here.
    has_more: bool  # More can be read at once.
    may_grow: bool  # More may be written.
    marks: tuple[Mark, ...] = ()  # These tell when the head got each part of `data`.


# A reader gets the position in each log that is still followed, and `tail` on its first call.
Reader = Callable[[Mapping[int, int], int], Iterable[LogPiece]]


def follow_logs(
    read: Reader,
    starts: Mapping[int, int],
    report: Report,
    follow: bool = True,
    tail: int = 0,
    pause: float = 0.1,
    output: LogOutput | None = None,
) -> None:
    """Report logs until each has ended or, without `follow`, up to where each ends now.

    `starts` has their first positions. With several logs, each line begins with its job's id.
    An `output` that is given takes the place of `report`.
    """
    positions, output = dict(starts), output or LogOutput(report)
    while positions:
        has_more = False
        for piece in read(dict(positions), tail):
            is_last = not (piece.has_more or (follow and piece.may_grow))
            output.add(Timed(piece.data, piece.marks), piece.log if len(starts) > 1 else 0, is_last)
            positions[piece.log], has_more = piece.position, has_more or piece.has_more
            if is_last:
                del positions[piece.log]
        tail = 0
        if positions and not has_more:
            waiting.sleep(pause)


def read_copy(log: int, file: Path, position: int, tail: int, may_grow: bool) -> LogPiece:
    """Return the next piece of a log's local copy."""
    (data, marks), position = logcopy.read_on(file, position, tail)
    return LogPiece(log, data, position, bool(data), may_grow, tuple(marks))


@dataclass(frozen=True)
class Result:
    """What `launch`, `exec` and `start` return."""

    cluster: str
    job: Job | None  # It is as it ended or, if detached, as submitted. None means that nothing ran.


def follow(nodes: Fleet, job: Job | None, task: Task, detach: bool, report: Report) -> Result:
    """Report the job's log until it ends, unless `detach` is set.

    The controller collects whatever this leaves uncollected, as after Ctrl-C.
    """
    nodes.close_workers()
    try:
        if job and not detach:
            job = stream(nodes, job, Secrets(task.secrets.values()), report)
        elif job:
            jobs.save(nodes.rental.name_on_cloud, [job])
            _say_if_queued(nodes.rental, job, report)
    finally:
        revive_controller()
    return Result(nodes.rental.name, job)


def _say_if_queued(rental: Rental, job: Job, report: Report) -> None:
    if rental.queued:
        text = f"Job {job.id} starts when {rental.name} leaves the queue, without this computer."
        report(Notice(text))


def stream(
    nodes: Fleet,
    job: Job,
    secrets: Secrets | None,
    report: Report,
    offset: int = 0,
    follow: bool = True,
    output: LogOutput | None = None,
) -> Job:
    """Report a job's log from `offset` on, and collect the job once it has ended.

    After a lost connection it resumes at the same byte. Given the job's secrets, it keeps a masked
    copy of the log as it goes. `output` has shown the log up to `offset`.
    """

    def read(_: Mapping[int, int], __: int) -> Iterator[LogPiece]:
        nonlocal job, offset
        if follow and nodes.rental.queued and not job.ended:
            _say_if_queued(nodes.rental, job, report)
            nodes.replace_with(partial(reach.await_start, nodes.rental, [0], report))
        try:
            frames = nodes.head.stream("log", job_id=job.id, offset=offset, follow=follow)
            for piece in map(Timed.unpack, frames):
                if copy and secrets:
                    copy.follow(piece, offset, secrets)
                offset += len(piece.data)
                yield LogPiece(job.id, piece.data, offset, True, True, tuple(piece.marks))
            job = Job.from_json(nodes.head.reply())
            if follow and not job.ended and nodes.rental.is_offline:
                raise reach.not_up(nodes.rental)
        except errors.NodeUnreachable:
            if not (ended := _reconnect(nodes, job, report)):
                return
            job = ended
        yield LogPiece(job.id, b"", offset, has_more=False, may_grow=False)

    was_over = bool(job.ended)
    with logcopy.opened(logcopy.path(nodes.rental, job.id)) if secrets else nullcontext() as copy:
        follow_logs(read, {job.id: offset}, report, follow, output=output)
        if copy and secrets and job.ended and follow:
            copy.follow(Timed(b""), offset, secrets, final=True)
    if job.cause == "lost" and not was_over and (why := cloud_state.why_lost(nodes.rental)):
        job = job if why in job.reason else replace(job, reason=f"{job.reason}; {why}")
    with home.writes_optional():
        jobs.save(nodes.rental.name_on_cloud, [job])
        if job.ended and nodes.by_rank:
            _collect(nodes, job, report)
            with suppress(errors.NodeError):  # It may be going down by now.
                traffic.exchange(nodes)
            if (dollars := nodes.rental.traffic.total) >= _CENT:
                said = f"The cluster's traffic has cost ${dollars:.2f}, beside its jobs' time."
                report(Notice(said))
    return job


def _reconnect(nodes: Fleet, job: Job, report: Report) -> Job | None:
    """Connect to the head again. If the cloud says that it is off, return the job as failed."""
    lost_at, name = time.time(), nodes.rental.name
    try:
        reach.again(nodes, report)
    except locks.Busy:
        raise
    except (reach.NodeDown, errors.ClusterError) as error:
        if job.ended:
            raise
        cause = reach.interruption_cause(rentals.current(nodes.rental))
        reason = error.message.rstrip(".")
        ended = replace(job, ended=lost_at, cause=cause, reason=reason)
        return replace(ended, status="FAILED", exit_code=LOST_CODE)
    except errors.NodeUnreachable as error:
        hint = f"The job may still be running. Reattach with `sky-ext logs {name} {job.id}`."
        raise errors.NodeUnreachable(error.message, hint) from error
    return None


def _collect(nodes: Fleet, job: Job, report: Report) -> None:
    """Collect an ended job, and raise `Unfetched` if its results stay on the head."""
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
        failure = collect.Unfetched(f"{ending} {error.message}", error.hint)
        if job.exit_code == LOST_CODE:  # A script must learn that the machine was lost.
            failure.exit_code = LOST_CODE
        raise failure from error
    except errors.SkyExtError as error:
        if waiting := jobs.at_risk(nodes.rental):
            name = nodes.rental.name
            hint = f"While {name} has its disk, `{waiting[0].command(name)}` fetches them."
            raise collect.Unfetched(
                f"Job {job.id} has ended with exit code {job.exit_code}, but its results are not "
                f"here. {error.message}",
                _GONE_HINT if rentals.current(nodes.rental).ended else hint,
            ) from error


def logs(
    name: str,
    job_id: int | str | None = None,
    *,
    follow: bool = True,
    tail: int = 0,
    timestamps: bool = False,
    report: Report = ignore,
) -> Job | None:
    """Report a job's log as `Output` events, or only its last `tail` lines.

    With `timestamps`, each line begins with the time at which the head got it. For a cluster that
    is stopped or gone, the local copy is reported, and None is returned if the job's end was not
    seen.
    """
    output = LogOutput(report, timestamps)
    try:
        nodes = _reach_head(name, report)
    except _OFF as error:
        return _replay(name, job_id, tail, error, output)
    with nodes:
        found, offset = nodes.head.call("job", job=job_id), 0
        if tail:
            for frame in nodes.head.stream("tail", job_id=found["id"], lines=tail):
                output.add(Timed.unpack(frame))
            offset = nodes.head.reply()
        if found["status"] == "PENDING" and follow and not nodes.rental.is_offline:
            report(Notice(f"Job {found['id']} is waiting for its turn."))
        # Secrets are not known here, so only the head can mask a copy.
        secrets = None if offset or found["has_secrets"] else Secrets(())
        was_collected = logcopy.remarks_path(nodes.rental, found["id"]).exists()
        ended = stream(nodes, Job.from_json(found), secrets, report, offset, follow, output)
        if was_collected:
            collect.replay_notices(nodes.rental, ended, report)
        return ended


def _replay(
    name: str, wanted: int | str | None, tail: int, error: errors.SkyExtError, output: LogOutput
) -> Job | None:
    """Report the local copy of a job's log. Raise `error` if the job is not known here."""
    (rental, copies), report = _copies(name), output.report
    if not rental:
        raise error
    found = _chosen(copies, wanted)
    # An older copy has no record of its job.
    job_id = found.id if found else wanted or logcopy.latest(rental)
    if isinstance(job_id, str) or not (found or logcopy.path(rental, job_id).exists()):
        raise error
    for piece in logcopy.read(logcopy.path(rental, job_id), tail):
        output.add(piece)
    what = f"That was the local copy of job {job_id}'s log"
    if not logcopy.path(rental, job_id).exists():
        what = f"There is no local copy of job {job_id}'s log"
    if found and found.ended:
        report(Notice(f"{error.message} {what}."))
        collect.replay_notices(rental, found, report)
        return found
    report(Notice(f"{error.message} {what}; how it ended, and later jobs, are not known here."))
    return None


def queue(name: str, *, report: Report = ignore) -> list[Job]:
    """Return all of a cluster's jobs, oldest first."""
    try:
        nodes = _reach_head(name, report)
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
    """Return one job, chosen by id or name, or else the latest."""
    try:
        nodes = _reach_head(name, report)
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
    """End the jobs of these ids or names, or `everything`. Return those that had not ended."""
    if (job_ids is not None) == everything:
        raise errors.UsageError(
            "Give either a list of jobs or everything=True.", "`queue` lists a cluster's jobs."
        )
    ids = None if job_ids is None else list(job_ids)
    with _reach_head(name, report) as nodes:
        return list(nodes.head.call("cancel", job_ids=ids, reason="cancelled by the user"))


def _reach_head(name: str, report: Report) -> Fleet:
    return reach.reach(lookup.find(name), [0], report, offline=True)


def _copies(name: str) -> tuple[Rental | None, list[Job]]:
    """Return the latest rental of that name, and its jobs as they were last seen."""
    rental = rentals.named(name) or rentals.last_closed(name)
    unknown = "how it ended is not known here"
    copies = jobs.saved(rental.name_on_cloud) if rental else []
    return rental, [job if job.ended else replace(job, reason=unknown) for job in copies]


def _chosen(copies: list[Job], wanted: int | str | None) -> Job | None:
    """Return the latest job that has this id or name, or with None the latest of all."""
    return next((job for job in reversed(copies) if wanted in (None, job.id, job.name)), None)
