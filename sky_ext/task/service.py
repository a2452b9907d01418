"""Reads `service`: SkyPilot's keys, and ours for access, scaling and waiting.

The probe's variables are filled in for each replica, and not before.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sky_ext.task import values
from sky_ext.task.forms import Either, Fields, Form, Key, MapOf, Scalar, Schema, Section, refused
from sky_ext.task.parsing import Invalid, Node, ProblemReport, quoted
from sky_ext.task.spec import Probe, Resources, Routing, Scaling, ServiceSpec

MAX_REPLICAS = 100
_SHORTEST_SILENCE = 5
_AS_LEAST_LOAD = (
    "instance_aware_least_load is served by least_load. Replicas are not weighed by their GPUs, "
    "but a faster one gets more requests, since it has fewer open."
)
_NO_POOL = "A pool is not a service. See `sky-ext jobs pool apply`."

_VARIABLE = re.compile(r"\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)\}", re.ASCII)
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_TIMES = {
    "initial_delay_seconds": "initial_delay",
    "timeout_seconds": "timeout",
    "endpoint_probe_interval_seconds": "interval",
    "consecutive_failure_threshold_timeout": "failure_seconds",
}


class _Unfilled(Scalar):
    """A text that is judged with its variables filled in, and kept as it was typed."""

    def convert(self, value: str, node: Node, place: str, report: ProblemReport) -> Any:
        return super().convert(value, node, place, report) and (node.typed or value).strip()


class _Json(Form):
    usage = "Write a mapping, or JSON in single quotes."

    def convert(self, value: Any, node: Node, place: str, report: ProblemReport) -> str:
        if not isinstance(value, str):
            return json.dumps(_json_data(node))
        try:
            json.loads(value)
        except (ValueError, RecursionError):
            raise Invalid("is not JSON", self.usage) from None
        return node.typed or value

    def schema(self) -> Schema:
        return {"type": ["object", "array", "string"]}


def _json_data(node: Node) -> Any:
    """Return a tree as JSON data.

    Only here is a bare `1` or `true` no text, as a server expects.
    """
    if isinstance(node.value, dict):
        return {key: _json_data(item) for key, item in node.value.items()}
    if isinstance(node.value, list):
        return [_json_data(item) for item in node.value]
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
_PROBE = Either(
    _PATH,
    Section(
        {
            "path": Key(_PATH, "A replica is ready when this answers with status 200."),
            "initial_delay_seconds": Key(
                values.DELAY, "How long `run` has to pass its first probe."
            ),
            "timeout_seconds": Key(values.WAIT, "For each probe."),
            "endpoint_probe_interval_seconds": Key(values.WAIT, "Between probes."),
            "consecutive_failure_threshold_timeout": Key(
                values.WAIT, "A replica whose probes fail for this long is replaced."
            ),
            "post_data": Key(_Json(), "A JSON body, which makes the probe a POST."),
            "headers": Key(MapOf(_HEADER, "Write `Name: value` lines."), "Sent with each probe."),
        }
    ),
)


def _count(text: str) -> int:
    if (count := 0 if values.number(text) == 0 else values.whole(text)) > MAX_REPLICAS:
        raise Invalid(f"is past the limit of {MAX_REPLICAS} replicas", "Ask for fewer.")
    return count


def _port(text: str) -> int:
    if (port := values.whole(text)) > 65535:
        raise ValueError
    return port


def _silence(text: str) -> float:
    if (seconds := values.seconds(text, bare=1)) < _SHORTEST_SILENCE:
        raise ValueError
    return seconds


_COUNT = Scalar(_count, "a number of replicas", "Write a whole number, such as 2.")
_TARGET = Scalar(values.positive, "a number above zero", "Write a number, such as 2.5.")
_BY_GPU = MapOf(_TARGET, "Write a number for each GPU, such as `L4: 2`.")
_FILE = Scalar(lambda text: Path(os.path.expanduser(values.word(text))), "a path", "Name a file.")

# These two tables give each key its field in the spec, and its form.
_SCALING = {
    "min_replicas": ("least", Key(_COUNT, "The fewest replicas. With 0, a request starts one.")),
    "max_replicas": ("most", Key(_COUNT, "The most replicas. The default is min_replicas.")),
    "target_qps_per_replica": (
        "rate",
        Key(Either(_TARGET, _BY_GPU), "Requests a second for each replica, or by its GPU."),
    ),
    "target_in_flight_per_replica": ("in_flight", Key(_TARGET, "Requests at once for each.")),
    "window_seconds": ("window", Key(values.WAIT, "Over which the request rate is averaged.")),
    "upscale_delay_seconds": ("upscale_delay", Key(values.DELAY, "How long more must be needed.")),
    "downscale_delay_seconds": ("downscale_delay", Key(values.DELAY, "How long fewer must do.")),
    "num_overprovision": ("spare", Key(_COUNT, "Spare replicas, on top of those needed.")),
    "base_ondemand_fallback_replicas": ("on_demand", Key(_COUNT, "How many are never spot.")),
    "dynamic_ondemand_fallback": (
        "covers_spot",
        Key(values.BOOLEAN, "Rent on-demand replicas while spot ones cannot be had."),
    ),
    "spot_placer": (
        "spreads_spot",
        Key(values.choice("dynamic_fallback"), "Spread spot replicas over places."),
    ),
    "max_hourly_cost": ("max_hourly_cost", Key(values.DOLLARS, "For all replicas together.")),
}
_BALANCER = {
    "stream_timeout_seconds": (
        "stream_timeout",
        Key(values.WAIT, "The longest silence from a replica."),
    ),
    "hold_seconds": ("hold", Key(values.WAIT, "How long a request waits for a ready replica.")),
    "drain_seconds": ("drain", Key(values.DELAY, "How long a replica may finish its requests.")),
    "sticky_sessions": ("sticky", Key(values.BOOLEAN, "A cookie keeps a client on one replica.")),
}
_TLS = {"certfile": Key(_FILE, "A certificate, in PEM."), "keyfile": Key(_FILE, "Its key.")}

SERVICE = Section(
    {
        "readiness_probe": Key(_PROBE, "A path that answers 200 once the server is ready."),
        "ports": Key(
            Scalar(_port, "one port", "Write the server's port, such as 8000."),
            "The server's port. The default is the only one in resources.ports.",
        ),
        "replicas": Key(_COUNT, "A fixed number of replicas. The default is 1."),
        "replica_policy": Key(
            Section({name: key for name, (_, key) in _SCALING.items()}), "How to scale."
        ),
        "load_balancing_policy": Key(
            values.choice("least_load", "round_robin", "instance_aware_least_load"),
            "least_load or round_robin. instance_aware_least_load is served by least_load.",
        ),
        "load_balancer": Key(
            Section({name: key for name, (_, key) in _BALANCER.items()}), "The gateway's habits."
        ),
        "auth": Key(
            values.choice("token", "none", "passthrough"),
            "token; none, for all to use; or passthrough, for a server that checks its own key.",
        ),
        "gateway_silence_seconds": Key(
            Scalar(_silence, f"a time of {_SHORTEST_SILENCE} s or more", "Write 900 or 15m."),
            "A replica that has not heard its gateway for this long deletes itself.",
        ),
        "min_ready_seconds": Key(values.DELAY, "How long a new version must stay ready to count."),
        "tls": Key(Section(_TLS), "Your own certificate, for a gateway on this computer."),
        "pool": refused(_NO_POOL),
        "workers": refused(_NO_POOL),
    },
    misplaced={
        **dict.fromkeys(_SCALING, "It belongs under `replica_policy`."),
        **dict.fromkeys(_BALANCER, "It belongs under `load_balancer`."),
    },
)


def build_service(
    given: Fields | None, candidates: Sequence[Resources], report: ProblemReport
) -> ServiceSpec | None:
    if given is None:
        return None
    published = {port for candidate in candidates for port in candidate.ports}
    if given.get("load_balancing_policy") == "instance_aware_least_load":
        report.notice(given.line_of("load_balancing_policy"), _AS_LEAST_LOAD)
    routing = Routing(
        auth=given.get("auth", "token"),
        round_robin=given.get("load_balancing_policy") == "round_robin",
        tls=_tls(given.get("tls"), report),
        **_renamed(given.get("load_balancer", {}), _BALANCER),
    )
    return ServiceSpec(
        port=given.get("ports") or (published.pop() if len(published) == 1 else None),
        probe=_build_probe(given.get("readiness_probe"), report),
        scaling=_scaling(given, candidates, report),
        routing=routing,
        silence=given.get("gateway_silence_seconds", ServiceSpec.silence),
        min_ready=given.get("min_ready_seconds", ServiceSpec.min_ready),
    )


def _build_probe(given: Fields | str | None, report: ProblemReport) -> Probe:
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


def fill_probe(probe: Probe, variables: Mapping[str, str]) -> Probe:
    """Return the probe with a replica's variables filled in."""

    def fill(text: str, escape: Callable[[str], str] = str) -> str:
        return _VARIABLE.sub(lambda at: escape(variables.get(at[1] or at[2], at[0])), text)

    return replace(
        probe,
        path=fill(probe.path).strip(),
        body=probe.body and fill(probe.body, lambda value: json.dumps(value)[1:-1]),
        headers={name: fill(value).strip() for name, value in probe.headers.items()},
    )


