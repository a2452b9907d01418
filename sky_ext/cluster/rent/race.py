"""Attempts side by side, of which one is claimed. Plain failover is a field of one."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass, field

from sky_ext import errors, waiting
from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.cluster.rent.commentary import Commentary, Voice
from sky_ext.events import Notice, harmless
from sky_ext.planner.model import Choice, Plan
from sky_ext.state import locks
from sky_ext.task.spec import Limits


@dataclass(eq=False)
class Entrant:
    """One attempt, as the function that makes it sees it."""

    choice: Choice
    limits: Limits
    report: Voice
    racing: bool
    _field: Field
    began: float = field(default_factory=time.monotonic)
    ended: threading.Event = field(default_factory=threading.Event)
    outcome: Fleet | BaseException | None = None

    @contextmanager
    def finish_line(self) -> Iterator[None]:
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


TryOffer = Callable[[Entrant], Fleet]  # leaves nothing behind when it fails


class Field:
    """Leaving the block with an error deletes every entrant first.

    After a win, the losers delete themselves in the background. Their threads are daemons, so
    `leftovers` finishes for a process that exits, as it does for one that is killed.
    """

    def __init__(self, name: str, plan: Plan, try_offer: TryOffer, commentary: Commentary) -> None:
        self.running: list[Entrant] = []  # oldest first
        self.winner: Entrant | None = None
        self.line = threading.Lock()
        self._name, self._race, self._limits = name, plan.race, plan.limits
        self._try_offer, self._commentary = try_offer, commentary
        self._ended: queue.SimpleQueue[Entrant] = queue.SimpleQueue()
        self._called_off = False

    def __enter__(self) -> Field:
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
        entrant = Entrant(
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

    def next_ended(self) -> Entrant | None:
        """An entrant that has won or failed, if one does so in a moment."""
        with suppress(queue.Empty):
            entrant = self._ended.get(timeout=0.1)
            if not isinstance(entrant.outcome, errors.LostRace):  # the winner is right behind
                self.running.remove(entrant)
                return entrant
        return None

    def _run(self, entrant: Entrant) -> None:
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
