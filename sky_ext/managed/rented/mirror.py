"""Takes the rented controller's news, logs and results, so that reading them needs it no more."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sky_ext import errors, home
from sky_ext.agent.jobs import outputs
from sky_ext.agent.sync.downloads import split_pattern
from sky_ext.agent.wire import LOST_CODE
from sky_ext.controller import snapshot
from sky_ext.controller.remote import manner, rpc_client
from sky_ext.events import Event, Notice, ignore
from sky_ext.managed.rented import desk, model
from sky_ext.managed.rented.model import Digest, Sent
from sky_ext.remote import destinations, downloads
from sky_ext.remote.connection import Agent
from sky_ext.remote.download_index import Owner
from sky_ext.state import database, rentals, rented
from sky_ext.state.managed import JobStatus, Remark
from sky_ext.task.task import HeldTask, Task

_OVERLAP_SECONDS = 60


class _Arrival(NamedTuple):
    remarks: tuple[Remark, ...]
    is_whole: bool


def record() -> rented.Record | None:
    """Of a controller that still exists."""
    if not (found := rented.record()):
        return None
    if (rental := rentals.cluster(rented.NAME)) and rental.name_on_cloud == found.name_on_cloud:
        return found
    _abandon()
    return None


def by_ids(ids: Sequence[int]) -> list[Sent]:
    return rented.read("job", Sent, "key IN (SELECT value FROM json_each(?))", json.dumps([*ids]))


def catch_up(refresh: bool = False) -> None:
    """Unless it is known to have nothing new."""
    if manner.reach() == "never":
        return
    with rented.turn():
        if not ((known := record()) and (known.pending or (refresh and known.work))):
            return
        digest = rpc_client.call(desk.digest, known.asked - _OVERLAP_SECONDS, refresh)
        _supply(digest.lacking)
        jobs = _fetched(digest)
        stuck = {each.batch for each in jobs if each.job.ended and not each.fetched}
        over = tuple(each for each in digest.over if each not in stuck)
        _store(digest, [replace(each, closed=each.batch in over) for each in jobs])
        if over:
            rpc_client.call(desk.acknowledge, over)
        work = (*digest.work, *["results that could not be fetched"] * bool(stuck))
        rented.change(pending=digest.busy or bool(stuck), work=work, asked=digest.now)


def _supply(lacking: Sequence[HeldTask]) -> None:
    found = {}
    for held in lacking:
        with suppress(snapshot.SecretsMissing):  # the job says so once it needs them
            found[held.handle] = snapshot.find_secrets(held, {})
    if found:
        rpc_client.call(desk.entrust, found)


def _fetched(digest: Digest) -> list[Sent]:
    """The digest's jobs, once the results of those that have ended, and their logs, are here."""
    before = by_ids([each.job.id for each in digest.jobs])
    here = {(e.job.id, e.job.ended): _Arrival(e.arrived, True) for e in before if e.fetched}
    handles = {handle for each in digest.jobs for handle in each.handles}
    places = {handle: _destinations(handle) for handle in handles}
    ended = [each for each in digest.jobs if each.job.ended]
    due = [each for each in ended if (each.job.id, each.job.ended) not in here]
    due = [each for each in due if any(map(places.get, each.handles))]
    if due or any(each.batch in digest.over for each in digest.jobs):
        with rpc_client.machine() as nodes:
            for each in due:
                here[each.job.id, each.job.ended] = _fetch(nodes.head, digest.folder, each, places)
            logs = str(model.logs_place(digest.folder))
            downloads.download(nodes.head, logs, home.folder("logs"), ignore)
    arrivals = (here.get((each.job.id, each.job.ended), _Arrival((), True)) for each in digest.jobs)
    return [_as_seen_here(e, digest.folder, a) for e, a in zip(digest.jobs, arrivals, strict=True)]


def _destinations(handle: str) -> list[Path]:
    return [path for each in rented.read("results", list[Path], "key = ?", handle) for path in each]


