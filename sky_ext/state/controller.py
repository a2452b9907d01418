"""Whether the controller has work and is running, and starting it. Its work is in controller/."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

from sky_ext import home, hosted
from sky_ext.errors import SkyExtError
from sky_ext.state import controller_process, database, inbox, jobs, rentals, rented
from sky_ext.state.jobs import Awaited
from sky_ext.state.records import Phase, Rental
from sky_ext.state.rented import RentedController

_put_to_sleep: list[str] = []  # the services that this process has done that to


@dataclass(frozen=True)
class Controller:
    pid: int | None  # None when it is not running
    collecting: tuple[str, ...]  # the clusters whose jobs it follows
    stranded: tuple[str, ...]  # those that are off, with results that it could not fetch
    managing: tuple[str, ...] = ()  # the managed jobs, sweeps and pools that are not over
    serving: bool = False  # there is a service or a gateway
    rented: RentedController | None = None
    warnings: tuple[str, ...] = ()  # of clusters that are kept for their files, and of services


def controller_status() -> Controller:
    """The process that collects detached jobs' logs, outcomes and results."""
    collecting = tuple(rental.name for rental in to_collect())
    unfetched = {job.name_on_cloud for job in jobs.awaited() if job.paths}
    present = rentals.present() if unfetched else []
    holders = [(each, jobs.at_risk(each)) for each in present if each.name_on_cloud in unfetched]
    stranded = tuple(each.name for each, waiting in holders if waiting and not each.meter.running)
    warnings = tuple(filter(None, (_about_results(*each) for each in holders)))
    warnings += _about_services()
    serving = database.has_rows("services") or database.has_rows("gateways")
    pid = controller_process.pid()
    return Controller(pid, collecting, stranded, _managing(), serving, rented.describe(), warnings)


def reason_to_keep(rental: Rental) -> str:
    """Say why the cluster was not deleted when its work ended, other than for unfetched results."""
    if empty := [job.id for job in jobs.saved(rental.name_on_cloud) if job.no_results]:
        return f"job {empty[-1]} made none of its results, and may have written its work elsewhere"
    if not database.has_rows("machines"):
        return ""
    from sky_ext.state import book

    with book.reading() as records:
        return next((each.spared for each in records.machines("name = ?", rental.name)), "")


def _about_results(rental: Rental, waiting: list[Awaited]) -> str:
    troubled = [each for each in waiting if each.trouble]
    if not (troubled or (waiting and not rental.meter.running)):
        return ""
    job = (troubled or waiting)[0]
    state = "is running, with" if rental.meter.running else "has stopped with"
    text = f"{rental.name} {state} results that were not fetched. {job.trouble}".rstrip()
    return f"{text} `{job.command(rental.name)}` fetches them."


def _about_services() -> tuple[str, ...]:
    if not _put_to_sleep:
        return ()
    from sky_ext.state import services

    return tuple(
        f"The controller of the service {each.name} was off. It rents no replica until the next "
        f"request, and `sky-ext serve down {each.name}` ends the service."
        for each in services.awake()
        if each.asleep and each.name in _put_to_sleep
    )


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
    with_results = {job.name_on_cloud for job in waited if job.results or job.trouble}
    return [
        rental
        for rental in rentals.present()
        if rental.phase in (Phase.UP, Phase.DEGRADED)
        and rental.meter.running
        and rental.name_on_cloud in (with_jobs if rental.armed else with_results)
    ]


def is_running() -> bool:
    return controller_process.pid() is not None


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
            with controller_process.starting_or_ending():
                _start()


def entrust(secrets: inbox.Secrets) -> None:
    """Revive it, and give it these secrets and this command's credentials."""
    if has_work():
        with controller_process.starting_or_ending(), suppress(OSError):
            _start()
            inbox.send(secrets)  # if this fails, the controller says what it lacks


def _start() -> None:
    """A service may be forgotten, so the command that happens to come next must not rent for it."""
    if controller_process.pid() is None and database.has_rows("services") and not hosted.is_here():
        from sky_ext.state import services

        _put_to_sleep.extend(services.put_to_sleep())
    controller_process.start()
