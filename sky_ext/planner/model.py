"""What planning yields."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from sky_ext.provision.offers import Offer, OfferRequest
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
