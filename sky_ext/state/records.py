"""What is stored about a cluster. A new field needs a default, so that old records still load."""

from __future__ import annotations

import enum
import time
from dataclasses import dataclass, field
from typing import Any

from sky_ext.errors import StateError

Address = tuple[str, int]


class Status(str, enum.Enum):
    INIT = "INIT"
    UP = "UP"
    STOPPED = "STOPPED"
    DEGRADED = "DEGRADED"
    DELETING = "DELETING"
    ORPHAN = "ORPHAN"

    def __str__(self) -> str:
        return self.value


@dataclass
class Login:
    """One way in: an sshd, or a folder on this machine."""

    addresses: list[Address]  # the one that last worked comes first
    user: str
    folder: str | None = None
    host_key: str | None = None  # pinned after the first login
    key_may_change: bool = False  # the cloud has confirmed a restart since
    boot: str | None = None  # the agent's id of the boot in which we last set the node up

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Login:
        return cls(**{**data, "addresses": [tuple(pair) for pair in data["addresses"]]})


@dataclass
class Node:
    instance_id: str
    internal_ip: str
    login: Login  # where jobs run
    vm: Login | None = None  # the machine around it, when we run the task's image there
    peer: Address | None = None  # from the head, where that differs
    ports: dict[int, Address] = field(default_factory=dict)
    started: str | None = None

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Node:
        typed = {
            "login": Login.from_json(data["login"]),
            "vm": data["vm"] and Login.from_json(data["vm"]),
            "peer": data["peer"] and tuple(data["peer"]),
            "ports": {int(port): tuple(pair) for port, pair in data["ports"].items()},
        }
        return cls(**{**data, **typed})


@dataclass
class Meter:
    """An estimate of spend: each rate that we saw, for as long as we believed it."""

    rate: float = 0.0  # dollars an hour for the whole cluster, as of `at`
    running: bool = False
    spent: float = 0.0
    ran: float = 0.0  # seconds
    at: float = field(default_factory=time.time)

    def totals(self, now: float | None = None) -> tuple[float, float]:
        """Dollars and running seconds so far."""
        gap = max(0.0, (now or time.time()) - self.at)
        return self.spent + self.rate * gap / 3600, self.ran + gap * self.running

    def change(self, rate: float, running: bool, since: float | None = None) -> None:
        at = min(time.time(), max(self.at, since or time.time()))
        self.spent, self.ran = self.totals(at)
        self.rate, self.running, self.at = rate, running, at


@dataclass
class Record:
    name: str
    name_on_cloud: str
    cloud: str
    account: str
    infra: str
    machine: str  # one node, in words
    num_nodes: int
    running_cost: float  # dollars an hour for the whole cluster
    stopped_cost: float
    offer: dict[str, Any]
    request: dict[str, Any]
    provider_config: dict[str, Any]
    own_machines: bool = False  # the user's, on which nothing may be installed
    other_account: str = ""  # a changed key that has been seen to reach the nodes
    cloud_settings: dict[str, Any] = field(default_factory=dict)  # the task's own
    labels: dict[str, str] = field(default_factory=dict)
    volumes: list[str] = field(default_factory=list)
    status: Status = Status.INIT
    reason: str = ""
    stale: str = ""  # why the last refresh could not ask the cloud
    created: float = field(default_factory=time.time)
    ended: float | None = None
    up_since: float = 0.0  # the latest launch or start
    # From here on the cluster may hold data, and only `down` or autodown deletes it.
    setup_begun: bool = False
    nodes: list[Node] = field(default_factory=list)
    envs: dict[str, str] = field(default_factory=dict)  # the cloud's defaults for jobs
    meter: Meter = field(default_factory=Meter)
    limits: dict[str, Any] = field(default_factory=dict)  # as asked for
    armed: dict[str, Any] | None = None  # as the head last reported them
    stop_cause: str = ""  # idle, budget, duration or unclaimed, when a node stopped itself
    preparation: dict[str, Any] = field(default_factory=dict)  # what `start` repeats; no secrets
    writes_back: bool = False  # has buckets that must be saved before a stop or down
    saved_for: float | None = None  # the `up_since` of the run whose last flush succeeded

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Record:
        if data.keys() - cls.__dataclass_fields__.keys():
            raise StateError(f"A newer sky-ext recorded {data['name']!r}.", "Upgrade sky-ext.")
        typed = {
            "status": Status(data["status"]),
            "nodes": [Node.from_json(node) for node in data["nodes"]],
            "meter": Meter(**data["meter"]),
        }
        return cls(**{**data, **typed})


@dataclass
class VolumeRecord:
    name: str
    name_on_cloud: str
    cloud: str
    account: str
    zone: str
    size_gb: int
    id: str | None = None  # None until the cloud has confirmed the create
    hourly_cost: float = 0.0
    adopted: bool = False  # made elsewhere
    created: float = field(default_factory=time.time)
