"""Attempts side by side, of which one is claimed. Plain failover is a field of one.

What the user hears of attempts: a row for each entrant, and one line for many refusals.
"""

from __future__ import annotations

import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass, field

from sky_ext import errors, waiting
from sky_ext.cluster.fleet import Fleet
from sky_ext.events import Event, NodeProgress, Notice, Report, Step, harmless
from sky_ext.planner.plans import Choice, Plan
from sky_ext.state import locks
from sky_ext.task.spec import Limits


@dataclass(eq=False)
class Attempt:
    """One attempt, as the function that makes it sees it."""

    choice: Choice
    limits: Limits
    report: AttemptProgress
    racing: bool
    _field: RaceRunner
    began: float = field(default_factory=time.monotonic)
    ended: threading.Event = field(default_factory=threading.Event)
    outcome: Fleet | BaseException | None = None

    @contextmanager
    def claim_lock(self) -> Iterator[None]:
        """One at a time gets in. The first to leave without an error has won."""
        line = self._field.line
        while not line.acquire(timeout=0.1):
            waiting.checkpoint()
        try:
            waiting.checkpoint()
            yield
            self._field.winner = self
        finally:
            line.release()


TryOffer = Callable[[Attempt], Fleet]  # leaves nothing behind when it fails


class RaceRunner:
    """Leaving the block with an error deletes every entrant first.

    After a win, the losers delete themselves in the background. Their threads are daemons, so
    `leftovers` finishes for a process that exits, as it does for one that is killed.
    """

    def __init__(
        self, name: str, plan: Plan, try_offer: TryOffer, commentary: RaceProgress
    ) -> None:
        self.running: list[Attempt] = []  # oldest first
        self.winner: Attempt | None = None
        self.line = threading.Lock()
        self._name, self._race, self._limits = name, plan.race, plan.limits
        self._try_offer, self._commentary = try_offer, commentary
        self._ended: queue.SimpleQueue[Attempt] = queue.SimpleQueue()
        self._called_off = False

    def __enter__(self) -> RaceRunner:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind and self._race:
            with waiting.uninterruptible():
                self._call_off()
        for entrant in self.running:
            entrant.report.mute()

    @property
    def has_room(self) -> bool:
        if not (self.running and self._race):
            return not self.running
        due = time.monotonic() - self.running[-1].began >= self._race.after
        return due and len(self.running) < self._race.size and not self.winner

    def enter(self, choice: Choice) -> None:
        racing = self._race is not None
        entrant = Attempt(
            choice, self._limits, self._commentary.voice(choice, racing), racing, self
        )
        if racing:
            run = copy_context().run
            with waiting.uninterruptible():  # a thread that is not listed would not be waited for
                threading.Thread(target=run, args=(self._run, entrant), daemon=True).start()
                self.running.append(entrant)
            return
        try:
            entrant.outcome = self._try_offer(entrant)
        except errors.SkyExtError as error:
            entrant.outcome = error
        self.running.append(entrant)
        self._ended.put(entrant)

    def next_ended(self) -> Attempt | None:
        """An entrant that has won or failed, if one does so in a moment."""
        with suppress(queue.Empty):
            entrant = self._ended.get(timeout=0.1)
            if not isinstance(entrant.outcome, errors.LostRace):  # the winner is right behind
                self.running.remove(entrant)
                return entrant
        return None

    def _run(self, entrant: Attempt) -> None:
        def check() -> None:
            if self.winner not in (None, entrant):
                raise errors.LostRace("Another machine was ready first.")
            if self._called_off:
                raise errors.Cancelled("interrupted")

        try:
            with locks.racing(self._name), waiting.interruptible(check):
                entrant.outcome = self._try_offer(entrant)
        except BaseException as error:
            entrant.outcome = error
        self._ended.put(entrant)
        entrant.ended.set()

    def _call_off(self) -> None:
        self._called_off = True
        for entrant in self.running:
            entrant.ended.wait()
            if isinstance(entrant.outcome, Fleet):
                entrant.outcome.close()
            elif isinstance(entrant.outcome, errors.TeardownIncomplete):
                harmless(self._commentary.say)(Notice(str(entrant.outcome), warning=True))


