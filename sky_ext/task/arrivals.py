"""Where on a node a pipeline's task finds the results of the tasks before it."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass

from sky_ext.agent import filesystem
from sky_ext.task.spec import Bucket


@dataclass(frozen=True)
class Arrival:
    """A place on the node that shows the folder in which an earlier task's result has its names."""

    stage: int
    result: str  # This is the result's path or pattern.
    inside: str  # Only this part of the folder is shown, or all of it with ".".
    place: str
    is_project: bool = False  # The folder also holds the task's own files.


def split(result: str, is_literal: bool = False) -> tuple[str, list[str]]:
    """Return the folder in which a result has its names, and the parts of their pattern.

    A result such as `.` has no parts, since any name in the folder is its own.
    """
    parts = result.split("/")
    wild = (at for at, part in enumerate(parts) if filesystem.is_pattern(part) and not is_literal)
    first = next(wild, len(parts) - (parts[-1] not in (".", "..", "~")))
    return "/".join(parts[:first]) or ("/" if result.startswith("/") else "."), parts[first:]


def top(result: str) -> str:
    """Return a pattern for the names that a result has directly in its destination."""
    return next(iter(split(result)[1]), "*")


def is_same_bucket(one: Bucket, other: Bucket) -> bool:
    return (one.store, one.account, one.name) == (other.store, other.account, other.name)


def shows(mount: Bucket, destination: Bucket, result: str) -> bool:
    """Tell whether a mount is of the very folder that a result goes to, or of part of it."""
    ours, theirs = (posixpath.join("/b", each.prefix.strip("/")) for each in (mount, destination))
    ours, theirs = ours.rstrip("/"), theirs.rstrip("/")
    is_within = is_same_bucket(mount, destination) and filesystem.is_inside(ours, theirs)
    return is_within and filesystem.overlap(ours, "/".join([theirs, *split(result)[1]]))
