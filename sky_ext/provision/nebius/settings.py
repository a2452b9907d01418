"""The `nebius` section of config.yaml, and the endpoint override."""

from __future__ import annotations

import os
from dataclasses import dataclass

URL_VARIABLE = "SKY_EXT_NEBIUS_URL"


@dataclass(frozen=True)
class Settings:
    credentials_file: str | None = None  # a service account's key, as JSON
    profile: str | None = None  # of the Nebius CLI
    tenant_id: str | None = None  # needed when the login belongs to several
    projects: tuple[str, ...] = ()  # ids, one per region; default: each region's default project
    subnet: str | None = None  # name or id; default: the project's default subnet
    fabrics: tuple[str, ...] = ()  # the InfiniBand fabrics that may be used; default: all
    assign_role: bool = True  # let VMs stop and delete themselves through the API, if we may
    use_static_ip_address: bool = False  # the public address outlasts a stop, and goes with the VM
    metadata_url: str | None = None  # where a VM asks for its id and token


def endpoint() -> str | None:
    return os.environ.get(URL_VARIABLE, "").strip().rstrip("/") or None
