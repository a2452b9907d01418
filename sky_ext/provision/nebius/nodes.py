"""Reads Nebius's description of a VM: its state, its cost and its addresses."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from sky_ext.provision import kit
from sky_ext.provision.instances import Endpoint, InstanceInfo, InstanceState
from sky_ext.provision.nebius.boot import USER
from sky_ext.provision.nebius.kinds import Json, dig, id_of, name_of

# A VM does not tell its price. The template writes the quote into these labels, in millionths of
# a dollar per hour, so that an orphan's cost is known with no record and no further call.
RUNNING_RATE = "sky-ext-running-rate"
STOPPED_RATE = "sky-ext-stopped-rate"

_STATES = {
    "CREATING": InstanceState.PENDING,
    "UPDATING": InstanceState.PENDING,
    "STARTING": InstanceState.PENDING,
    "RUNNING": InstanceState.RUNNING,
    "STOPPING": InstanceState.STOPPING,
    "STOPPED": InstanceState.STOPPED,
    "DELETING": InstanceState.DELETING,
    "ERROR": InstanceState.FAILED,
}


@dataclass(frozen=True, kw_only=True)
class Vm(kit.Node):
    spec: Json


def read_all(listed: Iterable[Json]) -> list[Vm]:
    """Those that are ours, by rank. Nebius's lists have no filter."""
    ours = [_read(vm, *place) for vm in listed if (place := kit.identify(name_of(vm)))]
    return sorted(ours, key=lambda vm: vm.rank or 0)


def _read(vm: Json, cluster: str, rank: int) -> Vm:
    now, reason = state(vm)
    rate = dig(vm, "metadata", "labels", STOPPED_RATE if now in kit.AT_REST else RUNNING_RATE) or ""
    private, public = _address(vm, "ip_address"), _address(vm, "public_ip_address")
    ssh = (Endpoint(public, 22),) if public else ()
    return Vm(
        id=id_of(vm),
        cluster=cluster,
        rank=rank,
        state=now,
        reason=reason,
        hourly_cost=int(rate) / 1e6 if rate.isdecimal() else None,
        info=InstanceInfo(id_of(vm), private, ssh, USER, peer_ssh=Endpoint(private, 22)),
        spec=vm["spec"],
    )


def state(vm: Json) -> tuple[InstanceState, str]:
    word = str(dig(vm, "status", "state") or "UNSPECIFIED")
    if word == "STOPPED" and dig(vm, "status", "reconciling"):
        if dig(vm, "spec", "stopped"):
            return InstanceState.STOPPING, "finishing its stop"
        return InstanceState.PENDING, "being prepared"  # a new or just started VM begins so
    if word == "STOPPED" and "preemptible" in vm["spec"] and not dig(vm, "spec", "stopped"):
        return InstanceState.PREEMPTED, "preempted, or powered off from inside"
    if word == "ERROR":
        return InstanceState.FAILED, "ERROR: such a VM can only be deleted"
    return _STATES.get(word, InstanceState.UNKNOWN), word  # one newer than the SDK is a number


def _address(vm: Json, field: str) -> str:
    """Empty until Nebius has given one. Addresses come with a suffix such as /32."""
    return str(dig(vm, "status", "network_interfaces", 0, field, "address") or "").split("/")[0]
