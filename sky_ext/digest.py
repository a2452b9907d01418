"""The handler by which the rented controller tells the user's computer its news. It runs there.

The news covers machines, jobs and services, so this module stands above all three. The mirror lies
below them, and calls it by name.
"""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence

from sky_ext import home, on_controller
from sky_ext.cluster import listing, logcopy, status
from sky_ext.controller.remote.handlers import logs_folder, result_folders
from sky_ext.managed import views
from sky_ext.managed.handlers import pools
from sky_ext.serve.handlers import gateway_status, service_status
from sky_ext.state import controller, database, gateways, machines, managed, rentals, services
from sky_ext.state.managed import Submission
from sky_ext.state.rented import Digest, MirroredJob, Work
from sky_ext.state.summaries import Cluster, Keeper, Spend
from sky_ext.task.task import HeldTask


def take(since: float, refresh: bool) -> Digest:
    """Return the news, with the machines that have ended `since` then.

    With `refresh`, the clouds are asked about the others.
    """
    if refresh and (names := [each.name for each in rentals.present()]):
        status.status(names)
    with database.snapshot():
        now, submissions = time.time(), {each.id: each for each in managed.undelivered()}
        jobs = tuple(job for each in submissions.values() for job in _jobs_of(each))
        sweeps = tuple(views.sweep(each) for each in submissions.values() if each.kind == "sweep")
    live = [each for each in submissions.values() if not each.ended]
    _link_logs(each.job.id for each in jobs if submissions[each.submission].ended)
    present = listing.clusters()
    past = [each for each in listing.cost_report((now - since) / 86400) if each.ended]
    held_names = {each.name for each in machines.held()}
    kept = [f"the machine {each.name}" for each in present if each.name not in held_names]
    served, fronts = tuple(service_status(())), tuple(gateway_status(()))
    renting_for = tuple(_renting_for(live))
    titles = [each.title for each in live] + [each.title for each in renting_for]
    tasks = [stage.held for each in live for stage in each.stages]
    tasks += [task for each in services.every() for task in each.held]
    return Digest(
        home=home.path(),
        now=now,
        jobs=jobs,
        sweeps=sweeps,
        pools=tuple(pools(())),
        services=served,
        gateways=fronts,
        clusters=(*present, *past),
        spends=_spends([*present, *past]),
        ended=tuple(each.id for each in submissions.values() if each.ended),
        with_results=tuple(e.job.id for e in jobs if _has_results(submissions[e.submission], e)),
        lacking_secrets=tuple(
            e for e in tasks if e.sources and not on_controller.secrets(e.handle)
        ),
        is_busy=any(not each.dormant for each in live) or bool(served or fronts),
        work=tuple(dict.fromkeys([*titles, *kept])),
        renting_for=renting_for,
        is_winding_down=not kept and _is_winding_down(live),
        failure=controller.failure(),
    )


def _jobs_of(submission: Submission) -> list[MirroredJob]:
    handles = tuple(stage.held.handle for stage in submission.stages)
    found = views.jobs(managed.jobs_of(submission))
    return [MirroredJob(job, submission.id, handles) for job in found]


def _has_results(submission: Submission, mirrored: MirroredJob) -> bool:
    folders = result_folders(submission, mirrored.job.id) if mirrored.job.ended else []
    return any(folder.exists() for folder in folders)


def _renting_for(live: Sequence[Submission]) -> Iterator[Work]:
    """Yield what the user's computer must know to find the machines without this controller."""
    for each in live:
        if not each.in_pool:
            has_files = bool(each.pool) or _leave_files(stage.held for stage in each.stages)
            keeper = listing.keeper_of(each.owner)
            yield Work(keeper, each.title, f"{each.machine_stem}-{{}}", has_files)
    for service in services.every():
        keeper, name = Keeper("service", service.name), service.cluster("{}")
        yield Work(keeper, service.owner.title, name, _leave_files(service.held))
    for gateway in gateways.present():
        keeper = Keeper("gateway", gateway.name)
        yield Work(keeper, f"the gateway {gateway.name}", gateway.cluster, False)


def _leave_files(tasks: Iterable[HeldTask]) -> bool:
    """Return whether these tasks may have files on a machine that are nowhere else."""
    return any(each.task.results or each.task.buckets for each in tasks)


def _is_winding_down(live: Sequence[Submission]) -> bool:
    """Return whether all the work has ended, or been told to. A service ends with its gateway."""
    for each in live:
        if each.pool:
            goes_on = not (each.pool.closing or each.pool.superseded)
        else:  # The jobs in a pool end with it.
            goes_on = not each.in_pool and managed.has_unfinished(each, cancelling_too=False)
        if goes_on and not any(one.cancel_requested for one in machines.of(each.owner)):
            return False
    return not gateways.present()


def _spends(clusters: Sequence[Cluster]) -> dict[str, list[Spend]]:
    found: dict[str, list[Spend]] = {each.name: [] for each in clusters}
    for each in listing.spending():
        if each.cluster in found:
            found[each.cluster].append(each)
    return found


def _link_logs(job_ids: Iterable[int]) -> None:
    """Put these jobs' logs into one folder, which the user's computer fetches."""
    folder = logs_folder(home.path())
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for log in map(logcopy.managed_path, job_ids):
        for part in map(log.with_suffix, (".log.old", ".log", ".log.times", ".at")):
            if part.exists():
                os.link(part, folder / part.name)
