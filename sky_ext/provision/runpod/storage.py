"""Where a pod's workdir lives, and what its disks cost.

Prices are dollars per GB and month, from RunPod's pricing documentation of 2026-08-20.
"""

from __future__ import annotations

import posixpath
from pathlib import PurePosixPath
from typing import NamedTuple

from sky_ext.errors import Unsupported
from sky_ext.provision.offers import Feature, OfferRequest

PERSISTENT_PATH = "/workspace"
_SMALLEST_PERSISTENT_GB = 10
_HOURS_A_MONTH = 730
_MAX_VOLUMES = 4
# The boot script replaces the first three with links, and keeps a pod's own keys in the last.
_RESERVED = [PurePosixPath("/root", name) for name in (".cache", "sky_workdir", ".sky_ext", ".ssh")]


class Layout(NamedTuple):
    container_gb: int  # wiped by every stop and restart
    persistent_gb: int  # on the host, kept until the pod is deleted
    workdir_gb: int
    lasting_path: str | None


def layout(request: OfferRequest, gpu_pod: bool, container_gb: int) -> Layout:
    """A pod has network volumes or, if it has GPUs, a persistent mount. Never both."""
    if request.volumes:
        path = min(request.volumes)
        return Layout(container_gb, 0, request.volumes[path].size_gb, path)
    if gpu_pod:
        size = max(request.disk_gb, _SMALLEST_PERSISTENT_GB)
        return Layout(container_gb, size, size, PERSISTENT_PATH)
    return Layout(request.disk_gb, 0, request.disk_gb, None)


def check_mounts(request: OfferRequest) -> None:
    paths = request.volumes
    if request.num_nodes > 1 and len(paths) > 1:
        raise Unsupported("A RunPod Instant Cluster mounts only one network volume.")
    if request.num_nodes > 1 and paths and Feature.PRIVATE_IMAGE in request.needs:
        raise Unsupported(
            "A RunPod Instant Cluster cannot have both a private image and a network volume.",
            "Use a public image, or keep the data in a bucket.",
        )
    if len(paths) > _MAX_VOLUMES:
        raise Unsupported(f"A RunPod pod mounts at most {_MAX_VOLUMES} network volumes.")
    for path in paths:
        mount = PurePosixPath(posixpath.normpath("/" + path.lstrip("/")))
        for folder in _RESERVED:
            if mount.is_relative_to(folder) or folder.is_relative_to(mount):
                raise Unsupported(
                    f"A volume at {path} would overlap {folder}, which each pod sets up at boot.",
                    "Mount it at a path such as /data. For a model cache, set HF_HOME to that.",
                )


def running_price(disk_gb: int) -> float:
    return disk_gb * 0.10 / _HOURS_A_MONTH


def stopped_price(persistent_gb: int) -> float:
    return persistent_gb * 0.20 / _HOURS_A_MONTH


def volume_price(size_gb: int) -> float:
    return (min(size_gb, 1000) * 0.07 + max(size_gb - 1000, 0) * 0.05) / _HOURS_A_MONTH
