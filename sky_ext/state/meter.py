"""An estimate of spend: each rate that we saw, for as long as we believed it."""

from __future__ import annotations

import time
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Meter:
    rate: float = 0.0  # dollars an hour for the whole cluster, as of `at`
    running: bool = False
    spent: float = 0.0
    ran: float = 0.0  # seconds
    at: float = field(default_factory=time.time)

    def totals(self, now: float | None = None) -> tuple[float, float]:
        """Dollars and running seconds so far."""
        gap = max(0.0, (now or time.time()) - self.at)
        return self.spent + self.rate * gap / 3600, self.ran + gap * self.running

    def changed(self, rate: float, running: bool, since: float | None = None) -> Meter:
        at = min(time.time(), max(self.at, since or time.time()))
        return Meter(rate, running, *self.totals(at), at)
