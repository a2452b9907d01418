"""Giving machines back: deleting or stopping a rental, and confirming it."""

from __future__ import annotations

from contextlib import suppress

from sky_ext.errors import CloudError
from sky_ext.events import Report, Step
from sky_ext.provision.instances import InstanceState
from sky_ext.provision.registry import Cloud
from sky_ext.remote import keys, ssh_config
from sky_ext.state import rentals
from sky_ext.state.records import Rental


def delete(rental: Rental, cloud: Cloud, note: str = "") -> None:
    rental = rentals.deleting(rental)
    try:
        cloud.api.terminate_instances(rental.name_on_cloud, rental.provider_config)
    except CloudError as error:
        rentals.deleting(rental, error.message)
        raise
    close(rental, note)


def stop(rental: Rental, cloud: Cloud, timeout: float, report: Report, note: str = "") -> None:
    from sky_ext.cluster.nodes.connect import progress_of  # which `down` has no need of

    report(Step(f"Stopping {rental.name}"))
    rental = rentals.stopping(rental)
    name, provider, off = rental.name_on_cloud, rental.provider_config, InstanceState.STOPPED
    cloud.optional.stop_instances(name, provider)
    cloud.api.wait_instances(rental.offer.region, name, off, provider, timeout, progress_of(report))
    rental = rentals.metered(rental, rental.meter.changed(rental.stopped_cost, running=False))
    rentals.stopped(rental, rental.stop, note)


def close(rental: Rental, note: str = "", since: float | None = None) -> Rental:
    closed = rentals.close(rental, note, since)
    remove_files(rental.name_on_cloud)
    return closed


def remove_files(name_on_cloud: str) -> None:
    with suppress(OSError):
        ssh_config.path(name_on_cloud).unlink()
    keys.remove(name_on_cloud)
