"""The launcher's side of buckets: checking them, attaching them, and saving them at the end."""

from __future__ import annotations

import hashlib
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

from sky_ext import errors, names, parallel
from sky_ext.cluster import guards, stored, stores, submitting
from sky_ext.cluster.fleet import Fleet
from sky_ext.config import Config
from sky_ext.events import Notice, Report, Step, Transfer
from sky_ext.provision.instances import InstanceState
from sky_ext.provision.offers import Feature
from sky_ext.remote import transfer
from sky_ext.remote.connection import Agent
from sky_ext.state import database
from sky_ext.state.records import Record, Status
from sky_ext.task.model import Bucket, Task

_PROBE_SECONDS = 3


def check(task: Task) -> None:
    """Raise `TaskError` for what can be known to fail before anything is rented."""
    accesses = [_access(bucket, task) for bucket in task.buckets]
    for bucket in task.buckets:
        _sources(bucket)
        if bucket.mode != "COPY" and (other := next(_occupants(bucket, task), None)):
            raise errors.TaskError(
                f"A bucket cannot be mounted at {bucket.path}, since the task also puts {other}.",
                "Give the bucket an empty folder of its own, or list those files in .skyignore.",
            )
    parallel.map_all(lambda pair: _check_is_public(*pair), zip(task.buckets, accesses, strict=True))


def attach(nodes: Fleet, task: Task, config: Config, report: Report) -> None:
    """Put the task's buckets on every node, and set and save `record.writes_back`."""
    record = nodes.record
    if any(bucket.mode != "COPY" for bucket in task.buckets):
        record.writes_back, record.saved_for = True, None
        database.save(record)
    lacks = stored.cloud_of(record, config).lacks(Feature.FUSE, stored.offer_of(record))
    how = {
        "may_mount": not lacks and not record.nodes[0].login.folder,
        "busy": any(job["ended"] is None for job in nodes.head.call("queue")),
        "interval": config.bucket_sync_interval,
        "rclone_url": config.rclone_url,
        "rclone_sha256": config.rclone_sha256,
    }
    used = {name for bucket in task.buckets for name in _access(bucket, task).credentials}
    if exposed := sorted(name for name in used if task.envs.get(name) and "KEY_ID" not in name):
        text = f"Move {', '.join(exposed)} from envs to secrets: envs are stored on disk."
        report(Notice(text, warning=True))
    # One bucket may be at several paths, so those that make or fill it come first.
    for bucket in sorted(task.buckets, key=lambda each: (not each.uploads, not each.create)):
        _attach_one(nodes, bucket, _access(bucket, task), how, report)


def save(nodes: Fleet, config: Config, force: bool, report: Report) -> None:
    """Write back before a stop or down. `nodes` is not connected yet. Raises unless `force`."""
    record = nodes.record
    report(Step(f"Saving {record.name}'s files to its buckets"))
    problems = _reach(nodes, config, report)
    if not force:  # the jobs are ended only once it looks as if this will not be refused
        problems += _flush(nodes, final=False)
    if force or not problems:
        with suppress(errors.NodeError, KeyError):  # a lost head has no jobs
            nodes.head.call("cancel", job_ids=None, reason="the cluster is being shut off")
        problems += _flush(nodes, final=True)
    record.saved_for = None if problems else record.up_since
    if record.status is Status.STOPPED and not problems:
        record.stop_cause = guards.BY_USER  # `stop` clears the reason that says so
    with suppress(errors.StateError):
        database.save(record)
    lines = "".join(f"\n  {problem}." for problem in problems)
    message = f"Cluster {record.name!r} may hold files that are not in its buckets:{lines}"
    if problems and force:
        report(Notice(message, warning=True))
    elif problems:
        secrets = "".join(f" --secret {name}" for name in submitting.secrets_needed(record))
        raise errors.ClusterError(
            message,
            f"It is kept, and still bills. `sky-ext start {record.name}{secrets}`, or a launch "
            "with those buckets, saves them, and `sky-ext download` fetches them. To go ahead "
            "without them, add --force.",
        )


def _access(bucket: Bucket, task: Task) -> stores.Access:
    return stores.access(bucket, {**task.envs, **task.secrets})


