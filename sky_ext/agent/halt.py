"""A node stops or deletes itself, through the script that its cloud put in the boot script."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import Any

from . import buckets, handover, jobs, ledger, node, notify, scheduler, shell
from .wire import SAVED_MARK, Refusal

_MARK = "sky-ext: halting: "  # the launcher looks for this in the console
_DELETE_TRIES = 3
_RETRY_SECONDS = 20


def order(action: str, reason: str) -> None:
    """From now on no job is accepted, and the guard carries the order out."""
    halting = {"action": action, "reason": reason, "tried": 0, "problem": "", "final": False}
    try:
        node.save(jobs.HALTING, halting)
    except OSError:  # with no memory left for an orderly end, the bill still has to stop
        _ask_cloud("stop" if buckets.attached() or handover.uncollected() else action, reason)


def call_off() -> None:
    """Call with the queue locked."""
    if (halting := node.load(jobs.HALTING)) and halting["final"]:
        raise Refusal(
            f"It is too late: the cloud is being asked for a {halting['action']}.",
            "`sky-ext status --refresh` shows how that ends.",
        )
    node.remove(jobs.HALTING)


def obey(action: str, reason: str) -> None:
    """The head's order to a worker. Returns once the worker's cloud has been asked."""
    if not os.path.exists(jobs.HALTING):
        order(action, reason)
    deadline = time.monotonic() + 60
    while not node.load(jobs.HALTING)["tried"] and time.monotonic() < deadline:
        time.sleep(0.1)


def carry_out(halting: dict[str, Any], limits: dict[str, Any]) -> None:
    """Try once. The guard calls this again for as long as the node is still there."""
    from . import peers

    if time.time() - halting["tried"] < _RETRY_SECONDS:
        return
    action, reason = halting["action"], halting["reason"]
    is_head = node.settings()["rank"] == 0
    with suppress(Refusal, OSError):
        scheduler.cancel(None, f"the cluster reached its {reason} limit", "limit", limits["grace"])
    unsaved = buckets.flush()
    if is_head and buckets.attached():
        answers = peers.ask_all("flush")
        for rank in range(1, len(node.settings()["nodes"])):
            unsaved += answers.get(rank, ["no answer"])
    logged = reason
    if unsaved:
        action, logged = "stop", f"{reason}, and a bucket could not be written"
    elif buckets.attached():
        logged += SAVED_MARK
    if is_head and not _hand_over(limits, reason):
        action = "stop"
    with node.locked("queue"), suppress(OSError):
        if node.load(jobs.HALTING) != halting:  # called off during the grace period
            return
        node.save(jobs.HALTING, {**halting, "final": True})
    with suppress(OSError), open(f"{node.MEMORY}/console", "a") as console:
        console.write(f"{_MARK}{logged} at {time.time():.0f}\n")
    if is_head:
        notify.halting(action, reason)
        peers.ask_all("halt", action=action, reason=reason)
    ledger.count(limits, stopped=True)
    problem = _ask_cloud(action, logged)
    outcome = {"tried": time.time(), "problem": problem, "final": not problem}
    node.save(jobs.HALTING, {**halting, **outcome})


def _hand_over(limits: dict[str, Any], reason: str) -> bool:
    """Returns whether the disk holds no declared results that exist nowhere else."""
    from . import results

    for job_id in handover.uncollected():  # a bucket that refused them may take them now
        with suppress(Refusal, OSError):
            results.upload(jobs.get(job_id))
    if handover.wait(limits.get("results_wait", 0), may_take_long=reason == "idle"):
        return True
    results.keep()
    return False


def _ask_cloud(action: str, reason: str) -> str:
    """Returns the cloud's objection, or nothing once it has accepted."""
    for attempt in (*(["down"] * _DELETE_TRIES if action == "down" else []), "stop"):
        env = {"HALT": f"{node.MEMORY}/halt", "ACTION": attempt, "REASON": reason}
        done = shell.run('sh "$HALT" "$ACTION" "$REASON"', env, 120)
        if done["code"] == 0:
            return ""
        time.sleep(1)
    return str(done["output"]).strip().rpartition("\n")[2] or "no answer"
