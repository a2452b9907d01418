"""The saves that are kept where the controller runs, in `checkpoints/SERIES` in its home.

A store has `chunks/HASH`, and a record `NUMBER.json` for each save, which is written last.
"""

from __future__ import annotations

import json
import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from sky_ext import home
from sky_ext.agent.checkpoints import saves
from sky_ext.agent.checkpoints.saves import Choice, Chunks, Damaged
from sky_ext.errors import SkyExtError
from sky_ext.state import locks

FOLDER = "checkpoints"
_LEAST_FREE = 64 << 20  # The records and the logs need room too.
_LOCK_SECONDS = 3600


class NoRoom(SkyExtError):
    """The store's disk cannot take a save."""


class Store:
    """The saves of one job."""

    def __init__(self, series: str, parent: Path | None = None) -> None:
        self._series, self.folder = series, (parent or home.path() / FOLDER) / series
        self.chunks = Chunks(str(self.folder / "chunks"))

    def locked(self) -> AbstractContextManager[None]:
        """Hold this to read a save, or to remove one."""
        return locks.exclusive(f"checkpoints {self._series}", _LOCK_SECONDS)

    def records(self) -> list[Path]:
        """Return the files of the saves' records, newest first."""
        found = (each for each in self.folder.glob("*.json") if each.stem.isdigit())
        return sorted(found, key=lambda each: -int(each.stem))

    def saves(self) -> Iterator[tuple[Path, Any]]:
        """Yield each record's file and content, newest first, with None if it cannot be read."""
        for path in self.records():
            try:
                yield path, json.loads(path.read_bytes())
            except ValueError:
                yield path, None

    def chosen(self, choice: Choice) -> Any:
        return saves.chosen((save for _, save in self.saves()), choice)

    def size(self) -> int:
        return sum(self.chunks.sizes().values())

    def make_room(self, needed: dict[str, int]) -> dict[str, int]:
        """Return the chunks that a new save lacks, once they fit. The last save never gives way."""
        home.folder(FOLDER, self._series)
        for count in range(saves.KEPT, 0, -1):
            self._keep(count, needed)
            lacking = self.chunks.lacking(needed)
            size, (total, _, free) = sum(lacking.values()), shutil.disk_usage(self.folder)
            if size + _LEAST_FREE <= free or not (total and size):  # Some disks report no space.
                return lacking
        needs = math.ceil((size + _LEAST_FREE) / 1e6)
        raise NoRoom(f"{self.folder.parent} needs {needs:,} MB, and {free // 10**6:,} MB is free")

    def add(self, save: dict[str, Any]) -> None:
        """Record a save whose chunks are all here, and drop the oldest."""
        number = next((int(each.stem) for each in self.records()), 0) + 1
        home.write(self.folder / f"{number}.json", json.dumps(save))
        self._keep(saves.KEPT, {})

    def clear(self) -> None:
        with self.locked():
            for path in self.records():
                path.unlink()
            shutil.rmtree(self.folder, ignore_errors=True)

    def _keep(self, count: int, coming: dict[str, int]) -> None:
        """Keep only this many saves, and the chunks of one that is coming."""
        needed = set(coming)
        with self.locked():
            found = dict(self.saves())
            for path, is_kept in zip(found, saves.to_keep(found.values(), count), strict=True):
                if not is_kept:
                    path.unlink()
                    continue
                with suppress(Damaged):
                    needed.update(saves.chunks_of(saves.parts_of(found[path])))
            self.chunks.keep_only(needed)


def every_series() -> list[str]:
    """Return the name of every store here."""
    folder = home.path() / FOLDER
    names = os.listdir(folder) if folder.is_dir() else []
    return [name for name in names if re.fullmatch(r"\d+-\d+-\d+", name)]
