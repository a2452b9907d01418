"""Keeps a task for the controller: its files in a snapshot, its secrets only in memory."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from sky_ext import hosted, waiting
from sky_ext.cluster.unattended import snapshot
from sky_ext.errors import SkyExtError
from sky_ext.events import Report
from sky_ext.state import inbox
from sky_ext.task import secrets
from sky_ext.task.model import Task
from sky_ext.task.parts import NOTIFY_SECRET
from sky_ext.task.stored import HeldTask, StoredTask

_ARRIVAL_SECONDS = 3  # a command sends the secrets just after it has stored the work


class SecretsMissing(SkyExtError):
    """A revived controller cannot find a task's secrets. Its work waits for them."""


def hold(task: Task, report: Report) -> tuple[HeldTask, dict[str, str]]:
    """What to store, and the secrets to pass to `controller.entrust` under its handle."""
    handle = os.urandom(8).hex()
    stored = StoredTask.of(snapshot.take(task, handle, report))
    return HeldTask(stored, handle, sources(task)), secrets.of(task)


def release(held: HeldTask) -> None:
    snapshot.remove(held.handle)
    inbox.received.pop(held.handle, None)
    hosted.forget_secrets(held.handle)


def sources(task: Task) -> dict[str, Path | None]:
    if not (values := secrets.of(task)):
        return {}
    files = {path: secrets.in_file(path) for path in task.sources}
    return {
        name: next((path for path, given in files.items() if given.get(name) == value), None)
        for name, value in values.items()
    }


def needs(places: Mapping[str, Path | None]) -> str:
    """For a plan: where a controller that has been restarted looks for these secrets."""
    found = (
        f"{name} from {path}" if path else f"{name} from the variable of that name"
        for name, path in places.items()
    )
    return f"Secrets are not stored. After a restart, the controller takes {', '.join(found)}."


def restore(held: HeldTask) -> Task:
    """In the controller: the whole task."""
    for _ in waiting.poll(_ARRIVAL_SECONDS, 0.02, 0.2):
        if held.handle in inbox.received or not held.sources:
            return secrets.put_back(held.stored, inbox.received.get(held.handle, {}))
    inbox.received[held.handle] = found = find_secrets(held, {})
    return secrets.put_back(held.stored, found)


def find_secrets(held: HeldTask, given: Mapping[str, str]) -> dict[str, str]:
    """Each from `given`, else from the file that it came from, else from the environment.

    A rented controller has neither those files nor those variables, and its own keys are no job's.
    """
    found: dict[str, str] = {}
    for name, path in held.sources.items():
        places: list[Mapping[str, str]] = [given, secrets.in_file(path) if path else {}, os.environ]
        for place in [given, hosted.secrets(held.handle)] if hosted.is_here() else places:
            if name in place:
                found.setdefault(name, place[name])
    if missing := [name for name in held.sources if name not in (*found, NOTIFY_SECRET)]:
        raise SecretsMissing(
            f"The controller was restarted, and lacks the secret {', '.join(missing)}.",
            f"Export {missing[0]} in your shell, and run this command again.",
        )
    return found