log = logging.getLogger(__name__)

_QUIET_SECONDS = 10.0


class RaceProgress:
    def __init__(self, report: Report) -> None:
        self.report = report
        self._lock = threading.RLock()
        self._numbers = itertools.count(1)
        self._untold: list[tuple[Choice, errors.SkyExtError]] = []
        self._expects_refusals = False

    def voice(self, choice: Choice, racing: bool) -> AttemptProgress:
        label = f"#{next(self._numbers)} {choice.offer.infra}" if racing else ""
        return AttemptProgress(self, label, choice.request.num_nodes > 1, self._expects_refusals)

    def say(self, event: Event) -> None:
        with self._lock:
            for line in self.refusals():
                self.report(Notice(line))
            self.report(event)

    def failed(self, choice: Choice, error: errors.SkyExtError) -> None:
        if is_refusal(error):
            log.debug("%s: %s", place(choice), error.message)
            with self._lock:
                self._untold.append((choice, error))
                self._expects_refusals = True
        else:
            self.say(Notice(f"{place(choice)}: {error.message}"))

    def refusals(self) -> list[str]:
        """Those not told yet, as a line for each cloud. They now count as told."""
        with self._lock:
            untold, self._untold = self._untold, []
        lines = []
        for cloud in dict.fromkeys(choice.offer.cloud for choice, _ in untold):
            (first, error), *others = (each for each in untold if each[0].offer.cloud == cloud)
            more = f" and {len(others)} more" if others else ""
            lines.append(f"{place(first)}{more}: {error.message}")
        return lines


class AttemptProgress:
    """One attempt's `Report`. After a refusal, it is hushed until the attempt seems to hold."""

    def __init__(self, commentary: RaceProgress, label: str, several: bool, hushed: bool) -> None:
        self._report = commentary.report
        self._say, self._label, self._several = commentary.say, label, several
        self._lock = threading.Lock()
        self._held: list[Event] | None = [] if hushed else None
        self._hushed_until = time.monotonic() + _QUIET_SECONDS
        self._if_it_wins: list[Notice] = []
        self._muted = False

    def __call__(self, event: Event) -> None:
        with self._lock:
            if self._muted:
                return
            if self._held is None:
                events = [event]
            elif (self._held and isinstance(event, Step)) or time.monotonic() > self._hushed_until:
                events, self._held = [*self._held, event], None
            else:
                self._held.append(event)
                return
            for each in events:
                self._pass_on(each)

    def mute(self) -> None:
        with self._lock:
            self._muted = True

    def out(self) -> None:
        """Ends its row, if it has one, and leaves the refusals untold."""
        if self._label and self._held is None:
            self._report(NodeProgress(self._label, "out"))

    def won(self) -> None:
        for notice in self._if_it_wins:
            self._say(notice)

    def _pass_on(self, event: Event) -> None:
        if not self._label:
            self._say(event)
        elif isinstance(event, Notice):
            self._if_it_wins.append(event)
        elif isinstance(event, Step):
            self._report(NodeProgress(self._label, event.text))
        elif isinstance(event, NodeProgress):
            row = f"{self._label} {event.node}" if self._several else self._label
            self._report(NodeProgress(row, event.status))


def is_bad_machine(error: BaseException) -> bool:
    return isinstance(error, errors.BadHost | errors.WaitTimeout | errors.NodeError)


def is_refusal(error: BaseException) -> bool:
    """The cloud would not rent the offer, so no machine has run."""
    refused = isinstance(error, errors.OfferUnavailable | errors.RegionUnavailable)
    return refused and not is_bad_machine(error)


def place(choice: Choice) -> str:
    return f"{choice.offer.infra} {choice.offer.machine}"
