"""The SQLite file. Each call has a connection of its own, so threads and processes may share it."""

from __future__ import annotations

import json
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from typing import Any

from sky_ext import home
from sky_ext.errors import StateError
from sky_ext.state.records import Record, VolumeRecord

# Entry N takes the schema from version N to N + 1. Released entries never change.
MIGRATIONS = (
    (
        "CREATE TABLE clusters (name TEXT PRIMARY KEY, data TEXT NOT NULL)",
        "CREATE TABLE history (name TEXT NOT NULL, ended REAL NOT NULL, data TEXT NOT NULL)",
        "CREATE TABLE volumes (name TEXT PRIMARY KEY, data TEXT NOT NULL)",
    ),
)
VERSION = len(MIGRATIONS)
_BUSY_SECONDS = 60


def clusters() -> list[Record]:
    return _records("SELECT data FROM clusters ORDER BY name")


def cluster(name: str) -> Record | None:
    return next(iter(_records("SELECT data FROM clusters WHERE name = ?", name)), None)


def save(record: Record) -> None:
    with _open() as database:
        database.execute("REPLACE INTO clusters VALUES (?, ?)", (record.name, _dump(record)))


def close(record: Record) -> None:
    """Move a record into the history, in one step."""
    record.ended = time.time()
    record.meter.change(0.0, running=False)
    with _open() as database:
        database.execute("DELETE FROM clusters WHERE name = ?", (record.name,))
        row = (record.name, record.ended, _dump(record))
        database.execute("INSERT INTO history VALUES (?, ?, ?)", row)


def history(since: float = 0.0) -> list[Record]:
    return _records("SELECT data FROM history WHERE ended >= ? ORDER BY ended", since)


def last_closed(name: str) -> Record | None:
    query = "SELECT data FROM history WHERE name = ? ORDER BY ended DESC LIMIT 1"
    return next(iter(_records(query, name)), None)


def volumes() -> list[VolumeRecord]:
    with _open() as database:
        rows = database.execute("SELECT data FROM volumes ORDER BY name")
        return [VolumeRecord(**json.loads(data)) for (data,) in rows]


def save_volume(volume: VolumeRecord) -> None:
    with _open() as database:
        database.execute("REPLACE INTO volumes VALUES (?, ?)", (volume.name, _dump(volume)))


def forget_volume(name: str) -> None:
    with _open() as database:
        database.execute("DELETE FROM volumes WHERE name = ?", (name,))


def _dump(record: Record | VolumeRecord) -> str:
    return json.dumps(asdict(record))


def _records(query: str, *parameters: Any) -> list[Record]:
    with _open() as database:
        return [Record.from_json(json.loads(row[0])) for row in database.execute(query, parameters)]


@contextmanager
def _open() -> Iterator[sqlite3.Connection]:
    path = home.folder() / "state.db"
    try:
        connection = sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level="IMMEDIATE")
        with closing(connection), connection:
            _migrate(connection)
            yield connection
    except (sqlite3.Error, ValueError, TypeError, KeyError) as error:
        if isinstance(error, sqlite3.OperationalError) and "no such" not in str(error):
            hint = "Free some disk space or mend the permissions, then run the command again."
            raise StateError(f"Cannot use the state file {path}: {error}.", hint) from error
        raise StateError(
            f"The state file {path} is corrupt: {error}.",
            "Move it aside. `sky-ext status --refresh` then finds your machines on the clouds, "
            "and `sky-ext down NAME` deletes them.",
        ) from error


def _migrate(database: sqlite3.Connection) -> None:
    def version() -> int:
        return int(database.execute("PRAGMA user_version").fetchone()[0])

    if (found := version()) > VERSION:
        raise StateError(
            f"The state file has version {found}, and this sky-ext reads up to {VERSION}.",
            "Upgrade sky-ext.",
        )
    if found < VERSION:
        database.execute("BEGIN IMMEDIATE")
        for statements in MIGRATIONS[version() :]:  # another process may have been quicker
            for statement in statements:
                database.execute(statement)
        database.execute(f"PRAGMA user_version = {VERSION}")
        database.commit()
