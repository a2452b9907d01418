"""Reads Azure's VMs, and finds which resources in the subscription are each cluster's."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from sky_ext import names, parallel
from sky_ext.errors import CloudError
from sky_ext.provision import kit
from sky_ext.provision.azure.account import Settings, get_account
from sky_ext.provision.azure.api import (
    ADDRESS,
    AVAILABILITY_SET,
    DISK,
    FIREWALL,
    GROUP,
    NETWORK,
    NIC,
    RESOURCE,
    VM,
    Api,
    Json,
    Kind,
    canonical_region,
    classify,
    connect,
)
from sky_ext.provision.instances import CloudCluster, InstanceState, ProviderConfig

# Azure reports no rates, so a VM carries the ones it was quoted at. Orphans are priced by them.
PRICE_TAG = "sky-ext-price"
DISK_PRICE_TAG = "sky-ext-disk-price"
# Why a VM was deallocated. An evicted spot VM looks the same, except that it lacks this tag.
STOPPED_TAG = "sky-ext-stopped"

_POWER = {
    "running": InstanceState.RUNNING,
    "starting": InstanceState.PENDING,
    "stopping": InstanceState.STOPPING,
    "deallocating": InstanceState.STOPPING,
    "stopped": InstanceState.HALTED,
    "deallocated": InstanceState.STOPPED,
}
_REASONS = {
    InstanceState.HALTED: "shut down but not deallocated, so Azure still bills it",
    InstanceState.PREEMPTED: "spot VM evicted, or deallocated outside sky-ext",
}

# These follow the cluster's name. They are exact, so that a user's "...-head-disk-copy" is never
# ours, except where Azure itself lengthens the name.
_NODE = r"-(head|worker-[1-9]\d*)"
SUFFIXES = {
    GROUP: "",
    VM: _NODE,
    DISK: f"{_NODE}-disk",
    NIC: f"{_NODE}-nic.*",
    ADDRESS: f"{_NODE}-ip.*",
    FIREWALL: "-nsg",
    NETWORK: "-net",
    AVAILABILITY_SET: "-set",
}

# A listing of any resources gives their types like "Microsoft.Network/publicIPAddresses".
_KIND_OF_TYPE = {kind.operations.replace("_", ""): kind for kind in SUFFIXES}


@dataclass(frozen=True, kw_only=True)
class Vm(kit.Node):
    """A VM of ours. Its id is its name."""

    data: Json
    power: str
    spot: bool
    stopped_by: str | None
    failure: CloudError | None  # of its last operation; a lack of capacity can end up here


class Cluster:
    """Where one cluster lives. All of it follows from its name and its rendered template."""

    def __init__(self, name_on_cloud: str, provider: ProviderConfig) -> None:
        self.name = name_on_cloud
        self.provider = provider
        self.api = connect(provider["subscription_id"])
        self.group: str = provider["resource_group"]
        self.group_id = f"{self.api.scope}/resourceGroups/{self.group}"
        self.owns_group = self.group.lower() == name_on_cloud

    def vms(self, named: Iterable[str]) -> list[Vm]:
        """Read those of the named VMs that exist."""
        found = parallel.map_all(
            lambda name: self.api.get(VM, self.group, name, expand="instanceView"), named
        )
        return [vm for data in found if data and (vm := read_vm(data))]

    def names_of(self, kind: Kind, worker_only: bool = False) -> list[str]:
        """List the cluster's resources of a kind from its provider, since Azure's index lags."""
        if kind is GROUP:
            return [self.group] if self.api.get(GROUP, self.group) else []
        found = [each["name"] for each in self.api.items(kind, self.group)]
        prefix = f"{self.name}-worker-" if worker_only else ""
        ours = [name for name in found if cluster_of(kind, name) == self.name]
        return [name for name in ours if name.lower().startswith(prefix)]


def list_clusters(settings: Settings) -> list[CloudCluster]:
    """Find all that launches have left in the subscription."""
    api = connect(get_account(settings))
    filters = {GROUP: {}, RESOURCE: {"$filter": "substringof('sx-', name)"}}
    groups, resources = parallel.map_all(lambda kind: api.items(kind, query=filters[kind]), filters)
    typed = [(_KIND_OF_TYPE.get(each["type"].split("/")[-1].lower()), each) for each in resources]
    things = [(GROUP, each) for each in groups] + [(kind, each) for kind, each in typed if kind]
    things = [(kind, each) for kind, each in things if cluster_of(kind, each["name"])]
    # With nothing of ours, the compute provider need not be registered.
    vms = _list_vms(api) if things or settings.resource_group_vm else []
    things = [thing for thing in things if thing[0] is not VM] + [(VM, vm) for vm in vms]

    places: dict[tuple[str, str], list[tuple[Kind, Json]]] = {}
    for kind, each in things:
        group = each["id"].split("/")[4].lower()  # Azure may change the case of ids.
        places.setdefault((cluster_of(kind, each["name"]) or "", group), []).append((kind, each))
    return [_describe(api, name, group, found) for (name, group), found in places.items()]


def _describe(api: Api, name: str, group: str, things: list[tuple[Kind, Json]]) -> CloudCluster:
    vms = [vm for kind, each in things if kind is VM and (vm := read_vm(each))]
    return CloudCluster(
        name_on_cloud=name,
        region=canonical_region(things[-1][1]["location"]),
        provider_config={"subscription_id": api.subscription, "resource_group": group},
        instances=kit.statuses(sorted(vms, key=lambda vm: vm.rank or 0)),
        leftovers=tuple(f"{kind.title} {each['name']}" for kind, each in things if kind is not VM),
    )


def _list_vms(api: Api) -> list[Json]:
    """List our VMs, joining the listing that has tags with the one that has power states."""
    plain, with_status = parallel.map_all(
        lambda query: api.items(VM, query=query), ({}, {"statusOnly": "true"})
    )
    views = {vm["id"].lower(): vm.get("properties", {}).get("instanceView") for vm in with_status}

    def complete(data: Json) -> Json | None:
        data.setdefault("properties", {})["instanceView"] = views.get(data["id"].lower())
        if not (vm := read_vm(data)):
            return None
        if vm.power:
            return data
        # The subscription-wide listing sometimes lacks the power state.
        return api.get(VM, data["id"].split("/")[4], vm.id, expand="instanceView")

    return list(filter(None, parallel.map_all(complete, plain)))


def cluster_of(kind: Kind, name: str) -> str | None:
    """Return the name of the cluster that made a resource, or None if it is not ours."""
    match = re.fullmatch(f"(.+){SUFFIXES[kind]}", name.lower())
    parsed = names.parse(match[1]) if match else None
    return parsed.name_on_cloud if match and parsed and parsed.name_on_cloud == match[1] else None


def read_vm(data: Json) -> Vm | None:
    """Read a VM with its instance view. Return None for one that is not ours."""
    name, properties = data["name"].lower(), data.get("properties") or {}
    if not (place := kit.identify(name)):
        return None
    tags = {key.lower(): value for key, value in (data.get("tags") or {}).items()}
    provisioning = (properties.get("provisioningState") or "").lower()
    power, _ = _entry(properties, "PowerState")
    spot, stopped_by = properties.get("priority") == "Spot", tags.get(STOPPED_TAG)
    state = _state(provisioning, power, evictable=spot and not stopped_by)
    code, message = _entry(properties, "ProvisioningState/failed")
    error = {"code": code or "Failed", "message": message}
    failure = classify(error) if provisioning == "failed" else None
    return Vm(
        id=name,
        cluster=place[0],
        rank=place[1],
        state=state,
        reason=failure.message if failure else _reason(state, provisioning, power),
        hourly_cost=_cost(tags, power.startswith("deallocat") or state is InstanceState.FAILED),
        data=data,
        power=power,
        spot=spot,
        stopped_by=stopped_by,
        failure=failure,
    )


def _entry(properties: Json, prefix: str) -> tuple[str, str]:
    """Return the rest of the status code that starts with `prefix`, and its message."""
    for each in (properties.get("instanceView") or {}).get("statuses") or []:
        if (code := each.get("code") or "").startswith(prefix):
            return code.removeprefix(prefix).strip("/"), each.get("message")
    return "", ""


def _state(provisioning: str, power: str, evictable: bool) -> InstanceState:
    """Combine the state of the last operation with the power state, which Azure keeps apart."""
    state = _POWER.get(power, InstanceState.UNKNOWN)
    at_rest = state in (InstanceState.STOPPED, InstanceState.HALTED) or not power
    if provisioning == "deleting":
        return InstanceState.DELETING
    # A VM passes through `stopped` while it is created or started.
    if provisioning == "creating" or (provisioning == "updating" and at_rest):
        return InstanceState.PENDING
    if provisioning == "failed":
        return InstanceState.FAILED if state is InstanceState.UNKNOWN else state
    return InstanceState.PREEMPTED if state is InstanceState.STOPPED and evictable else state


def _reason(state: InstanceState, provisioning: str, power: str) -> str:
    busy = provisioning if provisioning != "succeeded" else ""
    words = (busy, "" if state is InstanceState.PENDING and busy else power)
    return _REASONS.get(state) or ", ".join(filter(None, words)) or "no power state"


def _cost(tags: dict[str, str], released: bool) -> float | None:
    """Return the rate in a VM's tags, which is only its disk's once the hardware is released."""
    try:
        price, disk = float(tags[PRICE_TAG]), float(tags[DISK_PRICE_TAG])
    except (KeyError, ValueError):
        return None
    return disk if released else price + disk
