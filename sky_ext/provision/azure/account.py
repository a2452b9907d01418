"""The subscription: which one it is, whether it is usable, and what of ours it holds."""

from __future__ import annotations

import re

from sky_ext import names, parallel
from sky_ext.errors import CredentialsRejected, Unsupported
from sky_ext.provision.azure import login, quota, roles
from sky_ext.provision.azure.api import GROUP, PROVIDER, RESOURCE, VM, Api, Json, connect
from sky_ext.provision.azure.cluster import Vm
from sky_ext.provision.azure.settings import Settings, canonical_region
from sky_ext.provision.instances import Account, CloudCluster

NAMESPACES = ("Microsoft.Compute", "Microsoft.Network")
_HINT = "Set azure.subscription_id in config.yaml, or AZURE_SUBSCRIPTION_ID."
_LEFTOVERS = {
    "microsoft.compute/disks": "disk",
    "microsoft.compute/availabilitysets": "availability set",
    "microsoft.network/networkinterfaces": "network interface",
    "microsoft.network/publicipaddresses": "public IP address",
    "microsoft.network/networksecuritygroups": "network security group",
    "microsoft.network/virtualnetworks": "virtual network",
}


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
    things: dict[tuple[str, str], list[Json]] = {}
    for thing in groups + resources:
        if place := _place(thing):
            things.setdefault(place, []).append(thing)
    # With nothing of ours, the compute SDK is not loaded and its provider need not be registered.
    vms = _vms(api) if things else []
    for vm in vms:
        things.setdefault(_place(vm.data) or ("", ""), []).append(vm.data)
    return [
        CloudCluster(
            name_on_cloud=name,
            region=canonical_region(found[-1]["location"]),
            provider_config={"subscription_id": api.subscription, "resource_group": group},
            instances={vm.name: vm.status for vm in vms if _place(vm.data) == (name, group)},
            leftovers=tuple(filter(None, map(_describe, found))),
        )
        for (name, group), found in things.items()
    ]


def _is_group(thing: Json) -> bool:
    return bool(thing["id"].count("/") == 4)


def _place(thing: Json) -> tuple[str, str] | None:
    """The cluster that a thing belongs to, and its group. Azure may change the case of ids."""
    name = thing["name"].lower()
    parsed = names.parse(name)
    # A group is ours by its whole name, and anything else by a suffix to that name.
    if not parsed or _is_group(thing) != (name == parsed.name_on_cloud):
        return None
    return parsed.name_on_cloud, thing["id"].split("/")[4].lower()


def _describe(thing: Json) -> str | None:
    kind = GROUP.title if _is_group(thing) else _LEFTOVERS.get(thing.get("type", "").lower())
    return kind and f"{kind} {thing['name']}"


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
