"""Makes a node's copy of a bucket show the results that its job counts on, and no other job's.

result_upload.py moves a job's results aside when another job's arrive. Its ledger names their new
folder before the first of them is deleted, and says that they have left before the first of the
others arrives. So the ledger, read after a copy is made, tells what that copy may hold.
"""

from __future__ import annotations

import posixpath
from collections.abc import Iterator
from typing import Any, NamedTuple

from .. import filesystem
from ..wire import Refusal
from . import result_upload
from .rclone import Remote


class Fault(NamedTuple):
    """A part of a copy that may not be what its job counts on."""

    name: str  # This is its path in the copy, which is "." for all of that.
    source: Remote | None  # The right files are there. With None, there should be none.
    is_foreign: bool  # It may hold another job's files. Otherwise it may only lack some.
    cause: str


def faults(remote: Remote, inputs: list[dict[str, Any]]) -> Iterator[Fault]:
    """Yield what is to be mended in a copy of `remote` that has just been made.

    Each input is a task that has sent results to a `location`, as task/spec.py describes it.
    """
    for location in dict.fromkeys(each["location"] for each in inputs):
        place = Remote(remote.key, location)
        wanted = [each for each in inputs if each["location"] == location]
        jobs = list(result_upload.read_ledger(place, location)["jobs"].values())
        for entry, maker in _makers(jobs, wanted).items():
            top = f"{location}/{entry}"
            if filesystem.overlap(top, remote.location) and (name := _name(top, remote.location)):
                inside = posixpath.relpath(posixpath.join(remote.location, name), location)
                yield from _judge(place, maker, name, inside)


def refusal(fault: Fault, path: str) -> Refusal:
    """Return the error for a mount, which cannot be mended, since that would be written back."""
    return Refusal(
        f"{posixpath.normpath(f'{path}/{fault.name}')} would not have the results that the job "
        f"counts on, since {fault.cause}.",
        "Give that bucket `mode: COPY`, which finds them wherever they are.",
    )


def _makers(jobs: list[dict[str, Any]], wanted: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the job that each name should be from, or None where another job has one in error."""
    patterns = {pattern for each in wanted for pattern in each["names"]}
    found: dict[str, Any] = {
        entry: None
        for job in jobs
        if job["is_current"] and "job" in job
        for entry in job["entries"]
        if any(filesystem.overlap(entry, pattern) for pattern in patterns)
    }
    latest = {}  # A rerun replaces what its task made before.
    for job in sorted(jobs, key=lambda each: each["ended"]):
        if job["succeeded"] and "job" in job:
            latest[(*job["job"], job.get("stage", 0))] = job
    keys = [(each["job"], each["submitted"], each["stage"]) for each in wanted]
    for job in (latest[key] for key in keys if key in latest):
        found.update(dict.fromkeys(job["entries"], job))
    return found


def _name(top: str, copied: str) -> str:
    """Return the part of a copy that shows this object or folder, if any does."""
    if filesystem.is_inside(top, copied):
        return posixpath.relpath(top, copied)
    return "." if filesystem.is_inside(copied, top) else ""


def _judge(place: Remote, maker: dict[str, Any] | None, name: str, inside: str) -> Iterator[Fault]:
    if not maker:
        yield Fault(name, None, True, "another job has put its own there")
    elif maker["folder"]:  # While it is still current, the move has begun or was cut off.
        whose, folder = f"the results of {maker['label']}", place.at(maker["folder"])
        if not (maker["is_current"] or folder.entries()):
            raise _gone(maker, folder)
        cause = f"{whose} have moved to {folder.location}"
        yield Fault(name, folder.at(inside), not maker["is_current"], cause)
    elif not maker["is_current"]:
        raise _gone(maker, place)


def _gone(maker: dict[str, Any], place: Remote) -> Refusal:
    again = f"sky-ext jobs rerun {maker['job'][0]} --from {maker.get('stage', 0) + 1}"
    return Refusal(
        f"The job counts on the results of {maker['label']}, which are gone from {place.location}.",
        f"`{again}` makes them again.",
    )
