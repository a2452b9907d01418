"""Makes the contract's functions from a cloud's primitives. contract.py has their promises."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from sky_ext import names, parallel, waiting
from sky_ext.errors import BadHost, CloudUnreachable, WaitTimeout
from sky_ext.provision.contract import Progress
from sky_ext.provision.instances import (
    ClusterInfo,
    InstanceState,
    InstanceStatus,
    ProviderConfig,
    ProvisionConfig,
    ProvisionRecord,
)
from sky_ext.provision.kit.primitives import (
    Dead,
    N,
    Outlook,
    Pause,
    Primitives,
    Waiting,
    one_per_rank,
    statuses,
)
from sky_ext.provision.retry import retry_through_outage

T = TypeVar("T")
R = TypeVar("R")

SETTLE_TIMEOUT = 600.0
_EXPORTED = (
    "bootstrap_instances",
    "run_instances",
    "wait_instances",
    "query_instances",
    "get_cluster_info",
    "terminate_instances",
)


_SLOW = "A large image may need a longer provision_timeout in config.yaml."
_BILLING = "It may still be billing. Run the command again."
_FIRST_GAP, _QUICK_GAP = 0.1, 1.0
_LATE_BY = 0.01  # of the time waited so far, if that is more than the quick gap

_starting: dict[int, str] = {}  # the cloud of each cluster that this process is waiting for


@dataclass(frozen=True)
class Lifecycle(Generic[N]):
    """The contract's lifecycle functions for one cloud."""

    primitives: Callable[[str, ProviderConfig], Primitives[N]]

    def export(self, package: dict[str, Any]) -> None:
        """Add these functions to a cloud's `globals()`, except those that it has of its own.

        `stop_instances` is left out if the primitives have no `stop`.
        """
        can_stop = getattr(self.primitives, "stop", None) is not Primitives.stop
        for name in (*_EXPORTED, "stop_instances") if can_stop else _EXPORTED:
            package.setdefault(name, getattr(self, name))

    def bootstrap_instances(
        self, region: str, cluster_name_on_cloud: str, config: ProvisionConfig
    ) -> ProvisionConfig:
        """Do nothing, which suits a cloud whose nodes need nothing around them."""
        return config

    def run_instances(
        self, region: str, cluster_name: str, cluster_name_on_cloud: str, config: ProvisionConfig
    ) -> ProvisionRecord:
        """Adopt the nodes that exist, start those that are stopped, and create the rest."""
        cluster = self.primitives(cluster_name_on_cloud, config.provider_config)
        found = [node for node in _settled(cluster) if node.state is not InstanceState.DELETING]
        kept = one_per_rank(found)
        ids = {node.rank: node.id for node in kept}
        missing = [rank for rank in range(config.count) if rank not in ids]
        if missing and not config.create_missing:
            raise BadHost(
                f"{cluster.cloud} no longer has {', '.join(map(names.label, missing))} of "
                f"{cluster_name!r}.",
                f"Run `sky-ext down {cluster_name}`, then launch it again.",
            )
        for node in found:
            if config.create_missing and node not in kept:  # No duplicate holds data before setup.
                cluster.discard(node.id)
        resumed = [node for node in kept if cluster.needs_start(node)]
        _each(cluster, lambda node: cluster.start(node, config), resumed)
        created = _each(cluster, lambda rank: cluster.rent(rank, config), missing)
        ids.update(zip(missing, created, strict=True))
        retry_through_outage(lambda: cluster.equip(list(ids.values()), config))
        return ProvisionRecord(ids[0], tuple(created), tuple(node.id for node in resumed))

    def wait_instances(
        self,
        region: str,
        cluster_name_on_cloud: str,
        state: InstanceState,
        provider_config: ProviderConfig,
        timeout: float,
        progress: Progress,
    ) -> None:
        _wait_until(
            self.primitives(cluster_name_on_cloud, provider_config), state, timeout, progress
        )

    def query_instances(
        self, cluster_name_on_cloud: str, provider_config: ProviderConfig
    ) -> dict[str, InstanceStatus]:
        return statuses(self.primitives(cluster_name_on_cloud, provider_config).nodes())

    def get_cluster_info(
        self, region: str, cluster_name_on_cloud: str, provider_config: ProviderConfig
    ) -> ClusterInfo:
        cluster = self.primitives(cluster_name_on_cloud, provider_config)

        def read() -> ClusterInfo:
            nodes = [node for node in cluster.lately() if node.state is not InstanceState.DELETING]
            return cluster.addresses(one_per_rank(nodes)) if nodes else ClusterInfo(())

        return retry_through_outage(read)  # A launch asks while its nodes still boot.

    def stop_instances(
        self, cluster_name_on_cloud: str, provider_config: ProviderConfig, worker_only: bool = False
    ) -> None:
        """Ask every node to stop, so that one refusal does not leave the others running."""
        cluster = self.primitives(cluster_name_on_cloud, provider_config)
        for outcome in parallel.attempt_all(cluster.stop, cluster.targets(worker_only)):
            if outcome:
                raise outcome

    def terminate_instances(
        self, cluster_name_on_cloud: str, provider_config: ProviderConfig, worker_only: bool = False
    ) -> None:
        self.primitives(cluster_name_on_cloud, provider_config).terminate(worker_only)


