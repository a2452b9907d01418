"""RunPod's objects, read from its replies. A reply of another shape raises."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from sky_ext import names
from sky_ext.provision import kit
from sky_ext.provision.instances import Endpoint, InstanceInfo, InstanceState
from sky_ext.provision.offers import Volume
from sky_ext.provision.runpod import storage

Json = Mapping[str, Any]

SSH_PORT = 22
GONE = "TERMINATED"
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


@dataclass(frozen=True, kw_only=True)
class Pod(kit.Node):
    """Its `reason` is RunPod's status word. From a listing, its `info` has no ports."""

    name: str = ""
    data_center: str | None = None
    created_at: str = ""
    volume_ids: tuple[str, ...] = ()
    group_id: str | None = None  # of its Instant Cluster
    group_ip: str | None = None


def cluster_of(resource_name: str) -> str:
    """Empty for what is not ours."""
    parsed = names.parse(resource_name)
    return parsed.name_on_cloud if parsed else ""


def named(reply: Json) -> Named:
    if not isinstance(reply["id"], str) or not isinstance(reply["name"], str):
        raise TypeError("an id or a name is not text")
    return Named(reply["id"], reply["name"])


def pod(reply: Json) -> Pod:
    member = reply.get("cluster") or {"id": None, "rank": 0}
    mounts = reply.get("mounts") or {}
    pod_id, name = named(reply)
    state = _STATES.get(reply["status"], InstanceState.UNKNOWN)
    cost = _hourly_cost(reply, (mounts.get("persistent") or {}).get("size", 0))
    # A stopped pod's port may belong to another tenant by now.
    ports = _public_ports(reply.get("runtime") or {}) if state is InstanceState.RUNNING else {}
    ssh, group_ip = ports.pop(SSH_PORT, None), member.get("ip")
    return Pod(
        id=pod_id,
        cluster=cluster_of(name),
        rank=member.get("rank"),
        state=state,
        reason=str(reply["status"]),
        hourly_cost=cost,
        info=InstanceInfo(
            pod_id,
            internal_ip=group_ip or "127.0.0.1",  # the public one leads only to published ports
            ssh=(ssh,) if ssh else (),
            peer_ssh=Endpoint(group_ip, SSH_PORT) if group_ip else None,
            ports=ports,
            hourly_cost=cost,
            started=f"{reply.get('startedAt')} {ssh.port}" if ssh else None,  # a restart moves it
        ),
        name=name,
        data_center=reply.get("dataCenterId"),
        created_at=reply.get("createdAt") or "",
        volume_ids=tuple(mount["volumeId"] for mount in mounts.get("network") or ()),
        group_id=member["id"],
        group_ip=group_ip,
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
