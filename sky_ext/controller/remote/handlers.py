"""The handlers that look after the rented controller's home. They run there.

Results for the user's computer wait in its outbox, below their task's handle and their path here.
"""

from __future__ import annotations

import json
import shutil
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from sky_ext import codec, home, on_controller
from sky_ext.config import Config
from sky_ext.remote.listing import SNAPSHOTS
from sky_ext.state import controller, database, managed, rented, services, volumes
from sky_ext.state.managed import Submission
from sky_ext.state.volumes import VolumeRecord

_OUTBOX = "outbox"
_UNCLAIMED_SECONDS = 86400  # Files that came without their job are removed after this long.


def configure(config: Config, known_volumes: tuple[VolumeRecord, ...]) -> None:
    """Take the user's settings and volumes."""
    home.write(on_controller.settings_path(), json.dumps(codec.encode(config)))
    volumes.replace_all(known_volumes)


def home_folder() -> Path:
    return home.path()


def send_secrets(secrets: Mapping[str, Mapping[str, str]]) -> None:
    """Give the controller tasks' secrets, by their handles."""
    on_controller.keep_secrets(secrets)
    controller.send_secrets(secrets)


def acknowledge(fetched_jobs: tuple[int, ...], delivered_submissions: tuple[int, ...]) -> None:
    """Free what the user's computer now has: these jobs' results, and all of these submissions."""
    rented.mark_delivered(delivered_submissions)
    folders: list[Path] = []
    with database.snapshot():
        for job in managed.by_ids(fetched_jobs):
            folders += result_folders(managed.submission(job.submission), job.id)
        for handle in _handles(map(managed.submission, delivered_submissions)):
            folders.append(home.path() / _OUTBOX / handle)
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    _remove_unclaimed_snapshots()


def result_folders(submission: Submission, job_id: int) -> list[Path]:
    """Return the folders in the outbox that hold a job's results, and nothing else."""
    tasks = (stage.held.task for stage in submission.stages)
    places = [place for task in tasks for place in task.local_results.values()]
    return [place / f"job-{job_id}" for place in places] if submission.kind == "sweep" else places


def outbox_folder(its_home: Path, handle: str, destination: Path) -> Path:
    """Return where a task's results wait, that go to this folder on the user's computer."""
    return its_home / _OUTBOX / handle / destination.relative_to("/")


def logs_folder(its_home: Path) -> Path:
    """Return the folder that has links to the logs of the submissions that are over."""
    return its_home / _OUTBOX / "jobs"


def _remove_unclaimed_snapshots() -> None:
    needed = _handles(managed.with_files())
    needed |= {held.handle for each in services.every() for held in each.held}
    for folder in home.folder(SNAPSHOTS).iterdir():
        if folder.name not in needed and time.time() - folder.stat().st_ctime > _UNCLAIMED_SECONDS:
            shutil.rmtree(folder, ignore_errors=True)


def _handles(submissions: Iterable[Submission]) -> set[str]:
    return {stage.held.handle for each in submissions for stage in each.stages}
