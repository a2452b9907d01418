"""Brings rentals in line with what their clouds and nodes say."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from sky_ext import errors, names, parallel
from sky_ext.cluster import cloud_state, fleet, messages, queueing, release, traffic
from sky_ext.cluster.cloud_state import AccountListing, Instances, Verdict, judge_node
from sky_ext.cluster.fleet import update_addresses
from sky_ext.cluster.limits import (
    halted_itself,
    read_back_limits,
    record_stop,
    stopped_meter,
)
from sky_ext.config import Config
from sky_ext.events import Notice, Report
from sky_ext.provision import registry
from sky_ext.provision.instances import InstanceState
from sky_ext.provision.registry import Cloud
from sky_ext.state import jobs, locks, rentals
from sky_ext.state.records import Phase, Rental
from sky_ext.task.spec import Limits

_STATE_TEXTS = {
    InstanceState.HALTED: "stopped but still billing",
    InstanceState.UNKNOWN: "in state",
}


@dataclass(frozen=True)
class Seen:
    """A rental after a refresh, which has closed it if it is gone, and the nodes that exist."""

    rental: Rental
    instances: Instances

    def is_down(self, rank: int) -> bool:
        """Return whether the cloud says that this node is gone or not running."""
        return not judge_node(self.instances.get(self.rental.nodes[rank].instance_id)).may_run


def one(rental: Rental, config: Config, report: Report) -> Seen:
    """Refresh one cluster. The caller holds its lock."""
    cloud = cloud_state.cloud_of(rental, config)
    rental = cloud_state.confirm_account(rental, cloud)
    instances = cloud.api.query_instances(rental.name_on_cloud, rental.provider_config)
    if rental.meter.running and not any(judge_node(each).may_run for each in instances.values()):
        (rental,) = traffic.read_bills([rental], cloud)  # Its nodes can no longer tell.
    listed = None if instances else AccountListing.of(cloud).clusters.get(rental.name_on_cloud)
    leftovers = listed.leftovers if listed else ()
    return Seen(_apply(rental, cloud, instances, leftovers, report), instances)


def many(
    known: Sequence[Rental], cloud_name: str, config: Config, report: Report
) -> AccountListing | errors.SkyExtError:
    """Refresh one cloud's rentals from a single listing. A failure only marks them stale."""
    listing: AccountListing | errors.SkyExtError
    try:
        cloud = registry.load(cloud_name, config)
        listing = AccountListing.of(cloud)
        known = traffic.read_bills([*known, *traffic.awaiting_bills(cloud)], cloud)[: len(known)]
    except errors.Cancelled:
        raise
    except errors.SkyExtError as error:
        listing = error

    def refresh_named(name: str) -> None:  # Attempts under one name share its lock.
        for rental in known:
            # A race's loser is only ever deleted.
            if rental.name == name and not rental.is_race_loser:
                _refresh_if_free(rental, listing, config, report)

    parallel.map_all(refresh_named, {rental.name for rental in known})
    return listing


def _refresh_if_free(
    rental: Rental, listing: AccountListing | errors.SkyExtError, config: Config, report: Report
) -> None:
    """Refresh a rental from the listing, unless another command holds its lock."""
    try:
        with locks.exclusive(rental.name, timeout=0):
            # A record that has changed is newer than the listing.
            if rentals.current(rental) == rental:
                _refresh_from_listing(rental, listing, config, report)
    except locks.Busy:
        report(Notice(f"Another command is working on {rental.name}, so it was not refreshed."))


def _refresh_from_listing(
    rental: Rental, listing: AccountListing | errors.SkyExtError, config: Config, report: Report
) -> None:
    """Refresh a rental from the listing, or mark it stale if its cloud cannot be asked."""
    try:
        if isinstance(listing, errors.SkyExtError):
            raise listing
        cloud = cloud_state.cloud_of(rental, config)
        listed = listing.clusters.get(rental.name_on_cloud)
        if listed and listing.account != rental.account:
            rental = rentals.seen_by(rental, listing.account)
        rental = cloud_state.confirm_account(rental, cloud, listing.account)
        instances = listed.instances if listed else {}
        if len(instances) < rental.num_nodes:  # Absence is worth a second, direct question.
            instances = cloud.api.query_instances(rental.name_on_cloud, rental.provider_config)
        _apply(rental, cloud, instances, listed.leftovers if listed else (), report)
    except errors.Cancelled:
        raise
    except errors.SkyExtError as error:
        rentals.not_asked(rental, " ".join(str(error).splitlines()))


