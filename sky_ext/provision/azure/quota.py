"""Whether a subscription may have a size in a region. Says nothing about free capacity."""

from __future__ import annotations

import re
from dataclasses import dataclass
from urllib.parse import quote

from sky_ext.provision.azure.api import Api, Json
from sky_ext.provision.azure.catalog import Size
from sky_ext.provision.azure.kinds import USAGE
from sky_ext.provision.offers import OfferRequest

# A role on one resource group cannot read these. Azure then has its say at the create.
UNREADABLE = ("AuthorizationFailed",)


def read_skus(api: Api, region: str) -> dict[str, Json] | None:
    where = quote(f"location eq '{region}'")
    path = f"{api.scope}/providers/Microsoft.Compute/skus?api-version=2021-07-01&$filter={where}"
    skus = api.pages(path, absent=UNREADABLE)
    if skus is None:
        return None
    return {sku["name"]: sku for sku in skus if sku.get("resourceType") == "virtualMachines"}


def read_usages(api: Api, region: str) -> dict[str, Json]:
    usages = api.items(USAGE, region, absent=UNREADABLE)
    return {_key(usage["name"]["value"]): usage for usage in usages}


def _key(family: str) -> str:
    """Family names differ in case and spaces between the two listings."""
    return re.sub(r"\s", "", family).lower()


@dataclass(frozen=True)
class Allowance:
    region: str
    skus: dict[str, Json] | None  # None: this login may not read them
    usages: dict[str, Json]

    def can(self, size: Size, capability: str) -> bool | None:
        listed = (self.skus or {}).get(size.name, {}).get("capabilities") or []
        return next(
            (each["value"] == "True" for each in listed if each["name"] == capability), None
        )

    def restriction(self, size: Size, request: OfferRequest) -> str | None:
        if self.skus is None:
            return None
        if (sku := self.skus.get(size.name)) is None:
            return f"{self.region} does not offer {size.name}"
        zones = {zone for info in sku.get("locationInfo") or [] for zone in info.get("zones") or []}
        for rule in sku.get("restrictions") or []:
            if rule["type"] == "Location":
                return (
                    f"{self.region} bars this subscription from {size.name} ({rule['reasonCode']})"
                )
            zones -= set(rule.get("restrictionInfo", {}).get("zones") or rule["values"])
        if request.zone and request.zone not in zones:
            open_zones = ", ".join(sorted(zones)) or "none"
            return (
                f"{size.name} is not in zone {request.zone} of {self.region} (open: {open_zones})"
            )
        if request.spot and self.can(size, "LowPriorityCapable") is False:
            return f"{size.name} cannot be a spot VM"
        return None

    def shortage(self, size: Size, request: OfferRequest) -> str | None:
        """Names the quota to request. Spot has a pool of its own, and deallocated VMs count."""
        family = (self.skus or {}).get(size.name, {}).get("family", "")
        needed = size.cpus * request.num_nodes
        for pool in ("lowPriorityCores",) if request.spot else (family, "cores"):
            usage = self.usages.get(_key(pool))
            if usage and usage["currentValue"] + needed > usage["limit"]:
                title = usage["name"].get("localizedValue") or pool
                return (
                    f'the quota "{title}" in {self.region} is {usage["limit"]}, '
                    f"and must be {usage['currentValue'] + needed}"
                )
        return None
