"""The API's verbs for clusters, which also cover the machines of a rented controller."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from sky_ext import errors, names
from sky_ext.cluster import status as own
from sky_ext.cluster import teardown
from sky_ext.cluster.status import Cluster, Spend
from sky_ext.controller.remote import manner
from sky_ext.events import Notice, Report, harmless, ignore
from sky_ext.state import database, rentals, rented
from sky_ext.state.records import Status

_PRESENT = "json_extract(data, '$.ended') IS NULL"


def status(
    patterns: Sequence[str] = (),
    *,
    refresh: bool = False,
    all_owners: bool = False,
    report: Report = ignore,
) -> list[Cluster]:
    """The clusters that these names or wildcards select, or all. A refresh adds orphans."""
    if not rented.record():
        return own.status(patterns, refresh=refresh, all_owners=all_owners, report=report)
    is_current = not (refresh or all_owners) or _asked(report)
    theirs = [each for each in _machines() if names.selects(patterns, each.name)]
    if not is_current:  # the clouds then show them, as orphans
        theirs = []
    rest = [each for each in patterns if each not in [machine.name for machine in theirs]]
    found = []
    if rest or not patterns:
        found = own.status(rest, refresh=refresh, all_owners=all_owners, report=report)
    known = {each.name_on_cloud for each in theirs} - {""}
    return [*(each for each in found if each.name_on_cloud not in known), *theirs]


def cost_report(days: float | None = None) -> list[Cluster]:
    """Present clusters, then those that ended within `days`, newest first."""
    since = 0.0 if days is None else time.time() - days * 86400
    theirs = [each for each in rented.read("cluster", Cluster) if each.name_on_cloud]
    found = [*own.cost_report(days), *(e for e in theirs if not e.ended or e.ended > since)]
    return sorted(found, key=lambda each: -(each.ended or float("inf")))


def spending(days: float | None = None) -> list[Spend]:
    """All the spend of the clusters that `cost_report` lists, oldest first."""
    theirs = [each for some in rented.read("spend", list[Spend]) for each in some]
    listed = {each.name for each in cost_report(days)} if theirs else set()
    found = [*own.spending(days), *(each for each in theirs if each.cluster in listed)]
    return sorted(found, key=lambda each: each.day)


def down(name: str, *, purge: bool = False, force: bool = False, report: Report = ignore) -> None:
    """Delete a cluster or an orphan, and return once its cloud confirms that it is gone.

    `force` goes ahead although a bucket could not be saved, or the rented controller has work.
    `purge` forgets the record even if the deletion cannot be confirmed.
    """
    if name == rented.NAME and _record():
        from sky_ext.controller.api import controller_down

        with suppress(errors.StateError):  # no state of this computer may keep a bill running
            return controller_down(force=force, purge=purge, report=report)
    if not _ended_there(name, True, purge, force, harmless(report)):
        teardown.down(name, purge=purge, force=force, report=report)
        with suppress(errors.StateError):
            if _machine(name):
                with database.transaction() as state:
                    named = f"{_PRESENT} AND json_extract(data, '$.name') = ?"
                    rented.remove(state, "cluster", named, name)
    return None


def stop(name: str, *, force: bool = False, report: Report = ignore) -> None:
    """End the compute bill of a cluster or an orphan, and keep its disk."""
    if not _ended_there(name, False, False, force, harmless(report)):
        teardown.stop(name, force=force, report=report)


def down_effects(name: str) -> str:
    """What `down` would end that its name does not tell: running jobs, or an orphan."""
    if machine := _machine(name):
        return f"Deleting {name} also ends {machine.keeper}."
    return teardown.down_effects(name)


def stop_effects(name: str) -> str:
    """What a stop loses and still costs. Raises if the cluster cannot stop."""
    if machine := _machine(name):
        return f"Stopping {name} keeps its workdir, and ends {machine.keeper}."
    pauses = " Its jobs go on, and are not recovered until a `jobs` command starts it again."
    return teardown.stop_effects(name) + pauses * (name == rented.NAME)


def _record() -> rented.Record | None:
    with suppress(errors.StateError):
        return rented.record()
    return None


def _machines() -> list[Cluster]:
    """As last seen. One that stopped itself had none running."""
    controller = rentals.cluster(rented.NAME)
    runs = bool(controller and controller.meter.running)
    return [
        replace(each, keeper=f"{each.keeper or 'a past job'}, on the rented controller")
        for each in rented.read("cluster", Cluster, _PRESENT)
        if runs or each.status is Status.STOPPED
    ]


def _machine(name: str) -> Cluster | None:
    if not _record() or rentals.all_named(names.check(name)):
        return None
    return next((each for each in _machines() if each.name == name), None)


def _asked(report: Report) -> bool:
    """A look never starts it."""
    from sky_ext.controller.remote import rpc_client
    from sky_ext.managed.rented import mirror

    try:
        with manner.reporting(report, "running"):
            mirror.catch_up(refresh=True)
    except errors.Cancelled:
        raise
    except errors.SkyExtError as error:
        if not isinstance(error, rpc_client.Asleep):
            report(Notice(f"{error.message} Its machines show as orphans.", warning=True))
        return False
    return True


def _ended_there(name: str, deletes: bool, purge: bool, force: bool, report: Report) -> bool:
    """The controller must do it, or it would take the machine for lost, and rent another."""
    record = _record()
    if not (record and (record.pending or record.work)) or rentals.all_named(names.check(name)):
        return False
    from sky_ext.controller.remote import desk, rpc_client

    with manner.reporting(report, "running"):
        try:
            rpc_client.call(desk.folder)
        except errors.SkyExtError as error:
            if record.pending:
                text = f"If {name} is its machine, it will rent another until the job is cancelled."
                report(Notice(f"{error.message} {text}", warning=True))
            return False
        if ended := rpc_client.call(desk.end, name, deletes, purge, force, report):
            _asked(report)
    return ended