def _apply(
    rental: Rental, cloud: Cloud, instances: Instances, leftovers: Sequence[str], report: Report
) -> Rental:
    """Move the rental to the phase that its instances show, and update its meter."""
    keeps_records = cloud.traits.keeps_records
    if not instances and (keeps_records or not leftovers or (rental.armed and rental.armed.down)):
        if leftovers or keeps_records:  # A node can delete itself, but not all that is around it.
            cloud.api.terminate_instances(rental.name_on_cloud, rental.provider_config)
        return _close(rental, cloud, report)
    verdicts = {instance_id: judge_node(status) for instance_id, status in instances.items()}
    whole = len(instances) == rental.num_nodes
    # Some clouds cannot tell a spot node that stopped itself from one that they took away.
    stopped = (
        whole
        and all(verdict.is_at_rest for verdict in verdicts.values())
        and all(
            verdict is Verdict.STOPPED or halted_itself(rental, cloud, instance_id)
            for instance_id, verdict in verdicts.items()
        )
    )
    rental = queueing.note_time_limit(rental, instances)
    is_starting = bool(rental.queued) and set(verdicts.values()) == {Verdict.PENDING}
    waits_for = queueing.reason_of(instances) or ("its nodes are starting" if is_starting else "")
    if waits_for and rental.phase is not Phase.DELETING:
        return _keep_queued(rental, waits_for)
    if rental.queued:
        rental = rentals.left_queue(rental)
    if rental.phase is Phase.DELETING:
        rental = rentals.deleting(rental, f"not confirmed gone; run `sky-ext down {rental.name}`")
    elif stopped and rental.phase is Phase.STOPPED:
        rental = rentals.stopped(rental, rental.stop, rental.note)
    elif stopped:
        head = min(instances, key=lambda each: instances[each].rank or 0)
        rental = record_stop(rental, cloud, head)
        if rental.stop and not rental.stop.certain and (why := cloud_state.why_lost(rental)):
            rental = rentals.stopped(rental, rental.stop, why)
    elif not rental.claimed:
        rental = rentals.unfinished(rental)
    elif whole and set(verdicts.values()) == {Verdict.RUNNING}:
        running = _count_cost(rental, instances) if rental.is_offline else rental
        rental = _check_nodes(running, cloud, _warnings(instances), report)
    else:
        rental = rentals.degraded(rental, _trouble(rental, instances, leftovers))
    return _count_cost(rental, instances)


def _keep_queued(rental: Rental, reason: str) -> Rental:
    """Record why a rental is queued. One whose launch or start did not finish stays so."""
    rental = rentals.metered(rental, rental.meter.changed(rental.stopped_cost, running=False))
    rental = rentals.in_queue(rental, reason)
    if rental.phase is Phase.QUEUED:
        return rental
    if not rental.claimed:
        return rentals.unfinished(rental)
    return rentals.degraded(rental, f"{messages.of_queue(rental)}, and not set up for that start")


def _close(rental: Rental, cloud: Cloud, report: Report) -> Rental:
    """Close a rental that is gone from its cloud, and report the likely cause."""
    if not rental.claimed:
        why = "its launch did not finish"
    elif rental.phase is Phase.DELETING:
        why = "deleted"
    elif rental.armed and rental.armed.down:
        why = "deleted by autodown or outside sky-ext"
    else:
        why = cloud_state.why_lost(rental) or "deleted outside sky-ext"
    report(Notice(f"Cluster {rental.name} is gone from {cloud.title}: {why}."))
    if paths := sorted({e for job in jobs.awaited(rental.name_on_cloud) for e in job.results}):
        text = f"Its results {', '.join(paths)} were not fetched to this computer."
        report(Notice(text, warning=True))
    return release.close(rentals.metered(rental, stopped_meter(rental, 0.0)), why)


