"""The records of services. Each holds its versions and replicas, and changes as a whole."""

from __future__ import annotations

import enum
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal

from sky_ext import codec
from sky_ext.errors import ClusterNotFound
from sky_ext.state import database, keepers
from sky_ext.task.spec import Limits, ServiceSpec
from sky_ext.task.task import HeldTask

Limit = Literal["max_cost", "max_duration"]
MORE_KEPT = 2  # stopped replicas with unsaved files, beyond one whole set


class Stage(enum.Enum):
    """Of a replica. ENDING records what is wanted, before its cloud is asked."""

    RENTING = enum.auto()
    PREPARING = enum.auto()
    RUNNING = enum.auto()
    DRAINING = enum.auto()
    ENDING = enum.auto()
    KEPT = enum.auto()  # stopped, with files that its buckets lack
    ENDED = enum.auto()


class Fate(enum.Enum):
    """Why a replica ended. The values are the statuses that it then shows."""

    RETIRED = "RETIRED"
    LOST = "PREEMPTED"
    EXITED = "FAILED"
    LATE = "FAILED_INITIAL_DELAY"
    UNHEALTHY = "FAILED_PROBING"
    UNRENTED = "FAILED_PROVISION"


@dataclass
class Version:
    number: int
    held: HeldTask
    spec: ServiceSpec
    fingerprint: str  # of all that a replica is made from
    price: float  # dollars an hour for one replica, as planned
    ceiling: float  # the most that was approved for one
    on_demand_ceiling: float | None = None  # for one that stands in for a spot replica, if any
    accept_unenforced: bool = False
    blue_green: bool = False  # it takes all requests at once, and the old replicas stand by
    waits_for_switch: bool = False  # it gets no requests yet, since an older one is there
    switched: float = 0.0  # when it last stopped waiting
    was_ready: bool = False
    proven: bool = False  # one of its replicas has stayed ready, and open to requests
    failures: int = 0  # replicas that failed with nothing served, since the last that served
    losses: int = 0  # replicas whose machines went early, since the last that lasted
    setback: str = ""  # the last of those
    given_up: str = ""  # why; it then gets no more replicas
    commit: str = ""  # of a workdir from git, as its first replica found it


@dataclass
class ReplicaRecord:
    id: int
    cluster: str
    version: int
    on_demand: bool = False  # although the task asks for spot
    stage: Stage = Stage.RENTING
    created: float = field(default_factory=time.time)
    not_before: float = 0.0  # of its next try at renting or at being deleted
    refusals: int = 0  # tries that gave no machine
    lacks_secrets: bool = False
    reserved: float = 0.0  # dollars an hour, of the service's cap
    place: str = ""
    port: int | None = None  # known once the gateway may connect
    ready: bool = False
    was_ready: bool = False
    unheard_since: float | None = None
    drain_until: float = 0.0
    fate: Fate | None = None
    note: str = ""  # for people only
    ready_since: float | None = None
    lapses: int = 0  # how often it was ready and then was not
    has_served: bool = False  # it has answered a request since its version's proof
    in_doubt_until: float | None = None  # on trial: it has had requests, and has to show an answer
    has_lasted: bool = False  # it has stayed ready for so long that its loss counts for nothing
    silent_since: float | None = None  # when it last had its gateway's heartbeat, if it has none
    leaves_room: bool = False  # its replacement does not wait for its deletion
    is_exposed: bool = False  # its server, on this computer, listens on more than loopback
    is_unsaved: bool = False  # it was to be deleted, and has files that its buckets lack

    @property
    def is_active(self) -> bool:
        return self.stage in (Stage.RENTING, Stage.PREPARING, Stage.RUNNING)


@dataclass(frozen=True)
class Traffic:
    """The requests of the last five minutes. The latencies are in seconds."""

    requests: int = 0
    errors: int = 0
    median: float | None = None
    p95: float | None = None


