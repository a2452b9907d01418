"""Sends a job's staged results to a bucket."""

from __future__ import annotations

import os
from typing import Any

from . import blocks, handover, rclone, rclone_version
from .wire import Refusal


def reach(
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


def upload(place: dict[str, str], folders: list[str], owner: dict[str, Any]) -> list[str]:
    """Send trees that are laid out as the destination must have them. Returns remarks."""
    for folder in folders:
        paths = (f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names)
        names = [os.path.relpath(path, folder) for path in paths if os.path.isfile(path)]
        for _ in _remote(place).upload(folder, names, True, lambda _: handover.note_fetch()):
            pass
    return []


def _remote(place: dict[str, str]) -> rclone.Remote:
    return rclone.Remote(f"results-{blocks.key(place['url'])[:16]}", place["location"])
