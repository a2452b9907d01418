"""One cluster's VMs, as Azure reports them."""

from __future__ import annotations

import re
from dataclasses import dataclass

from sky_ext import names, parallel
from sky_ext.errors import CloudError
from sky_ext.provision.azure import refusals
from sky_ext.provision.azure.api import (
    ADDRESS,
    AVAILABILITY_SET,
    DISK,
    FIREWALL,
    GROUP,
    NETWORK,
    NIC,
    VM,
    Json,
    Kind,
    connect,
)
from sky_ext.provision.instances import InstanceState, InstanceStatus, ProviderConfig

# Azure reports no rates, so a VM carries the ones it was quoted at. Orphans are priced by them.
PRICE_TAG = "sky-ext-price"
DISK_PRICE_TAG = "sky-ext-disk-price"
# Why a VM was deallocated. An evicted spot VM looks the same, except that it lacks this tag.
STOPPED_TAG = "sky-ext-stopped"
BY_USER = "user"

OFF = (InstanceState.STOPPED, InstanceState.PREEMPTED)

# What follows the cluster's name. Exact, so that a user's "...-head-disk-copy" is never ours,
# except where Azure itself lengthens the name.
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


def cluster_of(kind: Kind, name: str) -> str | None:
    """The name of the cluster that made a resource; None if it is not ours."""
    match = re.fullmatch(f"(.+){SUFFIXES[kind]}", name.lower())
    parsed = names.parse(match[1]) if match else None
    return parsed.name_on_cloud if match and parsed and parsed.name_on_cloud == match[1] else None


@dataclass(frozen=True)
class Vm:
    """A VM with its instance view. The last operation and the power are separate states."""

    data: Json

    @property
    def name(self) -> str:
        return str(self.data["name"]).lower()

    @property
    def rank(self) -> int | None:
        parsed = names.parse(self.name)
        return names.rank_of(parsed.name_on_cloud, self.name) if parsed else None

    @property
    def properties(self) -> Json:
        return self.data.get("properties") or {}

    @property
    def spot(self) -> bool:
        return self.properties.get("priority") == "Spot"

    def tag(self, key: str) -> str | None:
        tags: dict[str, str] = self.data.get("tags") or {}
        return {name.lower(): value for name, value in tags.items()}.get(key)

    def _entry(self, prefix: str) -> Json:
        statuses = (self.properties.get("instanceView") or {}).get("statuses") or []
        return next((each for each in statuses if (each.get("code") or "").startswith(prefix)), {})

    @property
    def power(self) -> str:
        return str(self._entry("PowerState/").get("code", "")).removeprefix("PowerState/")

    @property
    def provisioning(self) -> str:
        return str(self.properties.get("provisioningState") or "").lower()

    @property
    def failure(self) -> CloudError | None:
        """Why the last operation failed. Capacity errors that come after the 201 end up here."""
        if self.provisioning != "failed":
            return None
        entry = self._entry("ProvisioningState/failed")
        code = entry.get("code", "").removeprefix("ProvisioningState/failed").strip("/")
        return refusals.classify({"code": code or "Failed", "message": entry.get("message")})

    @property
    def state(self) -> InstanceState:
        state = _POWER.get(self.power, InstanceState.UNKNOWN)
        at_rest = state in (InstanceState.STOPPED, InstanceState.HALTED) or not self.power
        if self.provisioning == "deleting":
            return InstanceState.DELETING
        # A VM passes through `stopped` while it is created or started.
        if self.provisioning == "creating" or (self.provisioning == "updating" and at_rest):
            return InstanceState.PENDING
        if self.provisioning == "failed":
            return InstanceState.FAILED if state is InstanceState.UNKNOWN else state
        if state is InstanceState.STOPPED and self.spot and not self.tag(STOPPED_TAG):
            return InstanceState.PREEMPTED
        return state

    @property
    def hourly_cost(self) -> float | None:
        try:
            price, disk = float(self.tag(PRICE_TAG) or ""), float(self.tag(DISK_PRICE_TAG) or "")
        except ValueError:
            return None
        released = self.power.startswith("deallocat") or self.state is InstanceState.FAILED
        return disk if released else price + disk

    @property
    def status(self) -> InstanceStatus:
        state, failure = self.state, self.failure
        busy = self.provisioning if self.provisioning != "succeeded" else ""
        power = "" if state is InstanceState.PENDING and busy else self.power
        words = ", ".join(filter(None, (busy, power))) or "no power state"
        reason = failure.message if failure else _REASONS.get(state, words)
        return InstanceStatus(state, reason, self.rank, self.hourly_cost)


class Cluster:
    """Where a cluster lives. All of it follows from the name and the rendered template."""

    def __init__(self, name_on_cloud: str, provider: ProviderConfig) -> None:
        self.name = name_on_cloud
        self.provider = provider
        self.api = connect(provider["subscription_id"])
        self.group: str = provider["resource_group"]
        self.group_id = f"{self.api.scope}/resourceGroups/{self.group}"
        self.owns_group = self.group.lower() == name_on_cloud

    def vm(self, name: str) -> Vm | None:
        data = self.api.get(VM, self.group, name, expand="instanceView")
        return Vm(data) if data else None

    def vms(self, worker_only: bool = False) -> list[Vm]:
        """Those that exist, head first. No listing holds both tags and power state."""
        found = filter(None, parallel.map_all(self.vm, self.names_of(VM, worker_only)))
        return sorted(found, key=lambda vm: vm.rank or 0)

    def names_of(self, kind: Kind, worker_only: bool = False) -> list[str]:
        """Asks that kind's provider, since the subscription's index of resources lags."""
        method = "list_by_resource_group" if kind is DISK else "list"
        found = [each["name"] for each in self.api.items(kind, self.group, method=method)]
        prefix = f"{self.name}-worker-" if worker_only else ""
        ours = [name for name in found if cluster_of(kind, name) == self.name]
        return [name for name in ours if name.lower().startswith(prefix)]
