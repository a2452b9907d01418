"""What the account holds, found by name: RunPod has no tags, and ignores filters on listings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from sky_ext import names, parallel
from sky_ext.provision.instances import (
    Account,
    CloudCluster,
    InstanceState,
    InstanceStatus,
    ProviderConfig,
)
from sky_ext.provision.runpod import credentials, places
from sky_ext.provision.runpod.api import CLUSTERS, GPU_TYPES, PODS, REGISTRIES, TEMPLATES, Api, Kind
from sky_ext.provision.runpod.refusals import Forbidden
from sky_ext.provision.runpod.replies import Named, Pod
from sky_ext.provision.runpod.settings import Settings


@dataclass
class Holdings:
    """All that exists under one cluster's name."""

    pods: list[Pod] = field(default_factory=list)  # head first; among namesakes, the oldest
    others: list[tuple[Kind, Named]] = field(default_factory=list)

    def of(self, kind: Kind) -> list[Named]:
        return [item for its_kind, item in self.others if its_kind == kind]


def get_account(settings: Settings) -> str:
    return credentials.find().fingerprint


def check_credentials(settings: Settings) -> Account:
    api = Api()
    api.probe(PODS)
    without = {
        GPU_TYPES: "prices come from the snapshot",
        CLUSTERS: "tasks with several nodes fail",
        REGISTRIES: "private images fail",
    }
    notes = []
    for kind, outcome in zip(without, parallel.attempt_all(api.probe, without), strict=True):
        if isinstance(outcome, Forbidden):
            notes.append(f"The key may not list {kind.noun}s, so {without[kind]}. {outcome.hint}")
        elif outcome is not None:
            raise outcome
    return Account(api.key.fingerprint, api.key.source, notes=tuple(notes))


def list_clusters(settings: Settings) -> list[CloudCluster]:
    """Network volumes outlive clusters, so `list_volumes` has those."""
    kinds = (CLUSTERS, TEMPLATES, REGISTRIES)
    # A key that is scoped to pods can have made none of the other kinds.
    found = _survey(Api(), kinds, optional=kinds)
    return [_describe(name, held) for name, held in found.items()]


def query_instances(
    cluster_name_on_cloud: str, provider_config: ProviderConfig
) -> dict[str, InstanceStatus]:
    return statuses(machines(Api(), cluster_name_on_cloud, provider_config))


def statuses(held: Holdings) -> dict[str, InstanceStatus]:
    if held.pods:
        return {pod.id: pod.report for pod in held.pods}
    # It may yet get pods, so it must not pass for gone.
    empty = InstanceStatus(InstanceState.PENDING, "the Instant Cluster has no pods")
    return {cluster.id: empty for cluster in held.of(CLUSTERS)}


def machines(api: Api, name_on_cloud: str, provider_config: ProviderConfig) -> Holdings:
    """The cluster's pods, and its Instant Cluster if it is one."""
    kinds = [CLUSTERS] if provider_config["instant_cluster"] else []
    return _survey(api, kinds).get(name_on_cloud, Holdings())


def items(api: Api, kind: Kind, name_on_cloud: str) -> list[Named]:
    return [item for item in api.named(kind) if _cluster_of(item.name) == name_on_cloud]


def _survey(
    api: Api, kinds: Collection[Kind], optional: Collection[Kind] = ()
) -> dict[str, Holdings]:
    def read(kind: Kind) -> list[Any]:
        try:
            return api.pods() if kind == PODS else api.named(kind)
        except Forbidden:
            if kind in optional:
                return []
            raise

    pods, *others = parallel.map_all(read, [PODS, *kinds]) if kinds else [api.pods()]
    found: dict[str, Holdings] = defaultdict(Holdings)
    groups = {}
    for kind, listing in zip(kinds, others, strict=True):
        for item in listing:
            if name := _cluster_of(item.name):
                found[name].others.append((kind, item))
                groups[kind, item.id] = name
    for pod in sorted(pods, key=lambda pod: (pod.rank is None, pod.rank, pod.created_at)):
        # RunPod names an Instant Cluster's members as it likes.
        if name := groups.get((CLUSTERS, pod.cluster_id)) or _cluster_of(pod.name):
            found[name].pods.append(pod)
    return found


def _cluster_of(resource_name: str) -> str | None:
    parsed = names.parse(resource_name)
    return parsed.name_on_cloud if parsed else None


def _describe(name_on_cloud: str, held: Holdings) -> CloudCluster:
    data_center = next((pod.data_center for pod in held.pods if pod.data_center), None)
    return CloudCluster(
        name_on_cloud,
        places.country(data_center) if data_center else places.ANYWHERE,
        {
            "instant_cluster": bool(held.of(CLUSTERS)),
            "num_nodes": len(held.pods),
            "private_image": bool(held.of(REGISTRIES) or held.of(TEMPLATES)),
        },
        statuses(held),
        tuple(f"{kind.noun} {item.name}" for kind, item in held.others if kind != CLUSTERS),
    )
