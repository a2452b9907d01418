"""Whether the controller has work and is running, and starting it. Its work is in controller/."""

from __future__ import annotations

import fcntl
import os
import sys
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from sky_ext import home
from sky_ext.errors import SkyExtError
from sky_ext.state import database, inbox, jobs, locks, rentals, rented
from sky_ext.state.records import Phase, Rental
from sky_ext.state.rented import RentedController

LOCK_DESCRIPTOR = 3
_TURN_SECONDS = 60


@dataclass(frozen=True)
class Controller:
    pid: int | None  # None when it is not running
    collecting: tuple[str, ...]  # the clusters whose jobs it follows
    stranded: tuple[str, ...]  # those that are off, with results that it could not fetch
    managing: tuple[str, ...] = ()  # the managed jobs, sweeps and pools that are not over
    serving: bool = False  # there is a service or a gateway
    rented: RentedController | None = None


def controller_status() -> Controller:
    """The process that collects detached jobs' logs, outcomes and results."""
    collecting = tuple(rental.name for rental in to_collect())
    unfetched = {job.name_on_cloud for job in jobs.awaited() if job.results}
    holders = (
        [each for each in rentals.present() if each.name_on_cloud in unfetched] if unfetched else []
    )
    stranded = tuple(each.name for each in holders if not each.meter.running)
    serving = database.has_rows("services") or database.has_rows("gateways")
    return Controller(_pid(), collecting, stranded, _managing(), serving, rented.describe())


def _managing() -> tuple[str, ...]:
    if not database.has_rows("batches", "live"):  # every command asks, and `book` is slow to import
        return ()
    from sky_ext.state import book

    with book.reading() as records:
        return tuple(dict.fromkeys(batch.title for batch in records.batches()))


def to_collect() -> list[Rental]:
    """A job is followed if it has results to fetch, or its cluster may go away by itself."""
    if not (waited := [job for job in jobs.awaited() if job.key]):
        return []
    with_jobs = {job.name_on_cloud for job in waited}
    with_results = {job.name_on_cloud for job in waited if job.results}
    return [
        rental
        for rental in rentals.present()
        if rental.phase in (Phase.UP, Phase.DEGRADED)
        and rental.meter.running
        and rental.name_on_cloud in (with_jobs if rental.armed else with_results)
    ]


def has_work() -> bool:
    return _has_managed_work() or bool(to_collect() or rentals.spares())


def _has_managed_work() -> bool:
    if not (database.has_rows("batches", "awake") or database.has_rows("services")):
        return False
    from sky_ext.state import book, services

    return book.has_work() or bool(services.awake())


def revive_controller() -> None:
    """Start it if it has work and is not running. It holds no terminal, pipe or folder of ours."""
    with suppress(SkyExtError, OSError):  # the next command tries again
        if (home.path() / "state.db").exists() and has_work():
            with starting_or_ending():
                _start()


def entrust(secrets: inbox.Secrets) -> None:
    """Revive it, and give it these secrets and this command's credentials."""
    if has_work():
        with starting_or_ending(), suppress(OSError):  # it then says what it lacks
            _start()
            inbox.send(secrets)


def starting_or_ending() -> AbstractContextManager[None]:
    """Under this lock, new work is either seen by the controller or finds it gone."""
    return locks.cluster("the controller", _TURN_SECONDS)


def _start() -> None:
    """It inherits the lock and the inbox, so both work while it is still loading."""
    if _pid() is not None:
        return
    import subprocess

    streams = f"{LOCK_DESCRIPTOR}>&1 >/dev/null"
    script = f'exec {inbox.DESCRIPTOR}<>"$1"; "$0" -m sky_ext.controller {streams} & echo $!'
    with _path().open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a look by `_pid` holds it for a moment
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


def is_me() -> bool:
    """False once the home has been deleted or replaced under this process."""
    return _pid() in (0, os.getpid())  # its starter may not have written the number yet


def _pid() -> int | None:
    with suppress(OSError), _path().open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(file.read() or 0)
    return None


def _path() -> Path:
    return home.path() / "locks" / "controller"
