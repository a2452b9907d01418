"""A node stops or deletes itself, through the script that its cloud put in the boot script."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from . import buckets, deadline, handover, jobs, kept, ledger, node, notify, scheduler, shell, timer
from . import limits as rules
from .wire import SAVED_MARK, Refusal

_MARK = "sky-ext: halting: "  # the launcher looks for this in the console
_DELETE_TRIES = 3
_RETRY_SECONDS = 20
_IDLE_SAVING_SECONDS = 3600  # no budget presses, so a large upload may finish
_LEAST_SAVING_SECONDS = 20  # for a worker, whose head has had it save already, and for a retry
_TELLING_SECONDS = 45
_PING_SECONDS = 10


def order(action: str, reason: str, limits: dict[str, Any], seconds: float | None = None) -> None:
    """From now on no job is accepted, and the guard carries the order out. Lock the queue first."""
    if seconds is None:
        seconds = rules.ending_seconds(limits)
        seconds += max(_IDLE_SAVING_SECONDS, limits["results_wait"]) if reason == "idle" else 0
    halting = {"action": action, "reason": reason, "tried": 0, "problem": "", "final": False}
    halting["by"] = time.monotonic() + seconds
    try:
        node.save(jobs.HALTING, halting)
        rules.set_timer(limits, halting)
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
    if not (limits := rules.read()):
        raise Refusal("It has no limits.")
    with node.locked("queue"):
        if not os.path.exists(jobs.HALTING):
            order(action, reason, limits, 0)
    patience = time.monotonic() + 60
    while not node.load(jobs.HALTING)["tried"] and time.monotonic() < patience:
        time.sleep(0.1)


def carry_out(halting: dict[str, Any], limits: dict[str, Any]) -> None:
    """Try once. The guard calls this again for as long as the node is still there."""
    if halting["tried"] and node.age("halt-tried") < _RETRY_SECONDS:
        return
    reason, is_head = halting["reason"], node.settings()["rank"] == 0
    has_workers = is_head and len(node.settings()["nodes"]) > 1
    ends = _saving_ends(halting, limits)

    def until(end: float, *works: Callable[[], Any]) -> list[Any]:
        def may_go_on() -> bool:
            timer.beat()
            ledger.count(limits)
            if has_workers and node.age("workers-pinged") > _PING_SECONDS:
                node.stamp("workers-pinged")  # or they would think that they are alone
                node.detach(partial(_ask_workers, "ping", logins=False))
            return os.path.exists(jobs.HALTING) and time.monotonic() < end

        return deadline.run(may_go_on, *works)

    grace = min(limits["grace"], ends - time.monotonic())
    until(min(ends, time.monotonic() + grace + 5), partial(_end_jobs, reason, grace))
    # The last of the time is for what must leave a disk that the stop wipes.
    sending_ends = ends - min(30, (ends - time.monotonic()) / 4)
    saved, workers, handed_over, _ = until(
        sending_ends,
        lambda: not buckets.flush(),
        partial(_save_workers, halting["action"]) if has_workers else lambda: True,
        partial(_hand_over, limits, reason) if is_head else lambda: True,
        kept.save,
    )
    action = halting["action"] if saved and workers and handed_over else "stop"
    if not (saved and workers and handed_over):
        until(ends, _keep_results, kept.save)
    logged = reason
    if buckets.attached():
        logged += SAVED_MARK if saved and workers else ", and a bucket could not be written"
    with node.locked("queue"), suppress(OSError):
        if node.load(jobs.HALTING) != halting:  # called off during the grace period
            return
        node.save(jobs.HALTING, {**halting, "final": True})
        for job in jobs.unfinished():  # still saving, and the next boot would call it lost
            jobs.finish(job, "CANCELLED", 130, _why(reason), "limit")
    with suppress(OSError), open(f"{node.MEMORY}/console", "a") as console:
        console.write(f"{_MARK}{logged} at {time.time():.0f}\n")
    if is_head:
        tell = partial(_ask_workers, "halt", action=action, reason=reason)
        until(time.monotonic() + _TELLING_SECONDS, partial(notify.halting, action, reason), tell)
    ledger.count(limits, stopped=True)
    problem = _ask_cloud(action, logged)
    node.stamp("halt-tried")
    outcome = {"tried": time.time(), "problem": problem, "final": not problem}
    node.save(jobs.HALTING, {**halting, **outcome})


def _saving_ends(halting: dict[str, Any], limits: dict[str, Any]) -> float:
    """A hard limit also cuts short the saving that an idle one has begun."""
    now, left = time.monotonic(), rules.nearest(limits)[1]
    ends = float(halting.get("by", now + rules.ending_seconds(limits)))
    if left is not None:
        ends = min(ends, now + left + rules.ending_seconds(limits))
    return ends if ends > now + 1 else now + _LEAST_SAVING_SECONDS


def _why(reason: str) -> str:
    return f"the cluster reached its {reason} limit"


def _end_jobs(reason: str, grace: float) -> None:
    with suppress(Refusal):
        scheduler.cancel(None, _why(reason), "limit", grace)


def _ask_workers(op: str, **arguments: Any) -> dict[int, Any]:
    if len(node.settings()["nodes"]) == 1:
        return {}
    from . import peers

    return peers.ask_all(op, **arguments)


def _save_workers(action: str) -> bool:
    """Whether all have saved. One that does not answer may still be at work: nothing is deleted."""
    if action == "stop" and not buckets.attached():
        return True
    answers = _ask_workers("flush")
    return len(answers) == len(node.settings()["nodes"]) - 1 and not any(answers.values())


def _hand_over(limits: dict[str, Any], reason: str) -> bool:
    """Returns whether the disk holds no declared results that exist nowhere else."""
    from . import results

    while scheduler.unfinished():  # it is sending its results
        time.sleep(0.1)
    for job_id in handover.uncollected():  # a bucket that refused them may take them now
        with suppress(Refusal, OSError):
            results.upload_again(job_id)
    if handover.wait(limits["results_wait"], may_take_long=reason == "idle"):
        return True
    # Where only a deletion can keep a hard limit, files that no job declared do not hold it back.
    declared = any(left["local"] or left["buckets"] for left in handover.uncollected().values())
    return not (declared or limits["can_stop"] or reason == "idle")


def _keep_results() -> None:
    from . import results

    results.keep()


def _ask_cloud(action: str, reason: str) -> str:
    """Returns the cloud's objection, or nothing once it has accepted."""
    for attempt in (*(["down"] * _DELETE_TRIES if action == "down" else []), "stop"):
        with suppress(OSError):
            timer.beat()
        env = {"HALT": f"{node.MEMORY}/halt", "ACTION": attempt, "REASON": reason}
        done = shell.run('sh "$HALT" "$ACTION" "$REASON"', env, 120)
        if done["code"] == 0:
            return ""
        time.sleep(1)
    return str(done["output"]).strip().rpartition("\n")[2] or "no answer"
