"""A clock that nobody can set, and that runs on while this computer sleeps."""

from __future__ import annotations

import functools
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

# WSL and Docker Desktop are VMs, which stand still while their host sleeps.
_PAUSING_KERNELS = ("microsoft", "linuxkit")


@dataclass(frozen=True)
class Uptime:
    boot: str  # only readings of one boot can be compared
    seconds: float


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
