"""Says what a command asks for in vain, since the cluster exists already."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from sky_ext.events import Notice, Report
from sky_ext.state.records import Rental
from sky_ext.task import usage
from sky_ext.task.spec import NOTIFY_SECRET, Limits
from sky_ext.task.task import Task


def mention_keys(task: Task, use: usage.Use, rental: Rental, report: Report) -> None:
    """Report the keys that are not applied. What the cluster has already is not among them."""
    for notice in usage.review(_lacking(task, rental), use):
        report(Notice(notice))


def mention_values(given: Mapping[str, str], setup: Task, report: Report) -> None:
    """Report the variables that `start` was given, and that the setup it repeats does not get."""
    used = {**setup.envs, **setup.secrets}
    unused = [name for name in given if name != NOTIFY_SECRET and used.get(name) != given[name]]
    if unused:
        text = (
            f"Ignored here: {', '.join(unused)}. `start` takes only the secrets of the setup that "
            "it repeats. `sky-ext launch` changes a cluster's variables."
        )
        report(Notice(text, warning=True))


def _lacking(task: Task, rental: Rental) -> Task:
    """Return the task without the parts that the cluster was launched with."""
    had = rental.preparation.task if rental.preparation else Task()
    candidates = tuple(
        replace(
            each,
            ports=tuple(set(each.ports) - set(rental.request.ports)),
            labels=dict(each.labels.items() - rental.labels.items()),
        )
        for each in task.candidates
    )
    settings = task.cloud_settings.get(rental.offer.cloud, {})
    same_settings = all(rental.cloud_settings.get(key) == settings[key] for key in settings)
    return replace(
        task,
        setup=None if task.setup == had.setup else task.setup,
        file_mounts={k: v for k, v in task.file_mounts.items() if k not in had.file_mounts},
        buckets=tuple(e for e in task.buckets if replace(e, uploads=()) not in had.buckets),
        candidates=candidates,
        cloud_settings={} if same_settings else task.cloud_settings,
        limits=Limits() if task.limits.over(rental.limits) == rental.limits else task.limits,
    )
