"""Where one cluster lives, and which resources there are its own."""

from __future__ import annotations

import re
from collections.abc import Iterable

from sky_ext import names, parallel
from sky_ext.provision.azure import api, nodes
from sky_ext.provision.azure.kinds import (
    ADDRESS,
    AVAILABILITY_SET,
    DISK,
    FIREWALL,
    GROUP,
    NETWORK,
    NIC,
    VM,
    Kind,
)
from sky_ext.provision.instances import ProviderConfig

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


def cluster_of(kind: Kind, name: str) -> str | None:
    """The name of the cluster that made a resource; None if it is not ours."""
    match = re.fullmatch(f"(.+){SUFFIXES[kind]}", name.lower())
    parsed = names.parse(match[1]) if match else None
    return parsed.name_on_cloud if match and parsed and parsed.name_on_cloud == match[1] else None


class Cluster:
    """All of it follows from the name and the rendered template."""

    def __init__(self, name_on_cloud: str, provider: ProviderConfig) -> None:
        self.name = name_on_cloud
        self.provider = provider
        self.api = api.connect(provider["subscription_id"])
        self.group: str = provider["resource_group"]
        self.group_id = f"{self.api.scope}/resourceGroups/{self.group}"
        self.owns_group = self.group.lower() == name_on_cloud

    def vms(self, named: Iterable[str]) -> list[nodes.Vm]:
        """Those of them that exist."""
        found = parallel.map_all(
            lambda name: self.api.get(VM, self.group, name, expand="instanceView"), named
        )
        return [vm for data in found if data and (vm := nodes.read(data))]

    def names_of(self, kind: Kind, worker_only: bool = False) -> list[str]:
        """Asks that kind's provider, since the subscription's index of resources lags."""
        if kind is GROUP:
            return [self.group] if self.api.get(GROUP, self.group) else []
        found = [each["name"] for each in self.api.items(kind, self.group)]
        prefix = f"{self.name}-worker-" if worker_only else ""
        ours = [name for name in found if cluster_of(kind, name) == self.name]
        return [name for name in ours if name.lower().startswith(prefix)]
