"""The `azure` section of config.yaml, and where Azure is."""

from __future__ import annotations

import os
from dataclasses import dataclass

MANAGEMENT_URL = "https://management.azure.com"


@dataclass(frozen=True)
class Settings:
    """docs/clouds/azure.md explains each. Where SkyPilot has the setting, the name is its."""

    subscription_id: str | None = None
    regions: tuple[str, ...] = ()
    resource_group_vm: str | None = None
    vpc_name: str | dict[str, str] | None = None
    use_internal_ips: bool = False
    check_outbound: bool = True
    remote_identity: str | None = None
    assign_role: bool = True
    grid_driver: str = ""  # a pin goes stale: two branches behind the host's, it finds no GPU
    metadata_url: str | None = None


def endpoint(real: str = MANAGEMENT_URL) -> str:
    """One override stands in for all of Azure's services, so that none is reached by mistake."""
    return os.environ.get("SKY_EXT_AZURE_URL", "").strip().rstrip("/") or real


def canonical_region(region: str) -> str:
    """The portal shows "West US 3", some replies say "WestUS3", and requests take "westus3"."""
    return region.replace(" ", "").lower()
