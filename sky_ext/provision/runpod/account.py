"""The RunPod account: its settings, whose key it is, and what the key may do."""

from __future__ import annotations

from dataclasses import dataclass

from sky_ext import parallel
from sky_ext.provision import kit
from sky_ext.provision.instances import Account
from sky_ext.provision.runpod import community
from sky_ext.provision.runpod.api import CLUSTERS, GPU_TYPES, PODS, REGISTRIES, Api, find_key


@dataclass(frozen=True)
class Settings:
    """The `runpod` section of config.yaml."""

    community_cloud: bool = False  # also offer pods on hosts that third parties run
    container_disk_gb: int = 50  # for packages and /tmp, when the workdir is on a mount
    cluster_gpu_price: float | None = None  # per GPU-hour; RunPod's API quotes none for clusters

    def __post_init__(self) -> None:
        if self.container_disk_gb < 1:
            raise ValueError("container_disk_gb must be at least 1")
        if self.cluster_gpu_price is not None and not 0 < self.cluster_gpu_price < float("inf"):
            raise ValueError("cluster_gpu_price must be a price above 0")


def get_account(settings: Settings) -> str:
    return find_key().fingerprint


def check_credentials(settings: Settings) -> Account:
    """Prove that the key may list pods, and note what else it may not list."""
    api = Api()
    if settings.community_cloud:  # Without the SDK, every plan would rule RunPod out.
        community.require_sdk()
    api.probe(PODS)
    without = {
        GPU_TYPES: "prices come from the snapshot",
        CLUSTERS: "tasks with several nodes fail",
        REGISTRIES: "private images fail",
    }
    notes = []
    for kind, outcome in zip(without, parallel.attempt_all(api.probe, without), strict=True):
        if isinstance(outcome, kit.Forbidden):
            notes.append(f"The key may not list {kind.noun}s, so {without[kind]}. {outcome.hint}")
        elif outcome is not None:
            raise outcome
    return Account(api.key.fingerprint, api.key.source, notes=tuple(notes))
