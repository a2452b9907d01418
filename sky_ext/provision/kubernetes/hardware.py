"""What a cluster's nodes have, from their labels and their allocatable resources."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from sky_ext import errors, gpus
from sky_ext.gpus import Gpu
from sky_ext.provision.kubernetes.api import Object
from sky_ext.task.spec import Accelerator

RESOURCES = {"nvidia": "nvidia.com/gpu", "amd": "amd.com/gpu"}
# The first is the driver's own name, and so the most exact.
_MODEL_LABELS = (
    "nvidia.com/gpu.product",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    "gpu.nvidia.com/class",
    "nebius.com/gpu-name",
    "skypilot.co/accelerator",
)
_MEMORY_LABELS = (
    "nvidia.com/gpu.memory",
    "karpenter.k8s.aws/instance-gpu-memory",
)  # These are MiB.
_SHARE_LABELS = (
    "cloud.google.com/gke-gpu-sharing-strategy",
    "cloud.google.com/gke-gpu-partition-size",
)
_AMD_LABEL = re.compile(r"(?:beta\.)?amd\.com/gpu\.device-id\.(\w+)")
_AMD_DEVICES = {"74a1": "MI300X", "74b5": "MI300X", "6860": "MI25"}
_GOOGLES_NAMES = {
    "nvidia-tesla-a100": "A100-40GB-SXM",
    "nvidia-a100-80gb": "A100-80GB-SXM",
    "nvidia-h100-80gb": "H100-SXM",
    "nvidia-h100-mega-80gb": "H100-SXM",
    "nvidia-h200-141gb": "H200-SXM",
    "nvidia-tesla-v100": "V100-16GB",
}
_UNITS = {"m": 1e-3, "": 1, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}
_UNITS |= {f"{letter}i": 1024.0**power for power, letter in enumerate("KMGTP", 1)}


@dataclass(frozen=True)
class GpuKind:
    """GPUs that one selector of nodes leads to."""

    name: str  # This is the cluster's own word for them.
    models: tuple[Gpu, ...]  # They are one of these. A share of a GPU, or an unknown one, has none.
    resource: str
    selector: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Machine:
    """One of the cluster's own nodes."""

    kind: GpuKind | None
    gpus: int
    cpus: float
    memory_gb: float


def machine(node: Object) -> Machine:
    has = {key: quantity(value) for key, value in node["status"].get("allocatable", {}).items()}
    resource = next((each for each in RESOURCES.values() if has.get(each)), None)
    kind = _kind(node["metadata"].get("labels", {}), resource) if resource else None
    count = int(has[resource]) if resource else 0
    return Machine(kind, count, has.get("cpu", 0), has.get("memory", 0) / 2**30)


def stated(name: str, selector: Mapping[str, str]) -> GpuKind:
    """Return the kind that the settings state."""
    models = _models(name)
    return GpuKind(name, models, RESOURCES[models[0].vendor], tuple(selector.items()))


def quantity(text: str) -> float:
    found = re.fullmatch(r"([0-9.]+(?:[eE][0-9]+)?)([a-zA-Z]*)", text)
    return float(found[1]) * _UNITS.get(found[2], 0) if found else 0.0


def _kind(labels: Mapping[str, str], resource: str) -> GpuKind:
    for key, value in labels.items():
        if (found := _AMD_LABEL.fullmatch(key)) and resource == RESOURCES["amd"]:
            name = _AMD_DEVICES.get(found[1], f"AMD-{found[1]}")
            return GpuKind(name, _models(name), resource, ((key, value),))
    present = [(key, labels[key]) for key in _MODEL_LABELS if labels.get(key)]
    if not present:
        return GpuKind("unlabelled", (), resource, ())
    key, name = present[0]
    replicas = labels.get("nvidia.com/gpu.replicas", "1")
    if (
        replicas not in ("0", "1")
        or labels.keys() & _SHARE_LABELS
        or re.search("-(SHARED|MIG-)", name)
    ):
        return GpuKind(f"{name} (shared)", (), resource, ((key, name),))
    key, name = next((each for each in present if _models(each[1])), present[0])
    models, selector = _models(name), [(key, name)]
    sized = next((each for each in _MEMORY_LABELS if labels.get(each, "").isdigit()), None)
    if sized and len({each.memory_gb for each in models}) > 1:
        nearest = min(models, key=lambda each: abs(each.memory_gb - int(labels[sized]) / 1024))
        models = tuple(each for each in models if each.memory_gb == nearest.memory_gb)
        selector.append((sized, labels[sized]))
    return GpuKind(name, models, resource, tuple(selector))


def _models(name: str) -> tuple[Gpu, ...]:
    """Return the models that a whole name may stand for. L40 is never L4."""
    name = _GOOGLES_NAMES.get(name, re.sub("(?i)nvlink", "SXM", name))
    for spelling in (name, name.replace("SXM", "SXM5"), name.replace("SXM", "")):
        try:
            return gpus.select(Accelerator(spelling))
        except errors.TaskError:
            continue
    return ()
