"""The spellings of `ports`."""

from __future__ import annotations

import re
from typing import Any

from sky_ext.task import values
from sky_ext.task.forms import Either, Form, ListOf, Scalar, Schema
from sky_ext.task.problems import Invalid, Report
from sky_ext.task.tree import Node

MAX_PORTS = 2000


def _spans(text: str) -> list[range]:
    if re.fullmatch(r"[0-9]{1,2},[0-9]{3}", text) and not text.endswith(",443"):
        raise Invalid("could be one port or two", "Drop the comma, or put a space after it.")
    spans = []
    for part in text.split(","):
        first, last = values.match(r"([1-9][0-9]*)(?: ?- ?([0-9]+))?", part.strip()).groups()
        if not int(first) <= int(last or first) <= 65535:
            raise ValueError
        spans.append(range(int(first), int(last or first) + 1))
    return spans


_ONE = Scalar(_spans, "a port or a range of ports", "Write 8080 or 8000-8010, from 1 to 65535.")


class Ports(Form):
    def convert(self, value: Any, node: Node, place: str, report: Report) -> tuple[int, ...]:
        items = value if isinstance(value, list) else [node]
        # Counted as written and as read, so that no long list or wide range is ever expanded.
        _check(sum(item.value.count(",") + 1 for item in items if isinstance(item.value, str)))
        spans = [span for item in items for span in _ONE.read(item, place, report) or ()]
        _check(sum(map(len, spans)))
        return tuple(sorted({port for span in spans for port in span}))

    def schema(self) -> Schema:
        return Either(_ONE, ListOf(_ONE, "", MAX_PORTS)).schema()


def _check(count: int) -> None:
    if count > MAX_PORTS:
        fix = "Publish fewer, or forward them over SSH."
        raise Invalid(f"is past the limit of {MAX_PORTS:,} ports", fix)
