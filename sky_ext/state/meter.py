"""Estimates spend from each rate that we saw, for as long as we believed it."""

from __future__ import annotations

import functools
import math
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

_MOST_MARKS = 200

# WSL and Docker Desktop are VMs, which stand still while their host sleeps.
_PAUSING_KERNELS = ("microsoft", "linuxkit")


@dataclass(frozen=True)
class Uptime:
    """A reading of a clock that nobody can set, and that runs on while this computer sleeps."""

    boot: str  # Only readings of one boot can be compared.
    seconds: float


@dataclass(frozen=True)
class Meter:
    """What a rental has cost up to `at`, and the rate at which that grows."""

    rate: float = 0.0  # This is dollars an hour for the whole cluster, as of `at`.
    running: bool = False
    spent: float = 0.0
    ran: float = 0.0  # This is in seconds.
    at: float = field(default_factory=time.time)
    uptime: Uptime | None = None  # This is this computer's uptime at `at`.
    # These are the time and the spend at each change of rate.
    marks: tuple[tuple[float, float], ...] = ()
    unproven: float = 0.0  # It may have cost this much more, since nobody saw its bill end.

    def now(self) -> float:
        """Return the time of day, counted on from `at`, or after a restart from the wall clock."""
        present = uptime()
        if present and self.uptime and present.boot == self.uptime.boot:
            return self.at + present.seconds - self.uptime.seconds
        return time.time()

    def totals(self, now: float | None = None) -> tuple[float, float]:
        """Return the dollars and the running seconds so far."""
        gap = max(0.0, (now or self.now()) - self.at)
        return self.spent + self.rate * gap / 3600, self.ran + gap * self.running

    def changed(self, rate: float, running: bool, since: float | None = None) -> Meter:
        """Return the meter with a new rate, from now or from `since`.

        The same rate changes nothing, so a look at a wrong wall clock leaves no trace.
        """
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
        """Return the meter with the totals that a node has counted."""
        counted = replace(self, spent=spent, ran=ran, unproven=0.0)
        return replace(counted, at=self.now(), uptime=_uptime(ago=0.0))


def _uptime(ago: float) -> Uptime | None:
    present = uptime()
    return present and replace(present, seconds=present.seconds - ago)


def uptime() -> Uptime | None:
    """Return a reading of this computer's uptime, or None where it has no such clock."""
    if not (boot := _boot()):
        return None
    if sys.platform == "darwin":  # Its `time.monotonic` leaves sleep out, as Linux's does.
        return Uptime(boot, time.clock_gettime(time.CLOCK_MONOTONIC_RAW))
    return Uptime(boot, time.clock_gettime(time.CLOCK_BOOTTIME))


@functools.cache
def _boot() -> str:
    """Return an id of this boot, or an empty text if the uptime cannot be trusted."""
    if sys.platform == "darwin":
        asked = ["/usr/sbin/sysctl", "-n", "kern.bootsessionuuid"]
        return subprocess.run(asked, capture_output=True, text=True).stdout.strip()
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    pauses = any(word in os.uname().release.lower() for word in _PAUSING_KERNELS)
    return boot_id.read_text().strip() if boot_id.exists() and not pauses else ""
