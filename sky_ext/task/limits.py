"""The keys for autostop and the hard limits, which task files and config.yaml share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sky_ext.task import values
from sky_ext.task.forms import Either, Key, Scalar, Section, refused
from sky_ext.task.parts import Limits
from sky_ext.task.problems import Invalid

DEFAULT_IDLE = 300.0
# What "0 minutes" becomes, as in SkyPilot: the first job must have time to arrive.
SHORTEST_IDLE = 60.0
OFF = -1.0
NO_HOOKS = "Hooks are not run. Save results in `run`, where `trap ... TERM` sees a hard limit."


def _idle(text: str) -> float:
    if (switch := values.as_boolean(text)) is not None:
        return DEFAULT_IDLE if switch else OFF
    seconds = values.seconds(text, bare=60)
    return OFF if seconds < 0 else seconds or SHORTEST_IDLE


IDLE = Scalar(
    _idle,
    "an idle time",
    "Write minutes, such as 10; a time, such as 90s or 2h; or false.",
    {"type": ["string", "number", "boolean"]},
)


def _gpu_idle(text: str) -> float:
    if values.as_boolean(text) is False or text.strip() == "-1":
        return OFF
    if (seconds := values.seconds(text, bare=60)) <= 0:
        raise Invalid("is not above zero", _GPU_IDLE_USAGE)
    return seconds


_GPU_IDLE_USAGE = "Write a time, such as 30m or 2h; or false."
_GPU_IDLE = Scalar(_gpu_idle, "a time", _GPU_IDLE_USAGE, {"type": ["string", "number", "boolean"]})
WAIT_FOR = values.choice("jobs_and_ssh", "jobs", "none")
_AUTOSTOP = Section(
    {
        "idle_minutes": Key(IDLE, "Minutes, or a time such as 90s. The default is 5."),
        "down": Key(values.BOOLEAN, "Delete the cluster at any limit, in place of stopping it."),
        "wait_for": Key(WAIT_FOR, "What counts as activity."),
        "hook": refused(NO_HOOKS),
        "hook_timeout": refused(NO_HOOKS),
    }
)
KEYS = {
    "autostop": Key(Either(IDLE, _AUTOSTOP), "Stop after this long idle: 10, 90s, 2h or false."),
    "max_cost": Key(values.DOLLARS, "Stop once the cluster has cost this many dollars."),
    "max_duration": Key(values.duration(), "Stop after running this long: 90s, 30m or 12h."),
    "gpu_idle": Key(_GPU_IDLE, "End a job whose GPUs stay at 0% for this long: 30m or false."),
}


def build(fields: Mapping[str, Any]) -> Limits:
    autostop = fields.get("autostop")
    if not isinstance(autostop, dict):
        autostop = {"idle_minutes": autostop}
    idle = autostop.get("idle_minutes", DEFAULT_IDLE)
    return Limits(
        idle_seconds=idle,
        wait_for=autostop.get("wait_for"),
        # A task that asks for a stop must not be deleted by a `down` in config.yaml.
        down=autostop.get("down", None if idle in (None, OFF) else False),
        max_cost=fields.get("max_cost"),
        max_duration=fields.get("max_duration"),
        gpu_idle=fields.get("gpu_idle"),
    )
