"""`down`."""

from __future__ import annotations

from contextlib import ExitStack, suppress

from sky_ext import errors, home, names, parallel
from sky_ext.cluster import ending, lookup
from sky_ext.cluster.jobs import logcopy
from sky_ext.cluster.rent import leftovers, release
from sky_ext.config import Config, reader
from sky_ext.events import Notice, Report, Step, harmless, ignore
from sky_ext.state import controller, jobs, keepers, locks, waits
from sky_ext.state.records import Phase, Rental

_LOCK_SECONDS = 900  # an interrupted launch deletes its own attempt first
_PROMPT_SECONDS = 3  # a launch that has no record yet may sit at its prompt for ever
_ASK_SECONDS = 4
_MOST_JOBS = 5


def down(name: str, *, purge: bool = False, force: bool = False, report: Report = ignore) -> None:
    """Delete a cluster or an orphan, and return once its cloud confirms that it is gone.

    `force` goes ahead although a bucket could not be saved, or results could not be fetched.
    `purge` forgets the record even if the deletion cannot be confirmed.
    """
    report = harmless(report)
    config = reader.load(report, lenient=True)
    with ending.even_unrecorded(name, report), ExitStack() as stack:
        was_waiting = waits.named(names.check(name))
        kept = ending.dismiss_keeper(name, False, report)
        stack.enter_context(locks.going_down(name, _LOCK_SECONDS))
        existed = ending.records(name, report)
        waiting = Step(f"Interrupting the command that is working on {name}")
        try:
            seconds = _LOCK_SECONDS if existed or was_waiting else _PROMPT_SECONDS
            stack.enter_context(locks.cluster(name, seconds, lambda: report(waiting)))
        except locks.Busy:
            if ending.records(name, ignore):
                stack.enter_context(locks.cluster(name, _LOCK_SECONDS))
        if any(rental.is_spare for rental in ending.records(name, ignore) or ()):
            leftovers.let_land(name)
        if found := ending.records(name, ignore):
            parallel.finish_all(lambda rental: _down(rental, config, purge, force, report), found)
        elif not (existed or kept or was_waiting):
            _down_orphans(name, config, existed is not None, report)


def down_effects(name: str) -> str:
    """Say what `down` would end that its name does not tell: jobs, kept files or an orphan."""
    found = ending.records(names.check(name), ignore)
    with suppress(errors.StateError):
        if keeper := keepers.of(name):
            return f"Deleting {name} also ends {keeper.title}."
    if found:
        running = _running_jobs(found[0]) if found[0].claimed and found[0].meter.running else ""
        return " ".join(filter(None, (running, _kept_files(found[0]))))
    if waits.named(name):
        return f"{name} has no machine yet. This ends the launch that waits for one."
    from sky_ext.cluster.status import orphans

    return "\n".join(
        f"{name} is an orphan: {each.name.name_on_cloud} on {each.infra} ({each.contents}) has no "
        "record here. It may be in use from another computer that has your owner_id."
        for each in orphans.named(name, reader.load(lenient=True), found is not None, ignore)
    )


def _kept_files(rental: Rental) -> str:
    with suppress(errors.StateError):
        if paths := sorted({path for each in jobs.at_risk(rental) for path in each.paths}):
            start = "" if rental.meter.running else ", for which it is started"
            return f"Its results ({', '.join(paths)}) are fetched first{start}."
        if reason := controller.reason_to_keep(rental):
            return f"{rental.name} was kept, since {reason}."
    return ""


def _running_jobs(rental: Rental) -> str:
    def ask() -> list[str]:
        from sky_ext.cluster.nodes.fleet import Fleet

        with Fleet(rental) as nodes:
            for failure in nodes.connect([0]).values():
                raise failure
            queue = [job for job in nodes.head.call("queue") if job["ended"] is None]
        return [f"{job['id']} ({job['name'] or 'unnamed'}, {job['status']})" for job in queue]

    found = parallel.within(_ASK_SECONDS, ask)
    if isinstance(found, Exception):
        return f"{rental.name} does not answer, so it may be running jobs."
    more = f" and {len(found) - _MOST_JOBS} more" if found[_MOST_JOBS:] else ""
    listed = f"job{'s' * (len(found) > 1)} {', '.join(found[:_MOST_JOBS])}{more}"
    return f"Deleting {rental.name} ends {listed}." if found else ""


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
        is_fetched = False
        if not (force or purge) and _may_hold_results(rental):
            from sky_ext.cluster import unfetched

            rental, is_fetched = unfetched.fetch(rental, cloud, config, report)
        ending.save_logs(rental, False, report, fetches=not is_fetched)
        report(Step(f"Deleting {name}"))
        release.delete(rental, cloud)
        logcopy.prune()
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


def _may_hold_results(rental: Rental) -> bool:
    waiting = []
    with home.writing():  # A state file can be damaged in only this part.
        waiting = jobs.awaited(rental.name_on_cloud)
    return rental.phase is not Phase.DELETING and any(each.paths for each in waiting)


def _down_orphans(name: str, config: Config, has_state: bool, report: Report) -> None:
    from sky_ext.cluster.status import orphans

    found = orphans.named(name, config, has_state, report)
    for orphan in found:
        report(Step(f"Deleting the orphan {name} on {orphan.infra}: {orphan.contents}"))
    parallel.finish_all(orphans.Orphan.delete, found)
