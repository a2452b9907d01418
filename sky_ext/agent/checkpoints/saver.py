"""The daemon on the head that saves one job's checkpoints, and the supervisor's way to steer it.

It restores them while `setup` runs, makes a save whenever all ranks' folders have settled, and
makes a last one once the job has ended. It never pauses or signals the job.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .. import node, processes, waiting
from ..wire import Refusal
from . import ranks
from .pending import Pending
from .ranks import Ranks
from .watch import QUIET_SECONDS

SETTLING_SECONDS = QUIET_SECONDS + 1.5  # A job that is to be ended has this long to settle first.
_TICK = 0.05
_SILENCE_SECONDS = 300  # A job waits this long for a controller that has stopped sending.
_MINOR_SECONDS = 5, 30  # A log or a lone counter is saved this often, to a controller or a bucket.
_MINOR_SHARE = 0.02
# A rank that has not changed yet is waited for this long: at the first save, and if it did before.
_LAG_SECONDS = 10, 120
_DELIVERY_SECONDS = 30
_TRIES = 4
_PAUSES = (1.0, 30.0)


class Saver:
    """The supervisor's handle on the daemon."""

    def __init__(self, job: dict[str, Any], spec: dict[str, Any]) -> None:
        self._job_id, self._key, self._declared = job["id"], spec["key"], spec["checkpoints"]
        self._numbers = [int(number) for number in job["devices"]]
        self._pending = Pending(self._declared["series"])
        self._orders = f"{node.MEMORY}/{self._pending.name}.orders"
        self._checked = -math.inf
        self.order = {**self._declared, "key": self._key, "volumes": spec.get("volumes", [])}
        is_awaited = self._declared["resumes"] or bool(self._declared["bucket"])
        self._pending.begin(key=self._key, nodes=self._numbers, is_restoring=is_awaited)
        if not is_awaited:
            self._try_on_ranks("discard")
        self._pending.renew_lease()  # The wait for the controller counts from here.

    def start(self) -> None:
        """Begin to restore and save, for the job's first run or for a restart."""
        node.save(self._orders, {})
        self._pending.tell(has_settled=False, is_whole=None)
        self.keep_alive(at_once=True)

    def keep_alive(self, at_once: bool = False) -> None:
        """Start the daemon again, should the job or a lack of memory have killed it."""
        if at_once or time.monotonic() - self._checked > 2:
            self._checked = time.monotonic()
            daemon = _Daemon(self._job_id, self.order, self._numbers, self._orders)
            node.start_daemon(self._pending.name, daemon.run)

    def is_restoring(self) -> bool:
        return bool(self._pending.news().get("is_restoring"))

    def is_abandoned(self) -> bool:
        """Tell whether the controller has stopped sending, as when its computer sleeps."""
        return not self._declared["bucket"] and self._pending.lease_age() > _SILENCE_SECONDS

    def outcome_of_restore(self) -> tuple[list[str], str]:
        """Return the remarks for the log, once, and why the restore has failed, if it has."""
        news = self._pending.news()
        self._pending.tell(remarks=[])
        self._pending.end_lease()
        return news.get("remarks", []), news.get("problem", "")

    def before_signal(self, seconds: float, wait: Callable[[], object]) -> None:
        """Give a checkpoint that is under way at most this long to be finished.

        Negative `seconds` tell how long ago a shutdown has sent the signal itself.
        """
        node.save(self._orders, {"signal_by": time.monotonic() + seconds, "ago": max(-seconds, 0)})
        deadline = time.monotonic() + max(seconds, 0)
        while not self._pending.news()["has_settled"] and time.monotonic() < deadline + 0.5:
            wait()

    def after_end(self, code: int, cause: str, was_killed: bool) -> tuple[bool, list[str]]:
        """Make a last save, unless the job has succeeded.

        Returns whether the folder is whole, and remarks for the log.
        """
        last = {"is_wanted": bool(code), "has_exited": cause == "exit" and code < 128}
        last.update(was_killed=was_killed, is_lost=cause == "lost")
        node.save(self._orders, {"last": last})
        self.keep_alive(at_once=True)
        while node.daemon_runs(self._pending.name):
            time.sleep(_TICK)
        news = self._pending.news()
        remarks, is_whole = [], news.get("is_whole") is not False
        if not is_whole:
            kept = "" if cause == "lost" else "; `jobs download --save unfinished` has that state"
            remarks.append(f"it may have ended in the middle of a checkpoint{kept}")
        elif news.get("is_whole") and not (news.get("latest") or news.get("stored")):
            remarks.append(f"it has written no checkpoints to {self._declared['path']}")
        if code and news.get("trouble"):
            remarks.append(f"its checkpoints could not be saved: {news['trouble']}")
        return is_whole, remarks

    def note_death(self) -> None:
        """Make no more saves of what has merely gone quiet, since the job may have died in one."""
        node.save(self._orders, {"has_died": True})

    def close(self) -> None:
        """Leave the nodes as the next job must find them."""
        node.remove(self._orders)
        self._try_on_ranks("after_job", self._key)

    def _try_on_ranks(self, step: str, *arguments: str) -> None:
        with suppress(Refusal, OSError), ranks.connected(
            self._pending.series, self._numbers
        ) as every:
            every.all(step, *arguments)


