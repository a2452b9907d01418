"""What differs for a process that runs on the rented controller."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path

from sky_ext import home

MEMORY_VARIABLE = "SKY_EXT_CONTROLLER_MEMORY"  # an owner-only folder that a boot empties


def is_here() -> bool:
    return MEMORY_VARIABLE in os.environ


def settings_path() -> Path:
    """The user's settings, which their computer sends at each connection."""
    return home.path() / "config-1.json"


def keep_secrets(handle: str, secrets: dict[str, str]) -> None:
    """They outlast a crash of the controller's process, when nobody is there to give them again."""
    home.write(_secrets_path(handle), json.dumps(secrets))


def secrets(handle: str) -> dict[str, str]:
    with suppress(FileNotFoundError):
        return dict(json.loads(_secrets_path(handle).read_bytes()))
    return {}


def forget_secrets(handle: str) -> None:
    if is_here():
        _secrets_path(handle).unlink(missing_ok=True)


def _secrets_path(handle: str) -> Path:
    return Path(os.environ[MEMORY_VARIABLE], f"secrets-{handle}")
