"""From the ids and names that users type to records."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence

from sky_ext.errors import SkyExtError, UsageError
from sky_ext.state.book import Book
from sky_ext.state.managed import Batch, JobRecord
from sky_ext.task.task import HeldTask

_LARGEST_ID = 2**62


class JobNotFound(SkyExtError):
    """No managed job or pool has that id or name."""


def jobs(
    book: Book, ids: Sequence[int], names: Sequence[str], every: bool = False
) -> list[JobRecord]:
    """A name stands for the latest submission under it or, with `every`, for all of them."""
    found = {job.id: job for job in by_ids(book, [each for each in ids if each < _LARGEST_ID])}
    for job_id in ids:
        if job_id not in found:
            raise JobNotFound(
                f"There is no managed job {job_id}.", "`sky-ext jobs queue` lists them."
            )
    for name in names:
        named = book.batches("kind != 'pool' AND name = ?", name.encode(errors="replace").decode())
        if not named:
            raise JobNotFound(
                f"No managed job is named {name!r}.", "`sky-ext jobs queue` lists them."
            )
        for batch in named if every else named[-1:]:
            found.update({job.id: job for job in book.jobs("batch = ?", batch.id)})
    return [found[job_id] for job_id in sorted(found)]


def by_ids(book: Book, ids: Iterable[int]) -> list[JobRecord]:
    return book.jobs("id IN (SELECT value FROM json_each(?))", json.dumps(list(ids)))


def check_secrets(tasks: Sequence[HeldTask], given: Mapping[str, str]) -> None:
    """Refuse the values that a rerun of these tasks would drop. Their own envs may be repeated."""
    for name, value in given.items():
        is_secret = any(name in each.sources for each in tasks)
        if not (is_secret or all(each.task.envs.get(name) == value for each in tasks)):
            raise UsageError(
                f"A rerun keeps the job's variables, and {name} is not one of its secrets.",
                f"To run it with that value of {name}, use `sky-ext jobs launch`.",
            )


def pool(book: Book, name: str) -> list[Batch]:
    if not (versions := book.pool(name.encode(errors="replace").decode())):
        hint = (
            "`sky-ext jobs pool status` lists the pools, and `sky-ext jobs pool apply` makes one."
        )
        raise JobNotFound(f"There is no pool named {name!r}.", hint)
    return versions
