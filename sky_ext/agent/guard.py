"""Enforces the cluster's limits with the laptop closed. A daemon only while there are limits.

The head decides, and has the workers act first. A worker acts alone when the head is late, and
then only stops. All times are on the monotonic clock, since a node's date may jump.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import Any

from . import (
    activity,
    gpu_history,
    gpu_idle,
    gpu_use,
    halt,
    handover,
    jobs,
    kept,
    ledger,
    node,
    scheduler,
    spare,
    timer,
)
from . import limits as rules
from .wire import Refusal

_TICK = 0.5
_HEAD_ALLOWANCE = 20  # seconds that a worker leaves the head, beyond what the head should need
_LONGEST_GAP = 30.0  # between the head's calls on its workers, and between looks at the GPUs


def arm(limits: dict[str, Any] | None, spent: float, ran: float) -> None:
    halts = limits and any(
        limits[key] is not None for key in ("idle_seconds", "max_cost", "max_duration")
    )
    if halts and not os.path.exists(f"{node.MEMORY}/halt"):
        raise Refusal("Its host gave it no way to stop itself, so limits cannot be enforced.")
    with node.locked("queue"):  # the guard decides under this lock, by the limits as they are
        halt.call_off()
        if limits is None:
            timer.dismiss()
            node.remove(rules.PATH)
            ledger.forget()
            return
        ledger.begin(spent, ran)
        ledger.count(rules.read() or limits, stopped=False)
        activity.touch()
        node.stamp("armed")
        node.remove(rules.HOLD)
        node.save(rules.PATH, limits)
        spare.add(rules.PATH)
        rules.set_timer(rules.read() or limits)
    node.start_daemon("guard", _watch)  # which starts the timer
    timer.wait_until_it_knows()


def wake() -> None:
    """After a boot, or after the guard was killed."""
    if limits := rules.read():
        if not os.path.exists(f"{node.MEMORY}/armed"):
            node.stamp("armed")
        if ledger.is_after_stop():
            # Somebody started it on purpose, perhaps to raise a limit that is used up.
            node.save(rules.HOLD, time.monotonic() + limits["restart_allowance"])
        ledger.count(limits, stopped=None if os.path.exists(jobs.HALTING) else False)
        node.start_daemon("guard", _watch)


def expect_stop() -> list[str]:
    """Returns what the stop is going to lose."""
    if limits := rules.read():
        ledger.count(limits, stopped=True)
    if not (handover.holds_results() and os.path.islink(node.LASTING)):
        return kept.save()
    from . import results

    return [*kept.save(), *results.keep()]


def state() -> dict[str, Any]:
    """The limits that a working guard enforces, the spend so far, and any halt under way."""
    limits = rules.read()
    if limits and not node.daemon_runs("guard"):
        wake()
    armed = limits and node.daemon_runs("guard") and not timer.guard_is_stuck()
    return {
        "limits": limits if armed else None,
        "ledger": limits and ledger.count(limits),
        "halting": node.load(jobs.HALTING),
    }


def ping(logins: bool) -> float:
    """The head's call on a worker: tells it that the head lives. Returns its idle seconds."""
    node.stamp("head-heard")
    return activity.idle_seconds(logins)


