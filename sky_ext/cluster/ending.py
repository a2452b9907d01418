"""What `down` and `stop` share: they need only a credential, whatever state the home is in."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from sky_ext import home
from sky_ext.errors import StateError
from sky_ext.events import Notice, Report
from sky_ext.state import database, jobs, keepers, rentals
from sky_ext.state.records import Rental


@contextmanager
def even_unrecorded(name: str, report: Report) -> Iterator[None]:
    """Go on when the home cannot be written, and say so at the end."""
    with home.writes_optional() as failures:
        try:
            yield
        finally:
            if failures:
                text = f"What happened to {name} could not be recorded. {failures[0].message}"
                fix = "Once that is mended, `sky-ext status --refresh` puts the record right."
                report(Notice(f"{text} {fix}", warning=True))


def dismiss_keeper(name: str, disk_wanted: bool, report: Report) -> bool:
    """Or the controller would rent another machine, and the bill would go on."""
    if keeper := keepers.dismiss(name, disk_wanted):
        report(Notice(f"{name} belongs to {keeper.title}, which ends with it."))
    return bool(keeper)


def save_logs(rental: Rental, keeps_disk: bool, report: Report, fetches: bool = True) -> None:
    with home.writing():  # a state file can be damaged in only this part
        if jobs.awaited(rental.name_on_cloud):
            from sky_ext.cluster.jobs import collect

            collect.before_the_end(rental, keeps_disk, report, fetches)


def records(name: str, report: Report) -> list[Rental] | None:
    """The rentals of that name; None if the state file cannot be read."""
    try:
        return rentals.all_named(name)
    except database.TooNew:  # that release can read it, and knows what a deletion would lose
        raise
    except StateError as error:
        text = (
            f"Looking for {name} on the clouds instead: no bucket is saved, and nothing recorded."
        )
        report(Notice(f"{error.message} {text}", warning=True))
        return None
