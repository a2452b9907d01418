"""The index of what downloads have written on this computer.

It lets a download skip what it has, results tell each job's files from the user's, and a sync tell
a downloaded checkpoint from an edit. Losing it loses no file, so it never makes a command fail.
"""

from __future__ import annotations

import logging
import os
import sqlite3
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sky_ext import home, waiting
from sky_ext.agent.sync import blocks, signatures
from sky_ext.errors import StateError

log = logging.getLogger(__name__)

_FILE = "downloads-1.db"  # The number is the format's version.
_SCHEMA = """
PRAGMA journal_mode = TRUNCATE;
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS files (path BLOB PRIMARY KEY, there, here, checksum, ours);
CREATE INDEX IF NOT EXISTS by_content ON files (checksum);
CREATE TABLE IF NOT EXISTS renamed (path BLOB PRIMARY KEY, name BLOB);
CREATE TABLE IF NOT EXISTS claims (
    path BLOB PRIMARY KEY, key BLOB, label BLOB, succeeded, ended, folder BLOB, declared BLOB
);
CREATE INDEX IF NOT EXISTS by_result ON claims (folder, declared);
CREATE TABLE IF NOT EXISTS job_folders (path BLOB PRIMARY KEY, key BLOB);
CREATE TABLE IF NOT EXISTS arrivals (
    job, path BLOB, key BLOB, folder BLOB, aside BLOB, PRIMARY KEY (job, path)
);
"""
_CLAIM = "path, key, label, succeeded, ended, folder, declared"


class IndexEntry(NamedTuple):
    there: str  # These two are the file's signatures on the node and on this computer.
    here: str
    checksum: str
    ours: bool  # We wrote it, and did not just find the same content here.


class Owner(NamedTuple):
    """One run of a job."""

    key: str
    label: str  # It names the job's own folder.
    succeeded: bool
    ended: float

    @property
    def rank(self) -> tuple[bool, float]:
        """Return a sort key. Of two jobs with the same results, the higher gets the usual place."""
        return self.succeeded, self.ended


class Claim(NamedTuple):
    """The job and the result that a file belongs to."""

    owner: Owner
    folder: str  # This is the result's destination.
    declared: str  # This is the result's path or pattern on the node.