def _fetch(head: Agent, folder: Path, sent: Sent, places: Mapping[str, list[Path]]) -> _Arrival:
    job, remarks = sent.job, []

    def say(event: Event) -> None:
        if isinstance(event, Notice):
            remarks.append((event.text, event.warning))
        else:
            manner.report(event)

    try:
        for stage, handle in enumerate(sent.handles):
            task = next(iter(rented.read("declared", Task, "key = ?", handle)), Task())
            label = outputs.label([job.name, job.tasks[stage] if job.tasks[1:] else None], job.id)
            succeeded = stage < job.task or job.status is JobStatus.SUCCEEDED
            owner = Owner(f"{handle} {job.id} {job.ended}", label, succeeded, job.ended or 0)
            for place in places[handle]:
                paths = [path for path, to in task.local_results.items() if to.resolve() == place]
                place = place / f"job-{job.id}" if job.sweep else place
                if downloads.exists(head, there := str(model.waiting_place(folder, handle, place))):
                    destinations.check(place, task.drives)
                    trees = {", ".join(paths) or place.name: there}
                    (found,) = destinations.bring(head, trees, place, owner, say, True).values()
                    for path in paths or ["."]:
                        if split_pattern(path)[1] or (found / outputs.top_name(path)).exists():
                            say(destinations.arrival(path, found, job.id))
    except (errors.NodeUnreachable, errors.Cancelled):
        raise
    except errors.SkyExtError as error:
        text = f"The results of job {job.id} wait on the rented controller. {error.message}"
        return _Arrival(((f"{text} `sky-ext jobs queue` fetches them.", True),), False)
    return _Arrival(tuple(remarks), True)


def _as_seen_here(sent: Sent, folder: Path, arrival: _Arrival) -> Sent:
    """Of what the controller said about the results, only the warnings hold on this computer."""
    warnings = [text for text, warning in sent.job.remarks if warning]
    for handle in sent.handles:
        there = str(model.waiting_place(folder, handle, Path("/")))
        warnings = [text.replace(there, "") for text in warnings]
    remarks = (*((text, True) for text in warnings), *arrival.remarks)
    job = replace(sent.job, remarks=remarks, unfetched=sent.job.unfetched or not arrival.is_whole)
    return replace(
        sent,
        job=job,
        fetched=bool(job.ended and arrival.is_whole and not (job.unfetched and job.kept_on)),
        arrived=arrival.remarks,
    )


def _store(digest: Digest, jobs: Sequence[Sent]) -> None:
    with database.transaction() as state:
        rented.remove(state, "pool")
        rented.remove(state, "cluster", "json_extract(data, '$.ended') IS NULL")
        rented.put(state, "job", {each.job.id: each for each in jobs})
        rented.put(state, "sweep", {each.id: each for each in digest.sweeps})
        rented.put(state, "spend", digest.spends)
        rented.put(state, "pool", {each.name: each for each in digest.pools})
        rented.put(state, "cluster", {c.name_on_cloud or c.name: c for c in digest.clusters})


def _abandon() -> None:
    """The history stays. What was under way has no outcome that could ever be known."""
    jobs = {}
    for each in rented.read("job", Sent, "NOT json_extract(data, '$.closed')"):
        job = each.job
        if not job.ended:
            why = "its rented controller was deleted before the outcome was known here"
            job = replace(job, status=JobStatus.FAILED, exit_code=LOST_CODE, cause="lost")
            job = replace(job, ended=time.time(), waiting=False, details=why)
        elif not each.fetched:
            lost = f"The results of job {job.id} were lost with the rented controller."
            job = replace(job, remarks=((lost, True),), unfetched=True)
        jobs[job.id] = replace(each, job=job, closed=True)
    with database.transaction() as state:
        rented.put(state, "job", jobs)
        rented.remove(state, "cluster", "json_extract(data, '$.ended') IS NULL")
        for kind in ("pool", "service", "gateway", "results", "declared", "controller"):
            rented.remove(state, kind)
