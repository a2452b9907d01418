"""Finds all that launches have left in the subscription."""

from __future__ import annotations

from sky_ext import parallel
from sky_ext.provision import kit
from sky_ext.provision.azure import account, nodes
from sky_ext.provision.azure.api import Api, Json, connect
from sky_ext.provision.azure.cluster import SUFFIXES, cluster_of
from sky_ext.provision.azure.kinds import GROUP, RESOURCE, VM, Kind
from sky_ext.provision.azure.settings import Settings, canonical_region
from sky_ext.provision.instances import CloudCluster

# A listing of any resources gives their types like "Microsoft.Network/publicIPAddresses".
_KINDS = {kind.operations.replace("_", ""): kind for kind in SUFFIXES}


def list_clusters(settings: Settings) -> list[CloudCluster]:
    api = connect(account.get_account(settings))
    filters = {GROUP: {}, RESOURCE: {"$filter": "substringof('sx-', name)"}}
    groups, resources = parallel.map_all(lambda kind: api.items(kind, query=filters[kind]), filters)
    typed = [(_KINDS.get(each["type"].split("/")[-1].lower()), each) for each in resources]
    things = [(GROUP, each) for each in groups] + [(kind, each) for kind, each in typed if kind]
    things = [(kind, each) for kind, each in things if cluster_of(kind, each["name"])]
    # With nothing of ours, the compute provider need not be registered.
    vms = _vms(api) if things or settings.resource_group_vm else []
    things = [thing for thing in things if thing[0] is not VM] + [(VM, vm) for vm in vms]

    places: dict[tuple[str, str], list[tuple[Kind, Json]]] = {}
    for kind, each in things:
        group = each["id"].split("/")[4].lower()  # Azure may change the case of ids
        places.setdefault((cluster_of(kind, each["name"]) or "", group), []).append((kind, each))
    return [_cluster(api, name, group, found) for (name, group), found in places.items()]


def _cluster(api: Api, name: str, group: str, things: list[tuple[Kind, Json]]) -> CloudCluster:
    vms = [vm for kind, each in things if kind is VM and (vm := nodes.read(each))]
    return CloudCluster(
        name_on_cloud=name,
        region=canonical_region(things[-1][1]["location"]),
        provider_config={"subscription_id": api.subscription, "resource_group": group},
        instances=kit.statuses(sorted(vms, key=lambda vm: vm.rank or 0)),
        leftovers=tuple(f"{kind.title} {each['name']}" for kind, each in things if kind is not VM),
    )


def _vms(api: Api) -> list[Json]:
    """Joins the listing that has tags with the one that has power states."""
    plain, with_status = parallel.map_all(
        lambda query: api.items(VM, query=query), ({}, {"statusOnly": "true"})
    )
    views = {vm["id"].lower(): vm.get("properties", {}).get("instanceView") for vm in with_status}

    def complete(data: Json) -> Json | None:
        data.setdefault("properties", {})["instanceView"] = views.get(data["id"].lower())
        if not (vm := nodes.read(data)):
            return None
        if vm.power:
            return data
        # The subscription-wide listing sometimes lacks the power state.
        return api.get(VM, data["id"].split("/")[4], vm.id, expand="instanceView")

    return list(filter(None, parallel.map_all(complete, plain)))
