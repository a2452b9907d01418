"""`status` and `cost-report`, over this computer's clusters and a rented controller's machines."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from sky_ext.cluster import status as own
from sky_ext.controller.client import Client, merged
from sky_ext.controller.remote import abandoned
from sky_ext.controller.remote.rpc_client import Asleep
from sky_ext.events import Notice, Report, ignore
from sky_ext.state import rentals, rented
from sky_ext.state.records import Status
from sky_ext.state.summaries import Cluster, Spend


def status(
    patterns: Sequence[str] = (),
    *,
    refresh: bool = False,
    all_owners: bool = False,
    report: Report = ignore,
) -> list[Cluster]:
    """Return the clusters that these names or wildcards select, or all. A refresh adds orphans."""

    def list_own(patterns: tuple[str, ...]) -> list[Cluster]:
        found = own.status(patterns, refresh=refresh, all_owners=all_owners, report=report)
        known = {each.name_on_cloud for each in mirrored} - {""}
        return [each for each in found if each.name_on_cloud not in known]

    is_current = not (refresh or all_owners) or _refresh_mirror(report)
    mirrored = [each.cluster for each in abandoned.leftovers()]
    if is_current:  # If not, the clouds show the controller's machines as orphans.
        mirrored += rented_machines()
    return merged(patterns, list_own, mirrored)


def rented_machines() -> list[Cluster]:
    """Return the rented controller's machines as last seen. If it is stopped, none was running."""
    if not abandoned.live_controller():
        return []
    controller = rentals.cluster(rented.NAME)
    runs = bool(controller and controller.meter.running)
    return [
        replace(each, keeper=f"{each.keeper or 'a past job'}, on the rented controller")
        for each in rented.clusters()
        if runs or each.status is Status.STOPPED
    ]


def _refresh_mirror(report: Report) -> bool:
    """Ask the rented controller if it runs, and return whether the mirror is now up to date."""
    error = Client(report, "running").catch_up(refresh=True)
    if error and not isinstance(error, Asleep):
        report(Notice(f"{error.message} Its machines show as orphans.", warning=True))
    return not error


def cost_report(days: float | None = None) -> list[Cluster]:
    """Return the present clusters, then those that ended within `days`, newest first."""
    since = 0.0 if days is None else time.time() - days * 86400
    mirrored = [each for each in rented.clusters(past_too=True) if each.name_on_cloud]
    found = [*own.cost_report(days), *(e for e in mirrored if not e.ended or e.ended > since)]
    return sorted(found, key=lambda each: -(each.ended or math.inf))


def spending(days: float | None = None) -> list[Spend]:
    """Return the daily spend of the clusters that `cost_report` lists, oldest first."""
    mirrored = rented.spending()
    listed = {each.name for each in cost_report(days)} if mirrored else set()
    found = [*own.spending(days), *(each for each in mirrored if each.cluster in listed)]
    return sorted(found, key=lambda each: each.day)
