"""A job's declared results on the head: sent to buckets, and kept through a stop."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from typing import Any

from . import blocks, downloads, handover, jobs, node, rclone, rclone_version, signatures
from .wire import Refusal

_KEPT = f"{node.LASTING}/kept_results"


def reach_bucket(
    place: dict[str, str], options: dict[str, str], rclone_url: str, rclone_sha256: str
) -> list[str]:
    """Take the credentials, before the job spends anything. Returns warnings."""
    warnings = rclone_version.choose(rclone_url, rclone_sha256)
    remote = _remote(place)
    remote.configure(options)
    try:
        try:
            remote.probe()
        except rclone.Missing:
            remote.create()
    except rclone.Failure as error:
        hint = "Check the bucket's name, the endpoint and the credentials in the task's secrets."
        raise Refusal(f"Results cannot go to {place['url']}: {error}.", hint) from None
    return warnings


def upload(job: dict[str, Any]) -> list[str]:
    """Returns warnings. After a failure they stay uncollected, so no autodown deletes them."""
    warnings, failed = [], False
    for place in handover.uncollected().get(job["id"], {}).get("buckets", ()):
        try:
            folder, names = _files(job, place["path"])
            if not names:
                warnings.append(f"the result {place['path']} was not found")
                continue
            for _ in _remote(place).upload(folder, names, True, lambda _: handover.note_fetch()):
                pass
        except (Refusal, OSError) as error:
            failed = True
            warnings.append(f"the result {place['path']} is not saved to {place['url']}: {error}")
    if not failed:
        handover.settle(job["id"], "buckets")
    return warnings


def keep() -> None:
    """Before a stop that wipes the root disk, copy uncollected results out of its way."""
    if not os.path.islink(node.LASTING):
        return
    for job_id, left in handover.uncollected().items():
        for path in [*left["local"], *(place["path"] for place in left["buckets"])]:
            with suppress(Refusal, OSError):
                folder, names = _files(jobs.get(job_id), path)
                for file in (os.path.join(folder, name) for name in names):
                    if os.stat(file).st_dev != os.stat(node.LASTING).st_dev:
                        os.makedirs(os.path.dirname(_KEPT + file), exist_ok=True)
                        shutil.copy2(file, _KEPT + file)


def restore() -> None:
    """Put them back. A file that is there again is newer."""
    for parent, _, names in os.walk(_KEPT):
        for kept in (f"{parent}/{name}" for name in names):
            if not os.path.lexists(file := kept[len(_KEPT) :]):
                os.makedirs(os.path.dirname(file), exist_ok=True)
                shutil.copy2(kept, file)
    shutil.rmtree(_KEPT, ignore_errors=True)


def _files(job: dict[str, Any], path: str) -> tuple[str, list[str]]:
    """A folder, and the names in it that a path or pattern stands for, as a download has them."""
    found = downloads.find(os.path.join(job.get("workdir") or "", path))
    root = found["root"]
    folder = root if found["is_pattern"] or path == "." else os.path.dirname(root)
    files = [
        blocks.join(root, name)
        for name, (signature, _) in found["files"].items()
        if not signatures.is_folder(signature)
    ]
    return folder, [os.path.relpath(file, folder) for file in files if os.path.isfile(file)]


def _remote(place: dict[str, str]) -> rclone.Remote:
    return rclone.Remote(f"results-{blocks.key(place['url'])[:16]}", place["location"])