def _occupants(bucket: Bucket, task: Task) -> Iterator[str]:
    """What else the task puts at a mount's path, below it, or around it."""
    here = PurePosixPath(bucket.path)
    if PurePosixPath(submitting.WORKDIR).is_relative_to(here):
        yield "its workdir there"
    for other in task.buckets:
        if other is not bucket and PurePosixPath(other.path).is_relative_to(here):
            yield f"a bucket at {other.path}"
    around = [task.workdir] if here.is_relative_to(submitting.WORKDIR) else []
    for upload in submitting.uploads(replace(task, workdir=next(iter(around), None))):
        for name in upload.files:
            path = posixpath.normpath(f"{upload.destination}/{name}")
            if path.startswith(f"{bucket.path}/"):
                yield f"{path} there"


def _check_is_public(bucket: Bucket, access: stores.Access) -> None:
    """Only a clear refusal counts: the nodes may reach what this machine cannot."""
    if not access.public_url:
        return
    import requests

    listing = {"prefix": bucket.prefix, "max-keys": "1"}
    refusals = [401, 403]
    if bucket.store == "azure":  # which answers for a private container as for a missing one
        listing = {"restype": "container", "comp": "list", "maxresults": "1"}
        refusals += [404, 409]
    with suppress(requests.RequestException):
        answer = requests.get(access.public_url, listing, timeout=_PROBE_SECONDS)
        one = f"{access.public_url}/{quote(bucket.prefix)}"
        if answer.status_code in refusals and not (
            bucket.prefix and requests.head(one, timeout=_PROBE_SECONDS).ok
        ):
            cause = f"{access.url} is not public, and the task has no credentials for it."
            raise errors.TaskError(cause, access.hint)


def _sources(bucket: Bucket) -> list[transfer.Upload]:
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

    for upload in _sources(bucket):
        transfer.sync([nodes.head], upload, report)
    report(Step(f"Attaching {access.url} at {bucket.path}"))
    first = nodes.agents[: 1 if bucket.create else 0]  # the head makes it, and fills it
    parallel.map_all(place, first)
    parallel.map_all(place, nodes.agents[len(first) :])
    if any(moved.values()):
        report(Transfer(label, sum(moved.values()), sum(moved.values())))
    if access.public_url and bucket.mode != "COPY":
        report(Notice(f"The task has no credentials for {access.url}, so it can only be read."))


def _reach(nodes: Fleet, config: Config, report: Report) -> list[str]:
    """Connect to the nodes that run. Returns what is wrong with those that cannot be asked."""
    from sky_ext.cluster import refresh

    record = nodes.record
    if record.status is not Status.STOPPED and not nodes.connect():
        return []
    cloud = stored.cloud_of(record, config)
    instances = cloud.api.query_instances(record.name_on_cloud, record.provider_config)
    states = {key: each.state for key, each in instances.items()}
    if not set(states.values()) - {InstanceState.DELETING}:
        return []
    refresh.one(record, config, report)  # learns new addresses, or why it stopped
    if record.status is Status.STOPPED:
        stopped = "it is stopped, and its last write-back failed or is not known"
        return [] if _saved_before_stop(record) else [stopped]
    return [
        f"{names.label(rank)} does not answer ({error.message.rstrip('.')})"
        for rank, error in nodes.connect().items()
        if record.nodes[rank].instance_id in states and not _saved_before_stop(record)
    ]


def _saved_before_stop(record: Record) -> bool:
    """By our own flush, or by the word that the head left on its console."""
    ours = record.stop_cause == guards.BY_USER and record.saved_for == record.up_since
    return ours or (record.reason.startswith("stopped itself") and "bucket" not in record.reason)


def _flush(nodes: Fleet, final: bool) -> list[str]:
    agents, problems = nodes.agents, []
    outcomes = parallel.attempt_all(lambda agent: agent.call("flush", final=final), agents)
    for agent, outcome in zip(agents, outcomes, strict=True):
        if isinstance(outcome, errors.NodeError):
            problems.append(outcome.message.rstrip("."))
        elif isinstance(outcome, Exception):
            raise outcome
        else:
            problems += [f"{agent.label}: {sentence}" for sentence in outcome]
    return problems
