"""A VM's one disk: its type, size and image."""

from __future__ import annotations

import math
from dataclasses import dataclass

from sky_ext.errors import Unsupported
from sky_ext.provision.offers import OfferRequest

GPU_IMAGE = "ubuntu24.04-cuda13.0"
CPU_IMAGE = "ubuntu24.04-driverless"
CUDA_OF_IMAGE = {GPU_IMAGE: (13, 0), "ubuntu24.04-cuda12": (12, 8)}
SMALLEST_GB = 40  # what the GPU image needs
LARGEST_SSD_GB = 8192
BLOCK_GB = 93  # the other two types come in multiples of this

_TYPES = {
    "low": "NETWORK_SSD_NON_REPLICATED",
    "high": "NETWORK_SSD_IO_M3",
    "ultra": "NETWORK_SSD_IO_M3",
    "best": "NETWORK_SSD_IO_M3",
}
# Dollars per GiB for 730 hours, from docs.nebius.com/compute/resources/pricing as of 2026-10-01.
_LIST_PRICES = {
    "NETWORK_SSD": 0.071,
    "NETWORK_SSD_NON_REPLICATED": 0.053,
    "NETWORK_SSD_IO_M3": 0.118,
}


@dataclass(frozen=True)
class BootDisk:
    type: str
    size_gb: int

    @property
    def list_price(self) -> float:
        """Per hour, for offers from the snapshot."""
        return _LIST_PRICES[self.type] * self.size_gb / 730


def choose(request: OfferRequest) -> BootDisk:
    if (request.vm_image or "").startswith("ubuntu22.04"):
        raise Unsupported(
            f"Nebius no longer makes disks from {request.vm_image}.", f"Use {GPU_IMAGE}."
        )
    size = max(request.disk_gb, SMALLEST_GB)
    if disk_type := _TYPES.get(request.disk_tier or ""):
        return BootDisk(disk_type, math.ceil(size / BLOCK_GB) * BLOCK_GB)
    if size > LARGEST_SSD_GB:
        raise Unsupported(
            f"Nebius's standard disk holds at most {LARGEST_SSD_GB} GB, not {size}.",
            "Ask for less, or set disk_tier to low or high.",
        )
    return BootDisk("NETWORK_SSD", size)


def image(request: OfferRequest, gpu_count: int) -> str:
    """A family's name or an image's id."""
    return request.vm_image or (GPU_IMAGE if gpu_count else CPU_IMAGE)
