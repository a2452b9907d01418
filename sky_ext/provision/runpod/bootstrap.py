"""The registry login and the template through which RunPod pulls a private image."""

from __future__ import annotations

import functools
from dataclasses import replace

from sky_ext.provision import kit
from sky_ext.provision.instances import ProvisionConfig
from sky_ext.provision.runpod import inventory
from sky_ext.provision.runpod.api import REGISTRIES, TEMPLATES, Api, Kind
from sky_ext.provision.runpod.nodes import Json

_CONTAINER = ("image", "entrypoint", "cmd", "disk", "env", "ports")


def bootstrap_instances(
    region: str, cluster_name_on_cloud: str, config: ProvisionConfig
) -> ProvisionConfig:
    login, node = config.registry_login, config.node_config
    if login is None or not config.create_missing or "templateId" in node:
        return config
    ensure = functools.partial(_ensure, Api(), cluster_name_on_cloud)
    secret = {"username": login.username, "password": login.password}
    pull = {"registry": ensure(REGISTRIES, {"name": f"{cluster_name_on_cloud}-login", **secret})}
    made = [REGISTRIES.key]
    if config.count > 1 or node["cloud"] == "COMMUNITY":
        # Neither create takes a login, but both take a template that holds one.
        container = {key: node[key] for key in _CONTAINER}
        quiet = {"startSsh": False, "startJupyter": False}  # both default to true
        template = {"name": f"{cluster_name_on_cloud}-template", **container, **pull, **quiet}
        pull = {"templateId": ensure(TEMPLATES, template)}
        made.append(TEMPLATES.key)
    if config.count > 1:  # unlike a pod's create, a cluster's refuses these beside a template
        node = {key: value for key, value in node.items() if key not in _CONTAINER}
    provider = {**config.provider_config, "private_image": True, "made": made}
    return replace(config, provider_config=provider, node_config={**node, **pull})


def _ensure(api: Api, name_on_cloud: str, kind: Kind, body: Json) -> str:
    def find() -> list[str]:
        return [item.id for item in inventory.items(api, kind, name_on_cloud)]

    if existing := find():
        return existing[0]
    return kit.create_once(lambda: api.create(kind, body), find, lambda id: api.delete(kind, id))
