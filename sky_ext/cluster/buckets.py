"""The launcher's side of buckets."""

from __future__ import annotations

from sky_ext.cluster.fleet import Fleet
from sky_ext.config import Config
from sky_ext.events import Report
from sky_ext.task.model import Task


def check(task: Task) -> None:
    """Raise `TaskError` for what can be known to fail before anything is rented."""
    raise NotImplementedError


def attach(nodes: Fleet, task: Task, config: Config, report: Report) -> None:
    """Put the task's buckets on every node, and set and save `record.writes_back`."""
    raise NotImplementedError


def save(nodes: Fleet, config: Config, force: bool, report: Report) -> None:
    """Write back before a stop or down. `nodes` is not connected yet. Raises unless `force`."""
    raise NotImplementedError
