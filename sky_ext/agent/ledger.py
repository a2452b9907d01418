"""What the cluster has cost and how long it has run, kept across stops and restarts."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import Any

from . import node

PATH = f"{node.LASTING}/ledger.json"
STOPPED_BY_TIMER = f"{node.LASTING}/stopped-by-timer"  # its date says when
_RECENT = f"{node.MEMORY}/ledger.json"  # counts on even when the disk is full
_SAVE_SECONDS = 10
# A node cannot see why it was off. This much of an unexplained gap counts as a billed restart,
# and the rest as a stop.
_LONGEST_RESTART = 900


def read() -> dict[str, Any] | None:
    ledger: dict[str, Any] | None = node.load(_RECENT) or node.load(PATH)
    return ledger


def begin(spent: float, ran: float) -> None:
    """Start from the launcher's estimate, unless this node has been counting."""
    with node.locked("ledger"):
        if not read():
            _save({"spent": spent, "ran": ran, "at": time.time(), "stopped": False}, True)


def forget() -> None:
    with node.locked("ledger"):
        node.remove(_RECENT)
        node.remove(PATH)


def is_after_stop() -> bool:
    """Whether this boot, of which nothing is counted yet, follows a stop that the node knew of."""
    stopped = (read() or {}).get("stopped") or os.path.exists(STOPPED_BY_TIMER)
    return bool(stopped) and not os.path.exists(_RECENT)


def count(limits: dict[str, Any], stopped: bool | None = None) -> dict[str, Any] | None:
    """Bring the ledger up to now. `stopped` says that a stop is coming, or that it is over.

    Within a boot it follows the monotonic clock. Only the date can tell how long the node was off.
    """
    with node.locked("ledger"):
        if not (ledger := read()):
            return None
        now, steady = time.time(), time.monotonic()
        running = gap = max(0.0, now - ledger["at"])
        date, reading = ledger.get("clocks", (None, 0))
        if booted := not os.path.exists(_RECENT):
            running = 0.0 if ledger["stopped"] else min(gap, _LONGEST_RESTART)
            with suppress(FileNotFoundError):
                running = min(gap, max(0.0, os.stat(STOPPED_BY_TIMER).st_mtime - ledger["at"]))
        elif date == ledger["at"]:  # else a guard of the first release has counted since
            running = gap = max(0.0, steady - reading)
        cost = running * limits["hourly_cost"] + (gap - running) * limits["stopped_cost"]
        due = steady // _SAVE_SECONDS != reading // _SAVE_SECONDS
        ledger.update(spent=ledger["spent"] + cost / 3600, ran=ledger["ran"] + running, at=now)
        ledger["clocks"] = (now, steady)
        if stopped is not None:
            ledger["stopped"] = stopped
        if booted or stopped is False:
            node.remove(STOPPED_BY_TIMER)
        _save(ledger, due or booted or stopped is not None)
        return ledger


def _save(ledger: dict[str, Any], to_disk: bool) -> None:
    for path in (_RECENT, PATH) if to_disk else (_RECENT,):
        with suppress(OSError):
            node.save(path, ledger)
