"""What planning yields.

The order in which offers are tried, and the highest price that this may reach.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sky_ext.planner.candidates import too_old_for_torch
from sky_ext.provision.offers import Offer, OfferRequest
from sky_ext.state import hosts
from sky_ext.task.spec import Limits


@dataclass(frozen=True, slots=True)
class Choice:
    """An offer that fits, with the request that it answers."""

    offer: Offer
    request: OfferRequest
    labels: Mapping[str, str] = field(default_factory=dict)
    tier: int = 0  # in a plan, those of one tier are ranked by price alone

    @property
    def hourly_cost(self) -> float:
        """For the whole cluster, disk included."""
        return self.offer.node_cost * self.request.num_nodes


@dataclass(frozen=True)
class RuledOut:
    cloud: str
    reason: str
    hint: str = ""
    routine: bool = False  # no news to the user, such as a cloud that they never set up
    may_change: bool = False  # asking again later could give offers


@dataclass(frozen=True)
class Race:
    """How offers are rented side by side. Times are in seconds."""

    size: int  # the most entrants at once
    after: float  # from one entrant to the next
    most_rented: int  # the most machines in all, with those that replace failed ones
    seconds: float  # the longest that an entrant may bill in full
    pull_seconds: float  # the longest that it may bill for its disk


@dataclass(frozen=True)
class Plan:
    choices: tuple[Choice, ...]  # in the order to try them; empty when nothing fits
    ceiling: float  # the highest hourly cost that failover may reach without asking again
    limits: Limits  # the task's, over the defaults in config.yaml
    ruled_out: tuple[RuledOut, ...] = ()
    notices: tuple[str, ...] = ()  # about the task as a whole
    warnings: tuple[str, ...] = ()
    dearer: bool = False  # what is left of an approved plan, all of it above that one's ceiling
    race: Race | None = None  # None: one offer at a time

    @property
    def loser_cost(self) -> float:
        """The most dollars that one entrant can cost before it is given up."""
        if not (race := self.race):
            return 0.0
        costs = [
            each.hourly_cost * self.limits.allow(race.seconds, each.hourly_cost)
            + each.offer.disk_price * each.request.num_nodes * race.pull_seconds
            for each in self.choices
            if each.hourly_cost <= self.ceiling + 1e-9
        ]
        return max(costs, default=0.0) / 3600

    @property
    def worth_retrying(self) -> bool:
        return bool(self.choices) or any(item.may_change for item in self.ruled_out)


@dataclass(frozen=True)
class NodeFacts:
    """What a rented node reports about itself."""

    gpus: tuple[tuple[str, float], ...]  # the driver's name and the GiB of each
    cuda: tuple[int, int] | None
    disk_gb: float  # size of the file system that holds the workdir, in GiB
    gpu_error: str = ""  # why nvidia-smi or rocm-smi gave nothing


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
        return too_old_for_torch(offer.cuda, offer, self.choice.request)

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
    old = too_old_for_torch(offer.cuda, offer, request)
    return offer.stock == "none", _reach(cost) if old else cost


def _entry(rank: int, choice: Choice, visits: Sequence[hosts.Visit]) -> _Entry:
    if visits and visits[-1].fault:
        fresh = time.time() - visits[-1].at < FAILURE_SECONDS
        return _Entry(rank, choice, visits[-1] if fresh else None, False)
    image = choice.request.docker_image
    return _Entry(rank, choice, None, any(not v.fault and v.image == image for v in visits))


def _reach(cost: float) -> float:
    return max(cost * CEILING_FACTOR, cost + CEILING_MARGIN)
