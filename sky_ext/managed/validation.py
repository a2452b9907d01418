"""Checks a task file offline, and a pipeline also as `jobs launch` would check it."""

from __future__ import annotations

import os
from pathlib import Path

from sky_ext.errors import TaskError, UsageError
from sky_ext.managed import jobs_request
from sky_ext.planner import candidates
from sky_ext.task import top_level
from sky_ext.task.task import Task


def validate(path: str | os.PathLike[str]) -> tuple[str, ...]:
    """Check a task file offline. Return its warnings, or raise `TaskError` with all problems."""
    notices = candidates.validate(path)
    name, stages = top_level.outline_of_pipeline(Path(path))
    if not stages:
        return notices
    tasks = tuple(Task(**fields) for fields in stages)
    name = name or next((task.name for task in tasks if task.name), "job")
    try:
        _, warnings = jobs_request.check(jobs_request.JobsRequest(name, tasks))
    except UsageError as error:
        raise TaskError(f"{path}: {error.message}", error.hint) from error
    return (*notices, *(f"{path}: {text}" for text in dict.fromkeys(warnings)))
