"""The instances that any user of this program launched on the account."""

from __future__ import annotations

from sky_ext.provision import kit
from sky_ext.provision.instances import CloudCluster
from sky_ext.provision.vast import listings, nodes
from sky_ext.provision.vast.api import VastApi
from sky_ext.provision.vast.settings import Settings


def on_account(api: VastApi) -> list[nodes.Instance]:
    found = [node for row in api.instances() if (node := nodes.read(row))]
    return sorted(found, key=lambda node: (node.rank, int(node.id)))


def list_clusters(settings: Settings) -> list[CloudCluster]:
    return [
        CloudCluster(
            name,
            listings.country(found[0].row.get("geolocation")),
            {"count": found[-1].rank + 1},
            kit.statuses(found),
        )
        for name, found in kit.by_cluster(on_account(VastApi())).items()
    ]
