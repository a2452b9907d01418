"""From the ids and names that users type to records."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from sky_ext.errors import SkyExtError, UsageError
from sky_ext.state import managed
from sky_ext.state.managed import JobRecord, Submission
from sky_ext.task.task import HeldTask

_LARGEST_ID = 2**62


class JobNotFound(SkyExtError):
    """No managed job or pool has that id or name."""


def jobs(ids: Sequence[int], names: Sequence[str], every: bool = False) -> list[JobRecord]:
    """A name stands for the latest submission under it or, with `every`, for all of them."""
    found = {job.id: job for job in managed.by_ids([each for each in ids if each < _LARGEST_ID])}
    for job_id in ids:
        if job_id not in found:
            raise JobNotFound(
                f"There is no managed job {job_id}.", "`sky-ext jobs queue` lists them."
            )
    for name in names:
        named = managed.named(name)
        if not named:
            raise JobNotFound(
                f"No managed job is named {name!r}.", "`sky-ext jobs queue` lists them."
            )
        for submission in named if every else named[-1:]:
            found.update({job.id: job for job in managed.jobs_of(submission)})
    return [found[job_id] for job_id in sorted(found)]


def check_secrets(tasks: Sequence[HeldTask], given: Mapping[str, str]) -> None:
    """Refuse the values that a rerun of these tasks would drop. Their own envs may be repeated."""
    for name, value in given.items():
        is_secret = any(name in each.sources for each in tasks)
        if not (is_secret or all(each.task.envs.get(name) == value for each in tasks)):
            raise UsageError(
                f"A rerun keeps the job's variables, and {name} is not one of its secrets.",
                f"To run it with that value of {name}, use `sky-ext jobs launch`.",
            )


def pool(name: str) -> list[Submission]:
    if not (versions := managed.pool(name)):
        hint = (
            "`sky-ext jobs pool status` lists the pools, and `sky-ext jobs pool apply` makes one."
        )
        raise JobNotFound(f"There is no pool named {name!r}.", hint)
    return versions
