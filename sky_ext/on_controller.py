"""What differs for a process that runs on the rented controller: its settings and its secrets."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from sky_ext import home

MEMORY_VARIABLE = "SKY_EXT_CONTROLLER_MEMORY"  # This names a folder that a boot empties.
COMMAND = "sky-ext ssh sky-ext-controller '~/.sky_ext/controller/sky-ext'"  # The user runs it so.


def is_here() -> bool:
    """Return whether this process runs on the rented controller."""
    return MEMORY_VARIABLE in os.environ


def command() -> str:
    """Return what the user types in order to reach this process's machines."""
    return COMMAND if is_here() else "sky-ext"


def settings_path() -> Path:
    """Return the file of the user's settings, which their computer sends at each connection."""
    return home.path() / "config-1.json"


def keep_secrets(by_handle: Mapping[str, Mapping[str, str]]) -> None:
    """Keep tasks' secrets in the machine's memory, if this is the rented controller.

    They must outlast a crash of the controller's process, when nobody is there to give them again.
    """
    if is_here():
        for handle, values in by_handle.items():
            home.write(_secrets_path(handle), json.dumps(dict(values)))


def secrets(handle: str) -> dict[str, str]:
    """Return the secrets that are kept for a task."""
    with suppress(FileNotFoundError):
        return dict(json.loads(_secrets_path(handle).read_bytes()))
    return {}


def forget_secrets(handle: str) -> None:
    if is_here():
        _secrets_path(handle).unlink(missing_ok=True)


def _secrets_path(handle: str) -> Path:
    return Path(os.environ[MEMORY_VARIABLE], f"secrets-{handle}")
