"""Enforces the cluster's limits with the laptop closed. A daemon only while there are limits.

The head decides, and has the workers act first. A worker acts alone when the head is late.
"""

from __future__ import annotations

import os
import subprocess
import time
from contextlib import suppress
from typing import Any

from . import activity, halt, jobs, ledger, node, scheduler
from .wire import Refusal

LIMITS = f"{node.LASTING}/limits.json"
_HOLD = f"{node.MEMORY}/hold"
_TICK = 0.5
_HEAD_ALLOWANCE = 20  # seconds that a worker leaves the head, beyond what the head should need


def arm(limits: dict[str, Any] | None, spent: float, ran: float) -> None:
    if limits and not os.path.exists(f"{node.MEMORY}/halt"):
        raise Refusal("Its host gave it no way to stop itself, so limits cannot be enforced.")
    with node.locked("queue"):  # the guard decides under this lock, by the limits as they are
        halt.call_off()
        if limits is None:
            node.remove(LIMITS)
            ledger.forget()
            return
        ledger.begin(spent, ran)
        ledger.count(node.load(LIMITS) or limits, stopped=False)
        node.save(LIMITS, {**limits, "armed": time.time()})
        activity.touch()
        node.remove(_HOLD)
    node.start_daemon("guard", _watch)


def wake() -> None:
    if limits := node.load(LIMITS):
        if (ledger.read() or {}).get("stopped"):
            # Somebody started it on purpose, perhaps to raise a limit that is used up.
            node.save(_HOLD, time.time() + limits["restart_allowance"])
        ledger.count(limits, stopped=False)
        node.start_daemon("guard", _watch)


def expect_stop() -> None:
    if limits := node.load(LIMITS):
        ledger.count(limits, stopped=True)


def state() -> dict[str, Any]:
    """The limits that a running guard enforces, the spend so far, and any halt under way."""
    limits = node.load(LIMITS)
    armed = limits and node.daemon_runs("guard")
    return {
        "limits": limits if armed else None,
        "ledger": limits and ledger.count(limits),
        "halting": node.load(jobs.HALTING),
    }


def ping(logins: bool) -> float:
    """The head's call on a worker: tells it that the head lives. Returns its idle seconds."""
    node.save(f"{node.MEMORY}/pinged", time.time())
    return time.time() - activity.last(logins)


class _Watch:
    def __init__(self) -> None:
        self.is_head = node.settings()["rank"] == 0
        self.has_workers = self.is_head and len(node.settings()["nodes"]) > 1
        self.began = time.time()
        self.pinged = 0.0
        self.workers_active = 0.0

    def tick(self, limits: dict[str, Any]) -> None:
        counted = ledger.count(limits)
        if order := node.load(jobs.HALTING):
            halt.carry_out(order, limits)
        elif time.time() > (node.load(_HOLD) or 0) and counted:
            if self.is_head:
                with suppress(OSError):
                    scheduler.advance()  # a job must not wait for ever on a killed supervisor
            idle = self.is_idle(limits)
            reason = self.used_up(limits, counted) or ("idle" if idle else None)
            with node.locked("queue"):  # a job that arrives now is either seen or refused
                busy = reason == "idle" and self.has_work(limits)
                if reason and not busy and node.load(LIMITS) == limits:
                    halt.order("down" if limits["down"] else "stop", reason)

    def used_up(self, limits: dict[str, Any], counted: dict[str, Any]) -> str | None:
        late = 0 if self.is_head else limits["grace"] + _HEAD_ALLOWANCE
        cost, duration = limits["max_cost"], limits["max_duration"]
        if cost is not None and counted["spent"] >= cost + late * limits["hourly_cost"] / 3600:
            return "budget"
        return "duration" if duration is not None and counted["ran"] >= duration + late else None

    def has_work(self, limits: dict[str, Any]) -> bool:
        return limits["wait_for"] != "none" and bool(jobs.unfinished())

    def is_idle(self, limits: dict[str, Any]) -> bool:
        if (allowed := limits["idle_seconds"]) is None:
            return False
        logins = limits["wait_for"] == "jobs_and_ssh"
        since = limits["armed"]
        if limits["wait_for"] != "none":
            since = max(since, self.began, activity.last(logins))
        gap = min(30.0, max(1.0, allowed / 3))
        if not self.is_head:
            since = max(since, node.load(f"{node.MEMORY}/pinged") or 0)
            allowed += 2 * gap + _HEAD_ALLOWANCE
        elif self.has_workers:
            due = time.time() - max(since, self.workers_active) >= allowed
            if due or time.time() - self.pinged >= gap:
                self.ping_workers(logins)
            if limits["wait_for"] != "none":
                since = max(since, self.workers_active)
        return bool(time.time() - since >= max(allowed, 2 * _TICK))

    def ping_workers(self, logins: bool) -> None:
        from . import peers

        idle = peers.ask_all("ping", logins=logins).values()
        self.pinged = time.time()
        self.workers_active = self.pinged - min(idle, default=self.pinged)


def _watch() -> None:
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("-900")  # a job that eats the memory must not take the guard with it
    # Starts a new guard if this one is killed. Its command line must not mention Python.
    agent = {"RUNNER": f"{node.MEMORY}/python", "AGENT": f"{node.LASTING}/agent/main.py"}
    understudy = subprocess.Popen(
        ["sh", "-c", 'read -r _ || { sleep 1; exec "$RUNNER" -IS "$AGENT" guard; }'],
        stdin=subprocess.PIPE,
        env={**os.environ, **agent},
    )
    watch = _Watch()
    while os.path.isdir(node.MEMORY):
        try:
            if limits := node.load(LIMITS):
                watch.tick(limits)
            else:
                with node.locked("daemons"):  # so that `arm` sees a guard that stays, or none
                    if not os.path.exists(LIMITS):
                        understudy.communicate(b"dismissed\n")
                        node.close_other_files()
                        os._exit(0)
        except Exception:
            node.log_exception()
        time.sleep(_TICK)