class _Watch:
    def __init__(self) -> None:
        settings = node.settings()
        self.is_head = settings["rank"] == 0
        self.has_workers = self.is_head and len(settings["nodes"]) > 1
        self.has_gpus = bool(settings["gpus"])
        self.owns_gpus = not settings.get("local")  # this computer has other uses for them
        self.began = time.monotonic()
        self.done: dict[str, float] = {}
        self.workers_active = 0.0
        self.stalled_jobs = gpu_idle.Watch()

    def tick(self, limits: dict[str, Any]) -> None:
        if self.is_due("timer", 5):
            with node.locked("queue"):
                if rules.read() == limits:
                    rules.set_timer(limits, node.load(jobs.HALTING))
            timer.start()
            kept.save_soon()
            gpu_history.sample_soon(gpu_history.GAP)
        reason, left = rules.nearest(limits)
        if order := node.load(jobs.HALTING):
            halt.carry_out(order, limits)
        elif not rules.held_seconds():
            if self.is_head:
                with suppress(OSError):
                    scheduler.advance()  # a job must not wait for ever on a killed supervisor
            if left is not None and left + self.lateness(limits) <= 0:
                self.halt(limits, reason)
                return
            self.watch_gpus(limits)
            if self.is_idle(limits):
                self.halt(limits, "idle")

    def halt(self, limits: dict[str, Any], reason: str) -> None:
        with node.locked("queue"):  # a job that arrives now is either seen or refused
            busy = reason == "idle" and limits["wait_for"] != "none" and jobs.unfinished()
            if not busy and rules.read() == limits:
                deletes = limits["down"] and (self.is_head or not limits["can_stop"])
                halt.order("down" if deletes else "stop", reason, limits)

    def is_due(self, chore: str, gap: float) -> bool:
        if due := chore not in self.done or time.monotonic() - self.done[chore] >= gap:
            self.done[chore] = time.monotonic()
        return due

    def lateness(self, limits: dict[str, Any]) -> float:
        """How long after a hard limit this node acts."""
        if self.is_head:
            return 0
        head_lives = node.age("head-heard") < 2 * _LONGEST_GAP + _HEAD_ALLOWANCE
        needed = rules.ending_seconds(limits) if head_lives else limits["grace"]
        return float(needed + _HEAD_ALLOWANCE)

    def watch_gpus(self, limits: dict[str, Any]) -> None:
        periods = [limits[key] for key in ("idle_seconds", "gpu_idle") if limits[key] is not None]
        gap = min(_LONGEST_GAP, min(periods, default=0) / 10)
        if self.has_gpus and periods and self.is_due("gpus", gap):
            if gpu_use.look() and self.owns_gpus:
                activity.touch()
            if self.is_head and limits["gpu_idle"] is not None:
                self.stalled_jobs.check(limits["gpu_idle"], limits["grace"])

    def is_idle(self, limits: dict[str, Any]) -> bool:
        allowed = float("inf") if limits["idle_seconds"] is None else limits["idle_seconds"]
        logins, counts = limits["wait_for"] == "jobs_and_ssh", limits["wait_for"] != "none"
        idle = min(node.age("armed"), node.age(rules.GATEWAY_HEARD))
        gap = min(_LONGEST_GAP, max(1.0, allowed / 3))
        if counts and limits["idle_seconds"] is not None:
            idle = min(idle, time.monotonic() - self.began, activity.idle_seconds(logins))
        if not self.is_head:
            idle = min(idle, node.age("head-heard"))
            allowed += 2 * gap + _HEAD_ALLOWANCE
        elif self.has_workers:
            due = min(idle, time.monotonic() - self.workers_active) >= allowed
            if self.is_due("ping", 0 if due else gap):
                self.ping_workers(logins)
            if counts:
                idle = min(idle, time.monotonic() - self.workers_active)
        return bool(idle >= max(allowed, 2 * _TICK))

    def ping_workers(self, logins: bool) -> None:
        from . import peers

        if idle := peers.ask_all("ping", logins=logins).values():
            self.workers_active = time.monotonic() - min(idle)


def _watch() -> None:
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("-900")  # a job that eats the memory must not take the guard with it
    watch = _Watch()
    timer.beat()
    while os.path.isdir(node.MEMORY):
        try:
            if limits := rules.read():
                watch.tick(limits)
                timer.beat()
            else:
                with node.locked("daemons"):  # so that `arm` sees a guard that stays, or none
                    if not rules.read():
                        node.close_other_files()
                        os._exit(0)
        except Exception:
            node.log_exception()
        time.sleep(_TICK)
