"""Reads `resources` and the flags over it into the list of acceptable kinds of node.

The forms of its keys come first, and then how alternatives and flags are layered. GPU names stay as
typed, since only the planner knows the models.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from sky_ext import names
from sky_ext.task import policies, values
from sky_ext.task.forms import (
    Either,
    Fields,
    Form,
    Key,
    ListOf,
    MapOf,
    Scalar,
    Schema,
    Section,
    ignored,
    refused,
)
from sky_ext.task.parsing import Invalid, Node, ProblemReport, quoted
from sky_ext.task.spec import Accelerator, Limits, RegistryLogin, Resources

MAX_CHOICES = 100
MAX_PORTS = 2000
MAX_CANDIDATES = 500
PLACE = ("cloud", "region", "zone")
NO_TPUS = "No supported cloud has TPUs. Ask for GPUs, as in `accelerators: H100:8`."
INTERNAL = "SkyPilot writes it for its own use."
_NO_PRIORITY = "Jobs run in the order of their arrival."
_ACCELERATOR_USAGE = (
    "Write H100, H100:8 or 80GB+:2; {H100:1, L4:1} for any; [H100:1, L4:1] for an order."
)
# On these clouds, the second part is a context or a pool, whose name may hold slashes.
_NO_ZONES = ("k8s", "ssh")
_BARE_IS_DOCKER = ("runpod", "vast", "k8s")
_MACHINE_IMAGES = ("ami-", "projects/", "skypilot:", "ocid1.")  # These are of clouds that we lack.
Layer = dict[str, Any]


class GpuChoices(NamedTuple):
    accelerators: tuple[Accelerator, ...]
    ordered: bool


def _accelerator(text: str) -> Accelerator:
    parts = [part.strip() for part in values.word(text).split(":")]
    if parts[0].lower().startswith("tpu"):
        raise Invalid("is a TPU, which is not supported", NO_TPUS)
    vendor = parts.pop(0).lower() if len(parts) > 1 and _is_memory(parts[1]) else None
    if len(parts) > 2 or "," in text or vendor == "":
        raise ValueError
    count = values.positive(parts[1]) if len(parts) == 2 else 1.0
    if count.is_integer():
        count = int(count)
    elif count > 1:
        raise ValueError
    if _is_memory(parts[0]):
        return Accelerator(None, count, values.gigabytes(parts[0]), vendor)
    # A short number is a count with no name; a long one, such as 4090, is a model.
    return Accelerator(values.match(r"(?![0-9]{1,2}$)[a-z0-9][-\w .]*", parts[0])[0], count)


def _is_memory(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9.]+ ?[mgt]i?b? ?\+?", text, re.IGNORECASE))


_ACCELERATOR = Scalar(_accelerator, "a GPU with an optional count", _ACCELERATOR_USAGE)


class Accelerators(Form):
    def convert(
        self, value: Any, node: Node, place: str, report: ProblemReport
    ) -> GpuChoices | None:
        items = value if isinstance(value, list) else [node]
        written = [each for item in items for each in _spelled_out(item)]
        if len(written) > MAX_CHOICES:
            raise Invalid(f"is past the limit of {MAX_CHOICES} choices", "Name fewer.")
        if not written:
            raise Invalid("is empty", "Name a GPU, or leave the key out.")
        found = tuple(filter(None, (_ACCELERATOR.read(each, place, report) for each in written)))
        return GpuChoices(found, isinstance(value, list) and len(found) > 1) if found else None

    def schema(self) -> Schema:
        one = _ACCELERATOR.schema()
        counts = {"type": "object", "additionalProperties": {"type": ["string", "number", "null"]}}
        return {"anyOf": [one, counts, {"type": "array", "items": {"anyOf": [one, counts]}}]}


def _spelled_out(node: Node) -> list[Node]:
    """Return a node for each GPU.

    YAML reads `{H100:8}` as a key with no value, and it counts too.
    """
    if not isinstance(node.value, dict):
        return [] if node.value is None else [node]
    return [
        count
        if isinstance(count.value, list | dict)
        else Node(name if count.value is None else f"{name}:{count.value}", count.line)
        for name, count in node.value.items()
    ]


def _port_ranges(text: str) -> list[range]:
    if re.fullmatch(r"[0-9]{1,2},[0-9]{3}", text) and not text.endswith(",443"):
        raise Invalid("could be one port or two", "Drop the comma, or put a space after it.")
    spans = []
    for part in text.split(","):
        first, last = values.match(r"([1-9][0-9]*)(?: ?- ?([0-9]+))?", part.strip()).groups()
        if not int(first) <= int(last or first) <= 65535:
            raise ValueError
        spans.append(range(int(first), int(last or first) + 1))
    return spans


_PORT_RANGES = Scalar(
    _port_ranges, "a port or a range of ports", "Write 8080 or 8000-8010, from 1 to 65535."
)


class Ports(Form):
    def convert(self, value: Any, node: Node, place: str, report: ProblemReport) -> tuple[int, ...]:
        items = value if isinstance(value, list) else [node]
        # They are counted as written and as read, so that no long list or wide range is expanded.
        _check_port_count(
            sum(item.value.count(",") + 1 for item in items if isinstance(item.value, str))
        )
        spans = [span for item in items for span in _PORT_RANGES.read(item, place, report) or ()]
        _check_port_count(sum(map(len, spans)))
        return tuple(sorted({port for span in spans for port in span}))

    def schema(self) -> Schema:
        return Either(_PORT_RANGES, ListOf(_PORT_RANGES, "", MAX_PORTS)).schema()


def _check_port_count(count: int) -> None:
    if count > MAX_PORTS:
        fix = "Publish fewer, or forward them over SSH."
        raise Invalid(f"is past the limit of {MAX_PORTS:,} ports", fix)


def _cloud(text: str) -> str:
    if "/" in text:
        raise Invalid("names more than a cloud", "Use `infra` for cloud/region/zone.")
    return names.cloud(values.match(r"\*|[a-z][-\w]*", text)[0])


def split_infra(text: str) -> dict[str, str]:
    """Return the cloud, region and zone of a place, with `*` for those that it leaves open."""
    first, _, rest = text.strip("/").partition("/")
    cloud = _cloud(first.strip())
    others = [] if not rest else [rest] if cloud in _NO_ZONES else rest.split("/")
    parts = [cloud, *(values.word(part.strip()) for part in others)]
    return dict(zip(PLACE, parts + ["*"] * (len(PLACE) - len(parts)), strict=True))


def _image(text: str) -> str:
    prefix, name = values.match(r"(docker: ?)?(\S+)", text).groups()
    if name.lower() == "docker:" or name.startswith("-"):
        raise ValueError
    return ("docker:" if prefix else "") + values.word(name)


_IMAGE = Scalar(_image, "an image", "Write docker:IMAGE, with no spaces, or a cloud's image id.")
_GPUS = Key(Accelerators(), "GPUs per node: H100, H100:8, 80GB+:2, a set or an ordered list.")
_RECOVERY = Key(policies.RECOVERY, "For `jobs launch`: a strategy, or a mapping.")

RESOURCE_KEYS = {
    "infra": Key(
        Scalar(split_infra, "a place", "Write cloud, cloud/region or cloud/region/zone."),
        "cloud, cloud/region or cloud/region/zone; * stands for any.",
    ),
    "cloud": Key(Scalar(_cloud, "a cloud", "Name one cloud; for several, use any_of."), "A cloud."),
    "region": Key(values.WORD, "A region of the cloud."),
    "zone": Key(values.WORD, "A zone or data centre."),
    "accelerators": _GPUS,
    "gpus": _GPUS,
    "cpus": Key(values.CPUS, "vCPUs per node: 8, or 8+ for a minimum."),
    "memory": Key(values.MEMORY, "Memory per node, in GB: 32, or 32+ for a minimum."),
    "instance_type": Key(values.WORD, "The cloud's own name for the machine."),
    "use_spot": Key(values.BOOLEAN, "Rent machines that the cloud may take back."),
    "disk_size": Key(values.DISK, "What a job can write in its workdir: 200, 200GB or 1TB."),
    "ephemeral_storage": Key(values.DISK, "As disk_size; the larger of the two counts."),
    "disk_tier": Key(values.choice("low", "medium", "high", "ultra", "best"), "The disk's speed."),
    "image_id": Key(
        Either(_IMAGE, MapOf(_IMAGE, "")), "docker:IMAGE, a cloud's image id, or one per region."
    ),
    "min_cuda": Key(values.CUDA, "The oldest CUDA version that the driver may have: 12.4."),
    "max_hourly_cost": Key(values.DOLLARS, "Dollars an hour for the whole cluster, with disks."),
    "ports": Key(Ports(), "TCP ports to publish: 8080 or 8000-8010."),
    "labels": Key(MapOf(values.TEXT, "Write `name: value` lines."), "Tags for the machines."),
    **policies.LIMIT_KEYS,
    "network_tier": ignored("Nodes get the network that comes with their machine."),
    "local_disk": ignored("Use disk_size for the space that a job needs."),
    "job_recovery": _RECOVERY,
    "spot_recovery": _RECOVERY,
    "priority": ignored(_NO_PRIORITY),
    "priority_class": ignored(_NO_PRIORITY),
    "accelerator_args": refused(NO_TPUS),
    "volumes": refused("Run `sky-ext volumes create`, and use `volumes` at the top level."),
    "_docker_login_config": refused("Set SKYPILOT_DOCKER_USERNAME, _PASSWORD and _SERVER."),
    "_cluster_config_overrides": refused("Use `config` at the top level."),
    "_is_image_managed": ignored(INTERNAL),
    "_requires_fuse": ignored(INTERNAL),
    "_no_missing_accel_warnings": ignored(INTERNAL),
}

_MISPLACED = {
    **dict.fromkeys(
        ("name", "num_nodes", "workdir", "setup", "run", "envs", "secrets", "file_mounts"),
        "It belongs at the top level: remove its indentation.",
    ),
    **dict.fromkeys(("race", "race_after"), "It belongs at the top level: remove its indentation."),
    **dict.fromkeys(("down", "idle_minutes", "wait_for"), "It belongs under `autostop`."),
    **dict.fromkeys(("any_of", "ordered"), "any_of and ordered cannot be nested: make one list."),
    "disk": "Did you mean 'disk_size'?",
}
_ALTERNATIVES = ListOf(Section(RESOURCE_KEYS, _MISPLACED), "Start each alternative with '- '.")

RESOURCES = Section(
    {
        **RESOURCE_KEYS,
        "any_of": Key(_ALTERNATIVES, "Alternatives; the cheapest is taken."),
        "ordered": Key(_ALTERNATIVES, "Alternatives, tried in this order."),
    },
    _MISPLACED,
)


def build_candidates(
    outer: Fields, flags: Fields, report: ProblemReport
) -> tuple[tuple[Resources, ...], bool, Limits]:
    """Return the candidates, whether their order counts, and the limits."""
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
    found = _candidates(layers)
    ordered = len(found) > 1 and ("ordered" in outer or (listed and len(layers) == 1))
    return found, ordered, _limits(layers, outer, report)


def overridden(
    candidates: Sequence[Resources], flags: Fields, report: ProblemReport
) -> tuple[Resources, ...]:
    """Return the candidates of a task that has been read already, with the flags over them."""
    over = _layer(flags, report)
    return _candidates([_override(_as_layer(each), over, report) for each in candidates])


def _as_layer(candidate: Resources) -> Layer:
    gpus = candidate.accelerator and GpuChoices((candidate.accelerator,), False)
    sizes = {"memory": candidate.memory_gb, "disk_size": candidate.disk_gb}
    return {**vars(candidate), **sizes, "accelerators": gpus}


def _candidates(layers: Sequence[Layer]) -> tuple[Resources, ...]:
    found: list[Resources] = []
    for layer in layers:
        shared, choice = _candidate(layer), layer.get("accelerators")
        for accelerator in choice.accelerators if choice else (None,):
            if (candidate := replace(shared, accelerator=accelerator)) not in found:
                found.append(candidate)
    return tuple(found)


def from_registry(candidate: Resources, login: RegistryLogin) -> Resources:
    """Take an image that names no registry from the one that is logged in to, as SkyPilot does."""
    image = _docker_image(candidate.image_id, candidate.cloud)
    server = login.server.split("://")[-1].rstrip("/")
    if image is None or re.search(r"(^|\.)docker\.io(/|$)", server):
        return candidate
    name = image.removeprefix("docker:")
    if re.match(r"(localhost|[^/]*[.:][^/]*)/", name):
        return candidate
    return replace(candidate, image_id=f"docker:{server}/{name}")


def _alternatives(outer: Fields, base: Layer, report: ProblemReport) -> list[Fields]:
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


def _exclusive(fields: Fields, first: str, second: str, report: ProblemReport) -> None:
    if first in fields.nodes and second in fields.nodes:
        line = max(fields.line_of(first), fields.line_of(second))
        report.problem(line, f"{first} and {second} cannot be given together.", "Remove one.")


def _layer(fields: Fields, report: ProblemReport) -> Layer:
    """Return one level of keys, with one spelling for each thing."""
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


def _override(layer: Layer, flags: Layer, report: ProblemReport) -> Layer:
    """Put the flags over a layer, and drop what belongs to a place that they leave."""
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
    """Return what changes when a flag takes a candidate to another cloud."""
    cloud, image = layer.get("cloud"), layer.get("image_id")
    if cloud is not None:
        image = _docker_image(image, cloud)
        return {"region": None, "zone": None, "instance_type": None, "image_id": image}
    # With no cloud in the file, its machine and image may well be meant for the flag's.
    foreign = isinstance(image, str) and image.startswith(_MACHINE_IMAGES)
    return {"image_id": None if foreign else image}


def _docker_image(image: str | Mapping[str, str] | None, cloud: str | None) -> str | None:
    """Return the image as `docker:NAME`, or None if it is not a Docker image."""
    if isinstance(image, Mapping):
        image = next(iter(image.values())) if len(set(image.values())) == 1 else None
    if image is None or image.startswith("docker:"):
        return image
    docker = cloud in _BARE_IS_DOCKER and not image.startswith(_MACHINE_IMAGES)
    return f"docker:{image}" if docker else None


def _candidate(layer: Layer) -> Resources:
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


def _limits(layers: list[Layer], outer: Fields, report: ProblemReport) -> Limits:
    distinct = {policies.build_limits(layer) for layer in layers}
    if len(distinct) > 1:
        report.problem(
            outer.line_of("ordered" if "ordered" in outer else "any_of"),
            "The alternatives differ in autostop, max_cost, max_duration or gpu_idle.",
            "Give these once, directly under `resources`.",
        )
    return distinct.pop()
