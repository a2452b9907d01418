"""Reads RunPod's pods, and finds what the account holds for each cluster.

Everything is found by name, since RunPod has no tags and ignores filters on listings.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from sky_ext import parallel
from sky_ext.provision import kit
from sky_ext.provision.instances import CloudCluster, Endpoint, InstanceInfo, InstanceState
from sky_ext.provision.runpod.account import Settings
from sky_ext.provision.runpod.api import (
    CLUSTERS,
    PODS,
    REGISTRIES,
    TEMPLATES,
    Api,
    Json,
    Kind,
    Named,
    read_named,
)
from sky_ext.provision.runpod.catalog import (
    ANYWHERE,
    country,
    running_disk_price,
    stopped_disk_price,
)

SSH_PORT = 22
GONE = "TERMINATED"
_STATES = {
    "PROVISIONING": InstanceState.PENDING,
    "STARTING": InstanceState.PENDING,
    "RUNNING": InstanceState.RUNNING,
    "EXITED": InstanceState.STOPPED,
    "ERROR": InstanceState.FAILED,
}


@dataclass(frozen=True, kw_only=True)
class Pod(kit.Node):
    """A pod. Its `reason` is RunPod's status word. From a listing, its `info` has no ports."""

    name: str = ""
    data_center: str | None = None
    created_at: str = ""
    volume_ids: tuple[str, ...] = ()
    group_id: str | None = None  # of its Instant Cluster
    group_ip: str | None = None


@dataclass
class Holdings:
    """All that exists under one cluster's name."""

    pods: list[Pod] = field(default_factory=list)  # head first; among namesakes, the oldest
    others: list[tuple[Kind, Named]] = field(default_factory=list)

    @property
    def nodes(self) -> list[Pod]:
        """Return the pods, or a stand-in for an Instant Cluster that may yet get some."""
        state, reason = InstanceState.PENDING, "the Instant Cluster has no pods"
        return self.pods or [
            Pod(id=item.id, cluster=item.name, rank=None, state=state, reason=reason)
            for kind, item in self.others
            if kind == CLUSTERS
        ]


def list_pods(api: Api) -> list[Pod]:
    """List all pods, members of Instant Clusters included. Only `get_pod` gives addresses."""
    pods = api.listing(PODS, read_pod, includeClusterPods="true")
    return [pod for pod in pods if pod.reason != GONE]


def get_pod(api: Api, pod_id: str) -> Pod | None:
    """Read one pod with its addresses. Return None if it is gone."""
    pod = api.item(PODS, pod_id, read_pod)
    return pod if pod and pod.reason != GONE else None


def list_clusters(settings: Settings) -> list[CloudCluster]:
    """List the account's clusters. Network volumes outlive them, so `list_volumes` has those."""
    kinds = (CLUSTERS, TEMPLATES, REGISTRIES)
    # A key that is scoped to pods can have made none of the other kinds.
    found = _survey(Api(), kinds, optional=kinds)
    return [_describe(name, held) for name, held in found.items()]


def holdings_of(api: Api, name_on_cloud: str, *kinds: Kind) -> Holdings:
    """Find a cluster's pods, and what it has of these other kinds."""
    return _survey(api, kinds).get(name_on_cloud, Holdings())


def items_of(api: Api, kind: Kind, name_on_cloud: str) -> list[Named]:
    """List a cluster's items of one kind."""
    return [item for item in api.named(kind) if kit.cluster_of(item.name) == name_on_cloud]


def _survey(
    api: Api, kinds: Collection[Kind], optional: Collection[Kind] = ()
) -> dict[str, Holdings]:
    """Group the pods and these kinds by cluster. The key may lack the right to `optional` kinds."""

    def read(kind: Kind) -> list[Any]:
        try:
            return list_pods(api) if kind == PODS else api.named(kind)
        except kit.Forbidden:
            if kind in optional:
                return []
            raise

    pods, *others = parallel.map_all(read, [PODS, *kinds]) if kinds else [list_pods(api)]
    found: dict[str, Holdings] = defaultdict(Holdings)
    groups = {}
    for kind, listing in zip(kinds, others, strict=True):
        for item in listing:
            if name := kit.cluster_of(item.name):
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
        country(data_center) if data_center else ANYWHERE,
        {
            "instant_cluster": CLUSTERS in kinds,
            "num_nodes": len(held.pods),
            "private_image": REGISTRIES in kinds or TEMPLATES in kinds,
        },
        kit.statuses(held.nodes),
        tuple(f"{kind.noun} {item.name}" for kind, item in held.others if kind != CLUSTERS),
    )


def read_pod(reply: Json) -> Pod:
    """Read a pod from a reply. A reply of another shape raises."""
    member = reply.get("cluster") or {"id": None, "rank": 0}
    mounts = reply.get("mounts") or {}
    pod_id, name = read_named(reply)
    state = _STATES.get(reply["status"], InstanceState.UNKNOWN)
    cost = _hourly_cost(reply, (mounts.get("persistent") or {}).get("size", 0))
    # A stopped pod's port may belong to another tenant by now.
    ports = _public_ports(reply.get("runtime") or {}) if state is InstanceState.RUNNING else {}
    ssh, group_ip = ports.pop(SSH_PORT, None), member.get("ip")
    return Pod(
        id=pod_id,
        cluster=kit.cluster_of(name),
        rank=member.get("rank"),
        state=state,
        reason=str(reply["status"]),
        hourly_cost=cost,
        info=InstanceInfo(
            pod_id,
            # The public address leads only to published ports.
            internal_ip=group_ip or "127.0.0.1",
            ssh=(ssh,) if ssh else (),
            peer_ssh=Endpoint(group_ip, SSH_PORT) if group_ip else None,
            ports=ports,
            hourly_cost=cost,
            # A restart moves the port.
            started=f"{reply.get('startedAt')} {ssh.port}" if ssh else None,
        ),
        name=name,
        data_center=reply.get("dataCenterId"),
        created_at=reply.get("createdAt") or "",
        volume_ids=tuple(mount["volumeId"] for mount in mounts.get("network") or ()),
        group_id=member["id"],
        group_ip=group_ip,
    )


def _hourly_cost(reply: Json, persistent_gb: int) -> float | None:
    """Add the disks to `cost`, which is for compute alone and is 0 on a stopped pod."""
    if reply["status"] == "EXITED":
        return stopped_disk_price(persistent_gb)
    if reply.get("cost") is None:
        return None
    return float(reply["cost"]) + running_disk_price((reply.get("disk") or 0) + persistent_gb)


def _public_ports(runtime: Json) -> dict[int, Endpoint]:
    # `http` entries appear unasked, and carry an address that only RunPod's proxy can reach.
    return {
        int(entry["private"]): Endpoint(str(entry["ip"]), int(entry["public"]))
        for entry in runtime.get("ports") or ()
        if entry.get("type") == "tcp" and entry.get("ip") and entry.get("public")
    }
