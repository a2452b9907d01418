"""Before `down` deletes a disk, the results on it are fetched. If that fails, the disk is kept."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sky_ext import errors
from sky_ext.cluster import ending
from sky_ext.cluster.jobs import collect
from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.cluster.rent import release, reuse
from sky_ext.cluster.status import refresh
from sky_ext.config import Config
from sky_ext.events import Report, Step, ignore
from sky_ext.offers import Feature
from sky_ext.provision.instances import InstanceState
from sky_ext.provision.registry import Cloud
from sky_ext.remote import destinations
from sky_ext.state import jobs, rentals
from sky_ext.state.jobs import Awaited
from sky_ext.state.records import Phase, Rental
from sky_ext.task.spec import Limits

_ALLOWED_SECONDS = 3600  # A cluster that has used up a hard limit gets this long for the fetch.
_NO_DISK = (InstanceState.DELETING, InstanceState.FAILED)


def fetch(rental: Rental, cloud: Cloud, config: Config, report: Report) -> tuple[Rental, bool]:
    """Fetch all that waits, starting the cluster if it is stopped. Otherwise stop it, and raise.

    Returns the rental, and False if there was no disk to fetch from, or no need.
    """
    nodes, may_stop = Fleet(rental), True
    if rental.phase is Phase.STOPPED or nodes.connect([0]):
        seen = refresh.one(rental, config, report)
        head = seen.instances.get(rental.nodes[0].instance_id)
        if seen.rental.ended or not head or head.state in _NO_DISK:
            return rental, False
        if not (at_risk := jobs.at_risk(seen.rental)):
            return seen.rental, False
        try:
            nodes = _reach(seen, at_risk, config, report)
        except errors.Cancelled:
            raise
        except errors.SkyExtError as error:
            raise _refusal(seen.rental, cloud, error, may_stop, config, report) from error
    with nodes:
        try:
            collect.awaited(nodes, report, running_too=True)
        except errors.Cancelled:
            raise
        except errors.SkyExtError as error:
            if not isinstance(error, errors.NodeUnreachable):
                may_stop = not (cloud.capabilities.stop_loses and nodes.head.call("keep_results"))
            raise _refusal(nodes.rental, cloud, error, may_stop, config, report) from error
    return nodes.rental, True


def _reach(seen: refresh.Seen, at_risk: Sequence[Awaited], config: Config, report: Report) -> Fleet:
    rental = seen.rental
    if not seen.is_down(0):
        with Fleet(rental).closed_on_failure() as nodes:
            for failure in nodes.connect([0]).values():
                raise failure
        return nodes
    for each in at_risk:  # It is not started for a fetch that is sure to fail.
        if not each.results:
            raise errors.ClusterError("They may not have reached their bucket.")
        for folder in each.results.values():
            destinations.check(folder, each.drives)
    report(Step(f"Starting {rental.name}, to fetch its results before it is deleted"))
    return reuse.resume(seen, _with_allowance(rental), None, config, report)


def _with_allowance(rental: Rental) -> Limits:
    limits, (spent, ran) = rental.limits, rental.meter.totals()
    if limits.max_cost is not None:
        allowance = spent + (rental.running_cost or 1) * _ALLOWED_SECONDS / 3600
        limits = replace(limits, max_cost=max(limits.max_cost, allowance))
    if limits.max_duration is not None:
        limits = replace(limits, max_duration=max(limits.max_duration, ran + _ALLOWED_SECONDS))
    return limits


def _refusal(
    rental: Rental,
    cloud: Cloud,
    error: errors.SkyExtError,
    may_stop: bool,
    config: Config,
    report: Report,
) -> errors.ClusterError:
    """The user wants the bill to end, so the cluster is stopped if that keeps the results."""
    rental, name = rentals.current(rental), rental.name
    ending.dismiss_keeper(name, True, ignore)
    state = "It is stopped, and only its disk bills."
    if rental.meter.running and (cloud.lacks(Feature.STOP, rental.offer) or not may_stop):
        state = f"No stop would keep them, so it still runs, at ${rental.running_cost:.2f}/h."
    elif rental.meter.running:
        ending.save_logs(rental, True, ignore, fetches=False)
        release.stop(rental, cloud, config.provision_timeout, report)
    waiting = [each for each in jobs.awaited(rental.name_on_cloud) if each.paths]
    paths = ", ".join(dict.fromkeys(path for each in waiting for path in each.paths))
    uploads = [each.command(name) for each in waiting if each.uploads]
    again = f"`{uploads[0]}` saves them" if uploads else f"`sky-ext down {name}` tries again"
    cause = error.__cause__ if isinstance(error, collect.Unfetched) else error
    assert isinstance(cause, errors.SkyExtError)
    return errors.ClusterError(
        f"{name} was not deleted, since its results ({paths}) are not saved. {cause.message}",
        f"{state} Once that is mended, {again}. `sky-ext down {name} --force` deletes them too.",
    )
