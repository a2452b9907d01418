"""Deleting all that a cluster holds, and confirming it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from sky_ext import parallel, waiting
from sky_ext.errors import CloudError, TeardownIncomplete, Unsupported
from sky_ext.provision.instances import ProviderConfig
from sky_ext.provision.runpod import inventory
from sky_ext.provision.runpod.api import CLUSTERS, PODS, REGISTRIES, TEMPLATES, Api, Kind
from sky_ext.provision.runpod.refusals import Forbidden
from sky_ext.provision.runpod.replies import Named, Pod

DELETE_TIMEOUT = 60.0


class Target(NamedTuple):
    kind: Kind
    id: str
    label: str
    deletable: bool = True  # a member goes only with its Instant Cluster


def terminate_instances(
    cluster_name_on_cloud: str, provider_config: ProviderConfig, worker_only: bool = False
) -> None:
    """Delete the pods, then the template and the login, which cannot go while in use."""
    if worker_only:
        if provider_config["instant_cluster"]:
            raise Unsupported("RunPod deletes an Instant Cluster only as a whole.")
        return
    api = Api()
    members: set[str] = set()

    def machines() -> list[Target]:
        held = inventory.machines(api, cluster_name_on_cloud, provider_config)
        pods = held.pods
        if members and not held.others:
            # Members can outlast their cluster, which alone said whose they are.
            pods = [pod for pod in api.pods() if pod.id in members or pod in pods]
        members.update(pod.id for pod in pods if pod.cluster_id)
        groups = [
            Target(CLUSTERS, item.id, f"Instant Cluster {item.id}") for _, item in held.others
        ]
        return groups + [_pod_target(pod) for pod in pods]

    def pull_access() -> list[Target]:
        return [
            Target(kind, item.id, f"{kind.noun} {item.name} (free)")
            for kind in (TEMPLATES, REGISTRIES)
            for item in _pull_items(api, kind, cluster_name_on_cloud, provider_config)
        ]

    delete_all(api, machines)
    if provider_config["private_image"]:
        delete_all(api, pull_access)


def delete_all(api: Api, remaining: Callable[[], list[Target]]) -> None:
    """Return once a listing shows none. One refused delete stops no other."""
    answers: dict[str, str | None] = {}  # by id: why the delete failed, or None if accepted
    targets = remaining()
    for _ in waiting.poll(DELETE_TIMEOUT):
        if not targets:
            return
        new = [target for target in targets if target.deletable and target.id not in answers]
        outcomes = parallel.attempt_all(lambda target: api.delete(target.kind, target.id), new)
        for target, outcome in zip(new, outcomes, strict=True):
            if outcome is not None and not isinstance(outcome, CloudError):
                raise outcome
            answers[target.id] = outcome.message if outcome else None
        targets = remaining()
        deletable = [target for target in targets if target.deletable]
        if not targets or (deletable and all(answers.get(target.id) for target in deletable)):
            break
    if targets:
        lines = [
            f"  {target.label}: {answers.get(target.id) or 'RunPod still lists it.'}"
            for target in targets
        ]
        raise TeardownIncomplete(
            "\n".join(["RunPod has not deleted:", *lines]),
            "Run the command again, or delete them in the RunPod console.",
        )


def _pod_target(pod: Pod) -> Target:
    cost = "" if pod.hourly_cost is None else f", ${pod.hourly_cost:.2f}/h"
    return Target(PODS, pod.id, f"{pod.name} (pod {pod.id}{cost})", pod.cluster_id is None)


def _pull_items(
    api: Api, kind: Kind, name_on_cloud: str, provider_config: ProviderConfig
) -> list[Named]:
    try:
        return inventory.items(api, kind, name_on_cloud)
    except Forbidden:
        if kind.key in provider_config.get("made", ()):
            raise
        return []  # bootstrap lists before it creates, so this key has made none
