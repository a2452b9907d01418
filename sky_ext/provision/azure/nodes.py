"""Reads a VM with its instance view. The last operation and the power are separate states."""

from __future__ import annotations

from dataclasses import dataclass

from sky_ext.errors import CloudError
from sky_ext.provision import kit
from sky_ext.provision.azure import refusals
from sky_ext.provision.azure.api import Json
from sky_ext.provision.instances import InstanceState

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


@dataclass(frozen=True, kw_only=True)
class Vm(kit.Node):
    """Its id is its name."""

    data: Json
    power: str
    spot: bool
    stopped_by: str | None
    failure: CloudError | None  # of its last operation; a lack of capacity can end up here


def read(data: Json) -> Vm | None:
    """None for a VM that is not ours."""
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
    failure = refusals.classify(error) if provisioning == "failed" else None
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
    """The rest of the status code that starts so, and its message."""
    for each in (properties.get("instanceView") or {}).get("statuses") or []:
        if (code := each.get("code") or "").startswith(prefix):
            return code.removeprefix(prefix).strip("/"), each.get("message")
    return "", ""


def _state(provisioning: str, power: str, evictable: bool) -> InstanceState:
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
    try:
        price, disk = float(tags[PRICE_TAG]), float(tags[DISK_PRICE_TAG])
    except (KeyError, ValueError):
        return None
    return disk if released else price + disk
