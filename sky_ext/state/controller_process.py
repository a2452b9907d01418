"""The controller as a process: finding it, starting it and replacing it.

It holds a lock on the file that has its pid, so a pid that is found there is a live controller's.
"""

from __future__ import annotations

import fcntl
import os
import signal
import sys
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from sky_ext import home, waiting
from sky_ext.errors import SkyExtError
from sky_ext.state import inbox, locks

LOCK_DESCRIPTOR = 3
_TURN_SECONDS = 60
_ENDING_SECONDS = 10


def pid() -> int | None:
    """None if it is not running, and 0 if its starter has not written the number yet."""
    with suppress(OSError), _path().open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(file.read() or 0)
    return None


def is_me() -> bool:
    """False once the home has been deleted or replaced under this process."""
    return pid() in (0, os.getpid())


def starting_or_ending() -> AbstractContextManager[None]:
    """Under this lock, new work is either seen by the controller or finds it gone."""
    return locks.cluster("the controller", _TURN_SECONDS)


def start() -> None:
    """Start it unless it runs. Call this inside `starting_or_ending`.

    It inherits the lock and the inbox, so both work while it is still loading.
    """
    if pid() is not None:
        return
    import subprocess

    streams = f"{LOCK_DESCRIPTOR}>&1 >/dev/null"
    script = f'exec {inbox.DESCRIPTOR}<>"$1"; "$0" -m sky_ext.controller {streams} & echo $!'
    with _path().open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a look by `pid` holds it for a moment
        lock.truncate(0)
        subprocess.run(
            ["/bin/sh", "-c", script, sys.executable, inbox.make()],
            stdin=subprocess.DEVNULL,
            stdout=lock,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={**os.environ, "SKY_EXT_HOME": str(home.path())},
            start_new_session=True,
        )


def replace() -> None:
    """If a controller runs, kill it and start this release's. It may die at any line."""
    if pid() in (None, os.getpid()):
        return
    with suppress(SkyExtError, OSError), starting_or_ending():  # the next command tries again
        if running := pid():
            with suppress(ProcessLookupError):
                os.kill(running, signal.SIGKILL)
        for _ in waiting.poll(_ENDING_SECONDS, 0.01, 0.1):
            if pid() is None:
                break
        start()


def _path() -> Path:
    return home.path() / "locks" / "controller"
