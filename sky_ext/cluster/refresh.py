"""Brings records in line with the clouds and the nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from sky_ext import errors, names, parallel
from sky_ext.cluster import addresses, fleet, guards, stored
from sky_ext.config import Config
from sky_ext.events import Notice, Report
from sky_ext.provision import registry
from sky_ext.provision.instances import CloudCluster, InstanceState, InstanceStatus
from sky_ext.provision.registry import Cloud
from sky_ext.state import database, locks
from sky_ext.state.records import Record, Status

Instances = Mapping[str, InstanceStatus]
_NOT_BILLING = (InstanceState.STOPPED, InstanceState.PREEMPTED)
_STATE_WORDS = {
    InstanceState.HALTED: "stopped but still billing",
    InstanceState.UNKNOWN: "in state",
}


@dataclass
class Listing:
    """One account's clusters, from one listing."""

    cloud: Cloud
    account: str
    clusters: dict[str, CloudCluster] = field(default_factory=dict)

    @classmethod
    def of(cls, cloud: Cloud) -> Listing:
        account = cloud.api.get_account(cloud.settings)
        found = cloud.api.list_clusters(cloud.settings)
        return cls(cloud, account, {each.name_on_cloud: each for each in found})


def one(record: Record, config: Config, report: Report) -> Instances | None:
    """Refresh a cluster whose lock is held. Returns its nodes, or None if it is gone."""
    cloud = stored.cloud_of(record, config)
    stored.confirm_account(record, cloud)
    instances = cloud.api.query_instances(record.name_on_cloud, record.provider_config)
    listed = None if instances else Listing.of(cloud).clusters.get(record.name_on_cloud)
    return _apply(record, cloud, instances, listed.leftovers if listed else (), report)


def many(
    records: Sequence[Record], cloud_name: str, config: Config, report: Report
) -> Listing | errors.SkyExtError:
    """Refresh one cloud's records from a single listing. A failure only marks them stale."""
    listing: Listing | errors.SkyExtError
    try:
        listing = Listing.of(registry.load(cloud_name, config))
    except errors.Cancelled:
        raise
    except errors.SkyExtError as error:
        listing = error
    parallel.map_all(lambda record: _if_free(record, listing, config, report), records)
    return listing


def _if_free(
    record: Record, listing: Listing | errors.SkyExtError, config: Config, report: Report
) -> None:
    try:
        with locks.cluster(record.name, timeout=0):
            if database.cluster(record.name) == record:  # else it is newer than the listing
                _from_listing(record, listing, config, report)
    except locks.Busy:
        report(Notice(f"Another command is working on {record.name}, so it was not refreshed."))


def _from_listing(
    record: Record, listing: Listing | errors.SkyExtError, config: Config, report: Report
) -> None:
    try:
        if isinstance(listing, errors.SkyExtError):
            raise listing
        cloud = stored.cloud_of(record, config)
        listed = listing.clusters.get(record.name_on_cloud)
        if listed and listing.account != record.account:
            record.other_account = listing.account
        stored.confirm_account(record, cloud, listing.account)
        instances = listed.instances if listed else {}
        if len(instances) < record.num_nodes:  # absence is worth a second, direct question
            instances = cloud.api.query_instances(record.name_on_cloud, record.provider_config)
        _apply(record, cloud, instances, listed.leftovers if listed else (), report)
    except errors.Cancelled:
        raise
    except errors.SkyExtError as error:
        record.stale = " ".join(str(error).splitlines())
        database.save(record)


