"""The controller's loop: each piece of work gets a thread, until none is left."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable
from functools import partial
from logging.handlers import RotatingFileHandler

from sky_ext import home
from sky_ext.cluster import logcopy
from sky_ext.controller import collector, losers
from sky_ext.errors import StateError
from sky_ext.state import book, controller, controller_process, database, inbox, rentals, services

log = logging.getLogger("sky_ext.controller")

_TICK = 0.25
_PAUSE_AFTER_CRASH = 30
_LOG_BYTES = 1 << 20


def work() -> dict[str, Callable[[], None]]:
    """From the records alone, so that a crash or a sleep loses nothing."""
    found: dict[str, Callable[[], None]] = {}
    for rental in controller.to_collect():
        found[f"collect {rental.name_on_cloud}"] = partial(collector.watch, rental)
    for rental in rentals.spares():
        found[f"delete {rental.name_on_cloud}"] = partial(losers.watch, rental)
    if book.has_work():
        from sky_ext.controller import managed  # which loads the whole launcher

        found |= managed.work()
    if awake := services.awake():
        from sky_ext.serve import reconcile

        found |= reconcile.work(awake)
    return found


def serve() -> None:
    """Returns once no work is left, or the home has gone."""
    for descriptor in (controller_process.LOCK_DESCRIPTOR, inbox.DESCRIPTOR):
        os.set_inheritable(descriptor, False)
    threading.Thread(target=inbox.receive, daemon=True).start()
    path = home.folder("logs") / "controller.log"
    file = RotatingFileHandler(path, maxBytes=_LOG_BYTES, backupCount=1, delay=True)
    file.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logging.getLogger("sky_ext").addHandler(file)  # libraries log a traceback for each hiccup
    log.setLevel(logging.INFO)
    threads: dict[str, threading.Thread] = {}
    while controller_process.is_me():
        threads = {name: thread for name, thread in threads.items() if thread.is_alive()}
        try:
            if not (wanted := work()) and not threads and _resign():
                return
        except StateError as error:  # such as a full disk, which may pass
            log.info("%s", error.message)
            if isinstance(error, database.TooNew):  # that release's controller takes over
                return
            time.sleep(_PAUSE_AFTER_CRASH)
            continue
        for name in wanted.keys() - threads.keys():
            threads[name] = threading.Thread(target=_run, args=(name, wanted[name]), daemon=True)
            threads[name].start()
        time.sleep(_TICK)


def _resign() -> bool:
    logcopy.prune()
    with controller_process.starting_or_ending():
        if controller.has_work():
            return False
        inbox.remove()
        os.close(controller_process.LOCK_DESCRIPTOR)
    return True


def _run(name: str, piece: Callable[[], None]) -> None:
    try:
        piece()
    except Exception:
        log.exception("%s failed, and will be tried again.", name)
        time.sleep(_PAUSE_AFTER_CRASH)
