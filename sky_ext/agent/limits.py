"""The limits that this node was given, and how much time they leave it."""

from __future__ import annotations

import time
from typing import Any

from . import ledger, node, timer

PATH = f"{node.LASTING}/limits.json"
HOLD = f"{node.MEMORY}/held-until"  # on the monotonic clock
GATEWAY_HEARD = "gateway-heard"  # a stamp. To a replica, its gateway's heartbeat is activity
SERVICE_END = f"{node.MEMORY}/service-end"  # a replica's: why and when its gateway says it ends
# Past the deadline for saving: time to tell the workers and the cloud, before the timer steps in.
_TIMER_MARGIN = 90
_LATER_KEYS = {"results_wait": 0, "save_timeout": 120, "gpu_idle": None, "can_stop": True}


def read() -> dict[str, Any] | None:
    stored = node.load(PATH)
    return {**_LATER_KEYS, **stored} if stored else None


def held_seconds() -> float:
    """For how long no limit applies yet, after a start."""
    return max(0.0, float(node.load(HOLD) or 0) - time.monotonic())


def nearest(limits: dict[str, Any]) -> tuple[str, float | None]:
    """The hard limit that comes first, and the seconds until then: negative once it has passed."""
    counted, left = ledger.count(limits), {}
    if counted and limits["max_duration"] is not None:
        left["duration"] = limits["max_duration"] - counted["ran"]
    if counted and limits["max_cost"] is not None and limits["hourly_cost"]:
        left["budget"] = (limits["max_cost"] - counted["spent"]) / limits["hourly_cost"] * 3600
    if told := node.load(SERVICE_END):  # a replica has no hard limit of its own
        left[told["reason"]] = told["at"] - time.monotonic()
    if not left:
        return "idle", None
    reason = min(left, key=left.__getitem__)
    # A limit that was used up before it came into force still leaves the time to end in order.
    earliest = max(node.load(HOLD) or 0, time.monotonic() - node.age("armed")) - time.monotonic()
    return reason, max(left[reason], earliest)


def ending_seconds(limits: dict[str, Any]) -> float:
    """From a hard limit to the end of all saving."""
    return float(limits["grace"] + limits["save_timeout"])


def set_timer(limits: dict[str, Any], halting: dict[str, Any] | None = None) -> None:
    """Call with the queue locked, whenever the limits change or a halt begins."""
    reason, left = nearest(limits)
    last = None if left is None else left + ending_seconds(limits)
    if halting and "by" in halting and (last is None or halting["by"] - time.monotonic() < last):
        reason, left, last = halting["reason"], 0, halting["by"] - time.monotonic()
    timer.plan(limits, reason, left, None if last is None else last + _TIMER_MARGIN)
