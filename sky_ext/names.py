"""The names of clusters and nodes: for users, in messages, and on a cloud.

A name on a cloud holds the cluster's name, the owner id and a nonce. On Vast it is the only tag, so
it must be enough to recognise a machine with no record.
"""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from sky_ext.errors import UsageError

MAX_NAME = 63
MAX_SLUG = 30  # This keeps a node's name within the 60 characters that every cloud takes.
_NAME = re.compile(r"[a-zA-Z]([-_.a-zA-Z0-9]*[a-zA-Z0-9])?")
_ON_CLOUD = re.compile(r"(sx-([a-z0-9-]+)-([0-9a-f]{8})-[0-9a-f]{6})(-[a-z0-9-]+)?")
_CLOUDS = {"kubernetes": "k8s"}  # SkyPilot has both spellings.
_foreign: ContextVar[str] = ContextVar("foreign", default="")


class CloudName(NamedTuple):
    name_on_cloud: str
    slug: str
    owner: str


def check(name: str, kind: str = "cluster") -> str:
    """Return the name, or raise if it is not a valid one."""
    if len(name) > MAX_NAME or not _NAME.fullmatch(name):
        raise UsageError(
            f"{name!r} is not a valid {kind} name.",
            f"Use up to {MAX_NAME} letters, digits, '-', '_' or '.'; start with a letter and end "
            f"with a letter or digit, as in {slug(name)!r}.",
        )
    return name


def cloud(name: str) -> str:
    """Return the name of the provisioner that a user means."""
    return _CLOUDS.get(name.lower(), name.lower())


def is_wildcard(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


def selects(patterns: Sequence[str], name: str) -> bool:
    """Tell whether a pattern matches the name. An empty list of patterns selects all."""
    return not patterns or any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def slug(name: str) -> str:
    """Return the name in the alphabet that every cloud accepts."""
    plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).lstrip("0123456789-")
    return plain[:MAX_SLUG].rstrip("-") or "cluster"


def on_cloud(name: str, owner: str) -> str:
    """Make a name for the cloud. Each is new, so that a reused name never adopts old machines."""
    return f"sx-{slug(name)}-{owner}-{os.urandom(3).hex()}"


def parse(resource_name: str) -> CloudName | None:
    """Recognise a name from `on_cloud`, with or without a suffix such as `-head` or `-net`."""
    if (foreign := _foreign.get()) and resource_name.rpartition("-")[0] == foreign:
        return CloudName(foreign, foreign, "")
    match = _ON_CLOUD.fullmatch(resource_name)
    return CloudName(match[1], match[2], match[3]) if match else None


@contextmanager
def recognising(name_on_cloud: str) -> Iterator[None]:
    """Make `parse` recognise the parts of one cluster that SkyPilot named, inside the block."""
    token = _foreign.set(name_on_cloud)
    try:
        yield
    finally:
        _foreign.reset(token)


def node(name_on_cloud: str, rank: int) -> str:
    """Return a node's name on the cloud."""
    return f"{name_on_cloud}-head" if rank == 0 else f"{name_on_cloud}-worker-{rank}"


def rank_of(name_on_cloud: str, node_name: str) -> int | None:
    """Return the rank that a node's name has, or None for a machine of another cluster."""
    match = re.fullmatch(re.escape(name_on_cloud) + r"-(?:head|worker-([1-9][0-9]*))", node_name)
    return int(match[1] or 0) if match else None


def label(rank: int) -> str:
    """Return what users see a node called."""
    return "head" if rank == 0 else f"worker{rank}"


def are_ids(word: str) -> bool:
    """Return whether a word is a job's id, or several with commas or spaces between them."""
    return bool(re.fullmatch(r"\s*[0-9]+([,\s]+[0-9]+)*\s*", word))


def job_ids(ids: Sequence[int]) -> str:
    """Name some jobs, given in order, for a message."""
    if not ids[1:]:
        return f"job {ids[0]}"
    if ids[2:] and ids[-1] - ids[0] == len(ids) - 1:
        return f"jobs {ids[0]} to {ids[-1]}"
    more = f" and {len(ids) - 5} more" if ids[5:] else ""
    return f"jobs {', '.join(map(str, ids[:5]))}{more}"


def first_few(names: Sequence[str], most: int = 3) -> str:
    """Join the first few names for a message, and count the rest."""
    shown = ", ".join(name if name.isprintable() else ascii(name) for name in names[:most])
    return f"{shown} and {len(names) - most} more" if names[most:] else shown


def duration(seconds: float) -> str:
    """Format a time in its two largest units, such as "2h 5m"."""
    minutes, second = divmod(max(0, round(seconds)), 60)
    hours, minute = divmod(minutes, 60)
    day, hour = divmod(hours, 24)
    parts = [(day, "d"), (hour, "h"), (minute, "m"), (second, "s")]
    first = next((index for index, (count, _) in enumerate(parts) if count), 3)
    return " ".join(f"{count}{unit}" for count, unit in parts[first : first + 2] if count) or "0s"
