"""`status` and `cost-report`. Without a refresh, only the state file is read."""

from __future__ import annotations

import fnmatch
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sky_ext import names
from sky_ext.cluster import stored
from sky_ext.events import Report, ignore
from sky_ext.state import database
from sky_ext.state.records import Record, Status


@dataclass(frozen=True)
class NodeStatus:
    name: str
    instance_id: str
    address: str | None  # of its sshd, as host:port
    internal_ip: str
    endpoints: dict[int, str]  # port on the node -> host:port outside


@dataclass(frozen=True)
class Cluster:
    name: str
    status: Status
    infra: str
    num_nodes: int
    hourly_cost: float  # what it costs now, for all nodes
    name_on_cloud: str
    machine: str = ""
    reason: str = ""
    stale: str = ""  # why the cloud could not be asked; all else is then as last seen
    created: float | None = None
    ended: float | None = None
    spent: float | None = None  # an estimate, in dollars
    running_seconds: float | None = None
    limits: dict[str, Any] | None = None  # as read back from the head
    nodes: list[NodeStatus] = field(default_factory=list)
    owner: str | None = None  # set for another owner's machines


def status(
    patterns: Sequence[str] = (),
    *,
    refresh: bool = False,
    all_owners: bool = False,
    report: Report = ignore,
) -> list[Cluster]:
    """The clusters that these names or wildcards select, or all. A refresh adds orphans."""
    before = [record for record in database.clusters() if selects(patterns, record.name)]
    found: list[Cluster] = []
    if refresh or all_owners:
        from sky_ext.cluster import survey

        found = survey.run(before, patterns, all_owners, report)
    records = [record for record in database.clusters() if selects(patterns, record.name)]
    clusters = [*map(describe, records), *found]
    known = {record.name for record in before}
    known.update(name for each in clusters for name in (each.name, each.name_on_cloud))
    for pattern in patterns:
        if not is_wildcard(pattern) and not {pattern, names.slug(pattern)} & known:
            raise stored.not_found(pattern)
    return clusters


def cost_report(days: float | None = None) -> list[Cluster]:
    """Present clusters, then those that ended within `days`, newest first."""
    past = database.history(0.0 if days is None else time.time() - days * 86400)
    billed = [record for record in reversed(past) if record.meter.ran]
    return [describe(record) for record in (*database.clusters(), *billed)]


def is_wildcard(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


def selects(patterns: Sequence[str], name: str) -> bool:
    return not patterns or any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def describe(record: Record) -> Cluster:
    spent, ran = record.meter.totals()
    # Until a launch has its answer, assume that the create went through.
    unsure = record.status is Status.INIT or not (record.setup_begun or record.meter.ran)
    rate = (
        record.running_cost if unsure and record.status is not Status.STOPPED else record.meter.rate
    )
    shown = ("idle_seconds", "wait_for", "max_cost", "max_duration", "down")
    nodes = [
        NodeStatus(
            names.label(rank),
            node.instance_id,
            next((f"{host}:{port}" for host, port in node.login.addresses), None),
            node.internal_ip,
            {port: f"{host}:{outer}" for port, (host, outer) in sorted(node.ports.items())},
        )
        for rank, node in enumerate(record.nodes if record.meter.running else ())
    ]
    return Cluster(
        name=record.name,
        status=record.status,
        infra=record.infra,
        num_nodes=record.num_nodes,
        hourly_cost=0.0 if record.ended else round(rate, 6),
        name_on_cloud=record.name_on_cloud,
        machine=record.machine,
        reason=record.reason,
        stale=record.stale,
        created=record.created,
        ended=record.ended,
        spent=round(spent, 6),
        running_seconds=round(ran, 1),
        limits=record.armed and {key: record.armed[key] for key in shown},
        nodes=nodes,
    )
