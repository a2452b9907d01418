"""The order in which offers are tried, and the highest price that this may reach."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from sky_ext.planner import images
from sky_ext.planner.model import Choice
from sky_ext.provision.offers import Offer, OfferRequest
from sky_ext.state import hosts

# Without max_hourly_cost, failover may reach twice the first price, or this much more an hour.
CEILING_FACTOR = 2.0
CEILING_MARGIN = 0.5
FAILURE_SECONDS = 24 * 3600  # for which a host that failed is ranked last
SUCCESS_SECONDS = 7 * 24 * 3600  # for which a host is taken to have an image cached
PROVEN_WORTH = 0.1  # how much dearer such a host may be, and still come first
_MOST_NAMED = 3


class _Entry(NamedTuple):
    rank: int  # of the task's candidate
    choice: Choice
    failure: hosts.Visit | None
    proven: bool

    @property
    def old_driver(self) -> bool:
        offer = self.choice.offer
        return images.too_old_for_torch(offer.cuda, offer, self.choice.request)

    @property
    def order(self) -> tuple[bool, bool, int, float, int]:
        """Stock is only a hint, so what is reported sold out is still tried."""
        offer = self.choice.offer
        sold_out, cost = offer_order(self.choice.request, offer)
        stock = {"high": 0, "low": 2}.get(offer.stock or "", 1)
        cost /= 1 + PROVEN_WORTH * self.proven
        return bool(self.failure), sold_out, self.rank, cost, stock


class Ranking:
    def __init__(self, found: Sequence[tuple[int, Choice]]) -> None:
        named = any(choice.offer.host for _, choice in found)
        visits: dict[tuple[str, str | None], list[hosts.Visit]] = {}
        for visit in hosts.recent(SUCCESS_SECONDS) if named else ():
            visits.setdefault((visit.cloud, visit.host), []).append(visit)
        entries = [
            _entry(rank, choice, visits.get((choice.offer.cloud, choice.offer.host), ()))
            for rank, choice in found
        ]
        # Candidates may overlap, as H100 and 80GB+ do.
        distinct: dict[tuple[object, ...], _Entry] = {}
        for entry in sorted(entries, key=lambda entry: entry.order):
            offer = entry.choice.offer
            machine = (offer.infra, offer.instance_type, offer.host, offer.spot, offer.node_cost)
            distinct.setdefault((*machine, offer.gpu, repr(offer.details)), entry)
        self._entries = list(distinct.values())

    def choices(self) -> tuple[Choice, ...]:
        tiers: dict[tuple[object, ...], int] = {}
        return tuple(
            replace(e.choice, tier=tiers.setdefault((*e.order[:3], e.old_driver), len(tiers)))
            for e in self._entries
        )

    def ceiling(self) -> float:
        """Each entry of an ordered list was asked for by name, so each has a reach of its own."""
        reach: dict[int, float] = {}
        within = [0.0]
        for rank, choice, *_ in self._entries:
            cost = choice.hourly_cost
            reach.setdefault(rank, _reach(cost))
            if cost <= reach[rank] or choice.request.max_hourly_cost is not None:
                within.append(cost)
        return max(within)

    def notices(self) -> Iterator[str]:
        """Why the order is not that of the prices."""
        if not self._entries:
            return
        first = self._entries[0]
        cheaper = [
            each
            for each in self._entries
            if each.order[:3] == first.order[:3]
            and each.choice.hourly_cost < first.choice.hourly_cost
        ]
        old = [each.choice for each in cheaper if each.old_driver]
        if old and (cuda := old[0].offer.cuda) and old[0].offer.stock != "none":
            yield (
                f"An offer at ${old[0].hourly_cost:.2f}/h comes later, since a plain `pip install "
                f"torch` needs a newer driver. `min_cuda: {cuda[0]}` ranks by price alone."
            )
        if first.proven and len(cheaper) > len(old):
            yield (
                f"Host {first.choice.offer.host} on {first.choice.offer.cloud} comes before a "
                "slightly cheaper one, since it worked with this image lately."
            )
        failures = list(dict.fromkeys(each.failure for each in self._entries if each.failure))
        for visit in failures[:_MOST_NAMED]:
            when = time.strftime("%H:%M", time.localtime(visit.at))
            host = f"Host {visit.host} on {visit.cloud}"
            yield f"{host} comes last, since it failed at {when}: {visit.fault}"
        if more := failures[_MOST_NAMED:]:
            yield f"So do {len(more)} more hosts that failed within a day."


def offer_order(request: OfferRequest, offer: Offer) -> tuple[bool, float]:
    """A driver that runs today's PyTorch is worth as much as failover may add, and no more."""
    cost = offer.node_cost * request.num_nodes
    old = images.too_old_for_torch(offer.cuda, offer, request)
    return offer.stock == "none", _reach(cost) if old else cost


def _entry(rank: int, choice: Choice, visits: Sequence[hosts.Visit]) -> _Entry:
    if visits and visits[-1].fault:
        fresh = time.time() - visits[-1].at < FAILURE_SECONDS
        return _Entry(rank, choice, visits[-1] if fresh else None, False)
    image = choice.request.docker_image
    return _Entry(rank, choice, None, any(not v.fault and v.image == image for v in visits))


def _reach(cost: float) -> float:
    return max(cost * CEILING_FACTOR, cost + CEILING_MARGIN)
