"""Asks several clouds at once, and leaves the slow ones behind."""

from __future__ import annotations

import contextvars
import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from sky_ext import waiting
from sky_ext.config import Config
from sky_ext.errors import Cancelled, CloudUnreachable, PluginError, SkyExtError, UsageError
from sky_ext.provision import registry

T = TypeVar("T")

LAST_HOPE = 30.0  # for the clouds that remain, when those that answered had nothing
SOLE_CLOUD = 120.0
BUSY_ALLOWANCE = 10.0  # beyond the grace, while the delay is our own


class TooSlow(CloudUnreachable):
    """The cloud had not answered when we stopped waiting."""


class _Patience:
    """When to stop waiting.

    Importing the SDKs takes a slow laptop seconds, which is no fault of the clouds. So the grace
    does not end until this process has been idle for a second.
    """

    def __init__(self, timeout: float) -> None:
        self.started = self._checked = self._busy_at = time.monotonic()
        self._cpu = time.process_time()
        self._deadline = self.started + timeout
        self._grace_ends = math.inf

    def allow_only(self, seconds: float) -> None:
        self._grace_ends = min(self._grace_ends, time.monotonic() + seconds)
        self._deadline = min(self._deadline, self._grace_ends + BUSY_ALLOWANCE)

    def lasts(self) -> bool:
        now, cpu = time.monotonic(), time.process_time()
        if cpu - self._cpu > 0.05 * (now - self._checked):
            self._busy_at = now
        self._checked, self._cpu = now, cpu
        return now < min(self._deadline, max(self._grace_ends, self._busy_at + 1))


def enabled(config: Config, named: Sequence[str] = ()) -> list[str]:
    """The clouds named on the command line, else all that config.yaml allows."""
    installed = registry.installed()
    for name in named:
        if name.lower() not in installed:
            raise UsageError(
                f"There is no cloud named {name!r}.", f"The clouds are: {', '.join(installed)}."
            )
    allowed = [name.lower() for name in named] or config.allowed_clouds
    return [name for name in installed if allowed is None or name in allowed]


def ask_all(
    names: Sequence[str],
    ask: Callable[[str], T],
    grace: float | None = None,
    useful: Callable[[T], object] = bool,
    timeout: float | None = None,
) -> dict[str, T | SkyExtError]:
    """Each cloud's answer or error, in the order of `names`.

    Once one answer is `useful`, the others get `grace` more seconds. The threads are daemons, so
    a cloud that is left behind does not hold up the process's exit: ask only to read.
    """
    arrivals: queue.SimpleQueue[tuple[str, T | SkyExtError]] = queue.SimpleQueue()
    over = threading.Event()

    def check() -> None:
        if over.is_set():
            raise Cancelled("Nobody waits for this answer any more.")

    def work(name: str) -> None:
        with waiting.interruptible(check):
            arrivals.put((name, guarded(name, lambda: ask(name))))

    patience = _Patience(timeout or max(grace or 0, LAST_HOPE if names[1:] else SOLE_CLOUD))
    answers: dict[str, T | SkyExtError] = {}
    try:
        for name in names:
            run = contextvars.copy_context().run
            threading.Thread(target=run, args=(work, name), daemon=True).start()
        while len(answers) < len(names) and patience.lasts():
            waiting.checkpoint()
            try:
                name, answer = arrivals.get(timeout=0.1)
            except queue.Empty:
                continue
            if isinstance(answer, Cancelled):
                raise answer
            answers[name] = answer
            if grace is not None and not isinstance(answer, SkyExtError) and useful(answer):
                patience.allow_only(grace)
    finally:
        over.set()
    waited = f"It did not answer within {time.monotonic() - patience.started:.0f} s."
    hint = (
        "To wait longer, name it alone or raise plan_timeout in config.yaml." if names[1:] else ""
    )
    return {name: answers.get(name, TooSlow(waited, hint if grace else "")) for name in names}


def guarded(name: str, call: Callable[[], T]) -> T | SkyExtError:
    """A plugin's bug becomes that cloud's error, and breaks no other cloud."""
    try:
        return call()
    except SkyExtError as error:
        return error
    except (Exception, SystemExit) as error:
        logging.getLogger(__name__).debug("The %s plugin failed.", name, exc_info=True)
        return PluginError(f"The {name} plugin failed: {error!r}.", "Report this to its author.")