class _Daemon:
    def __init__(self, job_id: int, declared: dict[str, Any], numbers: list[int], orders: str):
        self._job_id, self._declared = job_id, declared
        self._numbers, self._orders_path = numbers, orders
        self._pending = Pending(declared["series"])
        self._orders: dict[str, Any] = {}
        self._saved = time.monotonic()  # The folder was last saved or restored then.
        self._cost = 0.0
        self._lagging_since: float | None = None
        self._is_marked = False
        self._dropped: str | None = None  # The ranks have made up for this save's loss.
        self._uploader: threading.Thread | None = None

    def run(self) -> None:
        failures = 0
        while True:
            is_last_try = self._is_over()
            try:
                with ranks.connected(self._pending.series, self._numbers) as every:
                    self._work(every)
                break
            except (Refusal, OSError, EOFError) as error:
                failures += 1
                self._pending.tell(trouble=_cause(error))
                if self._pending.news().get("is_restoring") and failures >= _TRIES:
                    self._pending.tell(is_restoring=False, problem=_cause(error))
                if is_last_try:
                    break
                self._sleep(waiting.backoff(failures, *_PAUSES))
        self._finish_uploads()

    def _work(self, every: Ranks) -> None:
        is_restoring = self._pending.news().get("is_restoring") and not self._is_over()
        if self._declared["bucket"] and is_restoring:
            self._restore(every)
        has_signalled = False
        while not self._is_over():
            if "has_died" in self._orders:
                self._sleep(1)
                continue
            looks = every.all("look", self._declared["key"])
            is_running = None not in looks
            if not is_running:
                self._saved = time.monotonic()
            if "signal_by" in self._orders:
                has_signalled = has_signalled or self._await_quiet(every, looks)
            elif is_running:
                self._consider(every, looks)
            is_quick = not is_running or "signal_by" in self._orders
            self._sleep(4 * _TICK if is_quick else max(look["gap"] for look in looks))
        if (last := self._orders.get("last")) and last["is_wanted"]:
            self._save_last(every, last)

    def _restore(self, every: Ranks) -> None:
        """Fetch from the bucket in a thread, so that a job that ends meanwhile need not wait."""
        outcome: list[Any] = []

        def fetch() -> None:
            try:
                outcome.append(self._pending.fetch(every, self._declared["bucket"]))
            except (Refusal, OSError, EOFError) as error:
                outcome.append(error)

        threading.Thread(target=fetch, daemon=True).start()
        waiting.until(lambda: outcome or self._is_over(), math.inf, _TICK)
        if not outcome:
            raise Refusal("the job ended before they were restored")
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        self._pending.tell(is_restoring=False, remarks=outcome[0], trouble="")

    def _consider(self, every: Ranks, looks: list[dict[str, Any]]) -> None:
        """Make a save if the folders have changed, have settled, and one is due."""
        if self._make_up_for_drop(every):
            return
        has_changed = any(look["changed"] for look in looks)
        is_ready = has_changed and all(look["settled"] for look in looks) and not self._lags(looks)
        self._pending.tell(has_changed=any(look["advanced"] for look in looks))
        self._is_marked = self._is_marked and is_ready
        if is_ready and self._is_due(looks):
            began, facts = time.monotonic(), self._facts(looks)
            if self._pending.make(every, facts):
                self._saved, self._cost = began, time.monotonic() - began
                self._lagging_since = None
                self._pending.tell(has_changed=False, was_dropped=False, latest=facts)
                if not self._declared["bucket"]:
                    self._pending.tell(trouble="")
        elif is_ready and not self._is_marked:
            self._pending.note_settled(every, self._facts(looks))
            self._is_marked = True
        self._upload_soon()

    def _make_up_for_drop(self, every: Ranks) -> bool:
        """Count everything as changed, if a save has been dropped. Return whether one has."""
        if (dropped := self._pending.news().get("dropped")) == self._dropped:
            return False
        with self._pending.holding():
            every.all("forget")
        self._dropped = dropped
        self._pending.tell(has_changed=True, was_dropped=True)
        return True

    def _is_due(self, looks: list[dict[str, Any]]) -> bool:
        news = self._pending.news()
        least = self._declared["every"] if "latest" in news and not news.get("was_dropped") else 0
        if all(look["minor"] for look in looks):
            pace = _MINOR_SECONDS[bool(self._declared["bucket"])]
            least = max(least, pace, self._cost / _MINOR_SHARE)
        is_moving = self._pending.is_leased() or bool(self._uploader and self._uploader.is_alive())
        return time.monotonic() - self._saved >= least and not is_moving

    def _lags(self, looks: list[dict[str, Any]]) -> bool:
        """Tell whether some ranks have a new checkpoint, and others may yet write theirs."""
        movers, expected = _movers(looks), self._latest().get("movers")
        if not movers or {*(expected or range(len(looks)))} & {*range(len(looks))} <= {*movers}:
            self._lagging_since = None
            return False
        self._lagging_since = self._lagging_since or time.monotonic()
        return time.monotonic() - self._lagging_since < _LAG_SECONDS[bool(expected)]

    def _facts(self, looks: list[dict[str, Any]]) -> dict[str, Any]:
        """Return the header of a save of what these looks have seen."""
        latest, now = self._latest(), time.time()
        has_advanced = any(look["advanced"] for look in looks)
        return {
            "taken": now,
            "advanced": now if has_advanced else latest.get("advanced"),
            "movers": _movers(looks) or latest.get("movers"),
        }

    def _latest(self) -> dict[str, Any]:
        news = self._pending.news()
        return dict(news.get("latest") or news.get("stored") or {})

    def _await_quiet(self, every: Ranks, looks: list[Any]) -> bool:
        """Let the supervisor signal the job, once it has settled or its time is up."""
        if None not in looks:
            is_ready = all(look["settled"] for look in looks) and not self._lags(looks)
            if not is_ready and time.monotonic() < self._orders["signal_by"]:
                return False
            every.all("note_signal", self._orders["ago"])
            if is_ready and any(look["changed"] for look in looks):
                self._pending.note_settled(every, self._facts(looks))
        self._pending.tell(has_settled=True)
        return True

    def _save_last(self, every: Ranks, last: dict[str, bool]) -> None:
        if not all(every.all("has_begun", self._declared["key"])):
            return
        self._make_up_for_drop(every)
        is_whole = all(every.all("is_whole_at_end", last["has_exited"], last["was_killed"]))
        looks = every.all("look", self._declared["key"])
        is_whole = is_whole and not (self._latest().get("movers") and self._lags(looks))
        self._pending.tell(is_whole=is_whole)
        # A job that is recovered goes on from a whole save at once. Any other may be looked into.
        if (is_whole or not last["is_lost"]) and any(look["changed"] for look in looks):
            if self._uploader:  # Its bucket takes one save at a time.
                self._uploader.join()
            if not is_whole:  # It must not take the place of a whole save that is on its way.
                self._deliver_waiting()
            facts = {**self._facts(looks), "is_unfinished": not is_whole}
            if (is_whole or not self._pending.is_waiting()) and self._pending.make(
                every, facts, True
            ):
                self._pending.tell(has_changed=False, latest=facts, trouble="")

    def _deliver_waiting(self) -> None:
        if self._declared["bucket"] and self._pending.is_waiting():
            self._upload()
        elif self._pending.is_awaited():
            waiting.until(lambda: not self._pending.is_waiting(), _DELIVERY_SECONDS, _TICK)

    def _upload_soon(self) -> None:
        is_free = not (self._uploader and self._uploader.is_alive())
        if self._declared["bucket"] and is_free and self._pending.is_waiting():
            self._uploader = threading.Thread(target=self._upload, daemon=True)
            self._uploader.start()

    def _upload(self) -> None:
        for tries in range(1, _TRIES + 1):
            try:
                self._pending.upload(self._numbers, self._declared["bucket"])
            except (Refusal, OSError, EOFError) as error:
                self._pending.tell(trouble=_cause(error))
                if not self._pending.is_waiting():
                    return
                time.sleep(waiting.backoff(tries, *_PAUSES) if tries < _TRIES else 0)
            else:
                self._pending.tell(trouble="")
                return

    def _finish_uploads(self) -> None:
        if self._declared["bucket"] and self._orders.get("last", {}).get("is_wanted", True):
            if self._uploader:
                self._uploader.join()
            if self._pending.is_waiting():
                self._upload()

    def _is_over(self) -> bool:
        """Read the orders, and tell whether the job has ended, with its supervisor or without."""
        self._orders = node.load(self._orders_path) or {}
        if "last" in self._orders:
            return True
        return not (node.is_held(f"job-{self._job_id}") or processes.of_job(self._job_id))

    def _sleep(self, seconds: float) -> None:
        """Sleep for this long, or until new orders come."""
        orders, gap = self._orders, min(seconds, 2 * _TICK)
        waiting.until(lambda: (node.load(self._orders_path) or {}) != orders, seconds, gap)


def _movers(looks: list[dict[str, Any]]) -> list[int]:
    """Return the ranks that have written more than a log or a counter."""
    return [rank for rank, look in enumerate(looks) if look["advanced"] and not look["minor"]]


def _cause(error: Exception) -> str:
    return str(error.args[0] if isinstance(error, Refusal) else error).rstrip(".")
