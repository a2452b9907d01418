"""An estimate of spend: each rate that we saw, for as long as we believed it."""

from __future__ import annotations

import functools
import math
import os
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

_MOST_MARKS = 200


@dataclass(frozen=True)
class Uptime:
    """A reading of a clock that nobody can set, and that runs on while this computer sleeps."""

    boot: str  # only readings of one boot can be compared
    seconds: float


@dataclass(frozen=True)
class Meter:
    rate: float = 0.0  # dollars an hour for the whole cluster, as of `at`
    running: bool = False
    spent: float = 0.0
    ran: float = 0.0  # seconds
    at: float = field(default_factory=time.time)
    uptime: Uptime | None = None  # this computer's, at `at`
    marks: tuple[tuple[float, float], ...] = ()  # the time and the spend at each change of rate
    unproven: float = 0.0  # It may have cost this much more, since nobody saw its bill end.

    def now(self) -> float:
        """The time of day, counted on from `at`. Only a restart leaves it to the wall clock."""
        present = uptime()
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
        return Meter(rate, running, spent, ran, at, _uptime(ago=now - at), marks, self.unproven)

    def stopped_between(self, rate: float, earliest: float, latest: float | None) -> Meter:
        """Return it with the machines off since `earliest`, and the rest of the gap unproven."""
        least, most = (self.changed(rate, False, since) for since in (earliest, latest))
        gap = max(0.0, most.totals()[0] - least.totals()[0])
        return replace(least, unproven=self.unproven + gap)

    def corrected(self, spent: float, ran: float) -> Meter:
        """With the totals that a node has counted."""
        counted = replace(self, spent=spent, ran=ran, unproven=0.0)
        return replace(counted, at=self.now(), uptime=_uptime(ago=0.0))


def _uptime(ago: float) -> Uptime | None:
    present = uptime()
    return present and replace(present, seconds=present.seconds - ago)


# WSL and Docker Desktop are VMs, which stand still while their host sleeps.
_PAUSING_KERNELS = ("microsoft", "linuxkit")


def uptime() -> Uptime | None:
    """None where there is no such clock."""
    if not (boot := _boot()):
        return None
    if sys.platform == "darwin":  # whose `time.monotonic` leaves sleep out, like Linux's
        return Uptime(boot, time.clock_gettime(time.CLOCK_MONOTONIC_RAW))
    return Uptime(boot, time.clock_gettime(time.CLOCK_BOOTTIME))


@functools.cache
def _boot() -> str:
    if sys.platform == "darwin":
        import subprocess

        asked = ["/usr/sbin/sysctl", "-n", "kern.bootsessionuuid"]
        return subprocess.run(asked, capture_output=True, text=True).stdout.strip()
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    pauses = any(word in os.uname().release.lower() for word in _PAUSING_KERNELS)
    return boot_id.read_text().strip() if boot_id.exists() and not pauses else ""
