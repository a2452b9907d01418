"""The SQLite file. Each call has a connection of its own, so threads and processes may share it."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, TypeVar

from sky_ext import codec, home
from sky_ext.errors import StateError
from sky_ext.state import controller_process
from sky_ext.state.migrations import MIGRATIONS

T = TypeVar("T")

VERSION = len(MIGRATIONS)
_BUSY_SECONDS = 60


class TooNew(StateError):
    """A newer release has written the file."""


class Taken(StateError):
    """A write would give two rows a key that only one may have."""


def read(kind: type[T], query: str, *parameters: Any) -> list[T]:
    """The records in the one column of JSON that the query selects."""
    with snapshot() as source:
        rows = source.execute(query, parameters)
        return [codec.decode(kind, json.loads(text)) for (text,) in rows]


def has_rows(table: str, condition: str = "1") -> bool:
    with snapshot() as source:
        return bool(source.execute(f"SELECT 1 FROM {table} WHERE {condition}").fetchone())


@contextmanager
def snapshot() -> Iterator[sqlite3.Connection]:
    """For reads that must agree with each other."""
    with _open() as database, _readable(database) as source:
        source.execute("BEGIN")
        yield source


@contextmanager
def transaction() -> Iterator[sqlite3.Connection]:
    with _open() as database:
        _migrate(database)
        database.execute("BEGIN IMMEDIATE")
        yield database


def dump(record: object) -> str:
    return json.dumps(codec.encode(record))


@contextmanager
def _open() -> Iterator[sqlite3.Connection]:
    path = home.folder() / "state.db"
    try:
        with closing(sqlite3.connect(path, timeout=_BUSY_SECONDS)) as connection, connection:
            yield connection
    except codec.TooNew as error:
        raise _too_new(f"it holds {error.args[0]!r}") from error
    except sqlite3.IntegrityError as error:
        raise Taken(f"The state file {path} has such a record already: {error}.") from error
    except (sqlite3.Error, ValueError, TypeError, KeyError, AttributeError) as error:
        if isinstance(error, sqlite3.OperationalError) and "no such" not in str(error):
            hint = "Free some disk space or mend the permissions, then run the command again."
            raise StateError(f"Cannot use the state file {path}: {error}.", hint) from error
        raise StateError(
            f"The state file {path} is corrupt: {error}.",
            "Move it aside. `sky-ext status --refresh` then finds your machines on the clouds, "
            "as orphans. `sky-ext down NAME` and `sky-ext stop NAME` work even now.",
        ) from error


@contextmanager
def _readable(database: sqlite3.Connection) -> Iterator[sqlite3.Connection]:
    """An old file on a full or read-only disk is read through a migrated copy in memory."""
    try:
        _migrate(database)
    except sqlite3.OperationalError as error:
        if "locked" in str(error):  # a copy would wait for ever
            raise
        database.rollback()
        with closing(sqlite3.connect(":memory:")) as copy:
            database.backup(copy)
            _migrate(copy, is_copy=True)
            yield copy
    else:
        yield database


def _migrate(database: sqlite3.Connection, is_copy: bool = False) -> None:
    def version() -> int:
        return int(database.execute("PRAGMA user_version").fetchone()[0])

    if (found := version()) > VERSION:
        raise _too_new(f"it has version {found}, and this one reads up to {VERSION}")
    if found < VERSION:
        database.execute("BEGIN IMMEDIATE")
        due = MIGRATIONS[version() :]  # another process may have been quicker
        for migration in due:
            migration(database)
        database.execute(f"PRAGMA user_version = {VERSION}")
        if due and not is_copy:
            # An older controller cannot read the file from here on. It is replaced before the
            # commit, so that no other command can hand it work or secrets.
            controller_process.replace()
        database.commit()


def _too_new(sign: str) -> TooNew:
    return TooNew(f"The state file was made by a newer release: {sign}.", "Upgrade sky-ext.")
