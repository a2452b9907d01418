"""File locks, by which commands take turns and see what the others are doing.

The system releases a lock when its holder dies, so none goes stale. That is why a race, a `down`
and a wait for capacity each show themselves by a lock, and not by a record.
"""

from __future__ import annotations

import fcntl
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from sky_ext import codec, home, waiting
from sky_ext.errors import Cancelled, ClusterError, StateError

_mine: ContextVar[frozenset[Path]] = ContextVar("locks", default=frozenset())


class Busy(ClusterError):
    """Another command holds the lock."""


@contextmanager
def exclusive(
    name: str, timeout: float, on_wait: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """Hold the lock of this name, or raise `Busy` after `timeout`. Its holder may take it again.

    A cluster's lock has the cluster's name. The others have names that no cluster can have.
    """
    if (path := _path(name, "lock")) in _mine.get():
        yield
        return
    with _flock(path, name, timeout, on_wait), _as_mine(path):
        yield


def first_taken(name: str) -> int:
    """Return when the lock of this name was first taken, in nanoseconds. It may raise `OSError`."""
    return _path(name, "lock").stat().st_mtime_ns


@contextmanager
def going_down(name: str, timeout: float) -> Iterator[None]:
    """Hold the lock that makes whatever `yields_to_down` on this cluster give up."""
    path = _path(name, "down")
    with _flock(path, name, timeout, lambda: None), _as_mine(path):
        yield


@contextmanager
def yields_to_down(name: str) -> Iterator[None]:
    """Have every wait inside the block raise `Cancelled` once a `down` of the cluster begins.

    A `down` does not yield to itself, since it waits for the stop of a disk that it must keep.
    """
    path = _path(name, "down")

    def check() -> None:
        if path in _mine.get():
            return
        with _opened(path) as descriptor:
            if not _try(descriptor, fcntl.LOCK_SH):
                raise Cancelled(f"`sky-ext down {name}` interrupted this command.")

    with waiting.interruptible(check):
        yield


@contextmanager
def racing(name: str) -> Iterator[None]:
    """Mark one attempt of a race as live, from before its record until it has won or is deleted."""
    with _opened(_path(name, "race")) as descriptor:
        while not _try(descriptor, fcntl.LOCK_SH):
            waiting.sleep(0.01)  # `is_racing` holds it for a moment.
        yield


def is_racing(name: str) -> bool:
    """Return whether a live launch has an attempt. Two who ask at once may hear a false yes."""
    with _opened(_path(name, "race")) as descriptor:
        return not _try(descriptor, fcntl.LOCK_EX)


@dataclass(frozen=True)
class CapacityWait:
    """A launch that waits for capacity. It has no rental between tries, and must still be seen."""

    name: str
    num_nodes: int
    since: float
    why: str = ""  # This says why the last round gave no machine.
    next_try: float = 0.0
    version: int = 1


class CapacityWaiter(ExitStack):
    """Shows other commands that a launch waits, from its first pause until it leaves the block."""

    def __init__(self, name: str, num_nodes: int) -> None:
        super().__init__()
        self._name, self._num_nodes = name, num_nodes
        self._since: float | None = None

    def announce(self, why: str, pause: float) -> None:
        """Record why the last round gave no machine, and when the next one begins."""
        path = _wait_path(self._name)
        if self._since is None:
            self._since = time.time()
            home.folder("waits")
            self.enter_context(_flock(_path(self._name, "wait"), self._name, 10, lambda: None))
            self.callback(path.unlink, missing_ok=True)
        wait = CapacityWait(self._name, self._num_nodes, self._since, why, time.time() + pause)
        home.write(path, json.dumps(codec.encode(wait)))


def capacity_waits() -> list[CapacityWait]:
    """Return the launches that are waiting for capacity."""
    found = (capacity_wait(path.stem) for path in sorted((home.path() / "waits").glob("*.json")))
    return [wait for wait in found if wait]


def capacity_wait(name: str) -> CapacityWait | None:
    """Return the wait of the launch under this name, unless that launch has ended or was killed."""
    with suppress(OSError, ValueError, StateError, codec.TooNew):
        wait = codec.decode(CapacityWait, json.loads(_wait_path(name).read_text("utf-8")))
        with _opened(_path(name, "wait")) as descriptor:
            return None if _try(descriptor, fcntl.LOCK_SH) else wait
    return None


def lock_file(descriptor: int, wait: bool = True) -> None:
    """Lock an open file until it is closed. Without `wait`, raise `OSError` if another has it."""
    fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)


def is_locked(path: Path) -> bool:
    """Return whether a process holds the lock on this file, which must exist."""
    with path.open() as file:
        return not _try(file.fileno(), fcntl.LOCK_SH)


def _path(name: str, kind: str) -> Path:
    return home.path() / "locks" / f"{name}.{kind}"


def _wait_path(name: str) -> Path:
    return home.path() / "waits" / f"{name}.json"


@contextmanager
def _flock(path: Path, name: str, timeout: float, on_wait: Callable[[], None]) -> Iterator[None]:
    """Hold the lock on this file, and call `on_wait` once if that takes a noticeable time."""
    with _opened(path) as descriptor:
        for attempt, _ in enumerate(waiting.poll(timeout, 0.02, 0.2)):
            if _try(descriptor, fcntl.LOCK_EX):
                break
            if attempt == 7:
                on_wait()
        else:
            raise Busy(
                f"Another sky-ext command is still working on {name!r}.",
                "Wait for it or end it, then try again.",
            )
        yield


@contextmanager
def _as_mine(path: Path) -> Iterator[None]:
    """Tell the block, and the threads that it starts, that their own command holds this lock."""
    token = _mine.set(_mine.get() | {path})
    try:
        yield
    finally:
        _mine.reset(token)


@contextmanager
def _opened(path: Path) -> Iterator[int | None]:
    """Yield the lock file's descriptor.

    It is None, which always locks, if the file cannot be made and writes are optional.
    """
    descriptor = None
    try:
        home.folder("locks")
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    except (OSError, StateError) as error:
        if not home.writes_are_optional():
            raise home.unwritable(path, error) if isinstance(error, OSError) else error from None
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _try(descriptor: int | None, how: int) -> bool:
    """Take the lock if it is free, and return whether it was."""
    try:
        if descriptor is not None:
            fcntl.flock(descriptor, how | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
