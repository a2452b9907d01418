"""Finds all that launches have left on the account."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from sky_ext import names, parallel
from sky_ext.provision import kit
from sky_ext.provision.instances import CloudCluster
from sky_ext.provision.nebius import account, kinds, nodes, refusals
from sky_ext.provision.nebius.api import NebiusApi
from sky_ext.provision.nebius.kinds import Json, Kind, dig, name_of
from sky_ext.provision.nebius.settings import Settings

Held = tuple[Kind, Json]
# What only some clusters have, with the key of the provider config that asks for it.
EXTRAS = {
    kinds.GPU_CLUSTER: "fabric",
    kinds.PRICE_CAP: "max_gpu_price",
    kinds.GROUP: "identity",
    kinds.SERVICE_ACCOUNT: "identity",
}


def list_clusters(settings: Settings) -> list[CloudCluster]:
    api = NebiusApi.of(vars(settings))
    projects = account.tenant(api, settings).projects
    found = parallel.map_all(lambda item: _in_project(api, settings, *item), projects.items())
    return [cluster for clusters in found for cluster in clusters]


def _in_project(
    api: NebiusApi, settings: Settings, region: str, project: str
) -> list[CloudCluster]:
    held = _ours(api, project, [kinds.VM, kinds.FIREWALL])
    if held:  # the rest never outlives the firewall, so an idle region costs two calls
        capped = _may_have_price_cap(held)
        held += _ours(api, project, [kind for kind in EXTRAS if capped or kind != kinds.PRICE_CAP])
    by_name = defaultdict(list)
    for kind, resource in held:
        by_name[_cluster_of(resource)].append((kind, resource))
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
            kit.statuses(nodes.read_all(vm for kind, vm in parts if kind is kinds.VM)),
            tuple(f"{kind.word} {name_of(part)}" for kind, part in parts if kind is not kinds.VM),
        )
        for name, parts in by_name.items()
    ]


def _may_have_price_cap(held: Sequence[Held]) -> bool:
    """A VM names its cap. Listing caps takes another part of the SDK, which is slow to import."""
    vms = [each for kind, each in held if kind is kinds.VM]
    uncapped = {_cluster_of(vm) for vm in vms if not dig(vm, "spec", "spot_pricing_policy")}
    return any(_cluster_of(each) not in uncapped for _, each in held)


def _ours(api: NebiusApi, project: str, wanted: Sequence[Kind]) -> list[Held]:
    def listing(kind: Kind) -> list[Held]:
        try:
            return [(kind, each) for each in api.list_all(kind, parent_id=project)]
        except refusals.Denied:
            if kind not in EXTRAS:
                raise
            return []  # an account that may not list these cannot have made one

    listed = parallel.map_all(listing, wanted)
    return [held for some in listed for held in some if _cluster_of(held[1])]


def _cluster_of(resource: Json) -> str:
    parsed = names.parse(name_of(resource))
    return parsed.name_on_cloud if parsed else ""
