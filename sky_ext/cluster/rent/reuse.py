"""A cluster that exists: using it as it is, or starting what is stopped. Nothing is replaced."""

from __future__ import annotations

from functools import partial

from sky_ext import errors, home, waiting
from sky_ext.cluster import lookup, reach
from sky_ext.cluster.jobs.submit import fitting_gpus
from sky_ext.cluster.limits import arm
from sky_ext.cluster.nodes import addresses
from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.cluster.rent import attempt, release
from sky_ext.cluster.rent.claim import claim
from sky_ext.cluster.rent.failover import Confirm, until_up
from sky_ext.cluster.status import refresh, words
from sky_ext.config import Config
from sky_ext.events import Notice, Report, Step, harmless
from sky_ext.offers import Feature
from sky_ext.planner import limits as limit_rules
from sky_ext.planner.model import Choice, Plan
from sky_ext.provision.instances import InstanceState
from sky_ext.state import rentals
from sky_ext.state.records import Phase, Rental
from sky_ext.task.spec import Limits, RegistryLogin
from sky_ext.task.task import Task


def plan(rental: Rental, limits: Limits) -> Plan:
    choice = Choice(rental.offer, rental.request, rental.labels)
    notice = f"{rental.name} exists and is {rental.status}, so its machines are reused."
    return Plan((choice,), choice.hourly_cost, limits, notices=(notice,))


def reuse(
    rental: Rental,
    task: Task,
    config: Config,
    accept_unenforced: bool,
    confirm: Confirm | None,
    report: Report,
    retry_until_up: bool = False,
) -> Fleet | None:
    """The cluster's connected nodes, or None once its name is free for a new one."""
    if rental.phase is Phase.DELETING:
        cloud = lookup.cloud_of(rental, config)
        rental = lookup.confirm_account(rental, cloud)
        report(Step(f"Finishing the deletion of the old {rental.name}"))
        release.delete(rental, cloud)
        return None
    nodes = reach.try_recorded(rental, None)
    seen = None if nodes else refresh.one(rental, config, report)
    if (rental := seen.rental if seen else rental).ended:
        return None
    with (nodes or Fleet(rental)).closed_on_failure():
        fitting_gpus(task, rental)
        ports = _new_ports(rental, task, config)
        limits = arm.merged(rental, task.limits, config, accept_unenforced)
        if nodes:
            _keep(nodes, task, limits, config, report)
    if seen:
        bills_again = rental.phase is not Phase.UP and rental.meter.rate < rental.running_cost
        if bills_again and confirm and not confirm(plan(rental, limits or rental.limits)):
            raise errors.Cancelled("Not confirmed, so nothing was started.")
        terms = (seen, limits or rental.limits, task.registry_login, config, report)
        if rental.claimed:
            nodes = until_up(partial(resume, *terms), retry_until_up, report)
        else:
            nodes = _finish_launch(*terms)
    if nodes and ports:
        with nodes.closed_on_failure():
            cloud = lookup.cloud_of(rental, config)
            rental = lookup.confirm_account(nodes.rental, cloud)
            cloud.optional.open_ports(rental.name_on_cloud, ports, rental.provider_config)
            nodes.rental = addresses.update(rentals.ports_opened(rental, ports), cloud)
    return nodes


def resume(
    seen: refresh.Seen, limits: Limits, login: RegistryLogin | None, config: Config, report: Report
) -> Fleet:
    """Steps 1 and 2 again. A failure stops the cluster again, unless some nodes were at work."""
    rental, states = seen.rental, [each.state for each in seen.instances.values()]
    if sum(state is not InstanceState.DELETING for state in states) < rental.num_nodes:
        raise errors.ClusterError(
            f"Cluster {rental.name!r} cannot be made whole: {words.reason(rental)}.",
            f"A lost node is never replaced. Save what you need with `sky-ext download`, then run "
            f"`sky-ext down {rental.name}` and launch again.",
        )
    arm.check_not_used_up(rental, limits)
    rental = rentals.starting(rentals.current(rental), limits)
    try:
        return claim(attempt.rent(rental, login, config, report), config)
    except BaseException as error:
        with waiting.uninterruptible(), home.writes_optional():
            rental, note = rentals.current(rental), "the last start failed"
            if InstanceState.RUNNING in states:
                rentals.degraded(rental, note)
            else:
                _stop_again(rental, f"{note}: {words.of_error(error)}", config, harmless(report))
        raise


def _keep(nodes: Fleet, task: Task, limits: Limits | None, config: Config, report: Report) -> None:
    report(Notice(f"Reusing {nodes.rental.name} on {nodes.rental.offer.infra}."))
    nodes.head.call("hold")
    if limits:
        for warning in limit_rules.warnings(limits, task):
            report(Notice(warning, warning=True))
        arm.arm(nodes, limits, config)


def _finish_launch(
    seen: refresh.Seen, limits: Limits, login: RegistryLogin | None, config: Config, report: Report
) -> Fleet | None:
    rental = rentals.starting(seen.rental, limits)
    try:
        with attempt.deleted_on_failure(rental, config, report):
            return claim(attempt.rent(rental, login, config, report), config)
    except (errors.OfferUnavailable, errors.RegionUnavailable, errors.NodeError) as error:
        report(Notice(f"The unfinished launch could not be completed: {error.message}"))
        return None


def _stop_again(rental: Rental, note: str, config: Config, report: Report) -> None:
    name = rental.name
    try:
        release.stop(
            rental, lookup.cloud_of(rental, config), config.provision_timeout, report, note
        )
        report(Notice(f"{name} is stopped again, and its disk is kept."))
    except errors.CloudError as error:
        rentals.degraded(rental, note)
        text = f"Stopping {name} again failed, so it may be billing: {error.message}"
        report(Notice(f"{text} Run `sky-ext stop {name}`.", warning=True))


def _new_ports(rental: Rental, task: Task, config: Config) -> list[int]:
    wanted = {port for candidate in task.candidates for port in candidate.ports}
    if ports := sorted(wanted - set(rental.request.ports)):
        cloud, offer = lookup.cloud_of(rental, config), rental.offer
        if reason := cloud.lacks(Feature.PORTS, offer) or cloud.lacks(Feature.PORTS_LATER, offer):
            raise errors.ClusterError(
                f"The task does not fit the cluster {rental.name!r}:\n  ports: {ports[0]} is not "
                f"open. {reason}",
                f"Forward it with `sky-ext ssh {rental.name} -L {ports[0]}:localhost:{ports[0]}`, "
                "or launch a new cluster.",
            )
    return ports
