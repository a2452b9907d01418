"""Finds the user's Nebius credential. Imports no SDK and makes no call."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from sky_ext.errors import CredentialsMissing, CredentialsRejected

TOKEN_VARIABLE = "NEBIUS_IAM_TOKEN"
SET_UP = (
    "Save a service account's key as ~/.nebius/credentials.json, or run: "
    f"export {TOKEN_VARIABLE}=$(nebius iam get-access-token)"
)


@dataclass(frozen=True)
class Credential:
    kind: Literal["key", "token", "profile"]
    source: str  # a variable's name or a path
    content: bytes = field(repr=False)  # so that a replaced key makes a new connection
    profile: str | None = None

    @property
    def remedy(self) -> str:
        if self.kind == "token":
            return f"IAM tokens expire. Renew the one in {self.source}, or use a service account."
        return f"Check that the key in {self.source} is still active, or make a new one."


def find(credentials_file: str | None, profile: str | None) -> Credential:
    """Settings come first, then variables, then the files in ~/.nebius."""
    folder = Path.home() / ".nebius"
    if credentials_file:
        return _read("key", Path(credentials_file).expanduser())
    if not profile and (token := os.environ.get(TOKEN_VARIABLE, "").strip()):
        return Credential("token", TOKEN_VARIABLE, os.fsencode(token))
    if profile := profile or os.environ.get("NEBIUS_PROFILE"):
        return _read("profile", folder / "config.yaml", profile)
    if (key := folder / "credentials.json").exists():
        return _read("key", key)
    if (saved_token := folder / f"{TOKEN_VARIABLE}.txt").exists():
        return _read("token", saved_token)
    if (profiles := folder / "config.yaml").exists():
        return _read("profile", profiles)
    raise CredentialsMissing("No Nebius credentials were found.", SET_UP)


def _read(
    kind: Literal["key", "token", "profile"], path: Path, profile: str | None = None
) -> Credential:
    try:
        return Credential(kind, str(path), path.read_bytes(), profile)
    except OSError as error:
        raise CredentialsRejected(f"Cannot read {path}: {error.strerror}.", SET_UP) from error
