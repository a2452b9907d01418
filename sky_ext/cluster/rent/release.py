"""Giving machines back: deleting or stopping a rental, and confirming it."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from sky_ext.errors import CloudError
from sky_ext.events import Report, Step
from sky_ext.provision.instances import CloudCluster, InstanceState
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
    report(Step(f"Stopping {rental.name}"))
    rental = rentals.stopping(rental)
    _stop(cloud, rental.offer.region, rental.name_on_cloud, rental.provider_config, timeout, report)
    rental = rentals.metered(rental, rental.meter.changed(rental.stopped_cost, running=False))
    rentals.stopped(rental, rental.stop, note)


def stop_unrecorded(cluster: CloudCluster, cloud: Cloud, timeout: float, report: Report) -> None:
    report(Step(f"Stopping the orphan {cluster.name_on_cloud}"))
    _stop(cloud, cluster.region, cluster.name_on_cloud, cluster.provider_config, timeout, report)


def _stop(
    cloud: Cloud, region: str, name: str, provider: dict[str, Any], timeout: float, report: Report
) -> None:
    from sky_ext.cluster.nodes.connect import progress_of  # which `down` has no need of

    cloud.optional.stop_instances(name, provider)
    off = InstanceState.STOPPED
    cloud.api.wait_instances(region, name, off, provider, timeout, progress_of(report))


def close(rental: Rental, note: str = "", since: float | None = None) -> Rental:
    closed = rentals.close(rental, note, since)
    remove_files(rental.name_on_cloud)
    return closed


def remove_files(name_on_cloud: str) -> None:
    with suppress(OSError):
        ssh_config.path(name_on_cloud).unlink()
    keys.remove(name_on_cloud)
