"""Search results on disk, shared by all commands: an account gets 20,000 rows a day.

It is only a cache, so a file that cannot be read or written is passed over.
"""

from __future__ import annotations

import hashlib
import json
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from sky_ext import home
from sky_ext.errors import StateError
from sky_ext.provision.vast.api import TIMEOUT, Row, VastApi
from sky_ext.provision.vast.refusals import QuotaExhausted
from sky_ext.state import locks

FRESH_SECONDS = 60.0
KEPT_SECONDS = 24 * 3600.0  # to fall back on until the quota resets


def search(api: VastApi, query: Row) -> tuple[list[Row], float | None]:
    """The rows, and their age in seconds if the quota forced older ones on us."""
    digest = hashlib.sha256(json.dumps([api.url, query], sort_keys=True).encode()).hexdigest()
    with ExitStack() as held:
        # Launches that start together wait for one search, as Vast allows ten a minute. One
        # digit of the name keeps the lock files few.
        with suppress(locks.Busy, StateError):
            held.enter_context(locks.cluster(f".vast-search-{digest[0]}", TIMEOUT))
        return _search(api, query, _folder() / f"{digest[:24]}.json")


def _search(api: VastApi, query: Row, file: Path) -> tuple[list[Row], float | None]:
    rows, age = _read(file)
    if rows and age < FRESH_SECONDS and _written(file) > _written(_folder() / "expired"):
        return rows, None
    try:
        found = api.search(query)
    except QuotaExhausted:
        if rows and age < KEPT_SECONDS:
            return rows, age
        raise
    _write(file, json.dumps(found))
    for old in _folder().glob("*"):
        if time.time() - _written(old) > KEPT_SECONDS:
            with suppress(OSError):
                old.unlink()
    return found, None


def mark_taken(offer_id: int) -> None:
    """Hide an offer in all results so far, so that the next launch goes for another."""
    _write(_folder() / f"taken-{offer_id}", "")


def expire() -> None:
    """Have the next search ask Vast again."""
    _write(_folder() / "expired", "")


def _read(file: Path) -> tuple[list[Row], float]:
    written = _written(file)
    try:
        rows = json.loads(file.read_text(encoding="utf-8"))
        free = [row for row in rows if _written(_folder() / f"taken-{row['id']}") < written]
    except (OSError, ValueError, TypeError, KeyError):
        free = []
    return free, abs(time.time() - written)


def _write(file: Path, text: str) -> None:
    with suppress(StateError, OSError):
        home.folder("cache", "vast")
        home.write(file, text)


def _written(file: Path) -> float:
    try:
        return file.stat().st_mtime
    except OSError:
        return 0.0


def _folder() -> Path:
    return home.path() / "cache" / "vast"
