"""The recorded volumes."""

from __future__ import annotations

from sky_ext.state import database
from sky_ext.state.records import VolumeRecord


def list_volumes() -> list[VolumeRecord]:
    return database.read(VolumeRecord, "SELECT data FROM volumes ORDER BY name")


def save(volume: VolumeRecord) -> None:
    with database.transaction() as state:
        state.execute("REPLACE INTO volumes VALUES (?, ?)", (volume.name, database.dump(volume)))


def forget(name: str) -> None:
    with database.transaction() as state:
        state.execute("DELETE FROM volumes WHERE name = ?", (name,))
