"""The folder that holds everything local, and the owner id that derives from it."""

from __future__ import annotations

import os
import re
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
    """A private folder inside the home, created when missing."""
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
        with suppress(OSError):  # on a read-only disk, even a missing file cannot be removed
            draft.unlink()
        raise unwritable(target, error) from error


@contextmanager
def writes_optional() -> Iterator[list[StateError]]:
    """For ending a bill, which a full disk must not prevent. Yields the failures of `writing`."""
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
    """Computed and not stored, so that machines are still found after the home is deleted."""
    import hashlib

    identity = f"{_machine_id()}\n{os.getuid()}\n{path().resolve()}"
    return hashlib.sha256(os.fsencode(identity)).hexdigest()[:8]


def _machine_id() -> str:
    if sys.platform == "darwin":
        import subprocess

        # A Mac's host name changes with the network that it joins.
        listing = subprocess.check_output(["/usr/sbin/ioreg", "-rd1", "-cIOPlatformExpertDevice"])
        return str(re.findall(rb'"IOPlatformUUID" = "(.+)"', listing))
    machine_id = Path("/etc/machine-id")
    return (machine_id.read_text().strip() if machine_id.exists() else "") or os.uname().nodename
