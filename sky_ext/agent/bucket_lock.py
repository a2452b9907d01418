"""A lock among machines that share nothing but a bucket.

Not every store has conditional writes, but each lists what was just written. So a machine raises
a flag, and has the lock if it then sees no other. Of two that see each other, the one with the
later name steps back. A flag that has stopped changing is a lost machine's, so no clocks are
compared.
"""

from __future__ import annotations

import hashlib
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from .rclone import Failure, Remote

_BEAT_SECONDS = 5.0
_SURE_SECONDS = 30.0  # after its last beat, for which a holder goes on
_LOST_SECONDS = 45.0  # after which the others take it for lost
_POLL_SECONDS = 0.5


class Lock:
    """`holder` takes over a flag that it left before. `alive` is called while all is well."""

    def __init__(self, folder: Remote, holder: str, alive: Callable[[], None]) -> None:
        self._folder, self._alive = folder, alive
        self._name = f"{hashlib.sha256(holder.encode()).hexdigest()[:16]}.json"
        self._seen: dict[tuple[str, str], float] = {}  # when each beat of another was first seen
        self._lost: list[str] = []
        self._beaten = 0.0
        self._released = threading.Event()
        self._beating = threading.Thread(target=self._keep_beating, daemon=True)

    def __enter__(self) -> Lock:
        self._beat()
        while others := self._others():
            if min(others) < self._name:
                self._lower(self._name)
                while any(name < self._name for name in self._others()):
                    time.sleep(_POLL_SECONDS)
            else:
                time.sleep(_POLL_SECONDS)
            self._beat()
        for name in self._lost:
            self._lower(name)
        self._beating.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._beating.join()
        with suppress(Failure):  # it lapses by itself
            self._lower(self._name)

    def check(self, _: int = 0) -> None:
        """Raise if another may soon take the lock. It also serves as a copy's `Progress`."""
        if time.monotonic() - self._beaten > _SURE_SECONDS:
            raise Failure(f"the store took no write in {_SURE_SECONDS:.0f} s")
        self._alive()

    def _beat(self) -> None:
        began = time.monotonic()
        self._folder.write(self._name, {"version": 1, "beat": os.urandom(8).hex()})
        # A beat that comes too late does not bring the lock back.
        if not self._beating.is_alive() or time.monotonic() - self._beaten < _LOST_SECONDS:
            self._beaten = began

    def _keep_beating(self) -> None:
        while not self._released.wait(_BEAT_SECONDS):
            with suppress(Failure):
                self._beat()

    def _lower(self, name: str) -> None:
        try:
            self._folder.delete([name])
        except Failure:  # the key may not delete
            self._folder.write(name, {"version": 1, "beat": ""})

    def _others(self) -> list[str]:
        self._alive()
        asked, flags = time.monotonic(), self._folder.read_all()
        ages = {
            name: asked - self._seen.setdefault((name, flag["beat"]), time.monotonic())
            for name, flag in flags.items()
            if name != self._name and isinstance(flag, dict) and flag.get("beat")
        }
        self._lost = [name for name, age in ages.items() if age > _LOST_SECONDS]
        return [name for name in ages if name not in self._lost]
