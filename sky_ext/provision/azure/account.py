"""The subscription: which one it is, whether it is usable, and what of ours it holds."""

from __future__ import annotations

import re

from sky_ext import parallel
from sky_ext.errors import CredentialsRejected, Unsupported
from sky_ext.provision.azure import login, quota, roles
from sky_ext.provision.azure.api import GROUP, PROVIDER, RESOURCE, VM, Api, Json, Kind, connect
from sky_ext.provision.azure.cluster import SUFFIXES, Vm, cluster_of
from sky_ext.provision.azure.settings import Settings, canonical_region
from sky_ext.provision.instances import Account, CloudCluster

NAMESPACES = ("Microsoft.Compute", "Microsoft.Network")
_HINT = "Set azure.subscription_id in config.yaml, or AZURE_SUBSCRIPTION_ID."
# A listing of any resources gives their types like "Microsoft.Network/publicIPAddresses".
_KINDS = {kind.operations.replace("_", ""): kind for kind in SUFFIXES}


def get_account(settings: Settings) -> str:
    login.find()
    named = settings.subscription_id or login.variable("AZURE_SUBSCRIPTION_ID")
    subscription = (named or login.cli_subscription() or _only_subscription()).strip().lower()
    if not re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", subscription):
        raise CredentialsRejected(
            f"{subscription!r} is not a subscription id.", "`az account list` shows the ids."
        )
    return subscription


def _only_subscription() -> str:
    listed = connect("none").pages("/subscriptions?api-version=2022-12-01") or []
    ids = [str(each["subscriptionId"]) for each in listed]
    if len(ids) != 1:
        seen = f"the subscriptions {', '.join(ids)}" if ids else "no subscription"
        raise CredentialsRejected(f"This Azure login sees {seen}.", _HINT)
    return ids[0]


def check_credentials(settings: Settings) -> Account:
    api = connect(get_account(settings))
    grant = preflight(api, settings)
    return Account(api.subscription, api.login.source, notes=tuple(filter(None, [grant.lacking])))


def preflight(api: Api, settings: Settings) -> roles.Grant:
    """Finds out, before anything is created, what would make every region fail."""

    def unregistered(namespace: str) -> bool:
        provider = api.get(PROVIDER, namespace, absent=quota.UNREADABLE)
        return provider is not None and provider.get("registrationState") != "Registered"

    answers = parallel.map_all(unregistered, NAMESPACES)
    if missing := [name for name, absent in zip(NAMESPACES, answers, strict=True) if absent]:
        commands = " and ".join(f"`az provider register --namespace {name}`" for name in missing)
        raise Unsupported(
            f"Subscription {api.subscription} is not registered for {' and '.join(missing)}.",
            f"Run {commands}, and wait a minute.",
        )
    return roles.plan(api, settings)


def list_clusters(settings: Settings) -> list[CloudCluster]:
    api = connect(get_account(settings))
    filters = {GROUP: None, RESOURCE: "substringof('sx-', name)"}
    groups, resources = parallel.map_all(
        lambda kind: api.items(kind, filter=filters[kind]), filters
    )
    typed = [(_KINDS.get(each["type"].split("/")[-1].lower()), each) for each in resources]
    things = [(GROUP, each) for each in groups] + [(kind, each) for kind, each in typed if kind]
    things = [(kind, each) for kind, each in things if cluster_of(kind, each["name"])]
    # With nothing of ours, the compute SDK is not loaded and its provider need not be registered.
    vms = _vms(api) if things or settings.resource_group_vm else []
    things = [thing for thing in things if thing[0] is not VM] + [(VM, vm.data) for vm in vms]

    places: dict[tuple[str, str], list[tuple[Kind, Json]]] = {}
    for kind, each in things:
        group = each["id"].split("/")[4].lower()  # Azure may change the case of ids
        places.setdefault((cluster_of(kind, each["name"]) or "", group), []).append((kind, each))
    return [_cluster(api, name, group, found) for (name, group), found in places.items()]


def _cluster(api: Api, name: str, group: str, things: list[tuple[Kind, Json]]) -> CloudCluster:
    vms = sorted((Vm(each) for kind, each in things if kind is VM), key=lambda vm: vm.rank or 0)
    return CloudCluster(
        name_on_cloud=name,
        region=canonical_region(things[-1][1]["location"]),
        provider_config={"subscription_id": api.subscription, "resource_group": group},
        instances={vm.name: vm.status for vm in vms},
        leftovers=tuple(f"{kind.title} {each['name']}" for kind, each in things if kind is not VM),
    )


def _vms(api: Api) -> list[Vm]:
    """Joins the listing that has tags with the one that has power states."""
    plain, with_status = parallel.map_all(
        lambda options: api.items(VM, method="list_all", **options), ({}, {"status_only": "true"})
    )
    views = {each["id"].lower(): Vm(each).properties.get("instanceView") for each in with_status}

    def complete(vm: Vm) -> Vm | None:
        view = views.get(vm.data["id"].lower())
        joined = Vm({**vm.data, "properties": {**vm.properties, "instanceView": view}})
        if joined.power:
            return joined
        # The subscription-wide listing sometimes lacks the power state.
        data = api.get(VM, vm.data["id"].split("/")[4], vm.name, expand="instanceView")
        return Vm(data) if data else None

    ours = [vm for vm in map(Vm, plain) if vm.rank is not None]
    return list(filter(None, parallel.map_all(complete, ours)))
