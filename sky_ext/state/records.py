"""What is stored. A new field needs a default, so that old records still load.

A `Rental` changes only through the transitions in rentals.py.
"""

from __future__ import annotations

import enum
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sky_ext.offers import Offer, OfferRequest
from sky_ext.state.meter import Meter
from sky_ext.task.spec import Limits
from sky_ext.task.task import StoredTask

Address = tuple[str, int]


class Status(str, enum.Enum):
    """What users see. It follows from the phase."""

    INIT = "INIT"
    UP = "UP"
    STOPPED = "STOPPED"
    DEGRADED = "DEGRADED"
    DELETING = "DELETING"
    ORPHAN = "ORPHAN"

    def __str__(self) -> str:
        return self.value


class Phase(enum.Enum):
    """RENTING, STARTING, STOPPING and DELETING record what is wanted, before the cloud is asked."""

    RENTING = enum.auto()
    STARTING = enum.auto()
    UP = enum.auto()
    DEGRADED = enum.auto()
    STOPPING = enum.auto()
    STOPPED = enum.auto()
    DELETING = enum.auto()


_STATUS = {Phase.RENTING: Status.INIT, Phase.STARTING: Status.INIT, Phase.STOPPING: Status.DEGRADED}


class Cause(enum.Enum):
    """Why a cluster stopped. The values are the words that a node logs."""

    USER = "user"
    IDLE = "idle"
    BUDGET = "budget"
    DURATION = "duration"
    UNCLAIMED = "unclaimed"


@dataclass(frozen=True)
class Stop:
    causes: tuple[Cause, ...] = ()  # none: from outside sky-ext; several: any one of them
    certain: bool = True  # false when inferred from the limits


BY_USER = Stop((Cause.USER,))


@dataclass
class Login:
    """One way in: an sshd, or a folder on this machine. Connecting updates it."""

    addresses: list[Address]  # the one that last worked comes first
    user: str
    folder: str | None = None
    host_key: str | None = None  # pinned after the first login
    key_may_change: bool = False  # the cloud has confirmed a restart since
    boot: str | None = None  # the agent's id of the boot in which we last set the node up


@dataclass
class Node:
    instance_id: str
    internal_ip: str
    login: Login  # where jobs run
    vm: Login | None = None  # the machine around it, when we run the task's image there
    peer: Address | None = None  # from the other nodes, where that differs
    ports: dict[int, Address] = field(default_factory=dict)
    started: str | None = None
    hourly_cost: float | None = None  # as the cloud reported it along with the address


@dataclass(frozen=True)
class PendingJob:
    """A job that was sent to the head, which has not answered yet."""

    key: str
    digest: str  # of the job, to recognise the same command when it is run again


@dataclass(frozen=True)
class Rental:
    """One attempt at a set of machines. Costs are dollars an hour for all of them."""

    name: str
    name_on_cloud: str
    account: str
    offer: Offer
    request: OfferRequest
    running_cost: float
    provider_config: dict[str, Any] = field(default_factory=dict)  # the provisioner's own
    own_machines: bool = False  # the user's, on which nothing may be installed
    other_account: str = ""  # a changed key that has been seen to reach the nodes
    cloud_settings: Mapping[str, Any] = field(default_factory=dict)  # the task's own
    labels: Mapping[str, str] = field(default_factory=dict)
    volumes: tuple[str, ...] = ()
    created: float = field(default_factory=time.time)
    ended: float | None = None
    phase: Phase = Phase.RENTING
    claimed: bool = False  # it may hold data, so only `down` or autodown deletes it
    entrant: bool = False  # rented in a race. Unless it wins, it is deleted and never resumed
    host_fault: str = ""  # how its machine failed, if that was the host's doing
    note: str = ""  # for people only, such as the cloud's own words
    stale: str = ""  # why the last refresh could not ask the cloud
    up_since: float = 0.0  # the latest launch or start
    nodes: tuple[Node, ...] = ()
    envs: Mapping[str, str] = field(default_factory=dict)  # the cloud's defaults for jobs
    meter: Meter = field(default_factory=Meter)
    limits: Limits = field(default_factory=Limits)  # as asked for
    armed: Limits | None = None  # as the head last reported them
    armed_unconfirmed: bool = False  # the head's agent did not answer the latest refresh
    grace: float = 0.0  # seconds that the armed limits leave a job to end
    stop: Stop | None = None
    preparation: StoredTask | None = None  # what `start` repeats
    setup_key: str | None = None  # changes when that setup must run again
    writes_back: bool = False  # has buckets that must be saved before a stop or down
    saved: bool = False  # those were saved, and no job has run since
    workdir: Path | None = None  # the local folder that was last sent
    pending: PendingJob | None = None
    purpose: str = ""  # what it was rented for, as `cost-report --by job` names it

    @property
    def status(self) -> Status:
        return _STATUS.get(self.phase) or Status(self.phase.name)

    @property
    def is_race_loser(self) -> bool:
        """An entrant of a race that has not won it, or not yet."""
        return self.entrant and not self.claimed

    @property
    def num_nodes(self) -> int:
        return self.request.num_nodes

    @property
    def stopped_cost(self) -> float:
        return self.offer.stopped_price * self.num_nodes

    @property
    def secrets_needed(self) -> tuple[str, ...]:
        """The names of those that `start` must be given again."""
        kept = self.preparation
        return kept.secret_names if kept and (kept.task.setup or kept.task.buckets) else ()

    @property
    def gpus_per_node(self) -> int:
        """Where the cloud counts none, as on the user's own machines, the request's word stands."""
        return math.ceil(self.offer.gpu_count or self.request.gpu_count or 0)
