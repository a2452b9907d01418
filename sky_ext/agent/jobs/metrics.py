"""Reads a job's metrics on the head."""

from __future__ import annotations

from typing import Any


def begin(job_id: int) -> None:
    """Called before each `run`, in the job's own copy, and before checkpoints are put back."""


def finish(job: dict[str, Any], spec: dict[str, Any]) -> None:
    """Called once the job's processes have ended. What it puts into `job` is stored."""
