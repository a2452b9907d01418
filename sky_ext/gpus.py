"""One vocabulary of GPUs for all clouds. The table is catalogs/gpus.csv."""

from __future__ import annotations

import csv
import functools
import re
from dataclasses import dataclass
from importlib import resources


@dataclass(frozen=True)
class Gpu:
    name: str  # ours, such as H100-SXM or A100-80GB-PCIe
    vendor: str  # nvidia or amd
    memory_gb: float
    groups: tuple[str, ...]  # wider names that select it too, such as H100
    aliases: tuple[str, ...]  # what clouds and nvidia-smi call it


@functools.cache
def known() -> tuple[Gpu, ...]:
    text = (resources.files("sky_ext.catalogs") / "gpus.csv").read_text(encoding="utf-8")
    return tuple(
        Gpu(
            row["name"],
            row["vendor"],
            float(row["memory_gb"]),
            tuple(filter(None, row["groups"].split("|"))),
            tuple(filter(None, row["aliases"].split("|"))),
        )
        for row in csv.DictReader(text.splitlines())
    )


def identify(name: str, memory_gb: float | None = None) -> Gpu | None:
    """The model that a cloud or a driver means. Memory tells apart models that share a name."""
    models = [gpu for gpu in known() if _key(name) in map(_key, (gpu.name, *gpu.aliases))]
    if memory_gb is None:
        return models[0] if models else None
    return min(models, key=lambda gpu: abs(gpu.memory_gb - memory_gb), default=None)


@functools.cache
def _key(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|amd|instinct|generation|[^a-z0-9]", "", name.lower())