def _renamed(given: Mapping[str, Any], keys: Mapping[str, tuple[str, Key]]) -> dict[str, Any]:
    """Return the values under the names of their fields in the spec."""
    return {keys[key][0]: value for key, value in given.items()}


def _tls(given: Fields | None, report: ProblemReport) -> tuple[Path, Path] | None:
    if given is not None and len(given.nodes) == 1:
        report.problem(given.line, "service.tls needs both certfile and keyfile.", "Add the other.")
    if not given or len(given) < len(_TLS):
        return None
    return given["certfile"].absolute(), given["keyfile"].absolute()


def _lowest_rate(
    by_gpu: Fields, candidates: Sequence[Resources], report: ProblemReport
) -> float | None:
    """Return one target for all replicas, which overloads none of the task's GPUs."""
    rates = {name: rate for name, rate in by_gpu.items() if rate}
    if not by_gpu.nodes or any(node.value is None for node in by_gpu.nodes.values()):
        report.problem(by_gpu.line, "target_qps_per_replica lacks a number.", _BY_GPU.usage)
    wanted = {(each.accelerator.name or "").lower() for each in candidates if each.accelerator}
    named = [name for name in rates if name.partition(":")[0].lower() in wanted]
    if not (lowest := min(named or rates, key=rates.__getitem__, default=None)):
        return None
    text = (
        "target_qps_per_replica by GPU is approximated: every replica counts for "
        f"{rates[lowest]:g} requests a second, the figure for {lowest}."
    )
    report.notice(by_gpu.line, text)
    return float(rates[lowest])


