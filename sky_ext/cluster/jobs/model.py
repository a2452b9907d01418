"""A job, as the API returns it."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any, Literal

JobCause = Literal["exit", "lost", "cancelled", "stopped", "limit"]


@dataclass(frozen=True)
class Job:
    id: int
    name: str | None
    status: str  # PENDING, SETTING_UP, RUNNING, SUCCEEDED, FAILED, FAILED_SETUP or CANCELLED
    user: str
    num_nodes: int
    gpus: float  # per node
    submitted: float  # times are Unix seconds, by the head's clock
    started: float | None
    ended: float | None
    exit_code: int | None  # None until it has ended
    reason: str
    setup_skipped: bool | None = None
    cause: JobCause | None = None  # what ended it

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Job:
        return cls(**{item.name: data[item.name] for item in fields(cls) if item.name in data})


@dataclass(frozen=True)
class Result:
    cluster: str
    job: Job | None  # as it ended or, if detached, as submitted; None with nothing to run
