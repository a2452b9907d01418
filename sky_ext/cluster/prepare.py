"""Step 3 of a launch: files and buckets, and remembering them for `start`.

Setup itself is the first part of the job, so that it goes on with the laptop closed.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from sky_ext.cluster.buckets import attach, check
from sky_ext.cluster.nodes import files
from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.config import Config
from sky_ext.errors import UsageError
from sky_ext.events import Notice, Report
from sky_ext.state import rentals
from sky_ext.state.records import Rental
from sky_ext.task.model import Task
from sky_ext.task.stored import StoredTask

_LARGEST_SETUP_INPUT = 1 << 20


def check_inputs(task: Task) -> None:
    """Raise for what can be known to fail before anything is rented."""
    files.uploads(task)
    check.check(task)


def prepare(nodes: Fleet, task: Task, config: Config, report: Report) -> None:
    files.send(nodes, task, config, report)
    if task.buckets:
        attach.attach(nodes, task, config, report)


def remember(nodes: Fleet, task: Task) -> None:
    """Keep what `start` must repeat. A task with nothing of the kind leaves the earlier one."""
    if task.setup or task.file_mounts or task.buckets:
        mounts = {path: source.absolute() for path, source in task.file_mounts.items()}
        buckets = tuple(replace(bucket, uploads=()) for bucket in task.buckets)
        kept = Task(setup=task.setup, envs=task.envs, secrets=task.secrets, file_mounts=mounts)
        stored = StoredTask.of(replace(kept, buckets=buckets))
        nodes.rental = rentals.prepared(nodes.rental, stored, _setup_key(task))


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


def _setup_key(task: Task) -> str:
    """Changes with the script, its variables, and workdir files that it names, such as a
    requirements.txt."""
    digest = hashlib.sha256(json.dumps([task.setup, sorted(task.envs.items())]).encode())
    if isinstance(task.workdir, Path):
        for word in sorted(set(re.findall(r"[\w./-]{1,200}", task.setup or ""))):
            path = os.path.join(task.workdir, word.lstrip("/"))
            readable = os.path.isfile(path) and os.access(path, os.R_OK)
            if readable and os.path.getsize(path) < _LARGEST_SETUP_INPUT:
                digest.update(Path(path).read_bytes())
    return digest.hexdigest()
