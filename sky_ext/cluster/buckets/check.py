"""What can be known to be wrong with a task's buckets before anything is rented."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath
from urllib.parse import quote

from sky_ext import errors, parallel
from sky_ext.cluster.buckets import stores
from sky_ext.cluster.buckets.attach import access_to, sources
from sky_ext.cluster.nodes import files
from sky_ext.task.spec import Bucket
from sky_ext.task.task import Task

_PROBE_SECONDS = 3


def check(task: Task) -> None:
    accesses = [access_to(bucket, task) for bucket in task.buckets]
    for bucket in task.buckets:
        sources(bucket)
        if bucket.mode != "COPY" and (other := next(_occupants(bucket, task), None)):
            raise errors.TaskError(
                f"A bucket cannot be mounted at {bucket.path}, since the task also puts {other}.",
                "Give the bucket an empty folder of its own, or list those files in .skyignore.",
            )
    parallel.map_all(lambda pair: _check_is_public(*pair), zip(task.buckets, accesses, strict=True))


def _occupants(bucket: Bucket, task: Task) -> Iterator[str]:
    """What else the task puts at a mount's path, below it, or around it."""
    here = PurePosixPath(bucket.path)
    if PurePosixPath(files.WORKDIR).is_relative_to(here):
        yield "its workdir there"
    for other in task.buckets:
        if other is not bucket and PurePosixPath(other.path).is_relative_to(here):
            yield f"a bucket at {other.path}"
    around = [task.workdir] if here.is_relative_to(files.WORKDIR) else []
    for upload in files.uploads(replace(task, workdir=next(iter(around), None))):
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
