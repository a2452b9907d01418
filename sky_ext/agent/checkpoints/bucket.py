"""A job's saves in a bucket, which its nodes write and read by themselves.

The job's folder there has `chunks/HASH` and `saves/SERIES.NUMBER.json`.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from .. import filesystem
from ..buckets import rclone
from ..buckets.rclone import Remote
from ..sync import blocks
from ..wire import Refusal
from . import saves
from .saves import Chunks, Damaged
from .staging import Staging

_BATCH_CHUNKS = 8  # A node that is short of room sends this many at a time.


class BucketStore:
    """The saves of one job."""

    def __init__(self, place: dict[str, str], series: str) -> None:
        self.remote = Remote(f"checkpoints-{blocks.key(place['url'])[:16]}", place["location"])
        self._chunks, self._saves = self.remote.at("chunks"), self.remote.at("saves")
        self._series = series

    def saves(self) -> Iterator[dict[str, Any] | None]:
        """Yield the saves of this series, newest first, with None for one that cannot be read."""
        sizes = self._saves.sizes()
        return (self._read(name, sizes[name]) for name in self._own(sizes))

    def lacking(self, needed: dict[str, int]) -> set[str]:
        present = self._chunks.sizes()
        return {chunk for chunk, size in needed.items() if present.get(chunk) != size}

    def upload(self, chunks: list[str]) -> None:
        """Send this node's chunks. Those that a power loss has damaged are never sent."""
        staging = Staging(self._series)
        staged = staging.chunks.sizes().keys() & chunks
        for chunk in staged:
            staging.chunks.read(chunk)
        self._chunks.upload(staging.chunks.folder, staged, _ignore)
        rest, batch = sorted({*chunks} - staged), Chunks(f"{staging.folder}/batch")
        try:
            for start in range(0, len(rest), _BATCH_CHUNKS):
                some = rest[start : start + _BATCH_CHUNKS]
                batch.receive(some, staging.read(some))
                self._chunks.upload(batch.folder, some, _ignore)
                batch.remove(some)
        finally:
            filesystem.remove(batch.folder)

    def fetch(self, chunks: Iterable[str], folder: str) -> None:
        if chunks := list(chunks):
            self._chunks.fetch(chunks, folder, _ignore)

    def add(self, save: dict[str, Any]) -> int:
        """Record a save whose chunks are all there, and drop old ones. Return the bytes kept."""
        sizes = self._saves.sizes()
        earlier = self._own(sizes)
        number = int(earlier[0].split(".")[1]) + 1 if earlier else 1
        found = {f"{self._series}.{number}.json": save}
        self._saves.write(*next(iter(found.items())))
        found.update((name, self._read(name, sizes[name])) for name in earlier)
        kept, needed = dict(itertools.compress(found.items(), saves.to_keep(found.values()))), {}
        for each in kept.values():
            with suppress(Damaged):
                needed.update(saves.chunks_of(saves.parts_of(each)))
        self._saves.delete(sizes.keys() - kept.keys())
        self._chunks.delete(self._chunks.sizes().keys() - needed.keys())
        return sum(needed.values())

    def clear(self) -> None:
        """Remove the records first, so that none is ever left without its chunks."""
        self._saves.delete(list(self._saves.sizes()))
        self._chunks.delete(list(self._chunks.sizes()))

    def _read(self, name: str, size: int) -> Any:
        with suppress(ValueError):
            return json.loads(self._saves.read(name, 0, size))
        return None

    def _own(self, names: Iterable[str]) -> list[str]:
        """Return the names of this series' records, newest first."""
        split = [name.split(".") for name in names]
        own = [each for each in split if each[0] == self._series and each[2:] == ["json"]]
        numbered = sorted((int(each[1]), ".".join(each)) for each in own if each[1].isdigit())
        return [name for _, name in reversed(numbered)]


def reach(
    place: dict[str, str], options: dict[str, str], rclone_url: str, rclone_sha256: str
) -> None:
    """Take the credentials, and try them before the job spends anything."""
    rclone.choose_program(rclone_url, rclone_sha256, rclone.network_variables(options))
    remote = BucketStore(place, "").remote
    remote.configure(options)
    try:
        remote.probe_or_create()
    except rclone.Failure as error:
        raise Refusal(
            f"{place['url']} cannot be reached for checkpoints: {error}.", error.hint
        ) from None


def _ignore(_: int) -> None:
    """Take no note of a transfer's progress."""
