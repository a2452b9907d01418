"""What a task's `image_id` means on a cloud, and the CUDA version that an image's tag implies."""

from __future__ import annotations

import re

_DOTTED = re.compile(r"(?<![a-z])cuda[-_:]?v?(\d\d?)\.(\d+)")  # cuda12.8.1, nvidia/cuda:12.4.1
_PACKED = re.compile(r"(?<![a-z])cu(?:da)?-?(1\d)(\d)?\d?(?!\d)")  # cu121, cuda1281, cuda12


def split(image: str | None, vm_cloud_named: bool) -> tuple[str | None, str | None]:
    """The Docker image and the VM image. A VM image belongs to one cloud, so it must be named."""
    if image is not None and vm_cloud_named and not image.startswith("docker:"):
        return None, image
    return image and image.removeprefix("docker:"), None


def implied_cuda(docker_image: str | None) -> tuple[int, int] | None:
    name = (docker_image or "").lower().partition("@")[0].rpartition("/")[2]
    match = _DOTTED.search(name) or _PACKED.search(name)
    return (int(match[1]), int(match[2] or 0)) if match else None


def cuda_text(version: tuple[int, int]) -> str:
    return f"CUDA {version[0]}.{version[1]}"
