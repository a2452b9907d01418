"""The controller's loop, which gives each piece of work a thread until none is left.

A piece of work is a generator that takes one step at a time, and yields the seconds until its
next. It follows from the records alone, so a crash or a sleep loses nothing. This file has the
only pacing: it sleeps between steps, and backs off from a piece that fails.
"""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import closing, suppress
from logging.handlers import RotatingFileHandler

from sky_ext import home, waiting
from sky_ext.cluster import logcopy
from sky_ext.controller import inbox
from sky_ext.errors import SkyExtError
from sky_ext.state import controller, controller_process, database

Piece = Callable[[], Generator[float, None, None]]
Work = dict[str, Piece]  # The keys are names for the log, and a name has one thread at a time.
log = logging.getLogger("sky_ext.controller")
_TICK = 0.25
_PAUSES = (1.0, 15.0)
_QUIET_FAILURES = 1  # One failure may be chance, and is not worth a warning.
_LOG_BYTES = 1 << 20
_ROUND = "The controller's round"


def serve(sources: Sequence[Callable[[], Work]]) -> None:
    """Run the work that these functions find, until none is left or the home has gone."""
    _set_up_process()
    threads: dict[str, threading.Thread] = {}
    failures = _Failures()
    while controller_process.is_me():
        threads = {name: thread for name, thread in threads.items() if thread.is_alive()}
        try:
            controller.record_noted_cancels()
            wanted = {name: piece for source in sources for name, piece in source().items()}
            if not (wanted or threads) and _resign():
                return
            for name in wanted.keys() - threads.keys():
                arguments = (name, wanted[name], failures)
                threads[name] = threading.Thread(target=_run, args=arguments, daemon=True)
                threads[name].start()
        except database.TooNew as error:  # The newer release's controller takes over.
            log.info("%s", error.message)
            return
        except Exception as error:
            time.sleep(failures.add(_ROUND, error))
        else:
            failures.keep_only(threads)
            time.sleep(_TICK)


def _run(name: str, piece: Piece, failures: _Failures) -> None:
    try:
        with closing(piece()) as steps:
            for pause in steps:
                failures.remove(name)
                time.sleep(pause)
        failures.remove(name)
    except Exception as error:
        time.sleep(failures.add(name, error))


class _Failures:
    """The pieces of work whose last steps failed, of which commands warn."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._errors: dict[str, tuple[int, Exception]] = {}

    def add(self, name: str, error: Exception) -> float:
        """Note a failure, and return how long to wait before the next try."""
        if isinstance(error, SkyExtError):
            log.info("%s: %s", name, error.message)
        else:
            log.exception("%s failed, and will be tried again.", name)
        with self._lock:
            count = self._errors.get(name, (0, error))[0] + 1
            self._errors[name] = (count, error)
            self._publish()
        return waiting.backoff(count, *_PAUSES)

    def remove(self, name: str) -> None:
        with self._lock:
            if self._errors.pop(name, None):
                self._publish()

    def keep_only(self, names: Collection[str]) -> None:
        for name in self._errors.keys() - names:
            self.remove(name)

    def _publish(self) -> None:
        lasting = (error for count, error in self._errors.values() if count > _QUIET_FAILURES)
        if not (error := next(lasting, None)):
            controller_process.report_failure("", False)
        elif isinstance(error, SkyExtError):
            controller_process.report_failure(" ".join(str(error).split()), False)
        else:
            controller_process.report_failure(f"{type(error).__name__}: {error}.", True)


def _set_up_process() -> None:
    for descriptor in (controller_process.LOCK_DESCRIPTOR, controller_process.INBOX_DESCRIPTOR):
        os.set_inheritable(descriptor, False)
    inbox.listen()
    path = home.path() / "logs" / "controller.log"
    with suppress(SkyExtError):  # It works without a log, too.
        home.folder("logs")
        file = RotatingFileHandler(path, maxBytes=_LOG_BYTES, backupCount=1, delay=True)
        file.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        logging.getLogger("sky_ext").addHandler(file)  # Libraries log a traceback for each hiccup.
    log.setLevel(logging.INFO)


def _resign() -> bool:
    """Give up the controller's place, unless work has arrived. Return whether it did."""
    logcopy.prune()
    with controller_process.starting_or_ending():
        if controller.has_work():
            return False
        controller_process.resign()
    return True
