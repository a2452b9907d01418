"""Keeps the paths of managed jobs' results in buckets, from what their heads say of the uploads.

remote/destinations.py does so for the results on this computer. A head is a stranger's, so it
chooses only a folder within a destination that the task has declared.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sky_ext.agent import filesystem
from sky_ext.cluster import buckets
from sky_ext.managed import head
from sky_ext.remote.destinations import name_within
from sky_ext.state import managed, rented
from sky_ext.state.managed import JobRecord
from sky_ext.task import node_paths
from sky_ext.task.spec import Bucket

_FOLDER = re.compile(r"[-\w]{0,100}")
_MALFORMED = (KeyError, TypeError, ValueError)


def in_buckets(job: JobRecord, uploads: Mapping[str, Any]) -> dict[str, str]:
    """Return the URL of each result that the head has uploaded, by its declared path."""
    found = {}
    for path, url in _destinations(job, job.stage).items():
        with suppress(*_MALFORMED):
            found[path] = _url(url, uploads["folders"][path], path)
    return found


def follow_moves(job: JobRecord, uploads: Mapping[str, Any]) -> None:
    """Correct the jobs whose results have made way for this one's. Call inside a transaction."""
    own = _destinations(job, job.stage)
    with suppress(*_MALFORMED):
        for move in uploads["moved"]:
            job_id, submitted = move["job"]  # Other computers have jobs of the same ids.
            for other in managed.by_ids([int(job_id)]):
                if other.submitted == submitted:
                    _move(other, own[move["path"]], move["folder"], move["entries"])


def has_moved(job: JobRecord, path: str, to: Bucket) -> bool:
    """Tell whether a result is known to be in a folder of its own in this destination."""
    at, usual = job.result_paths.get(path, ""), _url(buckets.url(to), "", path)
    return at != usual and at.startswith(f"{buckets.url(to)}/")


def _move(job: JobRecord, destination: str, folder: str, entries: Sequence[str]) -> None:
    """Correct the paths of these entries. Another of the job's tasks may have some that stay."""
    paths = dict(job.result_paths)
    for stage in range(job.stage + 1):
        for path, url in _destinations(job, stage).items():
            is_among = any(
                filesystem.overlap(str(e), node_paths.top_of_result(path)) for e in entries
            )
            if is_among and url == destination and paths.get(path) == _url(url, "", path):
                paths[path] = _url(url, folder, path)
    managed.put_job(replace(job, result_paths=paths))
    rented.mark_undelivered([job.submission])


def _destinations(job: JobRecord, stage: int) -> dict[str, str]:
    submission = managed.submission(job.submission)
    places = head.results_of(submission, job, submission.stages[stage].held.task)
    return {path: buckets.url(to) for path, to in places.items() if isinstance(to, Bucket)}


def _url(destination: str, folder: str, path: str) -> str:
    if not _FOLDER.fullmatch(folder):
        raise ValueError(folder)
    return posixpath.join(destination, folder, name_within(path)).rstrip("/")
