"""Gives machines back: deletes or stops a rental, and waits for its cloud to confirm that.

A race leaves rentals that were never claimed: its losers, and all attempts if its launch was
killed. None holds data, and none is ever resumed. Whoever comes first deletes them: the launch, the
controller, `down`, or the next launch under that name.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from sky_ext import errors, parallel, waiting
from sky_ext.cluster import cloud_state, kept_jobs, messages, traffic
from sky_ext.cluster.connect import progress_of
from sky_ext.cluster.limits import ended_meter
from sky_ext.config import Config
from sky_ext.errors import CloudError
from sky_ext.events import Notice, Report, Step
from sky_ext.provision.instances import CloudCluster, InstanceState
from sky_ext.provision.kit.create import LAG
from sky_ext.provision.registry import Cloud
from sky_ext.remote import ssh_files
from sky_ext.state import locks, machines, rentals
from sky_ext.state.machines import MachinePhase
from sky_ext.state.records import Phase, Rental

_LOSER_SECONDS = 3.0
_CREATE_SECONDS = 60.0


def delete(rental: Rental, cloud: Cloud, note: str = "") -> None:
    """Delete a rental, and close its record once the cloud confirms that it is gone."""
    rental = _meter_unanswered(rentals.deleting(rental), cloud)
    traffic.count_before_end(rental, cloud)
    try:
        cloud.api.terminate_instances(rental.name_on_cloud, rental.provider_config)
    except CloudError as error:
        rental = rentals.deleting(rental, error.message)
        if not rental.meter.running:
            _meter_unanswered(rental, cloud, is_last_look=True)
        raise
    close(rentals.metered(rental, ended_meter(rental, 0.0)), note)


def _meter_unanswered(rental: Rental, cloud: Cloud, is_last_look: bool = False) -> Rental:
    """Meter what a create or a start has left running, if its call failed or its launcher died.

    A first listing that shows nothing settles nothing, since it may lag behind the create.
    """
    if not rental.unanswered_since:
        return rental
    try:
        found = cloud.api.query_instances(rental.name_on_cloud, rental.provider_config).values()
    except (CloudError, errors.PluginError):
        return rentals.may_be_billing(rental)
    running = sum(
        not cloud_state.judge_node(each).is_at_rest
        and each.state not in (InstanceState.FAILED, InstanceState.QUEUED)
        for each in found
    )
    is_known = running or is_last_look or rental.meter.running
    return rentals.answered(rental, min(running, rental.num_nodes)) if is_known else rental


def close(rental: Rental, note: str = "") -> Rental:
    """Close a rental's record, and remove its local files."""
    kept_jobs.note_closed(rental)
    closed = rentals.close(rental, note)
    with suppress(errors.StateError):
        if rentals.current(closed).ended:  # Whoever reads an open record needs its keys.
            remove_files(rental.name_on_cloud)
    return closed


def remove_files(name_on_cloud: str) -> None:
    """Remove a cluster's SSH config and keys from this computer."""
    with suppress(OSError):
        ssh_files.config_path(name_on_cloud).unlink()
    ssh_files.remove_keys(name_on_cloud)


def stop(rental: Rental, cloud: Cloud, timeout: float, report: Report, note: str = "") -> None:
    """Stop a rental, and record that once the cloud confirms it."""
    report(Step(f"Stopping {rental.name}"))
    rental = _meter_unanswered(rentals.stopping(rental), cloud)
    traffic.count_before_end(rental, cloud)
    _stop(cloud, rental.offer.region, rental.name_on_cloud, rental.provider_config, timeout, report)
    rental = rentals.metered(rental, ended_meter(rental, rental.stopped_cost))
    rentals.stopped(rental, rental.stop, note)


def stop_unrecorded(cluster: CloudCluster, cloud: Cloud, timeout: float, report: Report) -> None:
    """Stop a cluster that has no record here."""
    report(Step(f"Stopping the orphan {cluster.name_on_cloud}"))
    _stop(cloud, cluster.region, cluster.name_on_cloud, cluster.provider_config, timeout, report)


def _stop(
    cloud: Cloud, region: str, name: str, provider: dict[str, Any], timeout: float, report: Report
) -> None:
    cloud.optional.stop_instances(name, provider)
    off = InstanceState.STOPPED
    cloud.api.wait_instances(region, name, off, provider, timeout, progress_of(report))


def clear_race_losers(name: str, config: Config, report: Report) -> None:
    """Delete what the last race under this name left. A deletion that fails is only a warning."""
    await_creates(name)
    if found := [each for each in rentals.race_losers(name) if not keeps_place(each)]:
        report(Step(f"Deleting what the last race for {name} left"))
        outcomes = parallel.attempt_all(lambda rental: delete_unclaimed(rental, config), found)
        for rental, outcome in zip(found, outcomes, strict=True):
            if isinstance(outcome, errors.CloudError | errors.PluginError):
                text = f"One may still {messages.risk(rental)}. {outcome.message}"
                report(Notice(text, warning=True))
            elif outcome:
                raise outcome


def keeps_place(rental: Rental) -> bool:
    """Return whether an entrant stays in its queue, for the controller's next try."""
    machine = machines.named(rental.name)
    is_wanted = machine and machine.stays and machine.phase is MachinePhase.RENTING
    has_place = rental.queued or (rental.is_free and rental.up_since)  # It may have just started.
    return bool(is_wanted and has_place and rental.phase is Phase.RENTING)


def await_losers(name: str, report: Report) -> None:
    """Give the losers of a launch a moment to go, and say which are left to the controller."""
    await_creates(name)
    for _ in waiting.poll(_LOSER_SECONDS, 0.05, 0.2):
        if not (left := rentals.race_losers(name)):
            return
        if not locks.is_racing(name):
            break
    places = ", ".join(dict.fromkeys(rental.offer.infra for rental in left))
    text = f"The race's losers on {places} are not yet confirmed gone."
    report(Notice(f"{text} Deleting goes on in the background, and `sky-ext status` shows them."))


def await_creates(name: str) -> None:
    """Wait until no loser's create is on the wire, since an earlier delete would find nothing."""
    for _ in waiting.poll(_CREATE_SECONDS, 0.05, 0.2):
        if all(each.phase is Phase.DELETING for each in rentals.race_losers(name)):
            return
        if not locks.is_racing(name):
            return


def delete_unclaimed(rental: Rental, config: Config, note: str = "left by a race") -> None:
    """Delete a rental that was never claimed, allowing for a create that is not listed yet."""
    try:
        cloud = cloud_state.cloud_of(rental, config)
        rental = cloud_state.confirm_account(rental, cloud)
    except (errors.CloudError, errors.PluginError) as error:
        rentals.may_be_billing(rentals.deleting(rental, error.message))
        raise
    if not rental.up_since and rental.phase is Phase.RENTING:
        waiting.sleep(LAG)  # Its create was never answered, and may not be listed yet.
    delete(rental, cloud, note)
