"""RunPod's objects, read from its replies. A reply of another shape raises."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from sky_ext.provision.instances import Endpoint, InstanceState, InstanceStatus
from sky_ext.provision.offers import Volume
from sky_ext.provision.runpod import storage

Json = Mapping[str, Any]

_STATES = {
    "PROVISIONING": InstanceState.PENDING,
    "STARTING": InstanceState.PENDING,
    "RUNNING": InstanceState.RUNNING,
    "EXITED": InstanceState.STOPPED,
    "ERROR": InstanceState.FAILED,
}


class Named(NamedTuple):
    """An Instant Cluster, a template or a registry login."""

    id: str
    name: str


@dataclass(frozen=True)
class Pod:
    id: str
    name: str
    status: str
    data_center: str | None
    hourly_cost: float | None
    created_at: str
    started_at: str | None
    volume_ids: tuple[str, ...]
    ports: Mapping[int, Endpoint]  # always empty in a listing
    cluster_id: str | None
    rank: int | None  # None until an Instant Cluster has ordered its members
    cluster_ip: str | None

    @property
    def state(self) -> InstanceState:
        return _STATES.get(self.status, InstanceState.UNKNOWN)

    @property
    def report(self) -> InstanceStatus:
        return InstanceStatus(self.state, self.status, self.rank, self.hourly_cost)


def named(reply: Json) -> Named:
    if not isinstance(reply["id"], str) or not isinstance(reply["name"], str):
        raise TypeError("an id or a name is not text")
    return Named(reply["id"], reply["name"])


def pod(reply: Json) -> Pod:
    member = reply.get("cluster") or {"id": None, "rank": 0}
    mounts = reply.get("mounts") or {}
    return Pod(
        *named(reply),
        status=str(reply["status"]),
        data_center=reply.get("dataCenterId"),
        hourly_cost=_hourly_cost(reply, (mounts.get("persistent") or {}).get("size", 0)),
        created_at=reply.get("createdAt") or "",
        started_at=reply.get("startedAt"),
        volume_ids=tuple(mount["volumeId"] for mount in mounts.get("network") or ()),
        ports=_public_ports(reply.get("runtime") or {}),
        cluster_id=member["id"],
        rank=member.get("rank"),
        cluster_ip=member.get("ip"),
    )


def volume(reply: Json) -> Volume:
    size = int(reply["size"])
    return Volume(*named(reply), reply["dataCenter"], size, storage.volume_price(size))


def _hourly_cost(reply: Json, persistent_gb: int) -> float | None:
    """`cost` is for compute alone: it is 0 on a stopped pod, whose disk is still billed."""
    if reply["status"] == "EXITED":
        return storage.stopped_price(persistent_gb)
    if reply.get("cost") is None:
        return None
    return float(reply["cost"]) + storage.running_price((reply.get("disk") or 0) + persistent_gb)


def _public_ports(runtime: Json) -> dict[int, Endpoint]:
    # `http` entries appear unasked, and carry an address that only RunPod's proxy can reach.
    return {
        int(entry["private"]): Endpoint(str(entry["ip"]), int(entry["public"]))
        for entry in runtime.get("ports") or ()
        if entry.get("type") == "tcp" and entry.get("ip") and entry.get("public")
    }
