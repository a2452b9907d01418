"""`down`."""

from __future__ import annotations

from contextlib import ExitStack

from sky_ext import errors, home, names, parallel
from sky_ext.cluster import lookup
from sky_ext.cluster.rent import release
from sky_ext.config import Config, reader
from sky_ext.events import Notice, Report, Step, harmless, ignore
from sky_ext.state import locks, rentals
from sky_ext.state.records import Phase, Rental

_LOCK_SECONDS = 900  # an interrupted launch deletes its own attempt first
_PROMPT_SECONDS = 3  # a launch that has no record yet may sit at its prompt for ever


def down(name: str, *, purge: bool = False, force: bool = False, report: Report = ignore) -> None:
    """Delete a cluster or an orphan, and return once its cloud confirms that it is gone.

    `force` goes ahead although a bucket could not be saved. `purge` forgets the record even if
    the deletion cannot be confirmed.
    """
    report = harmless(report)
    config = reader.load(report, lenient=True)
    with home.writes_optional(), ExitStack() as stack:
        stack.enter_context(locks.going_down(names.check(name), _LOCK_SECONDS))
        existed = rentals.named(name)
        waiting = Step(f"Interrupting the command that is working on {name}")
        try:
            seconds = _LOCK_SECONDS if existed else _PROMPT_SECONDS
            stack.enter_context(locks.cluster(name, seconds, lambda: report(waiting)))
        except locks.Busy:
            if rentals.named(name):
                stack.enter_context(locks.cluster(name, _LOCK_SECONDS))
        if found := rentals.all_named(name):
            parallel.finish_all(lambda rental: _down(rental, config, purge, force, report), found)
        elif not existed:
            _down_orphans(name, config, report)


def _down(rental: Rental, config: Config, purge: bool, force: bool, report: Report) -> None:
    name = rental.name
    try:
        cloud = lookup.cloud_of(rental, config)
        rental = lookup.confirm_account(rental, cloud)
        if rental.writes_back and rental.phase is not Phase.DELETING:
            from sky_ext.cluster.buckets import save
            from sky_ext.cluster.nodes.fleet import Fleet

            with Fleet(rental) as nodes:
                save.save(nodes, config, force or purge, report)
            rental = nodes.rental
        report(Step(f"Deleting {name}"))
        release.delete(rental, cloud)
    except (errors.CloudError, errors.PluginError) as error:
        if purge:
            release.close(rental, "purged without confirmation")
            text = f"Forgot {name}, which may still be billing as {rental.name_on_cloud}"
            report(Notice(f"{text}: {error.message} Check the cloud's console.", warning=True))
        elif isinstance(error, errors.AccountMismatch):
            raise
        else:
            again = f"It may be billing, so it stays in `status`. Run `sky-ext down {name}` again."
            message = f"Cluster {name!r} is not confirmed gone. {error.message}"
            raise type(error)(message, "\n".join(filter(None, (error.hint, again)))) from error


def _down_orphans(name: str, config: Config, report: Report) -> None:
    from sky_ext.cluster.status import orphans

    found, failures = orphans.named(name, config)
    for orphan in found:
        report(Step(f"Deleting the orphan {name} on {orphan.infra}: {orphan.contents}"))
    parallel.finish_all(orphans.Orphan.delete, found)
    if found or rentals.last_closed(name):
        for failure in failures:
            report(Notice(f"Could not look for orphans everywhere: {failure.message}", True))
    elif failures:
        message = f"There is no record of {name!r}, and a cloud could not be asked for orphans."
        raise errors.CloudUnreachable(f"{message} {failures[0].message}", failures[0].hint)
    else:
        raise lookup.not_found(name)