def _settled(cluster: Primitives[N]) -> Sequence[N]:
    """List the nodes, once none is in a state that would get in the way of a start or a create."""
    for _ in waiting.poll(SETTLE_TIMEOUT, longest=cluster.poll_gap):
        nodes = cluster.nodes()
        if not (busy := [node for node in nodes if node.state in cluster.unsettled]):
            return nodes
    still = "; ".join(f"{cluster.title(node)} is still {node.reason}" for node in busy)
    raise WaitTimeout(f"After {SETTLE_TIMEOUT:.0f} s on {cluster.cloud}, {still}.", "Try again.")


def _each(cluster: Primitives[N], function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Apply a function to the items, side by side unless the cloud wants them one at a time."""
    return (
        list(map(function, items)) if cluster.one_at_a_time else parallel.map_all(function, items)
    )


def _wait_until(
    cluster: Primitives[N], goal: InstanceState, timeout: float, progress: Progress
) -> None:
    """Wait for a cluster's nodes to run or to stop.

    The nodes carry on while the cloud's API is out, so an outage ends the wait only at the
    deadline.
    """
    if goal is InstanceState.RUNNING:
        _starting[id(cluster)] = cluster.cloud
    try:
        _poll_until(cluster, goal, timeout, progress)
    finally:
        _starting.pop(id(cluster), None)


def _poll_until(
    cluster: Primitives[N], goal: InstanceState, timeout: float, progress: Progress
) -> None:
    starting = goal is InstanceState.RUNNING
    wanted = cluster.size if starting else 1  # A cluster that has lost a node can still be stopped.
    seen: list[N] = []
    polls = _polls(cluster, timeout) if starting else waiting.poll(timeout, 0.1, cluster.poll_gap)
    for _ in polls:
        try:
            nodes = one_per_rank(cluster.look()) if starting else cluster.nodes()
            outlooks = [
                (n, cluster.starting(n) if starting else cluster.stopping(n)) for n in nodes
            ]
        except CloudUnreachable as error:
            outage: CloudUnreachable | None = error
            progress({cluster.cloud: InstanceStatus(InstanceState.UNKNOWN, error.message)})
            continue
        outage = None
        progress({node.id: _status(node, outlook) for node, outlook in outlooks})
        for _node, outlook in outlooks:
            if isinstance(outlook, Dead):
                raise outlook.error
        if len(nodes) < wanted:
            _check_present(cluster, seen, [node.id for node in nodes], wanted)
        seen = list(nodes)
        behind = [(node, each.reason) for node, each in outlooks if isinstance(each, Waiting)]
        if not behind and len(nodes) >= wanted:
            return
    late = f"Not {goal.value} on {cluster.cloud} after {timeout:.0f} s"
    if outage:
        raise CloudUnreachable(f"{late}. {outage.message}", outage.hint if starting else _BILLING)
    reasons = [f"{cluster.title(node)} is {reason}" for node, reason in behind]
    if starting and behind and (more := cluster.diagnose(behind[0][0])) not in reasons[0]:
        reasons[0] += f", {more}"
    if len(seen) < wanted:
        reasons.append(f"{len(seen)} of {wanted} {cluster.noun}s exist")
    raise WaitTimeout(f"{late}: {'; '.join(reasons)}.", _SLOW if starting else _BILLING)


def _polls(cluster: Primitives[N], timeout: float) -> Iterator[None]:
    """Yield as `waiting.poll` does, but keep the gaps short for minutes if the cloud allows."""
    began, gap = time.monotonic(), _FIRST_GAP
    yield
    while (waited := time.monotonic() - began) < timeout:
        crowd = list(_starting.values()).count(cluster.cloud)
        cluster.pause(Pause(gap, crowd, timeout - waited))
        gap = waiting.next_gap(gap, min(max(_QUICK_GAP, waited * _LATE_BY), cluster.poll_gap))
        yield


def _status(node: N, outlook: Outlook) -> InstanceStatus:
    return replace(
        node.status, reason=outlook.reason if isinstance(outlook, Waiting) else node.reason
    )


def _check_present(cluster: Primitives[N], seen: list[N], ids: list[str], wanted: int) -> None:
    """Raise if a node that was listed has gone, or if it is too late for more to appear."""
    lost = ", ".join(cluster.title(node) for node in seen if node.id not in ids)
    if lost or not cluster.expects_more:
        which = lost or f"{wanted - len(ids)} of the {cluster.noun}s"
        raise BadHost(
            f"Of {cluster.name}, {which} vanished from {cluster.cloud}.",
            "Check the account's balance, and whether somebody else deleted it.",
        )