def _warnings(instances: Instances) -> list[str]:
    """Return the cloud's bad news of nodes that still run."""
    return [
        f"on {names.label(each.rank or 0)}, {each.warning}" if len(instances) > 1 else each.warning
        for each in instances.values()
        if each.warning
    ]


def _check_nodes(rental: Rental, cloud: Cloud, warnings: Sequence[str], report: Report) -> Rental:
    """Mark a running rental UP if our agent answers on every node, and else DEGRADED."""
    with fleet.Fleet(rental) as nodes:
        try:
            # A stopped node's address may be somebody else's by now.
            if rental.phase in (Phase.STOPPED, Phase.QUEUED) or nodes.connect() or nodes.restarted:
                nodes.rental = update_addresses(rental, cloud)
            if failures := nodes.connect():
                raise errors.NodeUnreachable(fleet.describe(failures))
            if restarted := nodes.restarted:
                nodes.join()
                report(Notice(_restart_notice(rental, cloud, restarted), warning=True))
            traffic.exchange(nodes)
            trouble = read_back_limits(nodes) if rental.limits != Limits() else ""
        except (errors.NodeError, errors.BadHost, errors.StateError) as error:
            said = "; ".join([*warnings, error.message])
            if not nodes.rental.armed or 0 in nodes.by_rank:
                return rentals.degraded(nodes.rental, said)
            note = f"{said.rstrip('.')}, so its limits cannot be confirmed"
            return rentals.degraded(rentals.armed_unconfirmed(nodes.rental), note)
        troubles = [*warnings, trouble, *messages.node_troubles(nodes)]
        return rentals.up(nodes.rental, "; ".join(filter(None, troubles)))


def _restart_notice(rental: Rental, cloud: Cloud, restarted: list[str]) -> str:
    """Say which nodes restarted, and what that lost."""
    text = f"{rental.name}: {', '.join(restarted)} restarted, which ended the jobs there."
    if lost := cloud.capabilities.stop_loses:
        text += f" A restart wipes {lost}."
    return f"{text} `sky-ext start {rental.name}` runs setup again." if rental.preparation else text


def _trouble(rental: Rental, instances: Instances, leftovers: Sequence[str]) -> str:
    """Say which nodes are missing or not running."""
    if not instances:
        return f"its nodes are gone; `sky-ext down {rental.name}` removes {', '.join(leftovers)}"
    reasons = {each.reason for each in instances.values()}
    by_site = all(e.state is InstanceState.PREEMPTED or e.is_suspended for e in instances.values())
    if rental.is_free and by_site and len(reasons) == 1:  # A time limit is no preemption.
        return reasons.pop()
    troubles: dict[str, list[str]] = {}
    for rank, node in enumerate(rental.nodes):
        status = instances.get(node.instance_id)
        if not status:
            troubles.setdefault("missing", []).append(names.label(rank))
        elif status.state is not InstanceState.RUNNING:
            word = _STATE_TEXTS.get(status.state, status.state.value)
            text = word if status.reason.lower() in ("", word) else f"{word} ({status.reason})"
            troubles.setdefault(text, []).append(names.label(rank))
    parts = [f"{', '.join(labels)} {text}" for text, labels in troubles.items()]
    if "missing" in troubles and (why := cloud_state.why_lost(rental)):
        parts.append(why)
    return "; ".join(parts) or f"it has {len(instances)} nodes in place of {rental.num_nodes}"


def _count_cost(rental: Rental, instances: Instances) -> Rental:
    """Set the rental's meter to what its instances bill now."""
    rate = 0.0
    for status in instances.values():
        quoted = rental.stopped_cost if judge_node(status).is_at_rest else rental.running_cost
        rate += quoted / rental.num_nodes if status.hourly_cost is None else status.hourly_cost
    if all(judge_node(status).is_at_rest for status in instances.values()):
        return rentals.metered(rental, stopped_meter(rental, rate))
    since = None if rental.meter.running else rental.unanswered_since
    return rentals.metered(rental, rental.meter.changed(rate, True, since))
