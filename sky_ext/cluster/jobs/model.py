"""What `launch`, `exec` and `start` return."""

from __future__ import annotations

from dataclasses import dataclass

from sky_ext.state.jobs import Job


@dataclass(frozen=True)
class Result:
    cluster: str
    job: Job | None  # as it ended or, if detached, as submitted; None with nothing to run
