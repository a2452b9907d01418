"""What the account holds, found by name: RunPod has no tags, and ignores filters on listings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from sky_ext import parallel
from sky_ext.provision import kit
from sky_ext.provision.instances import CloudCluster, InstanceState
from sky_ext.provision.runpod import places
from sky_ext.provision.runpod.api import CLUSTERS, PODS, REGISTRIES, TEMPLATES, Api, Kind
from sky_ext.provision.runpod.nodes import Named, Pod, cluster_of
from sky_ext.provision.runpod.refusals import Forbidden
from sky_ext.provision.runpod.settings import Settings


@dataclass
class Holdings:
    """All that exists under one cluster's name."""

    pods: list[Pod] = field(default_factory=list)  # head first; among namesakes, the oldest
    others: list[tuple[Kind, Named]] = field(default_factory=list)

    @property
    def nodes(self) -> list[Pod]:
        """An Instant Cluster with no pods may yet get some, so it must not pass for gone."""
        state, reason = InstanceState.PENDING, "the Instant Cluster has no pods"
        return self.pods or [
            Pod(id=item.id, cluster=item.name, rank=None, state=state, reason=reason)
            for kind, item in self.others
            if kind == CLUSTERS
        ]


def list_clusters(settings: Settings) -> list[CloudCluster]:
    """Network volumes outlive clusters, so `list_volumes` has those."""
    kinds = (CLUSTERS, TEMPLATES, REGISTRIES)
    # A key that is scoped to pods can have made none of the other kinds.
    found = _survey(Api(), kinds, optional=kinds)
    return [_describe(name, held) for name, held in found.items()]


def of_cluster(api: Api, name_on_cloud: str, *kinds: Kind) -> Holdings:
    """Its pods, and what it has of these other kinds."""
    return _survey(api, kinds).get(name_on_cloud, Holdings())


def items(api: Api, kind: Kind, name_on_cloud: str) -> list[Named]:
    return [item for item in api.named(kind) if cluster_of(item.name) == name_on_cloud]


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
            if name := cluster_of(item.name):
                found[name].others.append((kind, item))
                groups[kind, item.id] = name
    for pod in sorted(pods, key=lambda pod: (pod.rank is None, pod.rank, pod.created_at)):
        # RunPod names an Instant Cluster's members as it likes.
        if name := groups.get((CLUSTERS, pod.group_id)) or pod.cluster:
            found[name].pods.append(replace(pod, cluster=name))
    return found


def _describe(name_on_cloud: str, held: Holdings) -> CloudCluster:
    data_center = next((pod.data_center for pod in held.pods if pod.data_center), None)
    kinds = {kind for kind, _ in held.others}
    return CloudCluster(
        name_on_cloud,
        places.country(data_center) if data_center else places.ANYWHERE,
        {
            "instant_cluster": CLUSTERS in kinds,
            "num_nodes": len(held.pods),
            "private_image": REGISTRIES in kinds or TEMPLATES in kinds,
        },
        kit.statuses(held.nodes),
        tuple(f"{kind.noun} {item.name}" for kind, item in held.others if kind != CLUSTERS),
    )
