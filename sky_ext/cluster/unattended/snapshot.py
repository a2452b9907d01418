"""A copy of a task's local files, so that every attempt runs what was submitted."""

from __future__ import annotations

import os
import shutil
from dataclasses import replace
from pathlib import Path

from sky_ext import home
from sky_ext.agent.sync import signatures
from sky_ext.cluster import files
from sky_ext.errors import TaskError
from sky_ext.events import Report, Step
from sky_ext.remote import listing, transfer
from sky_ext.task.task import Task

_NOTICEABLE_BYTES = 100 << 20


def take(task: Task, handle: str, report: Report) -> Task:
    """The task, with each local path replaced by its copy. Only what a sync sends is copied."""
    workdir = [task.workdir] if isinstance(task.workdir, Path) else []
    uploads = [path for bucket in task.buckets for path in bucket.uploads]
    files.remember_secrets(task)
    listed = {path: listing.read(path) for path in (*workdir, *task.file_mounts.values(), *uploads)}
    size = sum(signatures.size(each) for found in listed.values() for each in found.files.values())
    for found in listed.values():
        transfer.mention_secrets(files.less_those_named(found, task), report)
    _check_room(size)
    if size > _NOTICEABLE_BYTES:
        report(Step(f"Copying {size / 1e9:.1f} GB of files, so that later edits change nothing"))
    copies = {
        path: folder(handle) / str(number) / (path.name or "folder")
        for number, path in enumerate(listed)
    }
    try:
        for path, found in listed.items():
            _copy(found, copies[path])
    except BaseException as error:
        remove(handle)
        if isinstance(error, OSError):
            cause = f"Cannot copy {error.filename}: {error.strerror}."
            raise TaskError(cause, "Mend that, or list the path in .skyignore.") from error
        raise
    return replace(
        task,
        workdir=copies[workdir[0]] if workdir else task.workdir,
        file_mounts={place: copies[path] for place, path in task.file_mounts.items()},
        buckets=tuple(
            replace(bucket, uploads=tuple(copies[path] for path in bucket.uploads))
            for bucket in task.buckets
        ),
    )


def folder(handle: str) -> Path:
    return home.path() / listing.SNAPSHOTS / handle


def remove(handle: str) -> None:
    shutil.rmtree(folder(handle), ignore_errors=True)


def _check_room(size: int) -> None:
    if size > (free := shutil.disk_usage(home.folder(listing.SNAPSHOTS)).free):
        raise TaskError(
            f"The task's files take {size / 1e9:.1f} GB, and {home.path()} has room for a copy "
            f"of {free / 1e9:.1f} GB.",
            "Put large data in a bucket, and leave it out with .skyignore.",
        )


def _copy(found: listing.Listing, target: Path) -> None:
    target.parent.mkdir(parents=True)
    for name, signature in found.files.items():
        if signatures.is_folder(signature):  # writable, so that the copy can be removed
            os.mkdir(target / name, signatures.mode(signature) | 0o700)
        else:
            shutil.copy2(found.path(name), target / name, follow_symlinks=False)
