"""What the user hears of attempts: a row for each entrant, and one line for many refusals."""

from __future__ import annotations

import itertools
import logging
import threading
import time

from sky_ext import errors
from sky_ext.cluster.rent import tally
from sky_ext.events import Event, NodeProgress, Notice, Report, Step
from sky_ext.planner.model import Choice

log = logging.getLogger(__name__)

_HUSH_SECONDS = 10.0


class Commentary:
    def __init__(self, report: Report) -> None:
        self.report = report
        self._lock = threading.RLock()
        self._numbers = itertools.count(1)
        self._untold: list[tuple[Choice, errors.SkyExtError]] = []
        self._expects_refusals = False

    def voice(self, choice: Choice, racing: bool) -> Voice:
        label = f"#{next(self._numbers)} {choice.offer.infra}" if racing else ""
        return Voice(self, label, choice.request.num_nodes > 1, self._expects_refusals)

    def say(self, event: Event) -> None:
        with self._lock:
            for line in self.refusals():
                self.report(Notice(line))
            self.report(event)

    def failed(self, choice: Choice, error: errors.SkyExtError) -> None:
        if tally.is_refusal(error):
            log.debug("%s: %s", tally.place(choice), error.message)
            with self._lock:
                self._untold.append((choice, error))
                self._expects_refusals = True
        else:
            self.say(Notice(f"{tally.place(choice)}: {error.message}"))

    def refusals(self) -> list[str]:
        """Those not told yet, as a line for each cloud. They now count as told."""
        with self._lock:
            untold, self._untold = self._untold, []
        lines = []
        for cloud in dict.fromkeys(choice.offer.cloud for choice, _ in untold):
            (first, error), *others = (each for each in untold if each[0].offer.cloud == cloud)
            more = f" and {len(others)} more" if others else ""
            lines.append(f"{tally.place(first)}{more}: {error.message}")
        return lines


class Voice:
    """One attempt's `Report`. After a refusal, it is hushed until the attempt seems to hold."""

    def __init__(self, commentary: Commentary, label: str, several: bool, hushed: bool) -> None:
        self._report = commentary.report
        self._say, self._label, self._several = commentary.say, label, several
        self._lock = threading.Lock()
        self._held: list[Event] | None = [] if hushed else None
        self._hushed_until = time.monotonic() + _HUSH_SECONDS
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
