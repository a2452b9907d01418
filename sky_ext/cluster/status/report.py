"""`status` and `cost-report`. Without a refresh, only the state file is read."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace

from sky_ext import names
from sky_ext.cluster import lookup
from sky_ext.cluster.status.model import Cluster, describe, describe_wait
from sky_ext.events import Report, ignore
from sky_ext.state import keepers, rentals, waits
from sky_ext.state.records import Status


def status(
    patterns: Sequence[str] = (),
    *,
    refresh: bool = False,
    all_owners: bool = False,
    report: Report = ignore,
) -> list[Cluster]:
    """The clusters that these names or wildcards select, or all. A refresh adds orphans."""
    before = now = [each for each in rentals.present() if names.selects(patterns, each.name)]
    orphans: list[Cluster] = []
    if refresh or all_owners:
        from sky_ext.cluster.status import accounts

        orphans = accounts.ask(before, patterns, all_owners, report)
        now = [each for each in rentals.present() if names.selects(patterns, each.name)]
    rented = {rental.name for rental in now}
    waiting = [each for each in waits.present() if names.selects(patterns, each.name)]
    between_tries = [describe_wait(each) for each in waiting if each.name not in rented]
    clusters = [*map(describe, now), *between_tries, *orphans]
    clusters = _with_keepers(clusters, patterns)
    known = {rental.name for rental in before}
    known.update(name for each in clusters for name in (each.name, each.name_on_cloud))
    for pattern in patterns:
        if not names.is_wildcard(pattern) and not {pattern, names.slug(pattern)} & known:
            raise lookup.not_found(pattern)
    return clusters


def _with_keepers(clusters: list[Cluster], patterns: Sequence[str]) -> list[Cluster]:
    """One that the controller has yet to rent is listed too, so that `down --all` ends the wish."""
    kept = keepers.every()
    listed = {cluster.name for cluster in clusters}
    wished = [
        Cluster(name, Status.INIT, "-", 0, 0.0, "", reason="waiting for a machine")
        for name, keeper in kept.items()
        if name not in listed and not keeper.dismissed and names.selects(patterns, name)
    ]
    return [
        replace(each, keeper=kept[each.name].title) if each.name in kept else each
        for each in (*clusters, *wished)
    ]


def cost_report(days: float | None = None) -> list[Cluster]:
    """Present clusters, then those that ended within `days`, newest first."""
    past = rentals.history(0.0 if days is None else time.time() - days * 86400)
    billed = [rental for rental in reversed(past) if rental.meter.ran]
    return [describe(rental) for rental in (*rentals.present(), *billed)]
