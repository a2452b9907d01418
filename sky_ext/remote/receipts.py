"""What downloads have written on this computer.

It lets a download skip what it has, results replace only our own files, and a sync tell a
downloaded checkpoint from an edit. Losing it loses no file, so it never makes a command fail.
"""

from __future__ import annotations

import logging
import os
import sqlite3
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from sky_ext import home
from sky_ext.errors import StateError

log = logging.getLogger(__name__)

_FILE = "downloads-1.db"  # the number is the format's version
_SCHEMA = """
PRAGMA journal_mode = TRUNCATE;
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS files (path BLOB PRIMARY KEY, there, here, checksum, ours);
CREATE INDEX IF NOT EXISTS by_content ON files (checksum);
CREATE TABLE IF NOT EXISTS renamed (path BLOB PRIMARY KEY, name BLOB);
"""


class Receipt(NamedTuple):
    there: str  # the file's signature on the node
    here: str
    checksum: str
    ours: bool  # we wrote it, and did not just find the same content here


class Receipts:
    """Paths are real and absolute. Any thread may call it."""

    def __init__(self, create: bool = True) -> None:
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None
        try:
            if create or (home.path() / _FILE).exists():
                self._database = sqlite3.connect(home.folder() / _FILE, check_same_thread=False)
                self._database.executescript(_SCHEMA)
        except (sqlite3.Error, StateError) as error:
            log.debug("no record of downloads: %s", error)
            self.close()

    def get(self, path: str) -> Receipt | None:
        row = self._ask("SELECT there, here, checksum, ours FROM files WHERE path = ?", path)
        return Receipt(row[0], row[1], os.fsdecode(row[2]), bool(row[3])) if row else None

    def add(self, receipts: dict[str, Receipt]) -> None:
        rows = [
            (os.fsencode(path), there, here, os.fsencode(checksum), ours)
            for path, (there, here, checksum, ours) in receipts.items()
        ]
        self._change("REPLACE INTO files VALUES (?, ?, ?, ?, ?)", rows)

    def came_from_a_node(self, checksum: str) -> bool:
        return bool(self._ask("SELECT 1 FROM files WHERE checksum = ? AND ours", checksum))

    def original_name(self, folder: str) -> str | None:
        """On the node, if this folder was made as a copy under another name."""
        row = self._ask("SELECT name FROM renamed WHERE path = ?", folder)
        return os.fsdecode(row[0]) if row else None

    def set_original_name(self, folder: str, name: str) -> None:
        self._change("REPLACE INTO renamed VALUES (?, ?)", [[*map(os.fsencode, (folder, name))]])

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    def _ask(self, query: str, value: str) -> Any:
        try:
            with self._lock:
                database = self._database
                return database and database.execute(query, [os.fsencode(value)]).fetchone()
        except sqlite3.Error as error:
            log.debug("cannot read the record of downloads: %s", error)
            return None

    def _change(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        try:
            if self._database and rows:
                with self._lock, self._database:
                    self._database.executemany(statement, rows)
        except sqlite3.Error as error:
            log.debug("cannot record a download: %s", error)
