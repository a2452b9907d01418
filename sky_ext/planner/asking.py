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
from sky_ext.provision import registry, retry, sdks

T = TypeVar("T")

LAST_HOPE = 30.0  # for slow clouds that do reply, when the others had nothing
SOLE_CLOUD = 120.0
LOADING_ALLOWANCE = 10.0  # the longest that our own imports put off the grace


class TooSlow(CloudUnreachable):
    """The cloud had not answered when we stopped waiting."""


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

    Once one answer is `useful`, the others get `grace` more seconds. After a cloud's word that it
    has nothing, so do those that have not replied to a single call. The threads are daemons, so a
    cloud that is left behind does not hold up the process's exit: ask only to read.
    """
    arrivals: queue.SimpleQueue[tuple[str, T | SkyExtError]] = queue.SimpleQueue()
    over = threading.Event()
    heard: set[str] = set()

    def check() -> None:
        if over.is_set():
            raise Cancelled("Nobody waits for this answer any more.")

    def work(name: str) -> None:
        with waiting.interruptible(check), retry.listening(lambda: heard.add(name)):
            arrivals.put((name, guarded(name, lambda: ask(name))))

    started = time.monotonic()
    useful_at = answered_at = math.inf
    deadline = started + (timeout or max(grace or 0, LAST_HOPE if names[1:] else SOLE_CLOUD))
    answers: dict[str, T | SkyExtError] = {}
    try:
        for name in names:
            run = contextvars.copy_context().run
            threading.Thread(target=run, args=(work, name), daemon=True).start()
        while len(answers) < len(names):
            at_work = any(name in heard for name in names if name not in answers)
            since = useful_at if at_work else min(useful_at, answered_at)
            if time.monotonic() >= min(deadline, _grace_end(since, grace or 0)):
                break
            waiting.checkpoint()
            try:
                name, answer = arrivals.get(timeout=0.1)
            except queue.Empty:
                continue
            if isinstance(answer, Cancelled):
                raise answer
            answers[name] = answer
            if grace is not None and not isinstance(answer, SkyExtError):
                if useful(answer):
                    useful_at = min(useful_at, time.monotonic())
                elif name in heard:  # and not passed over without a call
                    answered_at = min(answered_at, time.monotonic())
    finally:
        over.set()
    waited = f"It did not answer within {time.monotonic() - started:.0f} s."
    hint = (
        "To wait longer, name it alone or raise plan_timeout in config.yaml." if names[1:] else ""
    )
    return {name: answers.get(name, TooSlow(waited, hint if grace else "")) for name in names}


def _grace_end(since: float, grace: float) -> float:
    """The grace does not run while SDKs load, so a slow import is not taken for a slow cloud."""
    return min(max(since, sdks.loaded_at()), since + LOADING_ALLOWANCE) + grace


def guarded(name: str, call: Callable[[], T]) -> T | SkyExtError:
    """A plugin's bug becomes that cloud's error, and breaks no other cloud."""
    try:
        return call()
    except SkyExtError as error:
        return error
    except (Exception, SystemExit) as error:
        logging.getLogger(__name__).debug("The %s plugin failed.", name, exc_info=True)
        return PluginError(f"The {name} plugin failed: {error!r}.", "Report this to its author.")
