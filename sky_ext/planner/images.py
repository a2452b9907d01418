"""What a task's `image_id` means on a cloud, and the CUDA driver that an image calls for."""

from __future__ import annotations

import re

from sky_ext import gpus
from sky_ext.offers import TORCH_CUDA, Offer, OfferRequest

_CUDA_VERSION = re.compile(
    r"""(?<![a-z]) (?: cuda[-_:]? | cu[-_]? ) v? (?P<major> 1\d | [89](?=\.) )
    (?: \.(\d+)               # cu12.8, nvidia/cuda:12.4.1
      | [-_](\d) (?![\w.])    # cuda-12-8, but not the Python in cuda12-3.11
      | _(\d) (?=_)           # cuda_12_8_1
      | (\d) \d? (?!\d)       # cu121, cuda1281
      | (?!\d)                # cuda12
    )""",
    re.VERBOSE,
)


def split(image: str | None, vm_cloud_named: bool) -> tuple[str | None, str | None]:
    """The Docker image and the VM image. A VM image belongs to one cloud, so it must be named."""
    if image is not None and vm_cloud_named and not image.startswith("docker:"):
        return None, image
    return image and image.removeprefix("docker:"), None


def implied_cuda(docker_image: str | None) -> tuple[int, int] | None:
    name = (docker_image or "").lower().partition("@")[0].rpartition("/")[2]
    found = _CUDA_VERSION.findall(name)
    return max(((int(major), int("".join(minor) or 0)) for major, *minor in found), default=None)


def too_old_for_torch(cuda: tuple[int, int] | None, offer: Offer, request: OfferRequest) -> bool:
    """A task with an image or a `min_cuda` of its own has said what it needs."""
    if not cuda or cuda >= TORCH_CUDA or not offer.gpu:
        return False
    if request.docker_image or request.vm_image or request.min_cuda:
        return False
    model = gpus.identify(offer.gpu)
    return model is not None and model.vendor == "nvidia"


def torch_warning(cuda: tuple[int, int]) -> str:
    return (
        f"The driver runs {cuda_text(cuda)} at most, and a plain `pip install torch` needs "
        f"{cuda_text(TORCH_CUDA)} to find the GPU. Install a build for CUDA {cuda[0]}, or set "
        f"`min_cuda: {TORCH_CUDA[0]}` to rent only newer drivers."
    )


def cuda_text(version: tuple[int, int]) -> str:
    return f"CUDA {version[0]}.{version[1]}"
