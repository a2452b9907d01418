"""Finds the API key where RunPod's own tools keep it."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from sky_ext.errors import CredentialsMissing, CredentialsRejected

VARIABLE = "RUNPOD_API_KEY"
HOW_TO = (
    f"Create a key under Settings > API Keys in the RunPod console, and export it as {VARIABLE}."
)


@dataclass(frozen=True)
class Key:
    secret: str = field(repr=False)
    source: str

    @property
    def fingerprint(self) -> str:
        """Stands in for the account's id, which the API does not give."""
        return "key-" + hashlib.sha256(self.secret.encode()).hexdigest()[:12]


def find() -> Key:
    path = Path.home() / ".runpod" / "config.toml"
    if secret := os.environ.get(VARIABLE, "").strip():
        key = Key(secret, VARIABLE)
    elif secret := _read(path):
        key = Key(secret, str(path))
    else:
        raise CredentialsMissing(f"No RunPod API key in {VARIABLE} or {path}.", HOW_TO)
    # Checked here because the HTTP library would quote a bad header, key and all.
    if not re.fullmatch(r"[!-~]+", key.secret):
        raise CredentialsRejected(
            f"The RunPod API key in {key.source} has a space or a character that no key has.",
            "Copy the key again, by itself.",
        )
    return key


def _read(path: Path) -> str:
    if not os.path.exists(path):
        return ""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        config = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise CredentialsRejected(
            f"Cannot read {path}: {error}.", f"Mend the file, or export the key as {VARIABLE}."
        ) from error
    # The Python SDK writes a profile, and runpodctl a top-level key.
    profile = config.get("default")
    from_sdk = profile.get("api_key") if isinstance(profile, dict) else None
    return str(from_sdk or config.get("apiKey") or config.get("apikey") or "").strip()
