"""Each rental's estimated spend, day by day."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from itertools import pairwise

from sky_ext.state import rentals
from sky_ext.state.records import Rental


@dataclass(frozen=True)
class Spend:
    day: str  # an ISO date, in local time
    cluster: str
    cloud: str
    job: str  # the managed job, sweep, pool or service; else the task's name, or the cluster's
    labels: Mapping[str, str]
    cost: float


def spending(days: float | None = None) -> list[Spend]:
    """All the spend of the clusters that `cost_report` lists, oldest first."""
    past = rentals.history(0.0 if days is None else time.time() - days * 86400)
    found = [
        Spend(
            day.isoformat(),
            each.name,
            each.offer.cloud,
            each.purpose or each.name,
            each.labels,
            cost,
        )
        for each in (*past, *rentals.present())
        for day, cost in _by_day(each).items()
        if cost > 0
    ]
    return sorted(found, key=lambda each: each.day)


def _by_day(rental: Rental) -> Mapping[date, float]:
    """The rate is even between two marks. A rental of the first release has none."""
    meter = rental.meter
    total = meter.totals()[0]
    marks = [(at, min(spent, total)) for at, spent in meter.marks]
    end = rental.ended or meter.now()
    days: dict[date, float] = defaultdict(float)
    for (start, before), (stop, after) in pairwise([(rental.created, 0.0), *marks, (end, total)]):
        day, left = date.fromtimestamp(start), after - before
        while (midnight := _end_of(day)) < stop:
            part = left * (midnight - start) / (stop - start)
            days[day] += part
            day, left, start = day + timedelta(1), left - part, midnight
        days[day] += left
    return days


def _end_of(day: date) -> float:
    return datetime.combine(day + timedelta(1), datetime.min.time()).timestamp()
