"""Reads a cluster's VMs: which exist, in what state, and at what addresses."""

from __future__ import annotations

from collections.abc import Iterable

from sky_ext import names
from sky_ext.provision.instances import InstanceState, InstanceStatus, ProviderConfig
from sky_ext.provision.nebius import kinds
from sky_ext.provision.nebius.api import NebiusApi
from sky_ext.provision.nebius.kinds import Json, dig, id_of, name_of

# A VM does not tell its price. The template writes the quote into these labels, in millionths of
# a dollar per hour, so that an orphan's cost is known with no record and no further call.
RUNNING_RATE = "sky-ext-running-rate"
STOPPED_RATE = "sky-ext-stopped-rate"

OFF = (InstanceState.STOPPED, InstanceState.PREEMPTED)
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


def of_cluster(api: NebiusApi, name: str, provider: ProviderConfig) -> dict[int, Json]:
    """By rank. Nebius's lists have no filter."""
    return by_rank(name, api.list_all(kinds.VM, parent_id=provider["project_id"]))


def by_rank(name: str, listed: Iterable[Json]) -> dict[int, Json]:
    ranked = {names.rank_of(name, name_of(vm)): vm for vm in listed}
    return {rank: ranked[rank] for rank in sorted(rank for rank in ranked if rank is not None)}


def statuses(ranked: dict[int, Json]) -> dict[str, InstanceStatus]:
    return {
        id_of(vm): InstanceStatus(*state(vm), rank, hourly_cost(vm)) for rank, vm in ranked.items()
    }


def state(vm: Json) -> tuple[InstanceState, str]:
    word = str(dig(vm, "status", "state") or "UNSPECIFIED")
    if word == "STOPPED" and dig(vm, "status", "reconciling"):
        if dig(vm, "spec", "stopped"):
            return InstanceState.STOPPING, "finishing its stop"
        return InstanceState.PENDING, "being prepared"  # a new or just started VM begins so
    if word == "STOPPED" and "preemptible" in vm["spec"] and not dig(vm, "spec", "stopped"):
        return InstanceState.PREEMPTED, "STOPPED unasked: preempted, or powered off from inside"
    if word == "ERROR":
        return InstanceState.FAILED, "ERROR: such a VM can only be deleted"
    return _STATES.get(word, InstanceState.UNKNOWN), word  # one newer than the SDK is a number


def state_now(api: NebiusApi, vm_id: str) -> InstanceState:
    return state(api.read(kinds.VM, "Get", id=vm_id))[0]


def is_off(vm: Json) -> bool:
    return state(vm)[0] in OFF


def hourly_cost(vm: Json) -> float | None:
    rate = dig(vm, "metadata", "labels", STOPPED_RATE if is_off(vm) else RUNNING_RATE) or ""
    return int(rate) / 1e6 if rate.isdecimal() else None


def address(vm: Json, public: bool) -> str:
    """Empty until Nebius has given one. Addresses come with a suffix such as /32."""
    field = "public_ip_address" if public else "ip_address"
    return str(dig(vm, "status", "network_interfaces", 0, field, "address") or "").split("/")[0]
