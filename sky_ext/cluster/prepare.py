"""Step 3 of a launch: files and buckets, and remembering them for `start`.

Setup itself is the first part of the job, so that it goes on with the laptop closed.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from sky_ext.cluster.buckets import attach, check
from sky_ext.cluster.jobs import results, stale
from sky_ext.cluster.jobs.setup_key import setup_key
from sky_ext.cluster.nodes import files
from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.config import Config
from sky_ext.errors import TaskError, UsageError
from sky_ext.events import Notice, Report
from sky_ext.state import rentals
from sky_ext.state.records import Rental
from sky_ext.task.task import StoredTask, Task


def check_inputs(task: Task) -> None:
    """Raise for what can be known to fail before anything is rented."""
    if task.pool:
        raise TaskError("The task describes a pool.", "Use `sky-ext jobs pool apply`.")
    files.uploads(task)
    check.check(task)
    results.buckets(task)


def prepare(nodes: Fleet, task: Task, config: Config, report: Report) -> str:
    """Return the commit that was checked out, if the workdir comes from git."""
    commit, changed = files.send(nodes, task, config, report)
    if changed:
        stale.mention_affected(nodes, report)
    nodes.call_all("remember_envs", envs=StoredTask.of(task).task.envs)
    if task.setup or task.file_mounts or task.buckets:  # else `start` repeats an earlier launch's
        nodes.rental = rentals.prepared(nodes.rental, _repeated(task), setup_key(task, commit))
    attach.attach(nodes, task, config, report)
    return commit


def prepare_again(nodes: Fleet, task: Task, config: Config, report: Report) -> None:
    """For a task from `recall`."""
    files.send(nodes, task, config, report)
    attach.attach(nodes, task, config, report)


def recall(rental: Rental, secrets: Mapping[str, str], report: Report) -> Task:
    if not rental.preparation:
        return Task()
    if missing := [name for name in rental.secrets_needed if name not in secrets]:
        raise UsageError(
            f"Secrets do not outlast a stop, and {rental.name!r} needs {', '.join(missing)}.",
            f"Add --secret {missing[0]}, or skip setup and mounts with --no-setup.",
        )
    task = rental.preparation.restored(secrets)
    for gone in [source for source in task.file_mounts.values() if not source.exists()]:
        report(Notice(f"{gone} no longer exists here, so it is not sent again.", warning=True))
    present = {path: source for path, source in task.file_mounts.items() if source.exists()}
    return replace(task, name="setup", file_mounts=present)


def _repeated(task: Task) -> StoredTask:
    mounts = {path: source.absolute() for path, source in task.file_mounts.items()}
    buckets = tuple(replace(bucket, uploads=()) for bucket in task.buckets)
    kept = Task(setup=task.setup, envs=task.envs, secrets=task.secrets, file_mounts=mounts)
    return StoredTask.of(replace(kept, buckets=buckets))
