"""Waits that end: at a deadline, or when the command they belong to is called off."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_checks: ContextVar[tuple[Callable[[], None], ...]] = ContextVar("checks", default=())


@contextmanager
def interruptible(check: Callable[[], None]) -> Iterator[None]:
    """Have every wait inside the block call `check`, which raises to end it."""
    token = _checks.set((*_checks.get(), check))
    try:
        yield
    finally:
        _checks.reset(token)


def at_most_every(seconds: float, check: Callable[[], None]) -> Callable[[], None]:
    """Return a check that, once it has passed, is skipped for this long."""
    passed = float("-inf")

    def throttled() -> None:
        nonlocal passed
        if time.monotonic() - passed > seconds:
            check()
            passed = time.monotonic()

    return throttled


def checkpoint() -> None:
    """Raise if the work that this thread belongs to has been called off."""
    for check in _checks.get():
        check()


def sleep(seconds: float) -> None:
    """Sleep as `time.sleep` does, but let Ctrl-C and `down` cut it short in any thread."""
    end = time.monotonic() + seconds
    checkpoint()
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, 0.1))
        checkpoint()


def poll(timeout: float, first: float = 0.1, longest: float = 5.0) -> Iterator[None]:
    """Yield at once, then at growing gaps, and last at the deadline.

    The code after the loop is the timeout path. Growing gaps notice a quick change quickly and
    keep a long wait inside the clouds' rate limits.
    """
    deadline = time.monotonic() + timeout
    gap = first
    yield
    while (left := deadline - time.monotonic()) > 0:
        sleep(min(gap, left))
        gap = next_gap(gap, longest)
        yield


def next_gap(gap: float, longest: float) -> float:
    """Return the gap between two looks that follows this one, which grows gently."""
    return min(gap * 1.5, longest)


def backoff(failures: int, first: float, longest: float) -> float:
    """Return the wait after `failures` in a row: `first`, doubled each time, at most `longest`."""
    # A larger power does not fit a float.
    doublings = min(max(failures - 1, 0), 1023)
    return min(first * 2.0**doublings, longest)


@contextmanager
def uninterruptible() -> Iterator[None]:
    """Let a clean-up finish, even though its command was called off.

    What a signal's handler raises meanwhile is raised afterwards, unless the clean-up fails.
    """
    held: list[BaseException] = []

    def hold(handler: Callable[..., object], *arguments: object) -> None:
        try:
            handler(*arguments)
        except BaseException as error:
            held.append(error)

    with ExitStack() as undo:
        for number in SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if callable(handler := signal.getsignal(number)):
                undo.callback(signal.signal, number, handler)
                signal.signal(number, partial(hold, handler))
        undo.callback(_checks.reset, _checks.set(()))
        yield
    if held:
        raise held[0]
