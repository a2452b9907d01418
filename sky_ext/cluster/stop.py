"""`stop`."""

from __future__ import annotations

from contextlib import suppress

from sky_ext import errors, home
from sky_ext.cluster import lookup
from sky_ext.cluster.buckets import save
from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.cluster.rent import release
from sky_ext.config import reader
from sky_ext.events import Report, harmless, ignore
from sky_ext.offers import Feature
from sky_ext.provision.registry import Cloud
from sky_ext.state.records import Phase, Rental


def stop(name: str, *, force: bool = False, report: Report = ignore) -> None:
    """End a cluster's compute bill and keep its disk."""
    report = harmless(report)
    config = reader.load(report, lenient=True)
    with home.writes_optional(), lookup.locked(name, config, report):
        rental = lookup.find(name)
        cloud = lookup.cloud_of(rental, config)
        _check_can_stop(rental, cloud)
        rental = lookup.confirm_account(rental, cloud)
        if not cloud.api.query_instances(rental.name_on_cloud, rental.provider_config):
            raise errors.ClusterError(
                f"Cluster {name!r} has no nodes left to stop.", f"Run `sky-ext down {name}`."
            )
        with Fleet(rental) as nodes:
            if rental.writes_back:
                save.save(nodes, config, force or rental.phase is Phase.STOPPED, report)
            if rental.armed and nodes.rental.phase is not Phase.STOPPED:
                with suppress(errors.NodeError, errors.StateError):
                    nodes.connect()
                    nodes.call_all("expect_stop")  # or the guards count the gap as a restart
        release.stop(nodes.rental, cloud, config.provision_timeout, report)


def stop_effects(name: str) -> str:
    """What a stop loses and still costs. Raises if the cluster cannot stop."""
    rental = lookup.find(name)
    cloud = lookup.cloud_of(rental, reader.load(lenient=True))
    _check_can_stop(rental, cloud)
    loses = cloud.capabilities.stop_loses
    return (
        f"Stopping {name} ends its jobs and keeps the workdir."
        + (f" It wipes {loses}." if loses else "")
        + f" Storage then costs ${rental.stopped_cost:.3f}/h"
        + f" (${rental.stopped_cost * 730:.2f} a month)."
    )


def _check_can_stop(rental: Rental, cloud: Cloud) -> None:
    reason = cloud.lacks(Feature.STOP, rental.offer)
    if rental.phase is Phase.DELETING:
        reason = "It is being deleted."
    if reason or not cloud.has("stop_instances"):
        raise errors.Unsupported(
            f"Cluster {rental.name!r} cannot be stopped. {reason or ''}".strip(),
            f"Save your results with `sky-ext download`, then run `sky-ext down {rental.name}`.",
        )
