"""Looks into jobs: their logs, their ends, their machines and their files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from sky_ext.events import Report, ignore
from sky_ext.jobs.listing import (
    Chosen,
    current_client,
    ids_or_latest,
    queue,
)
from sky_ext.managed import following
from sky_ext.signatures import checked
from sky_ext.state.summaries import ManagedJob


@checked
def logs(
    *jobs: Chosen, follow: bool = True, tail: int = 0, report: Report = ignore
) -> list[ManagedJob]:
    """Report the logs of these jobs, or the latest one's, over all attempts."""
    if ids := ids_or_latest(jobs):
        following.follow(current_client(), ids, report, tail, wait=follow)
    return queue(ids)


@checked
def wait(*jobs: Chosen, report: Report = ignore) -> list[ManagedJob]:
    """Return once these jobs, or the latest one, have ended."""
    if ids := ids_or_latest(jobs):
        following.follow(current_client(), ids, report, with_logs=False)
    return queue(ids)


@checked
def ssh_command(job: int | str, arguments: Sequence[str] = ()) -> tuple[list[str], dict[str, str]]:
    raise NotImplementedError


@checked
def download(
    job: int | str,
    remote: str | None = None,
    local: str | os.PathLike[str] = ".",
    *,
    report: Report = ignore,
) -> Path:
    raise NotImplementedError
