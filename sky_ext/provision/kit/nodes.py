"""A machine, in the terms that all clouds share."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from sky_ext import names
from sky_ext.provision.instances import InstanceInfo, InstanceState, InstanceStatus

AT_REST = (InstanceState.STOPPED, InstanceState.PREEMPTED)


@dataclass(frozen=True, kw_only=True)
class Node:
    """A cloud that needs to know more about it adds fields in a subclass."""

    id: str
    cluster: str  # the cluster's name on the cloud
    rank: int | None  # None until the cloud has ordered a group's members
    state: InstanceState
    reason: str  # the cloud's own state word and message
    hourly_cost: float | None = None  # as of now, disk included
    info: InstanceInfo | None = None  # its addresses, where a listing has them
    unbilled_pull: bool = False  # its image is being fetched, and only its disk is billed so far

    @property
    def label(self) -> str:
        return "a member" if self.rank is None else names.label(self.rank)

    @property
    def status(self) -> InstanceStatus:
        return InstanceStatus(
            self.state, self.reason, self.rank, self.hourly_cost, self.unbilled_pull
        )


N = TypeVar("N", bound=Node)


def identify(name: str) -> tuple[str, int] | None:
    """The cluster and the rank in a name from `names.node`. None for any other name."""
    parsed = names.parse(name)
    rank = names.rank_of(parsed.name_on_cloud, name) if parsed else None
    return (parsed.name_on_cloud, rank) if parsed and rank is not None else None


def statuses(nodes: Iterable[Node]) -> dict[str, InstanceStatus]:
    return {node.id: node.status for node in nodes}


def by_cluster(nodes: Iterable[N]) -> dict[str, list[N]]:
    clusters: dict[str, list[N]] = {}
    for node in nodes:
        clusters.setdefault(node.cluster, []).append(node)
    return clusters


def one_per_rank(nodes: Iterable[N]) -> list[N]:
    """Head first, and without twins: what a create leaves that lands after it was sent again."""
    kept: dict[int | str, N] = {}
    for node in sorted(nodes, key=lambda node: node.state is InstanceState.DELETING):
        kept.setdefault(node.id if node.rank is None else node.rank, node)
    return sorted(kept.values(), key=lambda node: (node.rank is None, node.rank))
