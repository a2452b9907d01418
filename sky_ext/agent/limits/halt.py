"""Ends the jobs, saves their work, and has the cloud stop or delete this node.

The cloud is asked through the script that its provisioner put in the boot script.
"""

from __future__ import annotations

import json
import os
import select
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from .. import node, peers, persist, processes, programs, waiting
from ..buckets import attachments
from ..checkpoints import requests as checkpoints
from ..jobs import outcomes, preemption, records, results, scheduler, webhook
from ..wire import SAVED_MARK, TRAFFIC_MARK, Refusal
from . import ledger, timer, traffic

_MARK = "sky-ext: halting: "  # The launcher looks for this in the console.
_KINDS = {"duration": "time", "budget": "cost", "idle": "idle"}  # These are the limits, by reason.
_DELETE_TRIES = 3
_RETRY_SECONDS = 20
_IDLE_SAVING_SECONDS = 3600  # No budget presses, so a large upload may finish.
# This is for a worker, whose head has had it save already, and for a retry.
_LEAST_SAVING_SECONDS = 20
_TELLING_SECONDS = 45
_PING_SECONDS = 10


def order(action: str, reason: str, limits: dict[str, Any], seconds: float | None = None) -> None:
    """Order a halt, which the guard carries out. Call with the queue locked.

    From now on no job is accepted.
    """
    if seconds is None:
        seconds = ledger.ending_seconds(limits)
        seconds += max(_IDLE_SAVING_SECONDS, limits["results_wait"]) if reason == "idle" else 0
    halting = {"action": action, "reason": reason, "tried": 0, "problem": "", "final": False}
    halting["by"] = time.monotonic() + seconds
    try:
        node.save(records.HALTING, halting)
        ledger.set_timer(limits, halting)
    except OSError:  # With no memory left for an orderly end, the bill still has to stop.
        _ask_cloud("stop" if attachments.attached() or outcomes.uncollected() else action, reason)


def call_off() -> None:
    """Call with the queue locked."""
    if (halting := node.load(records.HALTING)) and halting["final"]:
        raise Refusal(
            f"It is too late: the cloud is being asked for a {halting['action']}.",
            "`sky-ext status --refresh` shows how that ends.",
        )
    node.remove(records.HALTING)


def obey(action: str, reason: str) -> None:
    """Take the head's order on a worker, and return once the worker's cloud has been asked."""
    if not (limits := ledger.read_limits()):
        raise Refusal("It has no limits.")
    with node.locked("queue"):
        if not os.path.exists(records.HALTING):
            order(action, reason, limits, 0)
    waiting.until(lambda: node.load(records.HALTING)["tried"], 60, 0.1)


def carry_out(halting: dict[str, Any], limits: dict[str, Any]) -> None:
    """Try once to end the jobs, save their work and halt.

    The guard calls this again for as long as the node is still there.
    """
    if halting["tried"] and node.age("halt-tried") < _RETRY_SECONDS:
        return
    reason, is_head = halting["reason"], node.settings()["rank"] == 0
    has_workers = node.has_workers()
    ends = _saving_ends(halting, limits)

    def until(end: float, *works: Callable[[], Any]) -> list[Any]:
        def may_go_on() -> bool:
            timer.beat()
            ledger.count(limits)
            if has_workers and node.age("workers-pinged") > _PING_SECONDS:
                node.stamp("workers-pinged")  # They would otherwise think that they are alone.
                node.detach(partial(peers.ask_all, "ping", logins=False))
            return os.path.exists(records.HALTING) and time.monotonic() < end

        return _run_bounded(may_go_on, *works)

    grace = min(limits["grace"], ends - time.monotonic())
    until(min(ends, time.monotonic() + grace + 5), partial(_end_jobs, reason, grace))
    # The last of the time is for what must leave a disk that the stop wipes.
    sending_ends = ends - min(30, (ends - time.monotonic()) / 4)
    saved, workers, delivered, _ = until(
        sending_ends,
        lambda: not attachments.flush(),
        partial(_save_workers, halting["action"], limits) if has_workers else lambda: True,
        partial(_deliver_results, limits, reason) if is_head else lambda: True,
        persist.save,
    )
    action = halting["action"] if saved and workers and delivered else "stop"
    if not (saved and workers and delivered):
        until(ends, results.persist_uncollected, persist.save)
    is_uploaded = not any(left["buckets"] for left in outcomes.uncollected().values())
    logged = reason
    if attachments.attached() or not is_uploaded:
        is_saved = saved and workers and is_uploaded
        logged += SAVED_MARK if is_saved else ", and a bucket could not be written"
    with node.locked("queue"), suppress(OSError):
        if node.load(records.HALTING) != halting:  # It was called off during the grace period.
            return
        node.save(records.HALTING, {**halting, "final": True})
        # It is still saving, and the next boot would call it lost.
        for job in records.unfinished():
            records.finish(job, "CANCELLED", 130, _why(reason), "limit")
    with suppress(OSError), open(f"{node.MEMORY}/console", "a") as console:
        if counted := traffic.exchange():
            console.write(f"{TRAFFIC_MARK}{' '.join(f'{each:.6f}' for each in counted)}\n")
        console.write(f"{_MARK}{logged} at {time.time():.0f}\n")
    if is_head:
        tell = partial(peers.ask_all, "halt", action=action, reason=reason)
        until(time.monotonic() + _TELLING_SECONDS, partial(webhook.halting, action, reason), tell)
    ledger.count(limits, stopped=True)
    problem = _ask_cloud(action, logged)
    node.stamp("halt-tried")
    outcome = {"tried": time.time(), "problem": problem, "final": not problem}
    node.save(records.HALTING, {**halting, **outcome})


