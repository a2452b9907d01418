"""Before a job is sent: its results' destinations are checked, and the head is told of them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sky_ext.cluster import lookup
from sky_ext.cluster.buckets import stores
from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.config import Config
from sky_ext.errors import NodeError, TaskError
from sky_ext.events import Notice, Report
from sky_ext.state import jobs
from sky_ext.state.jobs import Awaited
from sky_ext.state.records import Rental
from sky_ext.task.spec import Bucket
from sky_ext.task.task import StoredTask, Task


def buckets(task: Task) -> dict[str, tuple[Bucket, stores.Access]]:
    """Raises `TaskError` if the task lacks the credentials to write to one."""
    found = {}
    for path, place in task.results.items():
        if isinstance(place, Bucket):
            access = stores.access(place, {**task.envs, **task.secrets})
            if access.public_url:
                raise TaskError(f"Results that go to {access.url} need credentials.", access.hint)
            found[path] = place, access
    return found


def declare(nodes: Fleet, task: Task, config: Config, report: Report) -> dict[str, Any]:
    """Returns the part of the job's spec that is about its results."""
    rental = nodes.rental
    if task.local_results and rental.armed and rental.armed.down:
        from sky_ext.planner import results

        results.sparing([rental.offer], task, rental.armed, lookup.cloud_of(rental, config))
    folders = list(map(os.path.realpath, task.local_results.values()))
    return {
        "local_results": list(task.local_results),
        # The head learns which results share a folder, but not its name.
        "destinations": dict(
            zip(task.local_results, (str(folders.index(f)) for f in folders), strict=True)
        ),
        "bucket_results": reach(nodes, task, config, report),
        "volumes": list(task.volumes),
    }


def awaited(key: str, rental: Rental, task: Task) -> Awaited:
    """Return the record by which a job of this task is collected, whatever happens meanwhile."""
    to_buckets = {path: to for path, to in task.results.items() if isinstance(to, Bucket)}
    uploads = StoredTask.of(Task(envs=task.envs, secrets=task.secrets, results=to_buckets))
    record = Awaited(key, rental.name_on_cloud, task.local_results, drives=task.drives)
    return replace(record, uploads=uploads) if to_buckets else record


def reach_again(nodes: Fleet, secrets: Mapping[str, str], config: Config, report: Report) -> None:
    """Give the head the keys for results that it has yet to upload, since a stop wipes them."""
    waiting = (each.uploads for each in jobs.awaited(nodes.rental.name_on_cloud))
    for uploads in (each for each in waiting if each and secrets.keys() >= {*each.secret_names}):
        try:
            reach(nodes, uploads.restored(secrets), config, report)
        except NodeError as error:
            report(Notice(error.message, warning=True))


def reach(nodes: Fleet, task: Task, config: Config, report: Report) -> list[dict[str, str]]:
    """Give the head the keys of the buckets that results go to. Returns those places."""
    places = []
    for path, (bucket, access) in buckets(task).items():
        places.append({"path": path, "url": access.url, "location": stores.location(bucket)})
        source = {"rclone_url": config.rclone_url, "rclone_sha256": config.rclone_sha256}
        said = nodes.head.call(
            "reach_results", None, place=places[-1], options=access.options, **source
        )
        for warning in said:
            report(Notice(warning, warning=True))
    return places
