"""The user's own virtual networks, which we join and never change."""

from __future__ import annotations

import ipaddress

from sky_ext.errors import RegionUnavailable, Unsupported
from sky_ext.provision.azure.api import Api, Json
from sky_ext.provision.azure.kinds import NETWORK
from sky_ext.provision.azure.settings import Settings, canonical_region

INFINIBAND_RANGE = ipaddress.ip_network("172.16.0.0/16")


def visible(api: Api, settings: Settings) -> list[Json]:
    if settings.vpc_name:
        return api.items(NETWORK)
    if settings.use_internal_ips:
        raise Unsupported(
            "azure.use_internal_ips needs a network that this computer can reach.",
            "Name it in azure.vpc_name.",
        )
    return []


def choose(api: Api, networks: list[Json], region: str, settings: Settings) -> Json | None:
    """The subnet to use in a region; None when the cluster gets a network of its own."""
    if not settings.vpc_name:
        return None
    wanted = settings.vpc_name
    if isinstance(wanted, dict):
        wanted = {canonical_region(key): name for key, name in wanted.items()}.get(region, "")
    if not wanted:
        raise RegionUnavailable(f"azure.vpc_name has no network for {region}")
    matches = [
        subnet
        for network in networks
        if canonical_region(network["location"]) == region
        for subnet in network["properties"].get("subnets") or []
        if wanted.lower().rstrip("/") in _spellings(network, subnet)
    ]
    if not matches:
        raise RegionUnavailable(f"{region} has no network or subnet {wanted!r} (azure.vpc_name)")
    if len(matches) > 1:
        listed = ", ".join(subnet["id"] for subnet in matches)
        raise RegionUnavailable(f"azure.vpc_name fits several subnets; give one of {listed}")
    subnet: Json = matches[0]
    if settings.use_internal_ips and settings.check_outbound and not _has_outbound(api, subnet):
        raise RegionUnavailable(
            f"the subnet {wanted!r} in {region} has no outbound access, so its VMs could install "
            "nothing and not stop themselves; attach a NAT gateway, or set azure.check_outbound "
            "to false if it has another way out"
        )
    return subnet


def _spellings(network: Json, subnet: Json) -> set[str]:
    names = (network["name"], f"{network['name']}/{subnet['name']}", network["id"], subnet["id"])
    return {name.lower() for name in names}


def _has_outbound(api: Api, subnet: Json) -> bool:
    properties = subnet["properties"]
    if table := properties.get("routeTable"):
        for route in api.pages(f"{table['id']}/routes?api-version=2026-05-01") or []:
            hop = route["properties"]["nextHopType"]
            if route["properties"].get("addressPrefix") == "0.0.0.0/0" and hop != "Internet":
                return hop in ("VirtualAppliance", "VirtualNetworkGateway")
    # Older subnets lack the flag and have access. Those made since April 2026 set it to false.
    return (
        bool(properties.get("natGateway")) or properties.get("defaultOutboundAccess") is not False
    )


def clashes_with_infiniband(networks: list[Json], subnet: Json) -> bool:
    return any(
        ipaddress.ip_network(prefix, strict=False).overlaps(INFINIBAND_RANGE)
        for network in networks
        if subnet in (network["properties"].get("subnets") or [])
        for prefix in network["properties"]["addressSpace"].get("addressPrefixes") or []
    )
