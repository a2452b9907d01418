"""One function over many items at once, keeping every item's result or error."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import TypeVar

from sky_ext import waiting
from sky_ext.errors import Cancelled

T = TypeVar("T")
R = TypeVar("R")

MAX_THREADS = 64


def attempt_all(function: Callable[[T], R], items: Iterable[T]) -> list[R | Exception]:
    """Return each item's result or exception, in order. One failure stops no other."""
    outcomes: list[R | Exception] = []
    for future in _run(function, items, stop_on_error=False)[0]:
        try:
            outcomes.append(future.result())
        except Exception as error:
            outcomes.append(error)
    return outcomes


def map_all(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return the results in order. The first failure ends the others' waits and is raised."""
    futures, errors = _run(function, items, stop_on_error=True)
    if errors:
        raise errors[0]
    return [future.result() for future in futures]


def _run(
    function: Callable[[T], R], items: Iterable[T], stop_on_error: bool
) -> tuple[list[Future[R]], list[Exception]]:
    called_off = threading.Event()
    errors: list[Exception] = []

    def check() -> None:
        if called_off.is_set():
            raise Cancelled("Interrupted.")

    def call(item: T) -> R:
        try:
            with waiting.interruptible(check):
                check()
                return function(item)
        except Exception as error:
            errors.append(error)
            if stop_on_error:
                called_off.set()
            raise

    # Leaving the block joins the threads. After Ctrl-C, a create that is already on the wire
    # must land before the clean-up lists what exists.
    with ThreadPoolExecutor(MAX_THREADS) as pool:
        try:
            futures = [pool.submit(copy_context().run, call, item) for item in items]
            wait(futures)
        finally:
            called_off.set()
    return futures, errors
