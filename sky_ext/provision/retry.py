"""Repeats calls that are safe to repeat: reads and deletes, and never a create."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from sky_ext import waiting
from sky_ext.errors import CloudUnreachable

T = TypeVar("T")

ATTEMPTS = 5
FIRST_PAUSE, LONGEST_PAUSE = 0.15, 60.0
OUTAGE = 15.0  # seconds that `retry_through_outage` keeps trying

_listener: ContextVar[Callable[[], object]] = ContextVar("listener", default=lambda: None)


class Transient(CloudUnreachable):
    """A network failure, a 5xx or a garbled reply. The call may have had effect."""

    retry_after: float | None = None


class Throttled(Transient):
    """The cloud answered 429. The call had no effect, so even a create may be sent again."""

    def __init__(self, message: str, hint: str = "", retry_after: float | None = None) -> None:
        super().__init__(message, hint)
        self.retry_after = retry_after


def retrying(call: Callable[[], T], on: type[Transient] = Transient) -> T:
    """Repeat a call after errors of class `on`, with backoff or at the cloud's own pace.

    A create passes `Throttled`.
    """
    for failures in range(1, ATTEMPTS):
        try:
            return _announced(call)
        except on as error:
            if (error.retry_after or 0) > LONGEST_PAUSE:
                raise
            pause = waiting.backoff(failures, FIRST_PAUSE, LONGEST_PAUSE) * random.uniform(1, 1.3)
            waiting.sleep(error.retry_after or pause)
    return _announced(call)


@contextmanager
def listening(heard: Callable[[], object]) -> Iterator[None]:
    """Call `heard` whenever `retrying` gets a reply in the block, which shows a live cloud."""
    token = _listener.set(heard)
    try:
        yield
    finally:
        _listener.reset(token)


def _announced(call: Callable[[], T]) -> T:
    """Make the call, and tell the listener if the cloud replied."""
    try:
        reply = call()
    except Throttled:
        _listener.get()()
        raise
    _listener.get()()
    return reply


def retry_through_outage(call: Callable[[], T]) -> T:
    """Outlast a short outage, for a call whose failure would waste a machine that is rented."""
    for _ in waiting.poll(OUTAGE):
        try:
            return call()
        except Transient as error:
            last = error
    raise last
