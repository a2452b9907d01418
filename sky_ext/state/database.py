"""The SQLite file, and the one way to keep records in it.

Each outermost transaction has a connection of its own, so threads and processes may share the
file. Transactions nest: inside one, every read and write of that thread is a part of it.
"""

from __future__ import annotations

import copy
import functools
import json
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

from sky_ext import codec, home
from sky_ext.errors import StateError
from sky_ext.state import controller_process
from sky_ext.state.migrations import MIGRATIONS

T = TypeVar("T")

VERSION = len(MIGRATIONS)
_BUSY_SECONDS = 60
_thread = threading.local()  # Its `connection` is that of the transaction that is open.


class TooNew(StateError):
    """A newer release has written the file."""


class Taken(StateError):
    """A write would give two rows a key that only one may have."""


@dataclass(frozen=True)
class Table(Generic[T]):
    """A table whose last column has the record as JSON. The others serve to find it."""

    name: str
    kind: type[T]
    columns: Callable[[T], tuple[Any, ...]]
    is_flat: bool = False  # Nothing inside the record can change, so readers may share its parts.

    def select(self, condition: str = "1", *parameters: Any) -> list[T]:
        query = f"SELECT data FROM {self.name} WHERE {condition}"
        if not self.is_flat:
            return read(self.kind, query, *parameters)
        with snapshot():
            found = (_decoded(cast(type, self.kind), text) for (text,) in rows(query, *parameters))
            return [cast(T, copy.copy(each)) for each in found]

    def first(self, condition: str, *parameters: Any) -> T | None:
        return next(iter(self.select(f"{condition} LIMIT 1", *parameters)), None)

    def has(self, condition: str = "1", *parameters: Any) -> bool:
        return bool(rows(f"SELECT 1 FROM {self.name} WHERE {condition} LIMIT 1", *parameters))

    def add(self, record: T) -> T:
        """Store a new record, and raise `Taken` if one has its key."""
        return self._write("INSERT", record)

    def put(self, record: T) -> T:
        """Store a record, in place of any that has its key."""
        return self._write("REPLACE", record)

    def delete(self, condition: str = "1", *parameters: Any) -> None:
        with transaction() as state:
            state.execute(f"DELETE FROM {self.name} WHERE {condition}", parameters)

    def _write(self, verb: str, record: T) -> T:
        row = (*self.columns(record), dump(record))
        with transaction() as state:
            state.execute(f"{verb} INTO {self.name} VALUES ({', '.join('?' * len(row))})", row)
        return record


@functools.lru_cache(maxsize=1024)
def _decoded(kind: type, text: str) -> object:
    """Decode a record once, since the controller reads the same ones many times a second."""
    return codec.decode(kind, json.loads(text))


def read(kind: type[T], query: str, *parameters: Any) -> list[T]:
    """Return the records in the one column of JSON that the query selects."""
    with snapshot():
        return [codec.decode(kind, json.loads(text)) for (text,) in rows(query, *parameters)]


def rows(query: str, *parameters: Any) -> list[Any]:
    with snapshot() as source:
        return source.execute(query, parameters).fetchall()


@contextmanager
def snapshot() -> Iterator[sqlite3.Connection]:
    """Make the reads inside the block agree with each other. The block must not write."""
    if connection := getattr(_thread, "connection", None):
        yield connection
        return
    with _open() as database, _readable(database) as source:
        source.execute("BEGIN")
        with _shared(source):
            yield source


@contextmanager
def transaction() -> Iterator[sqlite3.Connection]:
    """Store all that the block writes, or none of it. The block must ask no cloud or node."""
    if connection := getattr(_thread, "connection", None):
        yield connection
        return
    with _open() as database:
        _migrate(database)
        database.execute("BEGIN IMMEDIATE")
        with _shared(database):
            yield database


@contextmanager
def _shared(connection: sqlite3.Connection) -> Iterator[None]:
    _thread.connection = connection
    try:
        yield
    finally:
        _thread.connection = None


def dump(record: object) -> str:
    return json.dumps(codec.encode(record))


@contextmanager
def _open() -> Iterator[sqlite3.Connection]:
    """Open the state file, and turn SQLite's errors and a bad record into ours."""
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
    """Yield the file, migrated. On a full or read-only disk, yield a migrated copy in memory."""
    try:
        _migrate(database)
    except sqlite3.OperationalError as error:
        if "locked" in str(error):  # A copy would wait for ever.
            raise
        database.rollback()
        with closing(sqlite3.connect(":memory:")) as copy:
            database.backup(copy)
            _migrate(copy, is_copy=True)
            yield copy
    else:
        yield database


def _migrate(database: sqlite3.Connection, is_copy: bool = False) -> None:
    """Bring the file to this release's version, and replace a controller of an older one."""

    def version() -> int:
        return int(database.execute("PRAGMA user_version").fetchone()[0])

    if (found := version()) > VERSION:
        raise _too_new(f"it has version {found}, and this one reads up to {VERSION}")
    if found < VERSION:
        database.execute("BEGIN IMMEDIATE")
        due = MIGRATIONS[version() :]  # Another process may have been quicker.
        for migration in due:
            migration(database)
        database.execute(f"PRAGMA user_version = {VERSION}")
        if due and not is_copy:
            # An older controller cannot read the file from here on. It is replaced before the
            # commit, so that no other command can hand it work or secrets.
            controller_process.replace_it(hands_over=False)
        database.commit()


def _too_new(sign: str) -> TooNew:
    return TooNew(f"The state file was made by a newer release: {sign}.", "Upgrade sky-ext.")
