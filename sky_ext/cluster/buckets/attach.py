"""Puts a task's buckets on every node."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

from sky_ext import errors, parallel
from sky_ext.cluster import lookup
from sky_ext.cluster.buckets import stores
from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.config import Config
from sky_ext.events import Notice, Report, Step, Transfer
from sky_ext.offers import Feature
from sky_ext.remote import transfer
from sky_ext.remote.connection import Agent
from sky_ext.state import rentals
from sky_ext.task.spec import Bucket
from sky_ext.task.task import Task


def attach(nodes: Fleet, task: Task, config: Config, report: Report) -> None:
    if not task.buckets:
        return
    rental = nodes.rental
    if any(bucket.mode != "COPY" for bucket in task.buckets):
        nodes.rental = rentals.writing_back(rental)
    lacks = lookup.cloud_of(rental, config).lacks(Feature.FUSE, rental.offer)
    how = {
        "may_mount": not lacks and not rental.nodes[0].login.folder,
        "busy": any(job["ended"] is None for job in nodes.head.call("queue")),
        "interval": config.bucket_sync_interval,
        "rclone_url": config.rclone_url,
        "rclone_sha256": config.rclone_sha256,
    }
    used = {name for bucket in task.buckets for name in access_to(bucket, task).credentials}
    if exposed := sorted(name for name in used if task.envs.get(name) and "KEY_ID" not in name):
        text = f"Move {', '.join(exposed)} from envs to secrets: envs are stored on disk."
        report(Notice(text, warning=True))
    # One bucket may be at several paths, so those that make or fill it come first.
    for bucket in sorted(task.buckets, key=lambda each: (not each.uploads, not each.create)):
        _attach_one(nodes, bucket, access_to(bucket, task), how, report)


def access_to(bucket: Bucket, task: Task) -> stores.Access:
    return stores.access(bucket, {**task.envs, **task.secrets})


def sources(bucket: Bucket) -> list[transfer.Upload]:
    """One folder gives its content; a file, or each of several paths, goes in by its name."""
    folder = _staging(bucket)

    def destination(path: Path) -> str:
        return folder if len(bucket.uploads) == 1 and path.is_dir() else f"{folder}/{path.name}"

    found = [transfer.Upload.of(path, destination(path)) for path in bucket.uploads]
    if len({upload.destination for upload in found}) < len(found):
        cause = f"Two sources of the bucket {bucket.name!r} have the same name."
        raise errors.TaskError(cause, "Rename one, or put both in one folder.")
    return found


def _staging(bucket: Bucket) -> str:
    key = hashlib.sha256(repr((bucket.store, bucket.name, bucket.uploads)).encode()).hexdigest()
    return f"~/.sky_ext/bucket_sources/{key[:16]}"


def _attach_one(
    nodes: Fleet, bucket: Bucket, access: stores.Access, how: dict[str, Any], report: Report
) -> None:
    spec = {
        "path": bucket.path,
        "url": access.url,
        "location": stores.location(bucket),
        "mode": bucket.mode,
        "create": bucket.create,
        "public": bool(access.public_url),
        "access_hint": access.hint if access.public_url else "",
    }
    label, moved = f"Copying {access.url}", {}

    def place(agent: Agent) -> None:
        source = _staging(bucket) if bucket.uploads and agent is nodes.head else None
        for count in agent.stream(
            "attach", spec=spec, options=access.options, source=source, **how
        ):
            moved[agent.label] = int(count)
            report(Transfer(label, sum(list(moved.values())), None))
        for warning in agent.reply():
            report(Notice(f"On {agent.label}: {warning.rstrip('.')}.", warning=True))
        agent.unsaving = [mount for mount in agent.unsaving if mount.path != bucket.path]

    for upload in sources(bucket):
        transfer.sync([nodes.head], upload, report)
    report(Step(f"Attaching {access.url} at {bucket.path}"))
    first = nodes.agents[: 1 if bucket.create else 0]  # the head makes it, and fills it
    parallel.map_all(place, first)
    parallel.map_all(place, nodes.agents[len(first) :])
    if any(moved.values()):
        report(Transfer(label, sum(moved.values()), sum(moved.values())))
    if access.public_url and bucket.mode != "COPY":
        report(Notice(f"The task has no credentials for {access.url}, so it can only be read."))
