"""`service.readiness_probe`. Its variables are filled in for each replica, and not before."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from sky_ext.task import values
from sky_ext.task.forms import Either, Fields, Form, Key, MapOf, Scalar, Schema, Section
from sky_ext.task.problems import Invalid, Report, quoted
from sky_ext.task.service_spec import Probe
from sky_ext.task.tree import Node

_VARIABLE = re.compile(r"\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)\}", re.ASCII)
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_TIMES = {
    "initial_delay_seconds": "initial_delay",
    "timeout_seconds": "timeout",
    "endpoint_probe_interval_seconds": "interval",
    "consecutive_failure_threshold_timeout": "failure_seconds",
}


class _Unfilled(Scalar):
    """Judged with its variables filled in, and kept as it was typed."""

    def convert(self, value: str, node: Node, place: str, report: Report) -> Any:
        return super().convert(value, node, place, report) and (node.typed or value).strip()


class _Json(Form):
    usage = "Write a mapping, or JSON in single quotes."

    def convert(self, value: Any, node: Node, place: str, report: Report) -> str:
        if not isinstance(value, str):
            return json.dumps(_data(node))
        try:
            json.loads(value)
        except (ValueError, RecursionError):
            raise Invalid("is not JSON", self.usage) from None
        return node.typed or value

    def schema(self) -> Schema:
        return {"type": ["object", "array", "string"]}


def _data(node: Node) -> Any:
    """Only here does an unquoted `1` or `true` stop being text: the server's schema wants that."""
    if isinstance(node.value, dict):
        return {key: _data(item) for key, item in node.value.items()}
    if isinstance(node.value, list):
        return [_data(item) for item in node.value]
    text = node.typed or node.value
    if text and node.bare and (_JSON_NUMBER.fullmatch(text) or text.lower() in ("true", "false")):
        return json.loads(text.lower())
    return text


def _header(text: str) -> str:
    if not (text.isascii() and text.isprintable()):
        raise ValueError
    return text


_PATH = _Unfilled(
    lambda text: values.match(r"/[!-~]*", text)[0],
    "a path",
    "Start it with /, as in /health, and write %20 for a space.",
)
_HEADER = _Unfilled(
    _header,
    "a header's value",
    "Write one line of ASCII text.",
)
_WAIT = values.duration(bare=1)
_DELAY = values.duration(bare=1, zero=True)
FORM = Either(
    _PATH,
    Section(
        {
            "path": Key(_PATH, "A replica is ready when this answers with status 200."),
            "initial_delay_seconds": Key(_DELAY, "How long `run` has to pass its first probe."),
            "timeout_seconds": Key(_WAIT, "For each probe."),
            "endpoint_probe_interval_seconds": Key(_WAIT, "Between probes."),
            "consecutive_failure_threshold_timeout": Key(
                _WAIT, "A replica whose probes fail for this long is replaced."
            ),
            "post_data": Key(_Json(), "A JSON body, which makes the probe a POST."),
            "headers": Key(MapOf(_HEADER, "Write `Name: value` lines."), "Sent with each probe."),
        }
    ),
)


def build(given: Fields | str | None, report: Report) -> Probe:
    if not isinstance(given, Fields):
        return Probe(given or "/")
    headers = given.get("headers", Fields())
    for name in headers:
        if not re.fullmatch(r"[-\w!#$%&'*+.^`|~]+", name, re.ASCII):
            cause = f"{quoted(name)} is not a header's name."
            report.problem(headers.line_of(name), cause, "Use letters, digits and '-'.")
    return Probe(
        path=given.get("path", "/"),
        body=given.get("post_data"),
        headers={name: value or "" for name, value in headers.items()},
        **{name: given[key] for key, name in _TIMES.items() if key in given},
    )


def filled(probe: Probe, variables: Mapping[str, str]) -> Probe:
    def fill(text: str, escape: Callable[[str], str] = str) -> str:
        return _VARIABLE.sub(lambda at: escape(variables.get(at[1] or at[2], at[0])), text)

    return replace(
        probe,
        path=fill(probe.path).strip(),
        body=probe.body and fill(probe.body, lambda value: json.dumps(value)[1:-1]),
        headers={name: fill(value).strip() for name, value in probe.headers.items()},
    )
