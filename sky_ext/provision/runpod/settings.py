"""The `runpod` section of config.yaml."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    community_cloud: bool = False  # also offer pods on hosts that third parties run
    container_disk_gb: int = 50  # for packages and /tmp, when the workdir is on a mount
    cluster_gpu_price: float | None = None  # per GPU-hour; RunPod's API quotes none for clusters

    def __post_init__(self) -> None:
        if self.container_disk_gb < 1:
            raise ValueError("container_disk_gb must be at least 1")
        if self.cluster_gpu_price is not None and not 0 < self.cluster_gpu_price < float("inf"):
            raise ValueError("cluster_gpu_price must be a price above 0")
