"""Puts a result's place outside the workdir back after each trial, so that all start alike."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from . import blocks, filesystem, handover, node, outputs, signatures
from .outputs import Entry
from .wire import Refusal

_ORIGINALS = f"{handover.STAGED}/originals"  # Copies of shared files that a trial may overwrite.


def is_clearable(place: str | None, volumes: Sequence[str]) -> bool:
    """A place outside the workdir is put back after each trial, if it is the node's own."""
    home = os.path.realpath(node.HOME)
    if not place or outputs.is_mounted(place, volumes):
        return False
    if node.settings().get("local") and not filesystem.is_inside(place, home):
        return False
    ours = (home, os.path.realpath(node.LASTING), "/tmp")
    return not any(filesystem.is_inside(each, place.rstrip("/")) for each in ours)


def back_up(found: dict[str, Entry]) -> dict[str, list[str]]:
    """Returns each file's path and copy, by name. One copy serves all trials."""
    copies = {}
    for name, entry in found.items():
        if signatures.is_file(entry.signature) and not entry.link:
            copy = f"{_ORIGINALS}/{blocks.key(entry.source, entry.version)}"
            os.makedirs(_ORIGINALS, exist_ok=True)
            if not (os.path.exists(copy) or filesystem.copy_over(entry.source, copy)):
                raise Refusal(
                    f"There is no room to save {entry.source} for the next job, which shares it.",
                    "Raise disk_size, or write the results inside the workdir.",
                )
            copies[name] = [entry.source, copy]
    return copies


def clear(job: dict[str, Any], before: dict[str, Any]) -> None:
    """Leave the shared places as the job found them, so that the next trial starts as it did."""
    for path, originals in before["originals"].items():
        states, now = before["states"][path], outputs.readable_listing(job["workdir"], path)
        for name, entry in reversed(list(now.items())):
            if name not in states:
                is_folder = signatures.is_folder(entry.signature) and not entry.link
                with suppress(OSError):
                    (os.rmdir if is_folder else os.unlink)(entry.source)
        for name, (source, copy) in originals.items():
            if name not in now or now[name].state != states[name]:
                os.makedirs(os.path.dirname(source), exist_ok=True)
                filesystem.copy_over(copy, source)
