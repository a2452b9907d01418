"""`controller up` and `controller down`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from sky_ext import errors, parallel, waiting
from sky_ext.cluster.failover import Confirm
from sky_ext.cluster.teardown import down
from sky_ext.controller.remote import manner, renting
from sky_ext.events import Notice, Report, harmless, ignore
from sky_ext.managed.rented import mirror
from sky_ext.managed.rented.model import Sent
from sky_ext.state import rentals, rented, volumes
from sky_ext.state.rented import RentedController
from sky_ext.task import secrets

_TIDY_SECONDS = 60
_FORCE = "`sky-ext controller down --force` deletes it all the same."


def controller_up(
    infra: str | None = None,
    *,
    keys: Mapping[str, str] | None = None,
    key_files: Mapping[str, str | os.PathLike[str]] | None = None,
    identity: str | None = None,
    instance_type: str | None = None,
    disk_gb: int | None = None,
    idle_seconds: float | None = None,
    accept_unenforced: bool = False,
    confirm: Confirm | None = None,
    report: Report = ignore,
) -> RentedController:
    """Rent a small machine that looks after new managed jobs, or start and update that one.

    It rents with `keys` (variables), `key_files` (by their place in its home) and `identity` alone.
    """
    secrets.remember_files((key_files or {}).values())
    files = {_place(place): _read(Path(path)) for place, path in (key_files or {}).items()}
    wish = renting.Wish(
        infra, instance_type, disk_gb, idle_seconds, identity, keys or {}, files, accept_unenforced
    )
    with rented.turn(), manner.reporting(report):
        mirror.record()  # which forgets one that is gone
        renting.bring_up(wish, confirm, report)
    made = rented.describe()
    assert made
    return made


def controller_down(*, force: bool = False, purge: bool = False, report: Report = ignore) -> None:
    """Fetch what waits on the rented controller, and delete it. Refuses while it has work."""
    report = harmless(report)
    has_volume = rented.NAME in [each.name for each in volumes.list_volumes()]
    if not (rentals.all_named(rented.NAME) or rented.record() or has_volume):
        hint = "`sky-ext status --refresh` lists all machines, with or without a record."
        raise errors.ClusterNotFound("There is no rented controller.", hint)
    if force or purge:
        _delete(_last_word(report), purge, report)
        return
    with rented.turn(), manner.reporting(report):
        _check_is_idle()
        _delete((), purge, report)


def _delete(work: tuple[str, ...], purge: bool, report: Report) -> None:
    if rentals.all_named(rented.NAME):
        down(rented.NAME, purge=purge, report=report)
    renting.remove_volume(purge)
    mirror.record()
    if work:
        text = f"Nothing looks after {', '.join(work)} any more, and machines may be billing."
        advice = "`sky-ext status --refresh` lists them as orphans, which `sky-ext down` deletes."
        report(Notice(f"{text} {advice}", warning=True))


def _last_word(report: Report) -> tuple[str, ...]:
    with manner.reporting(report, "running"):
        parallel.within(_TIDY_SECONDS, mirror.catch_up)
    record = rented.record()
    return record.work or ("what it was last sent",) * record.pending if record else ()


def _check_is_idle() -> None:
    """Jobs that have ended or been cancelled get the time to give up their machines."""
    for _ in waiting.poll(_TIDY_SECONDS, 0.5, 3):
        try:
            mirror.catch_up(refresh=True)
        except errors.Cancelled:
            raise
        except errors.SkyExtError as error:
            if mirror.record():
                cause = f"The rented controller may have work. {error.message}"
                raise errors.ClusterError(cause, _FORCE) from error
        if not ((record := mirror.record()) and (record.pending or record.work)):
            return
        jobs = rented.read("job", Sent, "NOT json_extract(data, '$.closed')")
        going_on = any(not (e.job.ended or e.job.status == "CANCELLING") for e in jobs)
        if going_on or not jobs or any(e.job.ended and not e.fetched for e in jobs):
            break
    assert record
    raise errors.ClusterError(
        f"The rented controller has work: {', '.join(record.work)}.",
        "Wait, or end it with `sky-ext jobs cancel`, `jobs pool down`, `serve down`, "
        f"`gateway down` or `down`. {_FORCE}",
    )


def _place(place: str) -> str:
    path = PurePosixPath(place.removeprefix("~/"))
    if path.is_absolute() or ".." in path.parts or not path.parts:
        hint = "Write it as in --key-file .nebius/credentials.json=my-key.json."
        raise errors.UsageError(f"{place!r} is not a place in the controller's home.", hint)
    return str(path)


def _read(path: Path) -> str:
    try:
        return path.expanduser().read_text("utf-8-sig", "surrogateescape")
    except OSError as error:
        raise errors.UsageError(
            f"Cannot read {path}: {error.strerror}.", "Check the path."
        ) from error