@dataclass
class ServiceRecord:
    name: str
    id: str  # names the folder with its token and key
    gateway: str | None  # None: on this computer
    port: int | None  # on this computer
    versions: list[Version] = field(default_factory=list)  # oldest first
    replicas: list[ReplicaRecord] = field(default_factory=list)
    created: float = field(default_factory=time.time)
    last_replica: int = 0
    slots: int = 0  # only grows, since a change costs Caddy a reload
    needed: int = 1  # replicas, by the autoscaler and without spares
    leaning: int = 0  # -1 or 1 while the load asks for fewer or more
    leaning_since: float = 0.0
    rate: float = 0.0
    in_flight: float = 0.0
    problem: str = ""  # with its gateway
    ending: bool = False
    dormant: bool = False  # nothing of it runs, and only a command can change that
    asleep: float | None = None  # since when it rents nothing until a request arrives
    previous: Version | None = None  # the last one that served and was dropped, for a rollback
    most_at_once: int = 0  # replicas of all versions, as approved for the last update
    own_limits: Limits = field(default_factory=Limits)  # from its tasks
    limits: Limits = field(default_factory=Limits)  # with those of config.yaml
    reached: Limit | None = None
    spent_on_ended: float = 0.0  # dollars, on the replicas that are gone
    vain_wakes: int = 0  # starts from zero since a request was last served
    recent: Traffic = field(default_factory=Traffic)

    @property
    def current(self) -> Version | None:
        """The one that new replicas run."""
        return next((each for each in reversed(self.versions) if not each.given_up), None)

    @property
    def in_force(self) -> Version:
        """The one whose routing and access count. An update changes those once it serves."""
        usable = (each for each in reversed(self.versions) if not each.given_up)
        serving = (each for each in usable if not each.waits_for_switch)
        return next(serving, self.current or self.versions[-1])

    @property
    def before_last_update(self) -> Version | None:
        """The one that a rollback leads to."""
        older = (each for each in reversed(self.versions[:-1]) if not each.given_up)
        return next(older, self.previous)

    @property
    def held(self) -> list[HeldTask]:
        """The tasks whose files and secrets it may still need."""
        return [each.held for each in (*self.versions, self.previous) if each]

    @property
    def kept(self) -> list[ReplicaRecord]:
        return [each for each in self.replicas if each.stage is Stage.KEPT]

    @property
    def keeps_too_many(self) -> bool:
        """Whether it must rent no more, since each further replica may leave a disk that bills."""
        scaling = self.in_force.spec.scaling
        return len(self.kept) >= scaling.most + scaling.spare + MORE_KEPT

    @property
    def live(self) -> list[ReplicaRecord]:
        return [each for each in self.replicas if each.stage not in (Stage.KEPT, Stage.ENDED)]

    def version_of(self, replica: ReplicaRecord) -> Version:
        """Of a replica that is live."""
        return next(each for each in self.versions if each.number == replica.version)

    def cluster(self, replica_id: int) -> str:
        return f"{self.name}-replica-{replica_id}"

    def replica(self, replica_id: int) -> ReplicaRecord | None:
        return next((each for each in self.replicas if each.id == replica_id), None)

    def serves(self, replica: ReplicaRecord) -> bool:
        """Whether it gets requests while it is ready."""
        if replica.stage is not Stage.RUNNING:
            return False
        own, front = self.version_of(replica), self.in_force
        # A server that counts on the gateway's token must never be reached without one.
        is_alike = own.spec.routing.auth == front.spec.routing.auth
        return own is front or (own.number < front.number and is_alike and not front.blue_green)


class ServiceNotFound(ClusterNotFound):
    """No service has that name."""


def every() -> list[ServiceRecord]:
    return database.read(ServiceRecord, "SELECT data FROM services ORDER BY name")


def awake() -> list[ServiceRecord]:
    query = "SELECT data FROM services WHERE NOT json_extract(data, '$.dormant')"
    return database.read(ServiceRecord, query)


def named(name: str) -> ServiceRecord | None:
    found = database.read(ServiceRecord, "SELECT data FROM services WHERE name = ?", name)
    return next(iter(found), None)


def find(name: str) -> ServiceRecord:
    if service := named(name):
        return service
    raise _not_found(name)


def current(service: ServiceRecord) -> ServiceRecord:
    """As it is stored now. Another service that has taken its name does not count."""
    if (found := find(service.name)).id != service.id:
        raise _not_found(service.name)
    return found


def add(service: ServiceRecord) -> None:
    with database.transaction() as state:
        state.execute("INSERT INTO services VALUES (?, ?)", (service.name, database.dump(service)))


def remove(service: ServiceRecord) -> None:
    with database.transaction() as state:
        state.execute("DELETE FROM services WHERE json_extract(data, '$.id') = ?", (service.id,))


def put_to_sleep() -> list[str]:
    """Make every service wait for a request before it rents. Return those that did not yet."""
    names = []
    for service in awake():
        with suppress(ServiceNotFound), changing(service) as fresh:
            if not (fresh.asleep or fresh.ending):
                fresh.asleep = time.time()
                names.append(fresh.name)
    return names


@contextmanager
def changing(service: ServiceRecord) -> Iterator[ServiceRecord]:
    """Its stored record, which is saved as the block leaves it. Ask no cloud or node in there."""
    with database.transaction() as state:
        query = "SELECT data FROM services WHERE json_extract(data, '$.id') = ?"
        if not (row := state.execute(query, (service.id,)).fetchone()):
            raise _not_found(service.name)
        fresh = codec.decode(ServiceRecord, json.loads(row[0]))
        before = _kept(fresh)
        yield fresh
        for cluster in _kept(fresh) - before:
            keepers.put(state, keepers.Keeper(cluster, f"the service {fresh.name}"))
        for cluster in before - _kept(fresh):
            keepers.forget(state, cluster)
        if (text := database.dump(fresh)) != row[0]:
            state.execute("UPDATE services SET data = ? WHERE name = ?", (text, fresh.name))


def _kept(service: ServiceRecord) -> set[str]:
    return {each.cluster for each in service.replicas if each.is_active}


def _not_found(name: str) -> ServiceNotFound:
    return ServiceNotFound(f"There is no service named {name!r}.", "See `sky-ext serve status`.")
