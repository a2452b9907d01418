"""Lists, downloads and deletes the checkpoints that jobs have saved."""

from __future__ import annotations

import itertools
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from sky_ext.agent import filesystem
from sky_ext.agent.checkpoints.saves import Choice, Chunks
from sky_ext.agent.sync.blocks import PARTIAL
from sky_ext.agent.wire import Refusal
from sky_ext.controller.client import Client
from sky_ext.controller.remote import abandoned
from sky_ext.controller.remote.rpc_client import RpcClient
from sky_ext.errors import SkyExtError, UsageError
from sky_ext.events import Notice, Report, Step
from sky_ext.jobs.listing import Chosen, current_client, queue
from sky_ext.managed import checkpoint_files, checkpoint_store, views
from sky_ext.managed.checkpoint_store import Store
from sky_ext.remote import downloads
from sky_ext.signatures import checked
from sky_ext.state import database, managed, rentals, rented
from sky_ext.state.summaries import ManagedJob


@checked
def with_checkpoints() -> list[ManagedJob]:
    """Return the jobs whose checkpoints are kept, as last seen."""
    with database.snapshot():
        own, mirrored = views.jobs(managed.with_saves()), rented.jobs_with_saves()
    found = [*own, *(each.job for each in mirrored if _is_within_reach(each.job))]
    return sorted((job for job in found if job.checkpoint), key=lambda job: job.id)


@checked
def clean(*jobs: Chosen) -> list[int]:
    """Delete the checkpoints of these jobs, which must have ended. Return the ids that had any."""
    found = [job for job in queue(*jobs, []) if job.checkpoint]
    if running := [job.id for job in found if not job.ended]:
        hint = f"Wait for it, or run `sky-ext jobs cancel {running[0]}` first."
        raise UsageError(f"Job {running[0]} has not ended, and needs its checkpoints.", hint)
    found = [job for job in found if job.checkpoint and job.checkpoint.may_exist]
    for job in found:
        if not (client := _client_of(job)):
            for series in _brought_home(job):
                Store(series).clear()
            continue
        if (place := client.call(checkpoint_files.place_of, job.id)).bucket:
            with checkpoint_files.bucket_agent(place) as (agent, known_as):
                agent.call("clear_bucket", place=known_as)
        with client.changing():
            client.call(checkpoint_files.forget, (job.id,))
    return [job.id for job in found]


def download_saved(
    job: ManagedJob,
    inside: str | None,
    local: str | os.PathLike[str],
    report: Report,
    choice: Choice = "last",
) -> Path:
    """Copy one of a job's saves, or a path in it, and return the copy's path.

    A save is a whole, so it is never merged with what is there: it then gets a name of its own.
    """
    assert job.checkpoint
    is_one = bool(inside and not filesystem.is_pattern(inside))
    name = os.path.basename(inside if inside and is_one else job.checkpoint.path)
    wanted = Path(local).expanduser().absolute()
    wanted = wanted / name if wanted.is_dir() or os.fspath(local).endswith("/") else wanted
    report(Step(f"Downloading the {choice} save of job {job.id}"))
    try:
        wanted.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=wanted.parent) as scratch:
            with _save(job, choice, Path(scratch), report) as (save, chunks):
                checkpoint_files.unpack(save, chunks, inside, made := Path(scratch, "files"))
            if inside and is_one and (made / inside).exists():
                made = (made / inside).resolve()
                made = (
                    made if made.is_relative_to(Path(scratch).resolve()) else Path(scratch, "files")
                )
            made.rename(target := _free_name(wanted, job.id))
    except Refusal as error:
        cause = f"The {choice} save of job {job.id} cannot be read, since {error.args[0]}."
        raise SkyExtError(
            cause, "Try again, or take the one before it with --save previous."
        ) from None
    except OSError as error:
        cause = f"Cannot write {wanted}: {error.strerror}."
        raise SkyExtError(
            cause, "Name a folder that has room, and that you may write in."
        ) from error
    checkpoint_files.note_download(target)
    if target != wanted:
        report(Notice(f"{wanted} exists and is left as it is, so the save is in {target}."))
    return target


@contextmanager
def _save(
    job: ManagedJob, choice: Choice, scratch: Path, report: Report
) -> Iterator[tuple[Any, Chunks]]:
    """Yield the record of one of a job's saves and its chunks, from wherever they are kept."""
    client = _client_of(job)
    place = client.call(checkpoint_files.place_of, job.id) if client else None
    if place and place.bucket:
        with checkpoint_files.bucket_agent(place) as (agent, known_as):
            chunks = Chunks(str(scratch / "chunks"))
            save = agent.call(
                "bucket_save",
                place=known_as,
                series=place.series,
                choice=choice,
                folder=chunks.folder,
            )
        yield save or _none_left(job, choice), chunks
        return
    store = Store(place.series if place else next(iter(_brought_home(job)), "none"))
    if client and place and client.is_rented:
        store = _fetched(replace(client, report=report), place.series, choice, scratch)
        yield store.chosen("last") or _none_left(job, choice), store.chunks
        return
    with store.locked():
        yield store.chosen(choice) or _none_left(job, choice), store.chunks


def _fetched(client: Client, series: str, choice: Choice, scratch: Path) -> Store:
    """Return a copy of a save that the rented controller has."""
    there = client.call(checkpoint_files.set_aside, series, choice)
    try:
        with RpcClient(client.report, client.reach).agent() as nodes:
            folder = downloads.download(nodes.head, str(there), scratch, client.report)
    finally:
        client.call(checkpoint_files.drop_aside, series)
    return Store(folder.name, scratch)


def _client_of(job: ManagedJob) -> Client | None:
    """Return the controller that has a job, or None if that was a rented one which is gone."""
    if not rented.jobs([job.id]):
        return current_client()
    rental = rentals.cluster(rented.NAME) if abandoned.live_controller() else None
    is_there = rental and rental.created <= job.submitted and not _brought_home(job)
    return current_client().rented if is_there else None


def _brought_home(job: ManagedJob) -> list[str]:
    """Return the stores that a rented controller has handed over for this job."""
    return [each for each in checkpoint_store.every_series() if each.startswith(f"{job.id}-")]


def _is_within_reach(job: ManagedJob) -> bool:
    return bool(_brought_home(job) or _client_of(job))


def _none_left(job: ManagedJob, choice: Choice) -> Any:
    hint = "--save takes last, previous or unfinished, and `sky-ext status` shows what is kept."
    raise UsageError(f"Job {job.id} has no {choice} save.", hint)


def _free_name(wanted: Path, job_id: int) -> Path:
    own = f"{wanted.name}.job-{job_id}"
    names = itertools.chain((wanted.name, own), (f"{own}-{n}" for n in itertools.count(2)))
    return next(path for path in map(wanted.with_name, names) if not os.path.lexists(path))
