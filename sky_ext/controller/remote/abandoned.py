"""What a deleted controller leaves behind: jobs with no outcome, and machines that may still bill.

Those machines are orphans that this computer remembers, and `cleanup` ends them. Their SSH keys
went with the controller, so nothing can be fetched from them.
"""

from __future__ import annotations

import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from sky_ext import errors, names
from sky_ext.agent.wire import LOST_CODE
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
        cluster = replace(each, status=Status.ORPHAN, nodes=[], reason=reason(each, "as last seen"))
        cloud, is_running = each.infra.partition("/")[0], each.status is not Status.STOPPED
        rented.put_leftover(Leftover(cluster, (cloud,), has_files, is_running, "", record.accounts))
    for one in record.renting_for:
        name = one.machine_name.format("unseen")
        if name not in [each.name for each in seen]:
            cluster = Cluster(name, Status.ORPHAN, "-", 0, 0.0, "")
            cluster = replace(cluster, keeper=one.title, held_for=one.keeper)
            cluster = replace(cluster, reason=reason(cluster, "any machine that was not seen yet"))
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
    volume = volume_on_cloud() if has_results else ""
    if volume:
        text = (
            f"Any results that job {job.id} has made may be on the controller's volume. {_RESCUE}"
        )
        job = replace(job, remarks=((text, True),))
    is_abandoned = not mirrored.job.ended
    return replace(mirrored, job=job, closed=True, is_abandoned=is_abandoned, volume=volume)


def volume_on_cloud() -> str:
    """Return the name on its cloud of the controller's volume, or an empty text if it has none."""
    return next((e.name_on_cloud for e in volumes.list_volumes() if e.name == rented.NAME), "")


def check_volume() -> None:
    """Raise if the volume of a deleted controller may hold results that are nowhere else."""
    if (volume := volume_on_cloud()) and (found := rented.jobs_on_volume(volume)):
        ids = names.first_few([str(each.job.id) for each in found])
        raise errors.ClusterError(
            f"The deleted controller's volume is kept, as it may have these jobs' results: {ids}.",
            f"{_RESCUE} `sky-ext controller down --force` deletes it.",
        )


def reason(cluster: Cluster, contents: str) -> str:
    """Say why a leftover is listed."""
    return f"held for {cluster.keeper or 'a past job'} by a deleted controller: {contents}"


def leftovers(keepers: Collection[Keeper] | None = None) -> list[Leftover]:
    """Return the machines that were held for these, or all, as they were last seen."""
    live_controller()
    found = rented.leftovers()
    return [each for each in found if keepers is None or each.cluster.held_for in keepers]


def named(name: str) -> list[Leftover]:
    """Return the leftovers that a cluster's name means. A cluster of this computer comes first."""
    with suppress(errors.StateError):  # No state of this computer may keep a bill running.
        if not rentals.all_named(name):
            return [each for each in leftovers() if name in (each.cluster.name, each.key)]
    return []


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
