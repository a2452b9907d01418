"""`resources` and the flags over it become the list of acceptable nodes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sky_ext.task import limits
from sky_ext.task.forms import Fields
from sky_ext.task.parts import Limits, RegistryLogin, Resources
from sky_ext.task.problems import Report, quoted
from sky_ext.task.resources import PLACE

MAX_CANDIDATES = 500
_BARE_IS_DOCKER = ("runpod", "vast", "k8s", "kubernetes")
_MACHINE_IMAGES = ("ami-", "projects/", "skypilot:", "ocid1.")  # of clouds that we lack

Layer = dict[str, Any]


def build(
    outer: Fields, flags: Fields, report: Report
) -> tuple[tuple[Resources, ...], bool, Limits]:
    """The candidates, whether their order counts, and the limits."""
    base, over = _layer(outer, report), _layer(flags, report)
    layers = [
        _override(_merge(base, _layer(inner, report)), over, report)
        for inner in _alternatives(outer, base, report)
    ]
    choices = [layer.get("accelerators") for layer in layers]
    if sum(len(choice.accelerators) if choice else 1 for choice in choices) > MAX_CANDIDATES:
        cause = f"resources is past the limit of {MAX_CANDIDATES} candidates."
        report.fatal(outer.line, cause, "Give fewer alternatives or GPUs.")
    listed = any(choice and choice.ordered for choice in choices)
    if listed and "any_of" in outer and len(layers) > 1:
        report.notice(outer.line_of("any_of"), "Under any_of, the order of GPUs is ignored.")
    found: list[Resources] = []
    for layer, choice in zip(layers, choices, strict=True):
        shared = _resources(layer)
        for accelerator in choice.accelerators if choice else (None,):
            if (candidate := replace(shared, accelerator=accelerator)) not in found:
                found.append(candidate)
    ordered = len(found) > 1 and ("ordered" in outer or (listed and len(layers) == 1))
    return tuple(found), ordered, _limits(layers, outer, report)


def from_registry(candidate: Resources, login: RegistryLogin) -> Resources:
    """As in SkyPilot, an image that names no registry comes from the one logged in to."""
    image = _portable(candidate.image_id, candidate.cloud)
    server = login.server.split("://")[-1].rstrip("/")
    if image is None or re.search(r"(^|\.)docker\.io(/|$)", server):
        return candidate
    name = image.removeprefix("docker:")
    if re.match(r"(localhost|[^/]*[.:][^/]*)/", name):
        return candidate
    return replace(candidate, image_id=f"docker:{server}/{name}")


def _alternatives(outer: Fields, base: Layer, report: Report) -> list[Fields]:
    _exclusive(outer, "any_of", "ordered", report)
    key = "ordered" if "ordered" in outer else "any_of"
    if key not in outer:
        return [Fields()]
    if not outer.nodes[key].value:
        report.problem(outer.line_of(key), f"resources.{key} is empty.", "Fill or remove it.")
    gpus = base.get("accelerators")
    if gpus and len(gpus.accelerators) > 1 and (key == "ordered" or gpus.ordered):
        report.problem(
            outer.line_of(key),
            f"{key} beside {'a list of' if gpus.ordered else 'several'} GPUs has no one order.",
            f"Give each entry of {key} its own `accelerators`.",
        )
    return outer[key] or [Fields()]


def _exclusive(fields: Fields, first: str, second: str, report: Report) -> None:
    if first in fields.nodes and second in fields.nodes:
        line = max(fields.line_of(first), fields.line_of(second))
        report.problem(line, f"{first} and {second} cannot be given together.", "Remove one.")


def _layer(fields: Fields, report: Report) -> Layer:
    """One level of keys, with one spelling for each thing."""
    _exclusive(fields, "accelerators", "gpus", report)
    for key in PLACE:
        _exclusive(fields, "infra", key, report)
    layer = {**fields, **(fields.get("infra") or {})}
    if "gpus" in layer:
        layer["accelerators"] = layer["gpus"]
    for key in ("image_id", "labels"):
        if isinstance(layer.get(key), dict):
            layer[key] = {name: text for name, text in layer[key].items() if text is not None}
    return {key: None if key in PLACE and item == "*" else item for key, item in layer.items()}


def _merge(base: Layer, inner: Layer) -> Layer:
    return {**base, **inner, "labels": {**base.get("labels", {}), **inner.get("labels", {})}}


def _override(layer: Layer, flags: Layer, report: Report) -> Layer:
    kept = dict(layer)
    if "region" in flags:
        kept["zone"] = None
    if "cloud" in flags and flags["cloud"] != layer.get("cloud"):
        kept.update(_moved(layer))
        for key in ("instance_type", "image_id"):
            if layer.get(key) and not kept[key] and key not in flags:
                value = quoted(layer[key]) if isinstance(layer[key], str) else "by region"
                fix = "--gpus and --cpus" if key == "instance_type" else "--image-id"
                text = f"{key} {value} is dropped, since it belongs to another cloud. See {fix}."
                report.notice(0, text)
    return _merge(kept, flags)


def _moved(layer: Layer) -> Layer:
    """What changes when a flag takes a candidate to another cloud."""
    cloud, image = layer.get("cloud"), layer.get("image_id")
    if cloud is not None:
        image = _portable(image, cloud)
        return {"region": None, "zone": None, "instance_type": None, "image_id": image}
    # With no cloud in the file, its machine and image may well be meant for the flag's.
    foreign = isinstance(image, str) and image.startswith(_MACHINE_IMAGES)
    return {"image_id": None if foreign else image}


def _portable(image: str | Mapping[str, str] | None, cloud: str | None) -> str | None:
    """The Docker image that this is, if it is one."""
    if isinstance(image, Mapping):
        image = next(iter(image.values())) if len(set(image.values())) == 1 else None
    if image is None or image.startswith("docker:"):
        return image
    docker = cloud in _BARE_IS_DOCKER and not image.startswith(_MACHINE_IMAGES)
    return f"docker:{image}" if docker else None


def _resources(layer: Layer) -> Resources:
    disks = filter(None, (layer.get("disk_size"), layer.get("ephemeral_storage")))
    same = (*PLACE, "instance_type", "cpus", "use_spot", "disk_tier", "min_cuda", "max_hourly_cost")
    return Resources(
        **{key: layer.get(key) for key in same},
        memory_gb=layer.get("memory"),
        disk_gb=max(disks, default=None),
        image_id=layer.get("image_id") or None,
        ports=layer.get("ports") or (),
        labels=layer["labels"],
    )


def _limits(layers: list[Layer], outer: Fields, report: Report) -> Limits:
    distinct = {limits.build(layer) for layer in layers}
    if len(distinct) > 1:
        report.problem(
            outer.line_of("ordered" if "ordered" in outer else "any_of"),
            "The alternatives differ in autostop, max_cost, max_duration or gpu_idle.",
            "Give these once, directly under `resources`.",
        )
    return distinct.pop()
