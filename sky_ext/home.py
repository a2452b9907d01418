"""The folder that holds everything local, and the owner id that derives from it."""

from __future__ import annotations

import hashlib
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from sky_ext.errors import StateError

_unwritten: ContextVar[list[StateError] | None] = ContextVar("unwritten", default=None)


def path() -> Path:
    return Path(os.environ.get("SKY_EXT_HOME") or "~/.sky-ext").expanduser().absolute()


def folder(*parts: str) -> Path:
    """Return a private folder inside the home, and create it if it is missing."""
    target = path().joinpath(*parts)
    try:
        path().mkdir(mode=0o700, parents=True, exist_ok=True)
        target.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable(target, error) from error
    return target


def write(target: Path, text: str) -> None:
    """Replace a file in one step, readable by its owner alone."""
    draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
    try:
        draft.touch(mode=0o600)
        draft.write_text(text, encoding="utf-8")
        draft.replace(target)
    except OSError as error:
        with suppress(OSError):  # On a read-only disk, even removing a missing file fails.
            draft.unlink()
        raise unwritable(target, error) from error


@contextmanager
def writes_optional() -> Iterator[list[StateError]]:
    """Make `writing` blocks collect their failures in the yielded list, instead of raising.

    A full disk must not prevent ending a bill.
    """
    failures: list[StateError] = []
    token = _unwritten.set(failures)
    try:
        yield failures
    finally:
        _unwritten.reset(token)


def writes_are_optional() -> bool:
    return _unwritten.get() is not None


@contextmanager
def writing() -> Iterator[None]:
    """Mark a block that writes to the home, whose failure `writes_optional` may excuse."""
    try:
        yield
    except StateError as error:
        if (failures := _unwritten.get()) is None:
            raise
        failures.append(error)


def unwritable(target: Path, error: OSError) -> StateError:
    return StateError(
        f"Cannot write {target}: {error.strerror}.",
        "Free some disk space or mend the folder's permissions, then run the command again.",
    )


def default_owner_id() -> str:
    """Compute the owner id. It is not stored, so machines are found after the home is deleted."""
    identity = f"{_machine_id()}\n{os.getuid()}\n{path().resolve()}"
    return hashlib.sha256(os.fsencode(identity)).hexdigest()[:8]


def _machine_id() -> str:
    if sys.platform == "darwin":
        # A Mac's host name changes with the network that it joins.
        listing = subprocess.check_output(["/usr/sbin/ioreg", "-rd1", "-cIOPlatformExpertDevice"])
        return str(re.findall(rb'"IOPlatformUUID" = "(.+)"', listing))
    machine_id = Path("/etc/machine-id")
    return (machine_id.read_text().strip() if machine_id.exists() else "") or os.uname().nodename
