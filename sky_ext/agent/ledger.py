"""What the cluster has cost and how long it has run, kept across stops and restarts."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import Any

from . import node

PATH = f"{node.LASTING}/ledger.json"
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
        _save(read() or {"spent": spent, "ran": ran, "at": time.time(), "stopped": False}, True)


def forget() -> None:
    with node.locked("ledger"):
        node.remove(_RECENT)
        node.remove(PATH)


def count(limits: dict[str, Any], stopped: bool | None = None) -> dict[str, Any] | None:
    """Bring the ledger up to now. `stopped` says that a stop is coming, or that it is over."""
    with node.locked("ledger"):
        if not (ledger := read()):
            return None
        now = time.time()
        running = gap = max(0.0, now - ledger["at"])
        if booted := not os.path.exists(_RECENT):
            running = 0.0 if ledger["stopped"] else min(gap, _LONGEST_RESTART)
        cost = running * limits["hourly_cost"] + (gap - running) * limits["stopped_cost"]
        due = now // _SAVE_SECONDS != ledger["at"] // _SAVE_SECONDS
        ledger.update(spent=ledger["spent"] + cost / 3600, ran=ledger["ran"] + running, at=now)
        if stopped is not None:
            ledger["stopped"] = stopped
        _save(ledger, due or booted or stopped is not None)
        return ledger


def _save(ledger: dict[str, Any], to_disk: bool) -> None:
    for path in (_RECENT, PATH) if to_disk else (_RECENT,):
        with suppress(OSError):
            node.save(path, ledger)