def _apply(
    record: Record, cloud: Cloud, instances: Instances, leftovers: Sequence[str], report: Report
) -> Instances | None:
    record.stale = ""
    if not instances and _close_if_gone(record, cloud, leftovers, report):
        return None
    states = {status.state for status in instances.values()}
    whole, since = len(instances) == record.num_nodes, None
    if record.status is Status.DELETING:
        record.reason = f"not confirmed gone; run `sky-ext down {record.name}`"
    elif whole and states == {InstanceState.STOPPED}:
        if record.status is not Status.STOPPED:
            head = min(instances, key=lambda each: instances[each].rank or 0)
            since = guards.explain_stop(record, cloud, head)
        record.status = Status.STOPPED
    elif not record.setup_begun:
        record.status, record.reason = (
            Status.INIT,
            "its launch did not finish; launch again or down",
        )
    elif whole and states == {InstanceState.RUNNING}:
        _check_nodes(record, cloud, report)
    else:
        record.status, record.reason = Status.DEGRADED, _trouble(record, instances, leftovers)
    _count_cost(record, instances, since)
    database.save(record)
    return instances


def _close_if_gone(record: Record, cloud: Cloud, leftovers: Sequence[str], report: Report) -> bool:
    autodown = bool(record.armed and record.armed["down"])
    if leftovers and not autodown:
        return False
    if leftovers:  # a node can delete itself, but not all that is around it
        cloud.api.terminate_instances(record.name_on_cloud, record.provider_config)
    if record.status is Status.DELETING or not record.setup_begun:
        reason = "deleted" if record.setup_begun else "its launch did not finish"
    else:
        reason = "deleted by autodown or outside sky-ext" if autodown else "deleted outside sky-ext"
    record.meter.change(0.0, False, guards.limit_reached(record)[1])
    stored.close(record, reason)
    report(Notice(f"Cluster {record.name} is gone from {cloud.title}: {reason}."))
    return True


def _check_nodes(record: Record, cloud: Cloud, report: Report) -> None:
    """UP means that our agent has just run on every node."""
    with fleet.Fleet(record) as nodes:
        try:
            # A stopped node's address may be somebody else's by now.
            if record.status is Status.STOPPED or nodes.connect() or nodes.restarted:
                addresses.update(record, cloud)
            if failures := nodes.connect():
                raise errors.NodeUnreachable(fleet.describe(failures))
            if restarted := nodes.restarted:
                nodes.join()
                report(Notice(_restart_notice(record, cloud, restarted), warning=True))
            asked = any(value is not None for value in record.limits.values())
            record.reason = guards.read_back(nodes) if asked else ""
            record.status, record.stop_cause = Status.UP, ""
        except (errors.NodeError, errors.BadHost, errors.StateError) as error:
            record.status, record.reason = Status.DEGRADED, error.message


def _restart_notice(record: Record, cloud: Cloud, restarted: list[str]) -> str:
    text = f"{record.name}: {', '.join(restarted)} restarted, which ended the jobs there."
    if lost := cloud.capabilities.stop_loses:
        text += f" A restart wipes {lost}."
    return f"{text} `sky-ext start {record.name}` runs setup again." if record.preparation else text


def _trouble(record: Record, instances: Instances, leftovers: Sequence[str]) -> str:
    if not instances:
        return f"its nodes are gone; `sky-ext down {record.name}` removes {', '.join(leftovers)}"
    troubles: dict[str, list[str]] = {}
    for rank, node in enumerate(record.nodes):
        status = instances.get(node.instance_id)
        if not status:
            troubles.setdefault("missing", []).append(names.label(rank))
        elif status.state is not InstanceState.RUNNING:
            word = _STATE_WORDS.get(status.state, status.state.value)
            text = word if status.reason.lower() in ("", word) else f"{word} ({status.reason})"
            troubles.setdefault(text, []).append(names.label(rank))
    parts = [f"{', '.join(labels)} {text}" for text, labels in troubles.items()]
    return "; ".join(parts) or f"it has {len(instances)} nodes in place of {record.num_nodes}"


def _count_cost(record: Record, instances: Instances, since: float | None) -> None:
    billing = Counter(status.state not in _NOT_BILLING for status in instances.values())
    rate = 0.0
    for status in instances.values():
        quoted = record.stopped_cost if status.state in _NOT_BILLING else record.running_cost
        rate += quoted / record.num_nodes if status.hourly_cost is None else status.hourly_cost
    record.meter.change(rate, billing[True] > 0, since)
