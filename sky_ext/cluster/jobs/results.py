"""Before a job is sent: its results' destinations are checked, and the head is told of them."""

from __future__ import annotations

from typing import Any

from sky_ext.cluster import lookup
from sky_ext.cluster.buckets import stores
from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.config import Config
from sky_ext.errors import TaskError
from sky_ext.events import Notice, Report
from sky_ext.task.model import Bucket, Task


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
    rental, places = nodes.rental, []
    if task.local_results and rental.armed and rental.armed.down:
        from sky_ext.planner import results

        results.sparing([rental.offer], task, rental.armed, lookup.cloud_of(rental, config))
    for path, (bucket, access) in buckets(task).items():
        places.append({"path": path, "url": access.url, "location": stores.location(bucket)})
        source = {"rclone_url": config.rclone_url, "rclone_sha256": config.rclone_sha256}
        said = nodes.head.call(
            "reach_results", None, place=places[-1], options=access.options, **source
        )
        for warning in said:
            report(Notice(warning, warning=True))
    return {"local_results": list(task.local_results), "bucket_results": places}
