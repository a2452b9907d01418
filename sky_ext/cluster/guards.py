"""The launcher's side of limits: arming them, reading them back, and explaining a stop."""

from __future__ import annotations

import re
import time
from contextlib import suppress
from typing import Any

from sky_ext.cluster.fleet import Fleet
from sky_ext.config import Config
from sky_ext.errors import CloudError, ClusterError
from sky_ext.provision.boot import HALTED_MARK
from sky_ext.provision.registry import Cloud
from sky_ext.state.records import Record
from sky_ext.task.model import Limits

BY_USER = "user"
_UNSURE = "unsure"
_RESTART_ALLOWANCE = 300.0
_CLOCK_SKEW = 120
_CAUSES = {
    "idle": "stopped itself: idle",
    "budget": "stopped itself: budget spent",
    "duration": "stopped itself: duration limit reached",
    "unclaimed": "stopped itself: no launcher claimed it in time",
    BY_USER: "",
}


def arming(record: Record, config: Config) -> dict[str, Any]:
    """The arguments of the agent's `arm`, for the limits in the record."""
    limits, (spent, ran) = Limits(**record.limits), record.meter.totals()
    idles = limits.idle_seconds is not None and limits.idle_seconds >= 0
    enforced = {
        "idle_seconds": limits.idle_seconds if idles else None,
        "wait_for": limits.wait_for or "jobs_and_ssh",
        "max_cost": limits.max_cost,
        "max_duration": limits.max_duration,
        "down": bool(limits.down),
        "grace": config.grace_period,
        "hourly_cost": record.running_cost,
        "stopped_cost": record.stopped_cost,
        "restart_allowance": min(_RESTART_ALLOWANCE, config.guard_seconds),
    }
    return {"limits": enforced if limits.any else None, "spent": spent, "ran": ran}


def read_back(fleet: Fleet) -> str:
    """Store what the head really enforces. Returns what is wrong with that, if anything."""
    record, state = fleet.record, fleet.head.call("guard")
    record.armed = state["limits"]
    if ledger := state["ledger"]:  # the node saw stops and restarts that we did not
        record.meter.spent, record.meter.ran = ledger["spent"], ledger["ran"]
        record.meter.at = time.time()
    if halting := state["halting"]:
        refused = f", but the cloud refuses: {halting['problem']}" if halting["problem"] else ""
        return f"it is shutting itself off ({halting['reason']}){refused}"
    if Limits(**record.limits).any and not record.armed:
        return f"its limits are not armed; run `sky-ext autostop {record.name}`"
    return ""


def check_not_used_up(record: Record, limits: Limits, certain: bool = False) -> None:
    """Unless `certain`, a cluster that may have stopped early gets the benefit of the doubt."""
    if record.stop_cause == _UNSURE and not certain:
        return
    spent, ran = record.meter.totals()
    if limits.max_cost is not None and spent >= limits.max_cost:
        raise ClusterError(
            f"Cluster {record.name!r} has spent ${spent:.2f} of its ${limits.max_cost:g} budget.",
            "Give a higher --max-cost, which counts what is already spent.",
        )
    if limits.max_duration is not None and ran >= limits.max_duration:
        raise ClusterError(
            f"Cluster {record.name!r} has run for {ran:.0f} s of its {limits.max_duration:g} s.",
            "Give a longer --max-duration, which counts the time already used.",
        )


def explain_stop(record: Record, cloud: Cloud, head_id: str) -> float | None:
    """Set the cause and reason of a stop that we have just noticed. Returns when it was."""
    if record.stop_cause == BY_USER:
        record.reason = ""
        return None
    if (record.armed or not record.setup_begun) and (said := _last_words(record, cloud, head_id)):
        cause, _, detail = said[0].partition(",")
        record.stop_cause = cause
        record.reason = _CAUSES.get(cause, cause) + (f",{detail}" if detail else "")
        _spend_up(record, cause, said[1])
        return said[1]
    hard, when = limit_reached(record)
    causes = [*filter(None, [hard]), *(["idle"] if _idles(record) else [])]
    if not causes:
        record.reason = "stopped outside sky-ext" if record.setup_begun else "stopped before setup"
        return None
    record.stop_cause = _UNSURE if causes[1:] else causes[0]
    record.reason = f"probably stopped itself: {' or '.join(causes)}"
    return when


def limit_reached(record: Record) -> tuple[str | None, float | None]:
    """The hard limit that the estimate says was reached first, and when the node then halted."""
    armed, meter, ends = record.armed or {}, record.meter, {}
    if armed.get("max_cost") is not None and meter.rate:
        ends["budget"] = meter.at + (armed["max_cost"] - meter.spent) / meter.rate * 3600
    if armed.get("max_duration") is not None:
        ends["duration"] = meter.at + armed["max_duration"] - meter.ran
    first = min(ends, key=ends.__getitem__, default=None)
    if first is None or ends[first] > time.time():
        return None, None
    return first, ends[first] + armed["grace"]


def _idles(record: Record) -> bool:
    return record.armed is not None and record.armed["idle_seconds"] is not None


def _spend_up(record: Record, cause: str, when: float | None) -> None:
    """The node's word that a limit is used up beats our estimate."""
    meter, armed = record.meter, record.armed or {}
    meter.change(meter.rate, meter.running, when)
    if cause == "budget":
        meter.spent = max(meter.spent, armed.get("max_cost") or 0)
    if cause == "duration":
        meter.ran = max(meter.ran, armed.get("max_duration") or 0)


def _last_words(record: Record, cloud: Cloud, head_id: str) -> tuple[str, float | None] | None:
    console = ""
    if cloud.has("read_console"):
        with suppress(CloudError):  # the reason is a courtesy, and the stop is known without it
            console = cloud.optional.read_console(head_id, record.provider_config)
    marks = re.findall(rf"(?m){re.escape(HALTED_MARK)}(.+?)(?: at (\d+))?\s*$", console)
    if not marks:
        return None
    cause, when = marks[-1][0], float(marks[-1][1]) if marks[-1][1] else None
    current = when > record.up_since - _CLOCK_SKEW if when else not record.setup_begun
    return (cause, when) if current else None
