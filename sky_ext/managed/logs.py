"""Where the logs of managed jobs and of pool workers are kept."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from sky_ext import home, waiting
from sky_ext.cluster import logcopy
from sky_ext.state.machines import Machine


def of_job(job_id: int) -> Path:
    return home.path() / "logs" / "jobs" / f"{int(job_id)}.log"


def of_worker(machine: Machine) -> Path:
    return home.path() / "logs" / "workers" / f"{machine.owner.id}-{machine.number}.log"


def remark(file: Path, text: str) -> None:
    """A courtesy, which a full disk must not turn into a failure."""
    for _ in waiting.poll(1, 0.02, 0.1):
        with suppress(OSError), logcopy.opened(file) as copy:
            if copy:
                copy.remark(" ".join(text.split()))
                return
