"""Defines a plan, the order in which its offers are tried, and the highest price it may reach."""

from __future__ import annotations

import enum
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sky_ext.errors import Obstacle, OfferUnavailable
from sky_ext.offers import Offer, OfferRequest
from sky_ext.planner.candidates import too_old_for_torch
from sky_ext.state import rentals
from sky_ext.task.spec import Limits

# Without max_hourly_cost, failover may reach twice the first price, or this much more an hour.
CEILING_FACTOR = 2.0
CEILING_MARGIN = 0.5
_NEAR = 1.25  # An offer is near another if it costs at most this many times as much.
FAILURE_SECONDS = 24 * 3600  # A host that failed is ranked last for this long.
SUCCESS_SECONDS = 7 * 24 * 3600  # A host is taken to have an image cached for this long.
PROVEN_WORTH = 0.1  # Such a host may be this much dearer, and still come first.
_MOST_NAMED = 3


class Purpose(enum.Enum):
    """What a machine is rented for, which decides what its plan demands and says."""

    CLUSTER = enum.auto()
    JOBS = enum.auto()  # It runs a managed job or a sweep, or is a pool's worker.
    REPLICA = enum.auto()
    GATEWAY = enum.auto()
    CONTROLLER = enum.auto()

    @property
    def is_unattended(self) -> bool:
        """Return whether the controller rents it, and gives it limits that end its bill."""
        return self in (Purpose.JOBS, Purpose.REPLICA)


@dataclass(frozen=True, slots=True)
class Choice:
    """An offer that fits, with the request that it answers."""

    offer: Offer
    request: OfferRequest
    labels: Mapping[str, str] = field(default_factory=dict)
    tier: int = 0  # In a plan, those of one tier are ranked by price alone.
    is_unguarded: bool = False  # It bills by the hour, and cannot enforce the plan's limits.

    @property
    def hourly_cost(self) -> float:
        """Return the cost of the whole cluster, disk included."""
        return self.offer.node_cost * self.request.num_nodes

    def is_within(self, ceiling: float) -> bool:
        """Return whether it costs no more than the ceiling, whatever rounding did to either."""
        return self.hourly_cost <= ceiling + 1e-9

    def is_near(self, other: Choice) -> bool:
        """Return whether it costs little more than the other one, or less."""
        return self.hourly_cost <= other.hourly_cost * _NEAR


@dataclass(frozen=True)
class RuledOut:
    """Why a cloud, or one candidate on it, gave no offer."""

    cloud: str
    reason: str
    hint: str = ""
    routine: bool = False  # It is no news to the user, such as a cloud that they never set up.
    may_change: bool = False  # Asking again later could give offers.
    obstacle: Obstacle = "other"


@dataclass(frozen=True)
class Race:
    """How offers are rented side by side. Times are in seconds."""

    size: int  # At most this many attempts run at once.
    after: float  # This long passes from one attempt to the next.
    most_rented: int  # At most this many are rented, with those that replace failed ones.
    seconds: float  # An attempt may bill in full for this long.
    pull_seconds: float  # It may bill for its disk for this long.


@dataclass(frozen=True)
class Plan:
    """The offers that a launch would try, and what the user must know before approving them."""

    choices: tuple[Choice, ...]  # They are in the order to try them. Empty means nothing fits.
    ceiling: float  # Failover may reach this hourly cost without asking again.
    limits: Limits  # These are the task's, over the defaults in config.yaml.
    ruled_out: tuple[RuledOut, ...] = ()
    notices: tuple[str, ...] = ()  # These are about the task as a whole.
    warnings: tuple[str, ...] = ()
    dearer: bool = False  # This is the rest of an approved plan, all above that one's ceiling.
    race: Race | None = None  # None means one offer at a time.
    purpose: Purpose = Purpose.CLUSTER

    @property
    def within_ceiling(self) -> tuple[Choice, ...]:
        """Return the offers that approving this plan approves."""
        return tuple(each for each in self.choices if each.is_within(self.ceiling))

    def capped(self, ceiling: float) -> Plan:
        """Return the plan without the offers above an approved price. Raise if that leaves none."""
        capped = replace(self, ceiling=ceiling)
        if self.choices and not capped.within_ceiling:
            cheapest = min(each.hourly_cost for each in self.choices)
            raise OfferUnavailable(
                f"The cheapest offer costs ${cheapest:.2f}/h, above the approved ${ceiling:.2f}/h."
            )
        return replace(capped, choices=capped.within_ceiling)

    def raised_to(self, left: Sequence[Choice]) -> Plan:
        """Return the plan to approve next, when only these offers above the ceiling are left."""
        ceiling = _dearest_near(left[0], left)
        return Plan(
            tuple(left), ceiling, self.limits, dearer=True, race=self.race, purpose=self.purpose
        )

    @property
    def loser_cost(self) -> float:
        """Return the most dollars that one attempt of the race can cost before it is given up."""
        if not (race := self.race):
            return 0.0
        costs = [
            each.hourly_cost * self.limits.allow(race.seconds, each.hourly_cost)
            + each.offer.disk_price * each.request.num_nodes * race.pull_seconds
            for each in self.within_ceiling
        ]
        return max(costs, default=0.0) / 3600

    @property
    def worth_retrying(self) -> bool:
        """Return whether there are offers, or asking again later could give some."""
        return bool(self.choices) or any(item.may_change for item in self.ruled_out)