def drain() -> None:
    """Return once the jobs have ended and saved their work, after a notice.

    The node's daemon calls this before it gives the machine back.
    """

    def is_at_work() -> bool:
        with node.locked("queue"):  # A supervisor stays until it has told the webhook.
            return any(map(records.is_watched, job_ids)) or processes.any_job_lives()

    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Whoever takes the node may signal us too.
    has_notice = preemption.ask()  # From now on no job starts.
    job_ids = [job["id"] for job in scheduler.unfinished()]
    if has_notice:
        waiting.until(lambda: not is_at_work(), 2 * preemption.grace(), 0.1)
    attachments.flush()
    if limits := ledger.read_limits():
        ledger.count(limits, stopped=True)


def leave() -> None:
    """Drain, and then exit with 1 if the node is worth keeping for the rest of its notice.

    That is so while the launcher may come for an outcome, or the head for a worker's last save.
    """
    was_at_work = processes.any_job_lives() or scheduler.unfinished()
    drain()
    sys.exit(1 if was_at_work or outcomes.uncollected() else 0)


def _saving_ends(halting: dict[str, Any], limits: dict[str, Any]) -> float:
    """Return the deadline for saving.

    A hard limit also cuts short the saving that an idle one has begun.
    """
    now, left = time.monotonic(), ledger.nearest_limit(limits)[1]
    ends = float(halting["by"])
    if left is not None:
        ends = min(ends, now + left + ledger.ending_seconds(limits))
    return ends if ends > now + 1 else now + _LEAST_SAVING_SECONDS


def _why(reason: str) -> str:
    return f"the cluster reached its {reason} limit"


def _end_jobs(reason: str, grace: float) -> None:
    with suppress(Refusal):
        scheduler.cancel(None, _why(reason), "limit", grace, _KINDS.get(reason))


def _save_workers(action: str, limits: dict[str, Any]) -> bool:
    """Have the workers save, and return whether all did.

    One that does not answer may still be at work, so nothing is then deleted. A head that cannot
    stop would wait for ever for one that is gone, so it leaves that to the worker's own guard.
    """
    if action == "stop" and not attachments.attached():
        return True
    if not limits["can_stop"]:
        return not any(peers.ask_all("flush", final=True).values())
    return peers.flush_workers(final=True)


def _deliver_results(limits: dict[str, Any], reason: str) -> bool:
    """Send the declared results off, and return whether none is left only on this disk."""
    while scheduler.unfinished():  # A job is still sending its results.
        time.sleep(0.1)
    checkpoints.await_controller()
    for job_id in outcomes.uncollected():  # A bucket that refused them may take them now.
        with suppress(Refusal, OSError):
            results.upload_again(job_id)
    if outcomes.wait(limits["results_wait"], may_take_long=reason == "idle"):
        return True
    # Where only a deletion can keep a hard limit, files that no job declared do not hold it back.
    declared = any(left["local"] or left["buckets"] for left in outcomes.uncollected().values())
    return not (declared or limits["can_stop"] or reason == "idle")


def _ask_cloud(action: str, reason: str) -> str:
    """Ask the cloud to halt this node. Return its objection, or nothing once it has accepted."""
    for attempt in (*(["down"] * _DELETE_TRIES if action == "down" else []), "stop"):
        with suppress(OSError):
            timer.beat()
        env = {"HALT": f"{node.MEMORY}/halt", "ACTION": attempt, "REASON": reason}
        done = programs.run_script('sh "$HALT" "$ACTION" "$REASON"', env, 120)
        if done["code"] == 0:
            return ""
        time.sleep(1)
    return str(done["output"]).strip().rpartition("\n")[2] or "no answer"


def _run_bounded(may_go_on: Callable[[], bool], *works: Callable[[], Any]) -> list[Any]:
    """Run each piece of work in a process of its own, for as long as `may_go_on`.

    Saving may hang, and a process can be given up on. Work that failed or was cut short gives None.
    """
    children = dict(map(_fork, works))
    answers, unfinished = dict.fromkeys(children, b""), set(children)
    try:
        while unfinished and may_go_on():
            for reader in select.select(list(unfinished), [], [], 0.25)[0]:
                if data := os.read(reader, 1 << 16):
                    answers[reader] += data
                else:
                    unfinished.remove(reader)
    finally:
        for reader, pid in children.items():
            with suppress(OSError):
                if reader in unfinished:
                    os.killpg(pid, signal.SIGKILL)
                # A process on a hung disk defies kills.
                os.waitpid(pid, os.WNOHANG if reader in unfinished else 0)
            os.close(reader)
    return [
        None if each in unfinished else json.loads(answers[each] or "null") for each in children
    ]


def _fork(work: Callable[[], Any]) -> tuple[int, int]:
    reader, writer = os.pipe()

    def answer() -> None:
        os.setsid()
        node.close_other_files(writer)
        with open(writer, "w", encoding="utf-8") as file:
            file.write(json.dumps(work()))

    pid = node.fork(answer)
    os.close(writer)
    return reader, pid
