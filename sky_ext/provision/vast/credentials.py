"""Finds the API key where Vast's own command keeps it."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from sky_ext.errors import CredentialsMissing, CredentialsRejected

VARIABLE = "VAST_API_KEY"
SET_A_KEY = (
    "Create a key at https://console.vast.ai/manage-keys/, then run `vastai set api-key KEY` "
    f"or set {VARIABLE}."
)


@dataclass(frozen=True)
class Key:
    source: str
    value: str = field(repr=False)


def find() -> list[Key]:
    """The key to use, then the one to fall back on when the first is an expired 2FA session.

    The SDK never reads the session key, and with 2FA on, the plain key cannot even destroy.
    """
    if value := os.environ.get(VARIABLE, "").strip():
        return [_checked(VARIABLE, value)]
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "vastai"
    plain = _read(folder / "vast_api_key") or _read(Path.home() / ".vast_api_key")
    keys = [key for key in (_read(folder / "vast_tfa_key"), plain) if key]
    if not keys:
        raise CredentialsMissing("No Vast.ai API key was found.", SET_A_KEY)
    return keys


def _read(path: Path) -> Key | None:
    try:
        value = path.read_text(encoding="utf-8-sig", errors="replace").strip()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise CredentialsRejected(f"Cannot read {path}: {error.strerror}.", SET_A_KEY) from error
    return _checked(str(path), value) if value else None


def _checked(source: str, value: str) -> Key:
    # Left to `requests`, such a key would be quoted whole in an error about headers.
    if not re.fullmatch(r"[!-~]+", value):
        raise CredentialsRejected(
            f"{source} should hold only the Vast.ai key, as one word of plain text.", SET_A_KEY
        )
    return Key(source, value)
