import os
from pathlib import Path

from sky_ext.events import Report
from sky_ext.state.summaries import ManagedJob


def clean() -> None:
    raise NotImplementedError


def download_saved(
    job: ManagedJob, inside: str | None, local: str | os.PathLike[str], report: Report
) -> Path:
    raise NotImplementedError
