"""Clusters that the controller would replace, and so must be told when the user ends them."""

from __future__ import annotations

import sqlite3
from dataclasses import dataclass, replace

from sky_ext import home
from sky_ext.state import database


@dataclass(frozen=True)
class Keeper:
    cluster: str
    title: str  # such as "managed job 3"
    dismissed: bool = False  # by `down` or `stop`: the keeper must rent nothing more
    disk_wanted: bool = False  # it was `stop`, so the keeper must not delete the cluster either


def put(state: sqlite3.Connection, keeper: Keeper) -> None:
    state.execute("REPLACE INTO keepers VALUES (?, ?)", (keeper.cluster, database.dump(keeper)))


def forget(state: sqlite3.Connection, cluster: str) -> None:
    state.execute("DELETE FROM keepers WHERE cluster = ?", (cluster,))


def of(cluster: str) -> Keeper | None:
    found = database.read(Keeper, "SELECT data FROM keepers WHERE cluster = ?", cluster)
    return next(iter(found), None)


def every() -> dict[str, Keeper]:
    return {each.cluster: each for each in database.read(Keeper, "SELECT data FROM keepers")}


def dismiss(cluster: str, disk_wanted: bool) -> Keeper | None:
    keeper = None
    with home.writing():
        if keeper := of(cluster):
            with database.transaction() as state:
                put(state, replace(keeper, dismissed=True, disk_wanted=disk_wanted))
    return keeper
