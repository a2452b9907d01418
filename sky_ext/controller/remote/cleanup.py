"""Finds and ends the machines that a deleted controller has left, with this computer's keys.

They stay listed until their clouds no longer show them to a key of the controller's account.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from sky_ext import errors, names, parallel
from sky_ext.cluster import orphans, release
from sky_ext.cluster.cloud_state import AccountListing
from sky_ext.cluster.orphans import Orphan
from sky_ext.config import reader
from sky_ext.controller.remote import abandoned
from sky_ext.events import Notice, Report, Step
from sky_ext.offers import Feature
from sky_ext.provision import registry
from sky_ext.provision.instances import CloudCluster
from sky_ext.state import database, rentals, rented
from sky_ext.state.managed import JobStatus
from sky_ext.state.rented import Leftover, MirroredJob


@dataclass(frozen=True)
class _Listed:
    """The orphans of this owner that one account lists."""

    account: str
    orphans: list[Orphan]


def search() -> dict[str, Orphan]:
    """Ask the clouds for the leftovers, record what they show, and return that by name on cloud.

    A leftover stays, marked as stale, if its cloud cannot be asked about the right account.
    """
    if not (before := abandoned.leftovers()):
        return {}
    clouds = sorted({cloud for each in before for cloud in each.clouds})
    answers = dict(zip(clouds, parallel.map_all(_orphans_on, clouds), strict=True))
    with database.transaction():
        for cloud, answer in answers.items():
            if isinstance(answer, _Listed):
                _note_account(cloud, answer)
        # Those with a name on the cloud come last, since they know more about their machines.
        for each in sorted(rented.leftovers(), key=lambda each: not each.machine_name):
            if answers.keys() >= set(each.clouds):
                _update(each, answers)
        _note_unfinished(rented.leftovers())
    listed = (each for one in answers.values() if isinstance(one, _Listed) for each in one.orphans)
    return {each.name.name_on_cloud: each for each in listed}


def _orphans_on(cloud: str) -> _Listed | errors.SkyExtError:
    config = reader.load(lenient=True)
    known = orphans.recorded() | {each.name_on_cloud for each in rented.clusters()}
    try:
        listing = AccountListing.of(registry.load(cloud, config))
        found = orphans.in_listing(listing, known)
    except (errors.CloudError, errors.PluginError, errors.UsageError) as error:
        return error
    own = [each for each in found if each.is_cluster and each.name.owner == config.owner]
    return _Listed(listing.account, own)


def _note_account(cloud: str, listed: _Listed) -> None:
    """Record an account as the controller's if it lists any machine that the controller left."""
    there = [each for each in rented.leftovers() if cloud in each.clouds]
    if any(_name_of(orphan, each) for orphan in listed.orphans for each in there):
        for each in there:
            ids = tuple(sorted({*each.accounts.get(cloud, ()), listed.account}))
            rented.put_leftover(replace(each, accounts={**each.accounts, cloud: ids}))


def _doubt(leftover: Leftover, cloud: str, answer: _Listed | errors.SkyExtError) -> str:
    """Say why a cloud's answer proves nothing about a leftover, or return an empty text."""
    if isinstance(answer, errors.SkyExtError):
        return answer.message
    if rentals.same_accounts(cloud, answer.account).isdisjoint(leftover.accounts.get(cloud, ())):
        return f"This computer's key for {cloud} is not known to be for the controller's account."
    return ""


def _update(leftover: Leftover, answers: Mapping[str, _Listed | errors.SkyExtError]) -> None:
    """Replace a leftover by the machines that the clouds list for it."""
    rented.remove_leftover(leftover)
    for cloud in leftover.clouds:
        answer = answers[cloud]
        if doubt := _doubt(leftover, cloud, answer):
            rented.put_leftover(replace(leftover, cluster=replace(leftover.cluster, stale=doubt)))
            continue
        assert isinstance(answer, _Listed)
        for orphan in answer.orphans:
            if name := _name_of(orphan, leftover):
                cluster = replace(
                    leftover.cluster,
                    name=name,
                    name_on_cloud=orphan.name.name_on_cloud,
                    infra=orphan.infra,
                    num_nodes=orphan.num_nodes,
                    hourly_cost=round(orphan.hourly_cost, 6),
                    reason=abandoned.reason(leftover.cluster, orphan.contents),
                    stale="",
                )
                found = replace(leftover, cluster=cluster, clouds=(cloud,), machine_name="")
                rented.put_leftover(replace(found, is_running=orphan.is_running))


