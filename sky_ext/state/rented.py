"""The record of the rented controller, and the mirror: this computer's copy of what it has said.

The machine itself is a rental like any other. The mirror outlives it.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from sky_ext.errors import ClusterNotFound
from sky_ext.state import database, locks, rentals
from sky_ext.state.records import Status

T = TypeVar("T")
Kind = Literal[
    "controller",
    "reserved",
    "results",
    "declared",
    "job",
    "sweep",
    "pool",
    "cluster",
    "spend",
    "delivered",
    "service",
    "gateway",
]

NAME = "sky-ext-controller"  # of its cluster, and of its volume where it needs one
_TURN_SECONDS = 3600  # the holder may be fetching results


@dataclass(frozen=True)
class Record:
    name_on_cloud: str
    code: str = ""  # the fingerprint of what is installed there
    extras: tuple[str, ...] = ()
    clouds: tuple[str, ...] = ()  # that it can rent from. It gets no jobs until there is one
    pending: bool = False  # it may have news or results that are not here yet
    work: tuple[str, ...] = ()  # in words, as last seen
    asked: float = 0.0  # when, on its own clock


@dataclass(frozen=True)
class RentedController:
    """As last seen."""

    cluster: str
    status: Status
    infra: str
    machine: str
    hourly_cost: float
    clouds: tuple[str, ...]
    work: tuple[str, ...]


def record() -> Record | None:
    return next(iter(read("controller", Record)), None)


def was_used() -> bool:
    return bool(database.rows("SELECT 1 FROM mirror LIMIT 1"))


def change(**fields: Any) -> Record:
    if not (old := record()):
        raise ClusterNotFound("The rented controller has been deleted.")
    with database.transaction() as state:
        put(state, "controller", {"": (new := replace(old, **fields))})
    return new


def describe() -> RentedController | None:
    if not (rental := rentals.named(NAME)):
        return None
    known, offer = record() or Record(""), rental.offer
    cost = round(rental.meter.rate, 6)
    return RentedController(
        NAME, rental.status, offer.infra, offer.machine, cost, known.clouds, known.work
    )


def turn() -> AbstractContextManager[None]:
    """Held while work is handed over and while its news is taken, so that none falls between."""
    return locks.exclusive("the rented controller", _TURN_SECONDS)


def read(kind: Kind, form: type[T], condition: str = "1", *parameters: Any) -> list[T]:
    query = f"SELECT data FROM mirror WHERE kind = ? AND ({condition}) ORDER BY key"
    return database.read(form, query, kind, *parameters)


def put(state: sqlite3.Connection, kind: Kind, rows: Mapping[Any, object]) -> None:
    values = [(kind, key, database.dump(row)) for key, row in rows.items()]
    state.executemany("REPLACE INTO mirror VALUES (?, ?, ?)", values)


def remove(state: sqlite3.Connection, kind: Kind, condition: str = "1", *parameters: Any) -> None:
    state.execute(f"DELETE FROM mirror WHERE kind = ? AND ({condition})", (kind, *parameters))
