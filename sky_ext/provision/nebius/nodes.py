"""Finds all that launches have left on the account, and reads a VM's state, cost and addresses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sky_ext import parallel
from sky_ext.provision import kit
from sky_ext.provision.instances import (
    CloudCluster,
    Endpoint,
    InstanceInfo,
    InstanceState,
)
from sky_ext.provision.nebius.account import Settings, find_tenant
from sky_ext.provision.nebius.api import (
    FIREWALL,
    GPU_CLUSTER,
    GROUP,
    PRICE_CAP,
    SERVICE_ACCOUNT,
    VM,
    Api,
    Json,
    Kind,
    dig,
    id_of,
    name_of,
)

USER = "ubuntu"  # Nebius lets neither root nor admin log in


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


Held = tuple[Kind, Json]
# What only some clusters have, with the key of the provider config that asks for it.
EXTRAS = {
    GPU_CLUSTER: "fabric",
    PRICE_CAP: "max_gpu_price",
    GROUP: "identity",
    SERVICE_ACCOUNT: "identity",
}


@dataclass(frozen=True, kw_only=True)
class Vm(kit.Node):
    """A VM of ours, with its spec as Nebius describes it."""

    spec: Json


def list_clusters(settings: Settings) -> list[CloudCluster]:
    api = Api.of(vars(settings))
    projects = find_tenant(api, settings).projects
    found = parallel.map_all(lambda item: _in_project(api, settings, *item), projects.items())
    return [cluster for clusters in found for cluster in clusters]


def _in_project(api: Api, settings: Settings, region: str, project: str) -> list[CloudCluster]:
    held = _ours(api, project, [VM, FIREWALL])
    if held:  # The rest never outlives the firewall, so an idle region costs two calls.
        capped = _may_have_price_cap(held)
        held += _ours(api, project, [kind for kind in EXTRAS if capped or kind != PRICE_CAP])
    by_name = defaultdict(list)
    for kind, resource in held:
        by_name[kit.cluster_of(name_of(resource))].append((kind, resource))
    provider = {
        "region": region,
        "project_id": project,
        "credentials_file": settings.credentials_file,
        "profile": settings.profile,
    }
    return [
        CloudCluster(
            name,
            region,
            {**provider, **{EXTRAS[kind]: True for kind, _ in parts if kind in EXTRAS}},
            kit.statuses(read_vms(vm for kind, vm in parts if kind is VM)),
            tuple(f"{kind.word} {name_of(part)}" for kind, part in parts if kind is not VM),
        )
        for name, parts in by_name.items()
    ]


def _may_have_price_cap(held: Sequence[Held]) -> bool:
    """Say whether to list price caps, which takes a part of the SDK that loads slowly.

    A VM names its cap, so a cluster whose VM names none has none.
    """
    vms = [each for kind, each in held if kind is VM]
    uncapped = {
        kit.cluster_of(name_of(vm)) for vm in vms if not dig(vm, "spec", "spot_pricing_policy")
    }
    return any(kit.cluster_of(name_of(each)) not in uncapped for _, each in held)


def _ours(api: Api, project: str, wanted: Sequence[Kind]) -> list[Held]:
    """List the project's resources of these kinds that belong to a cluster."""

    def listing(kind: Kind) -> list[Held]:
        try:
            return [(kind, each) for each in api.list_all(kind, parent_id=project)]
        except kit.Forbidden:
            if kind not in EXTRAS:
                raise
            return []  # An account that may not list these cannot have made one.

    listed = parallel.map_all(listing, wanted)
    return [held for some in listed for held in some if kit.cluster_of(name_of(held[1]))]


def read_vms(listed: Iterable[Json]) -> list[Vm]:
    """Read those VMs that are ours, in order of rank. Nebius's lists have no filter."""
    ours = [_read_vm(vm, *place) for vm in listed if (place := kit.identify(name_of(vm)))]
    return sorted(ours, key=lambda vm: vm.rank or 0)


def _read_vm(vm: Json, cluster: str, rank: int) -> Vm:
    now, reason = vm_state(vm)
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
        may_be_own_doing=True,
        spec=vm["spec"],
    )


def vm_state(vm: Json) -> tuple[InstanceState, str]:
    """Return a VM's state, with the reason to show."""
    word = str(dig(vm, "status", "state") or "UNSPECIFIED")
    if word == "STOPPED" and dig(vm, "status", "reconciling"):
        if dig(vm, "spec", "stopped"):
            return InstanceState.STOPPING, "finishing its stop"
        return InstanceState.PENDING, "being prepared"  # A new or just started VM begins so.
    if word == "STOPPED" and "preemptible" in vm["spec"] and not dig(vm, "spec", "stopped"):
        return InstanceState.PREEMPTED, "preempted, or powered off from inside"
    if word == "ERROR":
        return InstanceState.FAILED, "ERROR: such a VM can only be deleted"
    # A state that is newer than the SDK is a number.
    return _STATES.get(word, InstanceState.UNKNOWN), word


def _address(vm: Json, field: str) -> str:
    """Return an address without its suffix such as /32, or "" until Nebius has given one."""
    return str(dig(vm, "status", "network_interfaces", 0, field, "address") or "").split("/")[0]
