"""Takes the rented controller's news, logs and results, so that reading them needs it no more."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sky_ext import errors, home
from sky_ext.agent.jobs import outputs
from sky_ext.agent.sync.downloads import split_pattern
from sky_ext.controller import snapshot
from sky_ext.controller.remote import abandoned, handlers
from sky_ext.controller.remote.rpc import Call
from sky_ext.controller.remote.rpc_client import RpcClient
from sky_ext.events import Event, Notice, Report, ignore
from sky_ext.remote import destinations, downloads
from sky_ext.remote.connection import Agent
from sky_ext.remote.download_index import Owner
from sky_ext.state import rented
from sky_ext.state.managed import JobStatus, Remark
from sky_ext.state.rented import Digest, MirroredJob
from sky_ext.task.task import HeldTask

_OVERLAP_SECONDS = 60


class _Arrival(NamedTuple):
    """What came of fetching one job's results."""

    remarks: tuple[Remark, ...] = ()
    is_whole: bool = True
    paths: Mapping[str, str] = {}  # They are there on this computer, by their declared paths.


def catch_up(rpc: RpcClient, refresh: bool = False) -> None:
    """Bring the mirror up to date, unless the controller is known to have nothing new.

    With `refresh`, the controller asks the clouds about its machines.
    """
    with rented.lock():
        record = abandoned.live_controller()
        if not (record and (record.pending or (refresh and record.work))):
            return
        arguments = {"since": record.asked - _OVERLAP_SECONDS, "refresh": refresh}
        digest: Digest = rpc.send(Call("sky_ext.digest", "take", arguments, Digest))
        _resend_secrets(rpc, digest.lacking_secrets)
        jobs = _fetch_files(rpc, digest)
        stuck = {each.submission for each in jobs if each.job.ended and not each.fetched}
        delivered = tuple(each for each in digest.ended if each not in stuck)
        rented.store(digest, [replace(e, closed=e.submission in delivered) for e in jobs])
        fetched = {each.job.id for each in jobs if each.fetched}.intersection(digest.with_results)
        if fetched or delivered:
            rpc.call(handlers.acknowledge, tuple(fetched), delivered)
        rented.change(
            pending=digest.is_busy or bool(stuck or digest.failure),
            work=(*digest.work, "results that could not be fetched") if stuck else digest.work,
            asked=digest.now,
            renting_for=digest.renting_for,
            is_winding_down=digest.is_winding_down and not stuck,
            failure=digest.failure,
        )


def _resend_secrets(rpc: RpcClient, lacking: Sequence[HeldTask]) -> None:
    found = {}
    for held in lacking:
        with suppress(snapshot.SecretsMissing):  # The job says so once it needs them.
            found[held.handle] = snapshot.find_secrets(held, {})
    if found:
        rpc.call(handlers.send_secrets, found)


def _fetch_files(rpc: RpcClient, digest: Digest) -> list[MirroredJob]:
    """Fetch the results and logs that are ready, and return the digest's jobs as seen from here."""
    ends = {each.job.id: each.job.ended for each in digest.jobs}
    known = rented.jobs(ends)
    arrivals = {
        each.job.id: _Arrival(each.arrived)
        for each in known
        if each.fetched and each.job.ended == ends[each.job.id]  # A rerun ends anew.
    }
    due = [each for each in digest.jobs if each.job.ended and each.job.id not in arrivals]
    due = [each for each in due if any(map(rented.destinations, each.handles))]
    if due or any(each.submission in digest.ended for each in digest.jobs):
        with rpc.agent() as nodes:
            for each in due:
                arrivals[each.job.id] = _fetch_results(nodes.head, digest.home, each, rpc.report)
            logs = str(handlers.logs_folder(digest.home))
            downloads.download(nodes.head, logs, home.folder("logs"), ignore)
    before = {each.job.id: each.job.result_paths for each in known}
    return [
        _as_seen_here(e, digest.home, arrivals.get(e.job.id, _Arrival()), before.get(e.job.id, {}))
        for e in digest.jobs
    ]


def _fetch_results(head: Agent, its_home: Path, mirrored: MirroredJob, report: Report) -> _Arrival:
    """Fetch a job's results. Notices become its remarks, and so does a failure on this side."""
    remarks, paths = [], {}

    def note(event: Event) -> None:
        if isinstance(event, Notice):
            remarks.append((event.text, event.warning))
        else:
            report(event)

    try:
        for stage in range(len(mirrored.handles)):
            paths.update(_fetch_stage(head, its_home, mirrored, stage, note))
    except (errors.NodeUnreachable, errors.Cancelled):
        raise
    except errors.SkyExtError as error:
        text = f"The results of job {mirrored.job.id} wait on the rented controller."
        remark = (f"{text} {error.message} `sky-ext jobs queue` fetches them.", True)
        return _Arrival((remark,), is_whole=False)
    return _Arrival(tuple(remarks), paths=paths)


def _fetch_stage(
    head: Agent, its_home: Path, mirrored: MirroredJob, stage: int, report: Report
) -> dict[str, str]:
    """Fetch the results of one of a job's tasks into their destinations, and return their paths."""
    job, handle = mirrored.job, mirrored.handles[stage]
    task = rented.declared_results(handle)
    label = outputs.label([job.name, job.tasks[stage] if job.tasks[1:] else None], job.id)
    succeeded = stage < job.task or job.status is JobStatus.SUCCEEDED
    owner = Owner(f"{handle} {job.id} {job.ended}", label, succeeded, job.ended or 0)
    arrived = {}
    for declared in rented.destinations(handle):
        paths = [path for path, to in task.local_results.items() if to.resolve() == declared]
        place = declared / f"job-{job.id}" if job.sweep else declared
        if not downloads.exists(
            head, there := str(handlers.outbox_folder(its_home, handle, place))
        ):
            continue
        destinations.check(place, task.drives)
        trees = {", ".join(paths) or place.name: there}
        (found,) = destinations.bring(head, trees, place, owner, report, True).values()
        for path in paths or ["."]:
            if split_pattern(path)[1] or (found / outputs.top_name(path)).exists():
                report(destinations.arrival(path, found, job.id))
                if path in job.result_paths:
                    arrived[path] = found
    return destinations.note_arrivals(job.id, owner, arrived)


def _as_seen_here(
    mirrored: MirroredJob, its_home: Path, arrival: _Arrival, before: Mapping[str, str]
) -> MirroredJob:
    """Return a job with what came of its fetch. Of the controller's remarks, only warnings hold.

    The paths from `before` hold while the controller has those results, as after a rerun from a
    later task, since nothing is fetched twice.
    """
    job = mirrored.job
    warnings = [text for text, is_warning in job.remarks if is_warning]
    for handle in mirrored.handles:
        outbox = str(handlers.outbox_folder(its_home, handle, Path("/")))
        warnings = [text.replace(outbox, "") for text in warnings]
    remarks = (*((text, True) for text in warnings), *arrival.remarks)
    in_buckets = {path: url for path, url in job.result_paths.items() if not url.startswith("/")}
    here = {path: at for path, at in before.items() if path in job.result_paths and at[:1] == "/"}
    job = replace(job, result_paths={**here, **arrival.paths, **in_buckets})
    job = replace(job, remarks=remarks, unfetched=job.unfetched or not arrival.is_whole)
    fetched = bool(job.ended and arrival.is_whole and not (job.unfetched and job.kept_on))
    return replace(mirrored, job=job, fetched=fetched, arrived=arrival.remarks)
