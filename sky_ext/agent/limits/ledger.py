"""This node's limits, and what the cluster has used of them.

The ledger counts the hourly cost and the running time, across stops and restarts. The budget
covers traffic too, which traffic.py counts.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import Any

from .. import node
from . import timer, traffic

LIMITS_PATH = f"{node.PERSISTENT_DIR}/limits.json"
HOLD = f"{node.MEMORY}/held-until"  # It holds a time on the monotonic clock.
# This is a stamp. To a replica, its gateway's heartbeat is activity.
GATEWAY_HEARD = "gateway-heard"
# It holds why and when a replica ends, as its gateway has said.
SERVICE_END = f"{node.MEMORY}/service-end"
# Past the deadline for saving: time to tell the workers and the cloud, before the timer steps in.
_TIMER_MARGIN = 90

PATH = f"{node.PERSISTENT_DIR}/ledger.json"
RECENT_PATH = f"{node.MEMORY}/ledger.json"  # This copy counts on even when the disk is full.
_SAVE_SECONDS = 10
_WITHIN_BUDGET = "within-budget"  # This is a stamp.
# A node cannot see why it was off. This much of an unexplained gap counts as a billed restart,
# and the rest as a stop.
_LONGEST_RESTART = 900


def read_limits() -> dict[str, Any] | None:
    limits: dict[str, Any] | None = node.load(LIMITS_PATH)
    return limits


def held_seconds() -> float:
    """Return for how long no limit applies yet, after a start."""
    return max(0.0, float(node.load(HOLD) or 0) - time.monotonic())


def nearest_limit(limits: dict[str, Any]) -> tuple[str, float | None]:
    """Return the hard limit that comes first, and the seconds until then.

    They are negative once it has passed.
    """
    counted, left = count(limits), {}
    if counted and limits["max_duration"] is not None:
        left["duration"] = limits["max_duration"] - counted["ran"]
    if counted and limits["max_cost"] is not None and limits["hourly_cost"]:
        left["budget"] = _budget_seconds(limits, counted["spent"])
    if told := node.load(SERVICE_END):  # A replica has no hard limit of its own.
        left[told["reason"]] = told["at"] - time.monotonic()
    if not left:
        return "idle", None
    reason = min(left, key=left.__getitem__)
    # A limit that was used up before it came into force still leaves the time to end in order.
    earliest = max(node.load(HOLD) or 0, time.monotonic() - node.age("armed")) - time.monotonic()
    return reason, max(left[reason], earliest)


def _budget_seconds(limits: dict[str, Any], spent: float) -> float:
    """Return the seconds until the budget is spent, if there is no more traffic."""
    left = float(limits["max_cost"] - spent - traffic.cost()) / limits["hourly_cost"] * 3600
    if left > 0 and traffic.is_priced():
        with suppress(OSError):
            node.stamp(_WITHIN_BUDGET)
    # A download can spend hours' worth at once, which must not use up the time to end in order.
    return float(max(left, -node.age(_WITHIN_BUDGET)))


def ending_seconds(limits: dict[str, Any]) -> float:
    """Return the time from a hard limit to the end of all saving."""
    return float(limits["grace"] + limits["save_timeout"])


def set_timer(limits: dict[str, Any], halting: dict[str, Any] | None = None) -> None:
    """Give the timer its deadlines, after new limits or a halt. Call with the queue locked."""
    reason, left = nearest_limit(limits)
    last = None if left is None else left + ending_seconds(limits)
    if halting and halting["reason"] == "idle" and timer.waits_for_saving(limits):
        halting = None  # It waits until its work is saved, and only a hard limit ends that wait.
    if halting and (last is None or halting["by"] - time.monotonic() < last):
        reason, left, last = halting["reason"], 0, halting["by"] - time.monotonic()
    timer.plan(limits, reason, left, None if last is None else last + _TIMER_MARGIN)


def begin(spent: float, ran: float) -> None:
    """Start from the launcher's estimate, unless this node has been counting."""
    with node.locked("ledger"):
        if not _read():
            now = time.time()
            ledger = {"spent": spent, "ran": ran, "at": now, "stopped": False}
            _save({**ledger, "clocks": (now, time.monotonic())}, True)


def forget() -> None:
    with node.locked("ledger"):
        node.remove(RECENT_PATH)
        node.remove(PATH)


def is_after_stop() -> bool:
    """Tell whether this boot is not counted yet, and follows a stop that the node knew of.

    Limits that were set while the node was queued are meant for this very boot.
    """
    ledger = _read() or {}
    stopped = ledger.get("stopped") or os.path.exists(timer.STOPPED_MARK)
    return bool(stopped) and not (ledger.get("awaits_start") or os.path.exists(RECENT_PATH))


def await_start() -> None:
    """Note that the node is queued, so that nothing counts until it starts."""
    with node.locked("ledger"):
        if ledger := _read():
            _save({**ledger, "stopped": True, "awaits_start": True}, True)


def count(limits: dict[str, Any], stopped: bool | None = None) -> dict[str, Any] | None:
    """Bring the ledger up to now. `stopped` says that a stop is coming, or that it is over.

    Within a boot it follows the monotonic clock. Only the date can tell how long the node was off.
    """
    with node.locked("ledger"):
        if not (ledger := _read()) or node.is_offline():
            return ledger
        ledger.pop("awaits_start", None)
        now, steady = time.time(), time.monotonic()
        date, reading = ledger["clocks"]
        if booted := not os.path.exists(RECENT_PATH):
            gap = max(0.0, now - date)
            running = 0.0
            if os.path.exists(timer.STOPPED_MARK):
                running = min(gap, max(0.0, os.stat(timer.STOPPED_MARK).st_mtime - date))
            elif not ledger["stopped"]:
                running = min(gap, _LONGEST_RESTART)
                ledger["assumed"] = (running, now)
        else:
            running = gap = max(0.0, steady - reading)
        cost = running * limits["hourly_cost"] + (gap - running) * limits["stopped_cost"]
        due = steady // _SAVE_SECONDS != reading // _SAVE_SECONDS
        ledger.update(spent=ledger["spent"] + cost / 3600, ran=ledger["ran"] + running, at=now)
        ledger["clocks"] = (now, steady)
        if stopped is not None:
            ledger["stopped"] = stopped
        if booted or stopped is False:
            node.remove(timer.STOPPED_MARK)
        _save(ledger, due or booted or stopped is not None)
        return ledger


def confirm_stop() -> None:
    """Take back a restart that was assumed just now, since the cloud says that it was a stop.

    An earlier boot may have assumed it, and then halted at the limit that this used up.
    """
    if (limits := read_limits()) and count(limits):
        with node.locked("ledger"):
            ledger = _read() or {}
            seconds, when = ledger.pop("assumed", (0.0, 0.0))
            seconds -= _SAVE_SECONDS  # It may have run on so long after it last wrote the ledger.
            if seconds > 0 and time.time() - when < _LONGEST_RESTART:
                ledger["spent"] -= seconds * (limits["hourly_cost"] - limits["stopped_cost"]) / 3600
                ledger["ran"] -= seconds
                _save(ledger, True)


def _read() -> dict[str, Any] | None:
    ledger: dict[str, Any] | None = node.load(RECENT_PATH) or node.load(PATH)
    return ledger


def _save(ledger: dict[str, Any], to_disk: bool) -> None:
    paths = (RECENT_PATH, PATH) if to_disk else (RECENT_PATH,)
    for path in (PATH,) if node.is_offline() else paths:
        with suppress(OSError):
            node.save(path, ledger)
