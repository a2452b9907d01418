"""What a deleted controller leaves behind: jobs with no outcome, and machines that may still bill.

Those machines are orphans that this computer remembers. They stay listed until their clouds no
longer show them to a key of the controller's account, and are ended through the clouds, with this
computer's keys. Their SSH keys went with the controller, so nothing can be fetched from them.
"""

from __future__ import annotations

import re
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from sky_ext import errors, names, parallel
from sky_ext.agent.wire import LOST_CODE
from sky_ext.cluster import orphans, release
from sky_ext.cluster.cloud_state import AccountListing
from sky_ext.cluster.orphans import Orphan
from sky_ext.config import reader
from sky_ext.events import Notice, Report, Step
from sky_ext.offers import Feature
from sky_ext.provision import registry
from sky_ext.provision.instances import CloudCluster
from sky_ext.state import database, rentals, rented, volumes
from sky_ext.state.managed import JobStatus
from sky_ext.state.records import Status
from sky_ext.state.rented import Leftover, MirroredJob, Record
from sky_ext.state.summaries import Cluster, Gateway, Keeper, PoolStatus, Service

_DELETED = "Its rented controller was deleted."
_RESCUE = (
    f"A cluster whose task has `volumes: {{/old: {rented.NAME}}}` finds them in a folder `outbox` "
    "below /old."
)


@dataclass(frozen=True)
class _Listed:
    """The orphans of this owner that one account lists."""

    account: str
    orphans: list[Orphan]


def live_controller() -> Record | None:
    """Return the record of the rented controller. If its machine is gone, give its work up."""
    if not (record := rented.record()):
        return None
    rental = rentals.cluster(rented.NAME)
    if rental and rental.name_on_cloud == record.name_on_cloud and not record.is_deleted:
        return record
    with database.transaction():
        if rented.record():  # Another command may have been quicker.
            _remember_machines(record)
            rented.put_jobs(map(_given_up, rented.open_jobs()))
            rented.forget()
    return None


def _remember_machines(record: Record) -> None:
    """Record the machines that were last seen, and the names that any later ones have."""
    seen = [each for each in rented.clusters() if each.name_on_cloud]
    work = {each.keeper: each for each in record.renting_for}
    for each in seen:
        has_files = each.held_for not in work or work[each.held_for].has_files
        cluster = replace(
            each, status=Status.ORPHAN, nodes=[], reason=_reason(each, "as last seen")
        )
        cloud, is_running = each.infra.partition("/")[0], each.status is not Status.STOPPED
        rented.put_leftover(Leftover(cluster, (cloud,), has_files, is_running, "", record.accounts))
    for one in record.renting_for:
        name = one.machine_name.format("unseen")
        if name not in [each.name for each in seen]:
            cluster = Cluster(name, Status.ORPHAN, "-", 0, 0.0, "")
            cluster = replace(cluster, keeper=one.title, held_for=one.keeper)
            cluster = replace(cluster, reason=_reason(cluster, "any machine that was not seen yet"))
            rented.put_leftover(
                Leftover(
                    cluster, record.clouds, one.has_files, True, one.machine_name, record.accounts
                )
            )


def _given_up(mirrored: MirroredJob) -> MirroredJob:
    """Return a job as closed. If it was under way, no outcome of it can ever be known."""
    job = mirrored.job
    if not job.ended:
        why = "its rented controller was deleted before the outcome was known here"
        job = replace(job, status=JobStatus.FAILED, exit_code=LOST_CODE, cause="lost")
        job = replace(job, ended=time.time(), waiting=False, details=why)
    elif not mirrored.fetched:
        lost = f"The results of job {job.id} were lost with the rented controller."
        job = replace(job, remarks=((lost, True),), unfetched=True)
    has_results = not mirrored.fetched and any(map(rented.destinations, mirrored.handles))
    volume = _volume() if has_results else ""
    if volume:
        text = (
            f"Any results that job {job.id} has made may be on the controller's volume. {_RESCUE}"
        )
        job = replace(job, remarks=((text, True),))
    is_abandoned = not mirrored.job.ended
    return replace(mirrored, job=job, closed=True, is_abandoned=is_abandoned, volume=volume)


