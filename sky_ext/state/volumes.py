"""The records of volumes."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from sky_ext.state import database


@dataclass(frozen=True)
class VolumeRecord:
    """A volume that was created or adopted here."""

    name: str
    name_on_cloud: str
    cloud: str
    account: str
    zone: str
    size_gb: int
    id: str | None = None  # This is None until the cloud has confirmed the create.
    hourly_cost: float = 0.0
    adopted: bool = False  # It was made elsewhere.
    created: float = field(default_factory=time.time)


_TABLE = database.Table("volumes", VolumeRecord, lambda each: (each.name,))


def list_volumes() -> list[VolumeRecord]:
    """Return the volumes that were created or adopted here."""
    return _TABLE.select("1 ORDER BY name")


def save(volume: VolumeRecord) -> None:
    _TABLE.put(volume)


def forget(name: str) -> None:
    _TABLE.delete("name = ?", name)


def replace_all(known: Sequence[VolumeRecord]) -> None:
    """Make the records the same as those of another computer."""
    if list(known) != list_volumes():
        with database.transaction():
            _TABLE.delete()
            for volume in known:
                save(volume)
