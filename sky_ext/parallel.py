"""Runs one function over many items at once, and keeps every item's result or error."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from contextvars import copy_context
from typing import Generic, TypeVar

from sky_ext import waiting
from sky_ext.errors import Cancelled

T = TypeVar("T")
R = TypeVar("R")

MAX_THREADS = 48


def attempt_all(function: Callable[[T], R], items: Iterable[T]) -> list[R | Exception]:
    """Return each item's result or exception, in order. One failure stops no other."""
    results, errors = _run(function, list(items), stop_on_error=False)
    outcomes: dict[int, R | Exception] = {**results, **errors}
    return [outcomes[index] for index in sorted(outcomes)]


def finish_all(function: Callable[[T], object], items: Iterable[T]) -> None:
    """Call the function for every item, and raise the first failure once all have ended."""
    for error in _run(function, list(items), stop_on_error=False)[1].values():
        raise error


def map_all(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return the results in order. The first failure ends the others' waits and is raised."""
    results, errors = _run(function, list(items), stop_on_error=True)
    if errors:
        raise next(iter(errors.values()))
    return [results[index] for index in sorted(results)]


def within(seconds: float, function: Callable[[], R]) -> R | Exception:
    """Return the function's result or exception, or a `TimeoutError` if it is late.

    A late call is left running, so this suits only work that nothing depends on.
    """
    outcomes: list[R | Exception] = []

    def work() -> None:
        outcomes.extend(attempt_all(lambda _: function(), [None]))

    thread = threading.Thread(target=copy_context().run, args=(work,), daemon=True)
    thread.start()
    thread.join(seconds)
    return outcomes[0] if outcomes else TimeoutError()


class Started(Generic[R]):
    """A call in a daemon thread. Nobody need wait for it, so it must only read."""

    def __init__(self, function: Callable[[], R]) -> None:
        self._outcome: list[R | Exception] = []
        threading.Thread(target=copy_context().run, args=(self._run, function), daemon=True).start()

    def done(self) -> bool:
        return bool(self._outcome)

    def result(self) -> R:
        """Return the call's result, or raise its error. The call must be done."""
        if isinstance(outcome := self._outcome[0], Exception):
            raise outcome
        return outcome

    def _run(self, function: Callable[[], R]) -> None:
        try:
            self._outcome.append(function())
        except Exception as error:
            self._outcome.append(error)


def _run(
    function: Callable[[T], R], items: list[T], stop_on_error: bool
) -> tuple[dict[int, R], dict[int, Exception]]:
    """Call the function in threads, and return the results and the errors by the item's index."""
    called_off = threading.Event()
    results: dict[int, R] = {}
    errors: dict[int, Exception] = {}
    todo = enumerate(items)

    def check() -> None:
        if called_off.is_set():
            raise Cancelled("Interrupted.")

    def work(finished: threading.Event) -> None:
        try:
            for index, item in todo:
                try:
                    with waiting.interruptible(check):
                        check()
                        results[index] = function(item)
                except Exception as error:
                    errors[index] = error
                    if stop_on_error:
                        called_off.set()
        finally:
            finished.set()

    # We wait on events, since `join` counts a thread as ended once Ctrl-C has interrupted it.
    workers: list[threading.Event] = []
    try:
        for _ in items[:MAX_THREADS]:
            finished = threading.Event()
            threading.Thread(target=copy_context().run, args=(work, finished)).start()
            workers.append(finished)
        for finished in workers:
            finished.wait()
    finally:
        # After Ctrl-C, a create that is on the wire must land before the clean-up looks.
        called_off.set()
        if busy := [finished for finished in workers if not finished.is_set()]:
            with waiting.uninterruptible():
                for finished in busy:
                    finished.wait()
    return results, errors
