"""The spellings of `accelerators`. Names stay as typed: the planner knows the models."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from sky_ext.task import values
from sky_ext.task.forms import Form, Scalar, Schema
from sky_ext.task.parts import Accelerator
from sky_ext.task.problems import Invalid, Report
from sky_ext.task.tree import Node

MAX_CHOICES = 100
NO_TPUS = "No supported cloud has TPUs. Ask for GPUs, as in `accelerators: H100:8`."
_USAGE = "Write H100, H100:8 or 80GB+:2; {H100:1, L4:1} for any; [H100:1, L4:1] for an order."


class Choices(NamedTuple):
    accelerators: tuple[Accelerator, ...]
    ordered: bool


def _parse(text: str) -> Accelerator:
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


_ONE = Scalar(_parse, "a GPU with an optional count", _USAGE)


class Accelerators(Form):
    def convert(self, value: Any, node: Node, place: str, report: Report) -> Choices | None:
        items = value if isinstance(value, list) else [node]
        written = [each for item in items for each in _spelled_out(item)]
        if len(written) > MAX_CHOICES:
            raise Invalid(f"is past the limit of {MAX_CHOICES} choices", "Name fewer.")
        if not written:
            raise Invalid("is empty", "Name a GPU, or leave the key out.")
        found = tuple(filter(None, (_ONE.read(each, place, report) for each in written)))
        return Choices(found, isinstance(value, list) and len(found) > 1) if found else None

    def schema(self) -> Schema:
        one = _ONE.schema()
        counts = {"type": "object", "additionalProperties": {"type": ["string", "number", "null"]}}
        return {"anyOf": [one, counts, {"type": "array", "items": {"anyOf": [one, counts]}}]}


def _spelled_out(node: Node) -> list[Node]:
    """Both `{H100: 8}` and `{H100:8}`, which YAML reads as a key with no value, are H100:8."""
    if not isinstance(node.value, dict):
        return [] if node.value is None else [node]
    return [
        count
        if isinstance(count.value, list | dict)
        else Node(name if count.value is None else f"{name}:{count.value}", count.line)
        for name, count in node.value.items()
    ]