def _volume() -> str:
    """Return the name on its cloud of the controller's volume, or an empty text if it has none."""
    return next((e.name_on_cloud for e in volumes.list_volumes() if e.name == rented.NAME), "")


def check_volume() -> None:
    """Raise if the volume of a deleted controller may hold results that are nowhere else."""
    if (volume := _volume()) and (found := rented.jobs_on_volume(volume)):
        ids = names.first_few([str(each.job.id) for each in found])
        raise errors.ClusterError(
            f"The deleted controller's volume is kept, as it may have these jobs' results: {ids}.",
            f"{_RESCUE} `sky-ext controller down --force` deletes it.",
        )


def _note_unfinished(found: Collection[Leftover]) -> None:
    """Record that a lone job which still has its machine has left nothing on the volume."""
    keepers = {
        each.cluster.held_for for each in found if not (each.machine_name or each.cluster.stale)
    }
    for each in rented.jobs_on_volume(volume) if (volume := _volume()) else ():
        job = each.job
        if (
            each.is_abandoned
            and job.keeper in keepers
            and not (job.sweep or job.pool or job.tasks[1:])
        ):
            rented.put_jobs([replace(each, job=replace(job, remarks=()), volume="")])


def _reason(cluster: Cluster, contents: str) -> str:
    return f"held for {cluster.keeper or 'a past job'} by a deleted controller: {contents}"


def leftovers(keepers: Collection[Keeper] | None = None) -> list[Leftover]:
    """Return the machines that were held for these, or all, as they were last seen."""
    live_controller()
    found = rented.leftovers()
    return [each for each in found if keepers is None or each.cluster.held_for in keepers]


def search() -> dict[str, Orphan]:
    """Ask the clouds for the leftovers, record what they show, and return that by name on cloud.

    A leftover stays, marked as stale, if its cloud cannot be asked about the right account.
    """
    if not (before := leftovers()):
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
                    reason=_reason(leftover.cluster, orphan.contents),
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


def named(name: str) -> list[Leftover]:
    """Return the leftovers that a cluster's name means. A cluster of this computer comes first."""
    with suppress(errors.StateError):  # No state of this computer may keep a bill running.
        if not rentals.all_named(name):
            return [each for each in leftovers() if name in (each.cluster.name, each.key)]
    return []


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
    theirs = [e for e in leftovers() if e.cluster.held_for in keepers or e.cluster.name in places]
    end(theirs, None, False, report)
    changed = []
    for each in jobs:
        if each.is_abandoned:
            job = replace(each.job, status=JobStatus.CANCELLED, exit_code=130, cause="cancelled")
            changed.append(replace(each, job=job, is_abandoned=False))
    if changed:
        rented.put_jobs(changed)
    return [each.job.id for each in changed]


def pools() -> list[PoolStatus]:
    """Return the pools that have leftovers, so that `jobs pool down` finds them."""
    return [PoolStatus(name, 0, "FAILED", 0, 0, 0, 0, (), 0.0, _DELETED) for name in _rates("pool")]


def services() -> list[Service]:
    """Return the services that have leftovers, so that `serve down` finds them."""
    return [
        Service(name, "FAILED", "", None, "", None, False, 0, 0, rate, 0.0, 0.0, 0.0, _DELETED)
        for name, rate in _rates("service").items()
    ]


def gateways() -> list[Gateway]:
    """Return the gateways that have leftovers, so that `gateway down` finds them."""
    rates = _rates("gateway")
    return [Gateway(name, "UNKNOWN", "", "", "", "", rate, []) for name, rate in rates.items()]


def _rates(kind: str) -> dict[str, float]:
    """Return what the leftovers of each keeper of this kind cost, by its name."""
    rates: dict[str, float] = {}
    for cluster in (each.cluster for each in leftovers()):
        if cluster.held_for and cluster.held_for.kind == kind:
            rates[cluster.held_for.id] = rates.get(cluster.held_for.id, 0) + cluster.hourly_cost
    return rates
