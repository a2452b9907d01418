"""Finds the jobs and pools that users name, among this computer's and a rented controller's."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress

from sky_ext import home
from sky_ext.errors import SkyExtError
from sky_ext.state import database, managed, rented
from sky_ext.state.managed import Submission

_LARGEST_ID = 2**62
_LISTS_THEM = "`sky-ext jobs queue` lists them."
_LAST_RERUN = "last-rerun-1.json"  # The number is the format's version.


class JobNotFound(SkyExtError):
    """No managed job or pool has that id or name."""


def job_ids(ids: Sequence[int], names: Sequence[str], every: bool = False) -> tuple[int, ...]:
    """Return the ids that are meant, in order. Raise for an id or a name that is not known.

    A name stands for the latest submission under it or, with `every`, for all of them.
    """
    with database.snapshot():
        storable = [each for each in ids if each < _LARGEST_ID]
        found = {job.id for job in managed.by_ids(storable)}
        found |= {each.job.id for each in rented.jobs(storable)}
        for job_id in ids:
            if job_id not in found:
                raise JobNotFound(f"There is no managed job {job_id}.", _LISTS_THEM)
        for name in names:
            if not (submissions := _submitted_as(name)):
                raise JobNotFound(f"No managed job is named {name!r}.", _LISTS_THEM)
            found.update(*(submissions if every else submissions[-1:]))
    return tuple(sorted(found))


def _submitted_as(name: str) -> list[list[int]]:
    """Return the ids of each submission under this name, oldest first."""
    own = [list(range(e.first_job, e.first_job + e.num_jobs)) for e in managed.named(name)]
    mirrored: dict[int, list[int]] = {}
    for each in rented.jobs_named(name):
        mirrored.setdefault(each.job.sweep or each.job.id, []).append(each.job.id)
    return sorted([*own, *mirrored.values()])


def note_rerun(ids: Sequence[int]) -> None:
    """Record that these jobs are the latest that this computer has started, on any controller."""
    home.write(home.folder() / _LAST_RERUN, json.dumps([managed.next_job_id(), list(ids)]))


def last_rerun() -> list[int]:
    """Return the jobs of the last rerun, unless jobs have been submitted since."""
    with suppress(OSError, ValueError, TypeError):
        next_id, ids = json.loads((home.path() / _LAST_RERUN).read_text("utf-8"))
        if next_id == managed.next_job_id():
            return list(map(int, ids))
    return []


def pool(name: str) -> list[Submission]:
    """Return the versions of a pool of this controller, and raise if there is none."""
    if not (versions := managed.pool(name)):
        hint = (
            "`sky-ext jobs pool status` lists the pools, and `sky-ext jobs pool apply` makes one."
        )
        raise JobNotFound(f"There is no pool named {name!r}.", hint)
    return versions
