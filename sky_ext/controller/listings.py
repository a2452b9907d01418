"""Listings that join this computer's records with the mirror of a rented controller's.

Nothing here asks that controller, so a plain `status` loads none of the code that would.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol, TypeVar

from sky_ext import names
from sky_ext.cluster import listing as own
from sky_ext.controller.remote import abandoned
from sky_ext.state import rentals, rented
from sky_ext.state.records import Cause, Status
from sky_ext.state.summaries import Cluster, Spend


class HasName(Protocol):
    @property
    def name(self) -> str: ...


Named = TypeVar("Named", bound=HasName)


def last_status(patterns: Sequence[str] = ()) -> list[Cluster]:
    """Return the clusters that these names or wildcards select, or all, as they were last seen."""
    return merged(patterns, own.clusters, [*left_machines(), *rented_machines()])


def merged(
    patterns: Sequence[str],
    list_own: Callable[[tuple[str, ...]], list[Named]],
    mirrored: Sequence[Named],
) -> list[Named]:
    """Return what names or wildcards select, or all, of this computer's and the mirror's things.

    `list_own` raises for a name that it does not know, so it gets none that the mirror has.
    """
    known = {each.name for each in mirrored}
    rest = tuple(each for each in patterns if each not in known)
    own = list_own(rest) if rest or not patterns else []
    return [*own, *(each for each in mirrored if names.selects(patterns, each.name))]


def left_machines() -> list[Cluster]:
    """Return the machines that a deleted controller has left, as last seen."""
    return [each.cluster for each in abandoned.leftovers()]


def rented_machines() -> list[Cluster]:
    """Return the rented controller's machines as last seen. If it went idle, none was running."""
    if not abandoned.live_controller():
        return []
    controller = rentals.cluster(rented.NAME)
    stop = controller.stop if controller and not controller.meter.running else None
    was_idle = bool(stop and Cause.IDLE in stop.causes and stop.certain)
    return [
        replace(each, keeper=f"{each.keeper or 'a past job'}, on the rented controller")
        for each in rented.clusters()
        if not was_idle or each.status is Status.STOPPED
    ]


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
