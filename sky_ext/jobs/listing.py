"""Finds the jobs that a caller means, at either controller, and lists them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import replace

from sky_ext.controller.client import Client
from sky_ext.controller.remote.rpc_client import Reach
from sky_ext.errors import SkyExtError, UsageError
from sky_ext.events import Notice, Report, ignore
from sky_ext.managed import selecting, views
from sky_ext.managed.selecting import JobNotFound
from sky_ext.remote.download_index import DownloadIndex
from sky_ext.signatures import checked
from sky_ext.state import database, managed, rented
from sky_ext.state.summaries import ManagedJob, Sweep

Chosen = int | str | Sequence[int | str]

_reporting: ContextVar[tuple[Report, Reach]] = ContextVar("reporting", default=(ignore, "start"))
_UNSURE = "as last seen; its controller is not reached"


@contextmanager
def reporting(report: Report, reach: Reach = "start") -> Iterator[None]:
    """Tell `report` when a call must start or upgrade the rented controller, or fetch from it."""
    token = _reporting.set((report, reach))
    try:
        yield
    finally:
        _reporting.reset(token)


@checked
def queue(*jobs: Chosen, newest: int | None = None) -> list[ManagedJob]:
    """Return these jobs or all, oldest first.

    `newest` leaves out the older ones, unless they are under way or next.
    """
    if newest is not None and newest < 1:
        raise UsageError(f"`newest` cannot be {newest}.", "Give 1 or more, or leave it out.")
    ids, failure = select(jobs) if jobs else ((), current_client().catch_up())
    with database.snapshot():
        if jobs:
            own, mirrored = managed.by_ids(ids), rented.jobs(ids)
        else:
            first = managed.next_job_id() - newest if newest else 0
            own, mirrored = managed.recent(first), rented.recent_jobs(first)
        found = views.jobs(own)
    warn_if_stale(failure)
    for job in (each.job for each in mirrored):
        is_unsure = failure and not job.ended
        found.append(replace(job, waiting=True, details=_UNSURE) if is_unsure else job)
    return _with_moved_results(sorted(found, key=lambda job: job.id))


@checked
def latest() -> list[ManagedJob]:
    """Return all jobs of the latest launch or rerun."""
    if ids := selecting.last_rerun():
        return queue(ids)
    (last,) = queue(ids_or_latest(()))
    return queue(list(range(last.sweep, last.id + 1))) if last.sweep else [last]


@checked
def sweeps(jobs: Sequence[ManagedJob]) -> list[Sweep]:
    """Return the sweeps that these jobs are trials of."""
    if not (ids := {job.sweep for job in jobs if job.sweep}):
        return []
    with database.snapshot():
        own = [views.sweep(managed.submission(job.submission)) for job in managed.by_ids(ids)]
        return sorted([*own, *rented.sweeps(ids)], key=lambda sweep: sweep.id)


def _with_moved_results(jobs: list[ManagedJob]) -> list[ManagedJob]:
    """Correct the paths of the results that have since made way for a later job's."""
    if not any(job.result_paths for job in jobs):
        return jobs
    with closing(DownloadIndex(create=False)) as index:
        moved = index.moved_results()
    ids = {job_id for job_id, _ in moved}

    def corrected(job: ManagedJob) -> ManagedJob:
        paths = {name: moved.get((job.id, at), at) for name, at in job.result_paths.items()}
        return replace(job, result_paths=paths)

    return [corrected(job) if job.id in ids else job for job in jobs]


def current_client() -> Client:
    return Client(*_reporting.get())


def select(
    jobs: Sequence[Chosen], every: bool = False
) -> tuple[tuple[int, ...], SkyExtError | None]:
    """Return the ids that are meant, and why the rented controller could not be asked, if so.

    It is not asked about ids that are this computer's.
    """
    ids, names = split(jobs)
    are_own = not names and len(managed.by_ids(ids)) == len(set(ids))
    failure = None if are_own else current_client().catch_up()
    try:
        return selecting.job_ids(ids, names, every), failure
    except JobNotFound as missing:
        raise failure or missing from None


def warn_if_stale(failure: SkyExtError | None) -> None:
    if failure:
        text = f"The rented controller's work is shown as last seen. {failure.message}"
        current_client().report(Notice(text, warning=True))


def split(chosen: Sequence[Chosen]) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """Return the ids and the names among the arguments."""
    jobs = [each for some in chosen for each in ([some] if isinstance(some, int | str) else some)]
    ids = tuple(each for each in jobs if isinstance(each, int))
    return ids, tuple(each for each in jobs if isinstance(each, str))


def ids_or_latest(jobs: Sequence[Chosen]) -> list[int]:
    """Return the ids that are meant, by default the latest job's."""
    found = queue(*jobs) if jobs else queue(newest=1)[-1:]
    if not (found or jobs):
        raise JobNotFound("There are no managed jobs.", "`sky-ext jobs launch` starts one.")
    return [job.id for job in found]
