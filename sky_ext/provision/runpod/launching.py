"""Bringing pods up, and stopping them."""

from __future__ import annotations

import functools
import shlex
from dataclasses import replace
from importlib import resources

from sky_ext.errors import BadHost, OfferUnavailable, Unsupported
from sky_ext.provision.instances import (
    InstanceState,
    NodeSetup,
    ProviderConfig,
    ProvisionConfig,
    ProvisionRecord,
)
from sky_ext.provision.offers import Offer, OfferRequest
from sky_ext.provision.runpod import community, creating, inventory
from sky_ext.provision.runpod.api import CLUSTERS, PODS, REGISTRIES, TEMPLATES, Api, Kind, base_url
from sky_ext.provision.runpod.capabilities import CLUSTER_CANNOT_STOP
from sky_ext.provision.runpod.refusals import Refused
from sky_ext.provision.runpod.replies import Json, Pod
from sky_ext.provision.runpod.settings import Settings

_AT_REST = (InstanceState.STOPPED, InstanceState.FAILED)


def node_setup(
    cluster_name_on_cloud: str, offer: Offer, request: OfferRequest, settings: Settings
) -> NodeSetup:
    halt = (resources.files(__package__) / "halt.py").read_text(encoding="utf-8")
    return NodeSetup(
        storage=offer.details["lasting_path"],
        id_variable="RUNPOD_POD_ID" if request.volumes else None,
        # The halt script must work whatever becomes of a job's environment.
        prelude=f"SKY_EXT_POD=$RUNPOD_POD_ID SKY_EXT_API={shlex.quote(base_url())}",
        hidden_variables=("RUNPOD_API_KEY", "SKY_EXT_POD", "SKY_EXT_API"),
        halt_script=halt if request.num_nodes == 1 else "",
    )


def bootstrap_instances(
    region: str, cluster_name_on_cloud: str, config: ProvisionConfig
) -> ProvisionConfig:
    """Hand RunPod the registry login, if the image needs one."""
    login, node = config.registry_login, config.node_config
    if login is None or not config.create_missing:
        return config
    ensure = functools.partial(_ensure, Api(), cluster_name_on_cloud)
    secret = {"username": login.username, "password": login.password}
    pull = {"registry": ensure(REGISTRIES, {"name": f"{cluster_name_on_cloud}-login", **secret})}
    made = [REGISTRIES.key]
    if config.count > 1 or node["cloud"] == "COMMUNITY":
        # Neither create takes a login, but both take a template that holds one.
        template = {"name": f"{cluster_name_on_cloud}-template", "image": node["image"], **pull}
        quiet = {"startSsh": False, "startJupyter": False}  # both default to true
        pull = {"templateId": ensure(TEMPLATES, {**template, **quiet})}
        made.append(TEMPLATES.key)
    provider = {**config.provider_config, "private_image": True, "made": made}
    return replace(config, provider_config=provider, node_config={**node, **pull})


def run_instances(
    region: str, cluster_name: str, cluster_name_on_cloud: str, config: ProvisionConfig
) -> ProvisionRecord:
    api = Api()
    held = inventory.machines(api, cluster_name_on_cloud, config.provider_config)
    if not held.pods and not held.others:
        if not config.create_missing:
            raise BadHost(
                f"RunPod no longer has the pods of {cluster_name!r}.",
                f"Run `sky-ext down {cluster_name}`, then launch it again.",
            )
        return _create(api, cluster_name_on_cloud, config)
    if config.count > 1:
        return ProvisionRecord(next((pod.id for pod in held.pods if pod.rank == 0), None))
    head, *twins = held.pods
    for twin in twins if config.create_missing else ():
        api.delete(PODS, twin.id)
    if head.state not in _AT_REST:
        return ProvisionRecord(head.id)
    _resume(api, head, cluster_name)
    return ProvisionRecord(head.id, resumed_instance_ids=(head.id,))


def stop_instances(
    cluster_name_on_cloud: str, provider_config: ProviderConfig, worker_only: bool = False
) -> None:
    if provider_config["instant_cluster"]:
        raise Unsupported(CLUSTER_CANNOT_STOP, "Download the results, then use `sky-ext down`.")
    if worker_only:
        return
    api = Api()
    for pod in inventory.machines(api, cluster_name_on_cloud, provider_config).pods:
        if pod.state is not InstanceState.STOPPED:
            _stop(api, pod)


def _ensure(api: Api, name_on_cloud: str, kind: Kind, body: Json) -> str:
    def find() -> list[str]:
        return [item.id for item in inventory.items(api, kind, name_on_cloud)]

    if existing := find():
        return existing[0]
    return creating.once(lambda: api.create(kind, body), find, functools.partial(api.delete, kind))


def _create(api: Api, name_on_cloud: str, config: ProvisionConfig) -> ProvisionRecord:
    body, kind = config.node_config, CLUSTERS if config.count > 1 else PODS

    def create() -> str:
        if body.get("cloud") == "COMMUNITY":
            return community.create_pod(api, body)
        return api.create(kind, body)

    def find() -> list[str]:
        return [item.id for item in inventory.items(api, kind, name_on_cloud)]

    made = creating.once(create, find, functools.partial(api.delete, kind))
    return ProvisionRecord(made if kind == PODS else None, (made,))


def _resume(api: Api, pod: Pod, cluster_name: str) -> None:
    try:
        api.act(pod.id, "start")
    except Refused as error:
        # A repeated start is refused when the first, whose reply was lost, has worked.
        now = api.pod(pod.id)
        if now is None:
            raise BadHost(f"RunPod no longer has pod {pod.id}.") from error
        if now.state in _AT_REST:
            raise OfferUnavailable(
                f"RunPod cannot start pod {pod.id}: {error.detail} A stopped pod gives up its "
                "GPUs but stays tied to its host. Its disk is kept, and still billed.",
                f"Run `sky-ext start {cluster_name}` later; or start the pod with zero GPUs in the "
                f"RunPod console to copy its files; or give them up with `sky-ext down "
                f"{cluster_name}`. A network volume lets data move to any host of its data centre.",
            ) from error


def _stop(api: Api, pod: Pod) -> None:
    try:
        api.act(pod.id, "stop")
    except Refused as error:
        now = api.pod(pod.id)
        if now is not None and now.state is not InstanceState.STOPPED:
            raise BadHost(
                f"RunPod cannot stop pod {pod.id}, which is {now.status}: {error.detail}",
                "It may still be billing. Look at it in the RunPod console, or use `sky-ext down`.",
            ) from error