def _name_of(orphan: Orphan, leftover: Leftover) -> str | None:
    """Return the name that the controller gave an orphan, if it is one that `leftover` means."""
    if not leftover.machine_name:
        is_it = orphan.name.name_on_cloud == leftover.cluster.name_on_cloud
        return leftover.cluster.name if is_it else None
    number = re.search(r"\d+$", orphan.name.slug)  # A long name has lost its number to the cut.
    name = leftover.machine_name.format(number[0] if number else 0)
    return name if names.slug(name) == orphan.name.slug else None


def _note_unfinished(found: Collection[Leftover]) -> None:
    """Record that a lone job which still has its machine has left nothing on the volume."""
    keepers = {
        each.cluster.held_for for each in found if not (each.machine_name or each.cluster.stale)
    }
    for each in rented.jobs_on_volume(volume) if (volume := abandoned.volume_on_cloud()) else ():
        job = each.job
        if (
            each.is_abandoned
            and job.keeper in keepers
            and not (job.sweep or job.pool or job.tasks[1:])
        ):
            rented.put_jobs([replace(each, job=replace(job, remarks=()), volume="")])


def end(chosen: Sequence[Leftover], deletes: bool | None, purge: bool, report: Report) -> None:
    """Delete or stop these machines, and raise unless their clouds confirm that.

    With None for `deletes`, only those that may hold files are stopped, and the rest is deleted.
    `purge` forgets those whose end cannot be confirmed.
    """
    if not chosen:
        return
    listed = search()
    keys = {each.key for each in chosen}
    unseen = [each.cluster.held_for for each in chosen if each.machine_name]
    due = [e for e in rented.leftovers() if e.key in keys or e.cluster.held_for in unseen]

    def end_one(leftover: Leftover) -> None:
        name = leftover.cluster.name
        try:
            if not (orphan := listed.get(leftover.key)):
                raise errors.CloudUnreachable(
                    f"{name} may be billing, and its cloud could not be asked. "
                    f"{leftover.cluster.stale}",
                    "Run this again with a key of the controller's account. If you know that it "
                    f"is gone, forget it with `sky-ext down --purge {name}`.",
                )
            if deletes or (deletes is None and not leftover.has_files):
                report(Step(f"Deleting {name}"))
                orphan.delete()
                rented.remove_leftover(leftover)
            else:
                _stop(orphan, name, report)
        except (errors.CloudError, errors.PluginError) as error:
            if not purge:
                raise
            rented.remove_leftover(leftover)
            report(Notice(f"Forgot {name}. {error.message} Check the cloud's console.", True))

    parallel.finish_all(end_one, due)
    if not deletes:
        search()  # This records that they are stopped.


def _stop(orphan: Orphan, name: str, report: Report) -> None:
    cloud, hint = orphan.cloud, f"`sky-ext down {name}` deletes it, with any files on it."
    if orphan.is_running:
        assert isinstance(orphan.thing, CloudCluster)
        try:
            if (reason := cloud.lacks(Feature.STOP)) or not cloud.has("stop_instances"):
                raise errors.Unsupported(reason or f"{cloud.title} stops no machines.")
            timeout = reader.load(lenient=True).provision_timeout
            release.stop_unrecorded(orphan.thing, cloud, timeout, report)
        except errors.Cancelled:
            raise
        except errors.SkyExtError as error:
            cause = f"{name} is still billing, since it could not be stopped. {error.message}"
            raise errors.ClusterError(cause, hint) from error
    text = f"{name} is stopped and kept, and {cloud.title}'s console can start it. Its disk bills."
    report(Notice(f"{text} {hint}", warning=True))


def cancel(jobs: Sequence[MirroredJob], report: Report) -> list[int]:
    """End the machines that were held for these jobs, and return the ids of those it cancelled.

    A pool's workers all go, since nothing can give them work any more.
    """
    jobs = [each for each in jobs if each.is_abandoned or not each.job.pool]
    keepers, places = {e.job.keeper for e in jobs}, {e.job.cluster for e in jobs if e.is_abandoned}
    left = abandoned.leftovers()
    theirs = [e for e in left if e.cluster.held_for in keepers or e.cluster.name in places]
    end(theirs, None, False, report)
    changed = []
    for each in jobs:
        if each.is_abandoned:
            job = replace(each.job, status=JobStatus.CANCELLED, exit_code=130, cause="cancelled")
            changed.append(replace(each, job=job, is_abandoned=False))
    if changed:
        rented.put_jobs(changed)
    return [each.job.id for each in changed]
