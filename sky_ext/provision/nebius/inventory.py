"""Everything that launches leave on an account: finding it, and deleting it."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

from sky_ext import names, parallel, waiting
from sky_ext.errors import TeardownIncomplete
from sky_ext.provision.instances import CloudCluster, ProviderConfig
from sky_ext.provision.nebius import account, failures, kinds, vms
from sky_ext.provision.nebius.api import NebiusApi
from sky_ext.provision.nebius.kinds import Json, Kind, id_of, name_of
from sky_ext.provision.nebius.settings import Settings

CONFIRM_TIMEOUT = 60.0

Held = tuple[Kind, Json]
# What only some clusters have, with the key of the provider config that asks for it.
_EXTRAS = {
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
        held += _ours(api, project, [*_EXTRAS])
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
            {**provider, **{_EXTRAS[kind]: True for kind, _ in parts if kind in _EXTRAS}},
            vms.statuses(vms.by_rank(name, [vm for kind, vm in parts if kind is kinds.VM])),
            tuple(f"{kind.word} {name_of(part)}" for kind, part in parts if kind is not kinds.VM),
        )
        for name, parts in by_name.items()
    ]


def _ours(api: NebiusApi, project: str, wanted: Sequence[Kind]) -> list[Held]:
    def listing(kind: Kind) -> list[Held]:
        try:
            return [(kind, each) for each in api.list_all(kind, parent_id=project)]
        except failures.Denied:
            if kind not in _EXTRAS:
                raise
            return []  # an account that may not list these cannot have made one

    listed = parallel.map_all(listing, wanted)
    return [held for some in listed for held in some if _cluster_of(held[1])]


def _cluster_of(resource: Json) -> str:
    parsed = names.parse(name_of(resource))
    return parsed.name_on_cloud if parsed else ""


def terminate_instances(
    cluster_name_on_cloud: str, provider_config: ProviderConfig, worker_only: bool = False
) -> None:
    """A VM takes its disk and address with it, and holds on to the rest until it is gone."""
    name, api = cluster_name_on_cloud, NebiusApi.of(provider_config)
    extras = [kind for kind, key in _EXTRAS.items() if provider_config.get(key)]
    spared = names.node(name, 0) if worker_only else None

    def remaining(kind: Kind) -> list[Json]:
        listed = api.list_all(kind, parent_id=provider_config["project_id"])
        return [each for each in listed if _cluster_of(each) == name and name_of(each) != spared]

    for kind in [kinds.VM] if worker_only else [kinds.VM, *extras, kinds.FIREWALL]:
        _clear(api, kind, functools.partial(remaining, kind))


def _clear(api: NebiusApi, kind: Kind, remaining: Callable[[], list[Json]]) -> None:
    if not (doomed := list(map(id_of, remaining()))):
        return
    # One refused delete must not leave the other VMs billing.
    outcomes = parallel.attempt_all(lambda each: api.delete(kind, each), doomed)
    refusals = {each: error for each, error in zip(doomed, outcomes, strict=True) if error}
    for _ in waiting.poll(CONFIRM_TIMEOUT):
        if not (left := remaining()):
            return
        if all(id_of(each) in refusals for each in left):
            break
    survivors = [_survivor(kind, each, refusals.get(id_of(each))) for each in left]
    raise TeardownIncomplete(
        "\n".join(["Nebius still holds:", *survivors]),
        "Run `down` again, or delete them in the Nebius console.",
    )


def _survivor(kind: Kind, resource: Json, refusal: Exception | None) -> str:
    rate = vms.hourly_cost(resource) if kind is kinds.VM else 0
    cost = "cost unknown" if rate is None else f"${rate:.2f}/h"
    answer = getattr(refusal, "message", refusal) or "It is still listed after its deletion."
    return f"  {kind.word} {name_of(resource)} ({id_of(resource)}, {cost}): {answer}"
