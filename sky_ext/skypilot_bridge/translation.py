"""Translates what SkyPilot's stock templates ask for into our terms."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from sky.provision import common, docker_utils
from sky.provision.runpod.utils import GPU_NAME_MAP

from sky_ext import gpus
from sky_ext.errors import Unsupported
from sky_ext.provision.instances import ProviderConfig
from sky_ext.provision.offers import OfferRequest, Volume
from sky_ext.task.spec import Amount, RegistryLogin

# What SkyPilot's own start command does, and its set-up relies on.
_RUNPOD_PRELUDE = """
command -v sudo >/dev/null || grep -qs '^alias sudo=' ~/.bashrc || echo 'alias sudo=""' >>~/.bashrc
{ command -v rsync && command -v curl && command -v patch; } >/dev/null ||
  { apt-get update -qq; DEBIAN_FRONTEND=noninteractive apt-get install -qqy rsync curl patch; }
"""
# Vast's SDK appends the continent for SkyPilot's catalog: "Nevada, US, NA".
_CONTINENT = re.compile(r"(?<=\b[A-Z]{2}), (AF|AS|EU|LC|NA|OC)$")


@dataclass(frozen=True)
class RentalRequest:
    """What SkyPilot asks us to rent, and how that differs from a launch of our own."""

    request: OfferRequest
    login: RegistryLogin | None
    settings: dict[str, Any] = field(default_factory=dict)  # replace the cloud's own
    details: dict[str, Any] = field(default_factory=dict)  # replace the offer's own
    prelude: str = ""


class Translator(NamedTuple):
    """The two translations for one cloud."""

    rental_request: Callable[[str, common.ProvisionConfig], RentalRequest]
    # SkyPilot keeps its own provider config, so ours is derived from that at each call.
    provider_config: Callable[[dict[str, Any]], ProviderConfig]


def _runpod_request(region: str, config: common.ProvisionConfig) -> RentalRequest:
    node = config.node_config
    kind = node["InstanceType"]
    if match := re.fullmatch(r"(\d+x)_(.+)_(SECURE|COMMUNITY)", kind):
        # By RunPod's own id, since SkyPilot's H100 is the PCIe card and ours is any.
        gpu = gpus.identify(GPU_NAME_MAP.get(match[2], match[2]))
        if not gpu:
            raise Unsupported(f"sky-ext does not know the GPU of {kind}.")
        kind = f"{match[1]}_{gpu.name}_{match[3]}"
    zone = config.provider_config.get("availability_zone") or ""
    # Several zones are all those of the region. Community Cloud is placed by country alone.
    community = kind.endswith("_COMMUNITY")
    zone = None if "," in zone or community else zone or None
    volumes = {
        mount["MountPath"]: Volume(
            mount["VolumeIdOnCloud"], mount["VolumeNameOnCloud"], zone, node["DiskSize"], 0.0
        )
        for mount in node.get("VolumeMounts", ())
        if zone
    }
    if node.get("VolumeMounts") and not zone:
        raise Unsupported("A pod with a network volume needs its data centre as the zone.")
    wanted = _common_request(config, config.provider_config.get("docker_login_config"))
    return replace(
        wanted,
        request=replace(
            wanted.request, instance_type=kind, region=region, zone=zone, volumes=volumes
        ),
        # SkyPilot works in the home and never stops a pod, so all its disk is the container's.
        # Our Community Cloud create always has a mount, so that gets the smallest.
        details={"container_gb": node["DiskSize"], "persistent_gb": 10 if community else 0},
        prelude=_RUNPOD_PRELUDE,
    )


def _vast_request(region: str, config: common.ProvisionConfig) -> RentalRequest:
    if config.provider_config.get("create_instance_kwargs"):
        raise Unsupported(
            "The sky-ext bridge cannot apply vast.create_instance_kwargs.",
            "Remove that setting, or give the bridge `clouds: [runpod]` in plugins.yaml.",
        )
    kind, _, memory_mib = config.node_config["InstanceType"].rsplit("-", 2)
    wanted = _common_request(config, config.docker_config.get("docker_login_config"))
    request = replace(
        wanted.request,
        instance_type=kind,
        region=_CONTINENT.sub("", region).rpartition(",")[2].strip(),
        memory_gb=Amount(float(memory_mib) / 1024, at_least=True),
    )
    secure = {"datacenter_only": True} if config.provider_config.get("secure_only") else {}
    return replace(wanted, request=request, settings=secure)


def _common_request(config: common.ProvisionConfig, given: Any) -> RentalRequest:
    """Read what both clouds' templates have in common. `given` is the registry login."""
    if config.count != 1:
        raise Unsupported("The sky-ext bridge starts one node, as SkyPilot does on this cloud.")
    node, login = config.node_config, None
    image = node["ImageId"]
    if given:
        docker = docker_utils.DockerLoginConfig(**given) if isinstance(given, dict) else given
        image = docker.format_image(image)
        login = RegistryLogin(docker.server, docker.username, docker.password)
    request = OfferRequest(
        gpu_count=None,
        disk_gb=node["DiskSize"],
        spot=bool(node["Preemptible"]),
        docker_image=image,
        ports=tuple(config.ports_to_open_on_launch or ()),
    )
    return RentalRequest(request, login)


def _runpod_provider(theirs: dict[str, Any]) -> ProviderConfig:
    private = bool(theirs.get("docker_login_config"))
    return {"instant_cluster": False, "num_nodes": 1, "private_image": private}


TRANSLATORS = {
    "runpod": Translator(_runpod_request, _runpod_provider),
    "vast": Translator(_vast_request, lambda theirs: {"count": 1}),
}
