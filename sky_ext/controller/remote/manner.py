"""How the calls inside a block treat a rented controller that is not ready for them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

from sky_ext.events import Event, Report, ignore

# Start it if need be; ask it only if it runs; or make do with what it last said.
Reach = Literal["start", "running", "never"]

_manner: ContextVar[tuple[Report, Reach]] = ContextVar("manner", default=(ignore, "start"))


@contextmanager
def reporting(report: Report, reach: Reach = "start") -> Iterator[None]:
    """Tell `report` when a call must start or upgrade the rented controller, or fetch from it."""
    token = _manner.set((report, reach))
    try:
        yield
    finally:
        _manner.reset(token)


def report(event: Event) -> None:
    _manner.get()[0](event)


def reach() -> Reach:
    return _manner.get()[1]
