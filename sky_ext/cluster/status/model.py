"""A cluster, as the API returns it."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from sky_ext import names
from sky_ext.cluster.status import words
from sky_ext.state.records import Rental, Status
from sky_ext.state.waits import Wait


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
    spare: bool = False  # an entrant of a race that has not won. It shares the winner's name
    keeper: str | None = None  # the managed job, sweep, pool or service that it belongs to


def describe(rental: Rental) -> Cluster:
    spent, ran = rental.meter.totals()
    # Until a launch has its answer, assume that the create went through.
    unsure = rental.status is Status.INIT or not (rental.claimed or ran)
    rate = (
        rental.running_cost if unsure and rental.status is not Status.STOPPED else rental.meter.rate
    )
    in_doubt = rental.armed_unconfirmed and rental.status is Status.DEGRADED
    nodes = [
        NodeStatus(
            names.label(rank),
            node.instance_id,
            next((f"{host}:{port}" for host, port in node.login.addresses), None),
            node.internal_ip,
            {port: f"{host}:{outer}" for port, (host, outer) in sorted(node.ports.items())},
        )
        for rank, node in enumerate(rental.nodes if rental.meter.running else ())
    ]
    return Cluster(
        name=rental.name,
        status=rental.status,
        infra=rental.offer.infra,
        num_nodes=rental.num_nodes,
        hourly_cost=0.0 if rental.ended else round(rate, 6),
        name_on_cloud=rental.name_on_cloud,
        machine=rental.offer.machine,
        reason=rental.note if rental.ended else words.with_keeping(rental),
        stale=rental.stale,
        created=rental.created,
        ended=rental.ended,
        spent=round(spent, 6),
        running_seconds=round(ran, 1),
        limits=asdict(rental.armed) if rental.armed and not in_doubt else None,
        nodes=nodes,
        spare=rental.is_spare,
    )


def describe_wait(wait: Wait) -> Cluster:
    """A launch between its tries, which holds no machine."""
    reason = words.of_wait(wait)
    return Cluster(wait.name, Status.INIT, "-", wait.num_nodes, 0.0, "", "", reason, "", wait.since)
