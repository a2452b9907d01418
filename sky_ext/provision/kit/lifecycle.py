"""The contract's functions, made from a cloud's primitives. contract.py has their promises."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from sky_ext import names, parallel, waiting
from sky_ext.errors import BadHost, WaitTimeout
from sky_ext.provision.contract import Progress
from sky_ext.provision.instances import (
    ClusterInfo,
    InstanceState,
    InstanceStatus,
    ProviderConfig,
    ProvisionConfig,
    ProvisionRecord,
)
from sky_ext.provision.kit import wait
from sky_ext.provision.kit.nodes import N, one_per_rank, statuses
from sky_ext.provision.kit.primitives import Primitives
from sky_ext.provision.retry import riding_out

T = TypeVar("T")
R = TypeVar("R")

SETTLE_TIMEOUT = 600.0


@dataclass(frozen=True)
class Lifecycle(Generic[N]):
    primitives: Callable[[str, ProviderConfig], Primitives[N]]

    def bootstrap_instances(
        self, region: str, cluster_name_on_cloud: str, config: ProvisionConfig
    ) -> ProvisionConfig:
        """For a cloud whose nodes need nothing around them."""
        return config

    def run_instances(
        self, region: str, cluster_name: str, cluster_name_on_cloud: str, config: ProvisionConfig
    ) -> ProvisionRecord:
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
            if config.create_missing and node not in kept:  # no twin holds data before setup
                cluster.discard(node.id)
        resumed = [node for node in kept if cluster.needs_start(node)]
        _each(cluster, lambda node: cluster.start(node, config), resumed)
        created = _each(cluster, lambda rank: cluster.rent(rank, config), missing)
        ids.update(zip(missing, created, strict=True))
        riding_out(lambda: cluster.equip(list(ids.values()), config))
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
        wait.until(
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

        return riding_out(read)  # a launch asks while its nodes still boot

    def stop_instances(
        self, cluster_name_on_cloud: str, provider_config: ProviderConfig, worker_only: bool = False
    ) -> None:
        """One refusal must not leave the other nodes running."""
        cluster = self.primitives(cluster_name_on_cloud, provider_config)
        for outcome in parallel.attempt_all(cluster.stop, cluster.targets(worker_only)):
            if outcome:
                raise outcome

    def terminate_instances(
        self, cluster_name_on_cloud: str, provider_config: ProviderConfig, worker_only: bool = False
    ) -> None:
        self.primitives(cluster_name_on_cloud, provider_config).terminate(worker_only)


def _settled(cluster: Primitives[N]) -> Sequence[N]:
    for _ in waiting.poll(SETTLE_TIMEOUT, longest=cluster.poll_gap):
        nodes = cluster.nodes()
        if not (busy := [node for node in nodes if node.state in cluster.unsettled]):
            return nodes
    still = "; ".join(f"{cluster.title(node)} is still {node.reason}" for node in busy)
    raise WaitTimeout(f"After {SETTLE_TIMEOUT:.0f} s on {cluster.cloud}, {still}.", "Try again.")


def _each(cluster: Primitives[N], function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    return (
        list(map(function, items)) if cluster.one_at_a_time else parallel.map_all(function, items)
    )