def _scaling(service: Fields, candidates: Sequence[Resources], report: ProblemReport) -> Scaling:
    if (policy := service.get("replica_policy")) is None:
        return Scaling(count := service.get("replicas", 1), count)
    if "replicas" in service.nodes:
        cause = "service.replicas and service.replica_policy cannot be given together."
        report.problem(service.line_of("replicas"), cause, "Use min_replicas in its place.")
    if "min_replicas" not in policy.nodes:
        report.problem(policy.line, "service.replica_policy lacks min_replicas.", "Add it.")
    fields = _renamed(policy, _SCALING)
    if isinstance(by_gpu := fields.get("rate"), Fields):
        fields["rate"] = _lowest_rate(by_gpu, candidates, report)
    least = fields.setdefault("least", 0)
    most = fields.setdefault("most", least)
    fields["spreads_spot"] = "spot_placer" in policy
    targets = {"target_qps_per_replica", "target_in_flight_per_replica"} & policy.nodes.keys()
    line = policy.line_of("max_replicas")
    if most < least:
        report.problem(line, "max_replicas is below min_replicas.", "Raise it, or leave it out.")
    elif most > max(least, 1) and not targets and "min_replicas" in policy:
        fix = "Add target_in_flight_per_replica or target_qps_per_replica."
        report.problem(line, "Nothing says when to go from min_replicas to max_replicas.", fix)
    elif targets and "max_replicas" not in policy.nodes:
        report.problem(line, f"{min(targets)} needs max_replicas.", "Add it.")
    return Scaling(**fields)
