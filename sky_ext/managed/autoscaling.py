"""How many workers a pool aims at, and how long an old version's workers stay."""

from __future__ import annotations

from dataclasses import replace

from sky_ext.state.book import Book
from sky_ext.state.managed import Batch, Pool


def scaled(pool: Pool, waiting: int, now: float) -> Pool:
    """One worker more or fewer, once the queue has been too long or too short for long enough."""
    size = pool.size
    if waiting and not pool.target and size.most:
        return replace(pool, target=1, pressure=0)
    if waiting > size.queue_length and pool.target < size.most:
        pressure, delay, target = 1, size.up_seconds, pool.target + 1
    elif waiting < size.queue_length and pool.target > max(size.least, bool(waiting)):
        pressure, delay, target = -1, size.down_seconds, pool.target - 1 if waiting else size.least
    else:
        return replace(pool, pressure=0)
    if pressure != pool.pressure:
        pool = replace(pool, pressure=pressure, pressure_since=now)
    return replace(pool, target=target, pressure=0) if now - pool.pressure_since >= delay else pool


def still_needed(book: Book, old: Batch) -> int:
    """Of an old version's workers: those that the newest has not yet replaced."""
    newest = book.pool(old.name)[-1]
    assert newest.pool
    crew = book.machines("live AND crew = ?", old.crew())
    newer = [each for each in crew if each.batch > old.id and each.takes_jobs]
    missing = max(0, newest.pool.target - len(newer))
    return newest.pool.target if missing and newest.pool.blue_green else missing