class DownloadIndex:
    """The open index. Its paths are real and absolute, and any thread may call it."""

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

    def get(self, path: str) -> IndexEntry | None:
        row = self._row("SELECT there, here, checksum, ours FROM files WHERE path = ?", path)
        return IndexEntry(row[0], row[1], os.fsdecode(row[2]), bool(row[3])) if row else None

    def add(self, entries: dict[str, IndexEntry], claim: Claim | None = None) -> None:
        rows = [
            (os.fsencode(path), there, here, os.fsencode(checksum), ours)
            for path, (there, here, checksum, ours) in entries.items()
        ]
        self._change("REPLACE INTO files VALUES (?, ?, ?, ?, ?)", rows)
        if claim:
            owner, paths = claim.owner, (row[0] for row in rows)
            facts = [*_encoded(owner[:2]), *owner.rank, *_encoded(claim[1:])]
            self._change(
                "REPLACE INTO claims VALUES (?, ?, ?, ?, ?, ?, ?)", [[p, *facts] for p in paths]
            )
        else:
            self._change("DELETE FROM claims WHERE path = ?", [row[:1] for row in rows])

    def forget(self, paths: Sequence[str]) -> None:
        for table in ("files", "claims"):
            self._change(f"DELETE FROM {table} WHERE path = ?", [_encoded([p]) for p in paths])

    def is_ours(self, path: str) -> bool:
        """Tell whether we wrote this file, and the user has not changed it since."""
        entry = self.get(path)
        return bool(entry and entry.ours and entry.checksum == self.checksum(path))

    def checksum(self, path: str) -> str:
        """Return a file's checksum, which is read only if the file has changed since we saw it."""
        entry = self.get(path)
        is_current = entry and entry.here == signature_of(path)
        return entry.checksum if entry and is_current else checksum_of(path)

    def under(self, top: str) -> dict[str, Claim | None]:
        """Return the files that we wrote at or below this path, each with any claim on it."""
        inside = "path = ? OR (path > ? AND path < ?)"  # `0` is the character after `/`.
        query = (
            f"SELECT {_CLAIM} FROM files LEFT JOIN claims USING (path) WHERE ours AND ({inside})"
        )
        return _claims(self._rows(query, top, f"{top}/", f"{top}0"))

    def claimed_as(self, folder: str, declared: Sequence[str]) -> dict[str, Claim | None]:
        query = f"SELECT {_CLAIM} FROM claims WHERE folder = ? AND declared = ?"
        return _claims([row for each in declared for row in self._rows(query, folder, each)])

    def claimed_by(self, owner: Owner, folder: str) -> list[str]:
        rows = self._rows("SELECT path FROM claims WHERE folder = ? AND key = ?", folder, owner.key)
        return [os.fsdecode(row[0]) for row in rows]

    def owner_of(self, job_folder: str) -> str | None:
        row = self._row("SELECT key FROM job_folders WHERE path = ?", job_folder)
        return os.fsdecode(row[0]) if row else None

    def set_owner(self, job_folder: str, key: str) -> None:
        self._change("REPLACE INTO job_folders VALUES (?, ?)", [_encoded([job_folder, key])])

    def note_arrivals(self, job_id: int, owner: Owner, folders: Mapping[str, str]) -> None:
        """Record that a managed job's results have these paths, each in its folder."""
        rows = [[job_id, *_encoded([path, owner.key, folders[path]])] for path in folders]
        self._change("REPLACE INTO arrivals VALUES (?, ?, ?, ?, NULL)", rows)

    def note_aside(self, owner: Owner, folder: str, aside: str) -> None:
        statement = "UPDATE arrivals SET aside = ? WHERE key = ? AND folder = ?"
        self._change(statement, [_encoded([aside, owner.key, folder])])

    def moved_results(self) -> dict[tuple[int, str], str]:
        """Return where the results that have moved aside are, by managed job and former path."""
        found = {}
        for job_id, *row in self._rows(
            "SELECT job, path, folder, aside FROM arrivals WHERE aside NOT NULL"
        ):
            path, folder, aside = map(os.fsdecode, row)
            found[job_id, path] = aside + path[len(folder) :]
        return found

    def came_from_a_node(self, checksum: str) -> bool:
        return bool(self._row("SELECT 1 FROM files WHERE checksum = ? AND ours LIMIT 1", checksum))

    def original_name(self, folder: str) -> str | None:
        """Return the folder's name on the node, if it was made as a copy under another name."""
        row = self._row("SELECT name FROM renamed WHERE path = ?", folder)
        return os.fsdecode(row[0]) if row else None

    def set_original_name(self, folder: str, name: str) -> None:
        self._change("REPLACE INTO renamed VALUES (?, ?)", [_encoded([folder, name])])

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    def _row(self, query: str, value: str) -> Any:
        return next(iter(self._rows(query, value)), None)

    def _rows(self, query: str, *values: str) -> list[Any]:
        try:
            with self._lock:
                database = self._database
                return database.execute(query, _encoded(values)).fetchall() if database else []
        except sqlite3.Error as error:
            log.debug("cannot read the record of downloads: %s", error)
            return []

    def _change(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        try:
            if self._database and rows:
                with self._lock, self._database:
                    self._database.executemany(statement, rows)
        except sqlite3.Error as error:
            log.debug("cannot record a download: %s", error)


def signature_of(path: str) -> str | None:
    try:
        return signatures.of(os.lstat(path))
    except (FileNotFoundError, NotADirectoryError):
        return None


def checksum_of(path: str) -> str:
    """Return a file's checksum, or an empty text if it is missing, unreadable or a folder."""
    try:
        return blocks.checksum(path, os.lstat(path).st_size, waiting.checkpoint)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return ""


def _encoded(texts: Sequence[str]) -> list[bytes]:
    return [os.fsencode(each) for each in texts]


def _claims(rows: Sequence[Any]) -> dict[str, Claim | None]:
    def claim(key: bytes, label: bytes, succeeded: int, ended: float, *place: bytes) -> Claim:
        owner = Owner(os.fsdecode(key), os.fsdecode(label), bool(succeeded), ended)
        return Claim(owner, *map(os.fsdecode, place))

    return {os.fsdecode(path): claim(*rest) if rest[0] else None for path, *rest in rows}