class Ranking:
    """Orders offers by their host's record, their stock, the task's own order, and price."""

    def __init__(self, found: Sequence[tuple[int, Choice]]) -> None:
        named = any(choice.offer.host for _, choice in found)
        visits: dict[tuple[str, str | None], list[rentals.HostVisit]] = {}
        for visit in rentals.host_visits(SUCCESS_SECONDS) if named else ():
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
        """Return the offers in the order to try them, each with its tier."""
        tiers: dict[tuple[object, ...], int] = {}
        return tuple(
            replace(e.choice, tier=tiers.setdefault((*e.order[:3], e.old_driver), len(tiers)))
            for e in self._entries
        )

    def ceiling(self, purpose: Purpose) -> float:
        """Return the highest hourly cost that failover may reach without asking again.

        Each entry of an ordered list was asked for by name, so each has a reach of its own. A
        managed job cannot be asked later, so it may also fall back to the on-demand machines that
        its task allows.
        """
        reach: dict[int, float] = {}
        within = [0.0]
        for rank, choice, *_ in self._entries:
            cost = choice.hourly_cost
            reach.setdefault(rank, _reach(cost))
            if cost <= reach[rank] or choice.request.max_hourly_cost is not None:
                within.append(cost)
        steady = [each.choice for each in self._entries if not each.choice.offer.spot]
        if steady and purpose is Purpose.JOBS:
            within.append(_dearest_near(min(steady, key=lambda each: each.hourly_cost), steady))
        return max(within)

    def notices(self) -> Iterator[str]:
        """Yield the reasons why the order is not that of the prices."""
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


class _Entry(NamedTuple):
    """An offer, with what is known of its host."""

    rank: int  # This is the rank of the task's candidate.
    choice: Choice
    failure: rentals.HostVisit | None
    proven: bool

    @property
    def old_driver(self) -> bool:
        offer = self.choice.offer
        return too_old_for_torch(offer.cuda, offer, self.choice.request)

    @property
    def order(self) -> tuple[bool, bool, int, float, int]:
        """Return the sort key. Stock is only a hint, so what is reported sold out comes later."""
        offer = self.choice.offer
        sold_out, cost = offer_order(self.choice.request, offer)
        stock = {"high": 0, "low": 2}.get(offer.stock or "", 1)
        cost /= 1 + PROVEN_WORTH * self.proven
        return bool(self.failure), sold_out, self.rank, cost, stock


def _entry(rank: int, choice: Choice, visits: Sequence[rentals.HostVisit]) -> _Entry:
    """Rate an offer by its host's recent visits."""
    if visits and visits[-1].fault:
        fresh = time.time() - visits[-1].at < FAILURE_SECONDS
        return _Entry(rank, choice, visits[-1] if fresh else None, False)
    image = choice.request.docker_image
    return _Entry(rank, choice, None, any(not v.fault and v.image == image for v in visits))


def offer_order(request: OfferRequest, offer: Offer) -> tuple[bool, float]:
    """Return the key that orders offers by stock and cost.

    A driver that runs today's PyTorch is worth as much as failover may add, and no more.
    """
    cost = offer.node_cost * request.num_nodes
    old = too_old_for_torch(offer.cuda, offer, request)
    return offer.stock == "none", _reach(cost) if old else cost


def _reach(cost: float) -> float:
    """Return the most that failover may pay when the first offer has this cost."""
    return max(cost * CEILING_FACTOR, cost + CEILING_MARGIN)


def _dearest_near(best: Choice, choices: Sequence[Choice]) -> float:
    """Return the highest cost among the choices that are near the best one."""
    return max(each.hourly_cost for each in choices if each.is_near(best))
