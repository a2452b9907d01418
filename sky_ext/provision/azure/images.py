"""The image and the GPU driver for a VM size. All images are of generation 2."""

from __future__ import annotations

from dataclasses import dataclass

from sky_ext.errors import Unsupported
from sky_ext.provision.azure.api import Json


@dataclass(frozen=True)
class Image:
    name: str
    disk_gb: int = 0  # the smallest disk that it fits on, where we know it
    cuda: tuple[int, int] | None = None
    grid: bool = False  # Azure's extension must install the GRID driver

    @property
    def reference(self) -> Json:
        """The `imageReference` of a VM. A gallery image is passed on without a look-up."""
        kinds = {
            "/subscriptions/": "id",
            "/communitygalleries/": "communityGalleryImageId",
            "/sharedgalleries/": "sharedGalleryImageId",
        }
        for prefix, key in kinds.items():
            if self.name.lower().startswith(prefix):
                return {key: self.name}
        parts = self.name.split(":")
        if len(parts) != 4 or not all(parts):
            raise Unsupported(
                f"{self.name!r} is not an Azure image.",
                "Give PUBLISHER:OFFER:SKU:VERSION or an image's resource id. For a container, "
                "write docker:IMAGE.",
            )
        return dict(zip(("publisher", "offer", "sku", "version"), parts, strict=True))


_CUDA = Image("microsoft-dsvm:ubuntu-hpc:2204:latest", 64, (13, 0))
_BY_GPU = {
    None: Image("Canonical:ubuntu-24_04-lts:server:latest", 30),
    # The HPC image's driver finds no GPU on these sizes.
    "A10": Image("Canonical:0001-com-ubuntu-server-jammy:22_04-lts-gen2:latest", 30, grid=True),
    "V100-32GB": Image("microsoft-dsvm:ubuntu-hpc:2204-v100:latest", 64),
    "MI300X": Image("microsoft-dsvm:ubuntu-hpc:2204-rocm:latest", 64),
}


def choose(gpu: str | None, named: str | None) -> Image:
    """An image that the task names must bring its own driver."""
    return Image(named) if named else _BY_GPU.get(gpu, _CUDA)
