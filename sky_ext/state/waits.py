"""Launches that wait for capacity. They have no rental between tries, and must still be seen.

Each keeps a file locked, so the wait of a launch that was killed counts no more.
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sky_ext import codec, home
from sky_ext.errors import StateError
from sky_ext.state import locks


@dataclass(frozen=True)
class Wait:
    name: str
    num_nodes: int
    since: float
    why: str = ""  # the last round gave no machine
    next_try: float = 0.0
    version: int = 1


@dataclass(frozen=True)
class Posted:
    _wait: Wait

    def update(self, why: str, pause: float) -> None:
        wait = replace(self._wait, why=why, next_try=time.time() + pause)
        home.write(_path(wait.name), json.dumps(codec.encode(wait)))


@contextmanager
def posted(name: str, num_nodes: int) -> Iterator[Posted]:
    home.folder("waits")
    with locks.waiting_for_capacity(name):
        try:
            yield Posted(Wait(name, num_nodes, time.time()))
        finally:
            _path(name).unlink(missing_ok=True)


def present() -> list[Wait]:
    found = (named(path.stem) for path in sorted((home.path() / "waits").glob("*.json")))
    return [wait for wait in found if wait]


def named(name: str) -> Wait | None:
    with suppress(OSError, ValueError, StateError, codec.TooNew):
        wait = codec.decode(Wait, json.loads(_path(name).read_text("utf-8")))
        return wait if locks.waits_for_capacity(name) else None
    return None


def _path(name: str) -> Path:
    return home.path() / "waits" / f"{name}.json"
