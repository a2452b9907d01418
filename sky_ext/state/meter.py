"""An estimate of spend: each rate that we saw, for as long as we believed it."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, field, replace

from sky_ext.state import clock

_MOST_MARKS = 200


@dataclass(frozen=True)
class Meter:
    rate: float = 0.0  # dollars an hour for the whole cluster, as of `at`
    running: bool = False
    spent: float = 0.0
    ran: float = 0.0  # seconds
    at: float = field(default_factory=time.time)
    uptime: clock.Uptime | None = None  # this computer's, at `at`
    marks: tuple[tuple[float, float], ...] = ()  # the time and the spend at each change of rate

    def now(self) -> float:
        """The time of day, counted on from `at`. Only a restart leaves it to the wall clock."""
        present = clock.uptime()
        if present and self.uptime and present.boot == self.uptime.boot:
            return self.at + present.seconds - self.uptime.seconds
        return time.time()

    def totals(self, now: float | None = None) -> tuple[float, float]:
        """Dollars and running seconds so far."""
        gap = max(0.0, (now or self.now()) - self.at)
        return self.spent + self.rate * gap / 3600, self.ran + gap * self.running

    def changed(self, rate: float, running: bool, since: float | None = None) -> Meter:
        """The same rate changes nothing, so a look at a wrong wall clock leaves no trace."""
        if running == self.running and math.isclose(rate, self.rate):
            return self
        now = self.now()
        at = min(now, max(self.at, since or now))
        spent, ran = self.totals(at)
        marks = (*(self.marks[::2] if self.marks[_MOST_MARKS:] else self.marks), (at, spent))
        return Meter(rate, running, spent, ran, at, _uptime(ago=now - at), marks)

    def corrected(self, spent: float, ran: float) -> Meter:
        """With the totals that a node has counted."""
        return replace(self, spent=spent, ran=ran, at=self.now(), uptime=_uptime(ago=0.0))


def _uptime(ago: float) -> clock.Uptime | None:
    present = clock.uptime()
    return present and replace(present, seconds=present.seconds - ago)
