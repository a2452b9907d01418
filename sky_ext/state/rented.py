"""The record of the rented controller, and the mirror: this computer's copy of what it has said.

Its machine is a rental like any other. The mirror outlives it, and then also holds the machines
that it has left behind.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from sky_ext import names
from sky_ext.errors import ClusterNotFound
from sky_ext.state import database, locks, rentals
from sky_ext.state.managed import Remark
from sky_ext.state.records import Status
from sky_ext.state.summaries import (
    Cluster,
    Gateway,
    Keeper,
    ManagedJob,
    PoolStatus,
    Service,
    Spend,
    Sweep,
)
from sky_ext.task.task import HeldTask, Task

T = TypeVar("T")

NAME = "sky-ext-controller"  # This names its cluster, and its volume where it needs one.
_LOCK_SECONDS = 3600  # The holder may be fetching results.


@dataclass(frozen=True)
class Work:
    """A job, sweep, pool, service or gateway for which the rented controller holds machines."""

    keeper: Keeper
    title: str
    machine_name: str  # Its machines have this name, with a number in place of any `{}`.
    has_files: bool  # Their disks may hold results, or files that a bucket lacks.


@dataclass(frozen=True)
class Record:
    """What this computer knows of the rented controller, as last seen."""

    name_on_cloud: str
    code: str = ""  # This is the fingerprint of what is installed there.
    extras: tuple[str, ...] = ()
    clouds: tuple[str, ...] = ()  # It can rent from these, and gets no jobs until there is one.
    pending: bool = False  # It may have news or results that are not here yet.
    work: tuple[str, ...] = ()  # This is what it holds, in words for people.
    asked: float = 0.0  # It was last asked then, by its own clock.
    renting_for: tuple[Work, ...] = ()
    is_winding_down: bool = False  # All that it holds will go without a further command.
    failure: str = ""  # If set, this says why it cannot do its work.
    is_deleted: bool = False  # Its cloud has said that its machine is gone.
    # By cloud, these are the ids of the account that it rents on. Each key may have its own id.
    accounts: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def work_on(self, machine: str) -> Work | None:
        """Return the work whose machines have names like this one."""
        numbered = re.sub(r"\d+$", "{}", machine)
        found = (each for each in self.renting_for if each.machine_name in (machine, numbered))
        return next(found, None)


@dataclass(frozen=True)
class RentedController:
    """The rented controller as the API returns it, and as it was last seen."""

    cluster: str
    status: Status
    infra: str
    machine: str
    hourly_cost: float
    clouds: tuple[str, ...]
    work: tuple[str, ...]
    failure: str = ""


@dataclass(frozen=True)
class MirroredJob:
    """A job of the rented controller."""

    job: ManagedJob
    submission: int
    handles: tuple[str, ...]  # These are its tasks'.
    fetched: bool = False  # It has ended, and its results are on the user's computer.
    closed: bool = False  # So is its log, and nothing more will happen to it.
    arrived: tuple[Remark, ...] = ()  # The user's computer said this when it fetched them.
    is_abandoned: bool = False  # Its controller was deleted before it was seen to end.
    volume: str = ""  # Its deleted controller's volume, by its name on the cloud, may have results.


@dataclass(frozen=True)
class Digest:
    """All that is under way on the rented controller, and what has ended and is not yet home."""

    home: Path
    now: float
    jobs: tuple[MirroredJob, ...]
    sweeps: tuple[Sweep, ...]
    pools: tuple[PoolStatus, ...]
    services: tuple[Service, ...]
    gateways: tuple[Gateway, ...]
    clusters: tuple[Cluster, ...]
    spends: Mapping[str, list[Spend]]  # The keys are those clusters' names.
    ended: tuple[int, ...]  # These submissions are over, and their machines are gone.
    with_results: tuple[int, ...]  # These jobs have ended, and their results are on its disk.
    lacking_secrets: tuple[HeldTask, ...]  # A restart has wiped them.
    is_busy: bool  # The rest is as in `Record`.
    work: tuple[str, ...]
    renting_for: tuple[Work, ...]
    is_winding_down: bool
    failure: str


@dataclass(frozen=True)
class Leftover:
    """A machine that a deleted controller has left or, with `machine_name`, any that it may have.

    The controller may have rented after it was last asked, so those have to be looked for.
    """

    cluster: Cluster
    clouds: tuple[str, ...]  # It is on one of these.
    has_files: bool
    is_running: bool = True
    machine_name: str = ""  # This is as in `Work`.
    accounts: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # As in `Record`.

    @property
    def key(self) -> str:
        return self.cluster.name_on_cloud or self.cluster.name


@dataclass(frozen=True)
class _Kind(Generic[T]):
    """The rows of one kind in the table `mirror`."""

    name: str
    form: type[T]

    def select(self, condition: str = "1", *parameters: Any) -> list[T]:
        condition = f"kind = ? AND ({condition}) ORDER BY key"
        return self._table().select(condition, self.name, *parameters)

    def get(self, key: int | str) -> T | None:
        return next(iter(self.select("key = ?", key)), None)

    def put(self, by_key: Mapping[Any, T]) -> None:
        with database.transaction():
            for key, row in by_key.items():
                self._table(key).put(row)

    def delete(self, condition: str = "1", *parameters: Any) -> None:
        self._table().delete(f"kind = ? AND ({condition})", self.name, *parameters)

    def _table(self, key: object = None) -> database.Table[T]:
        return database.Table("mirror", self.form, lambda _: (self.name, key))


_RECORD = _Kind("controller", Record)
_JOBS = _Kind("job", MirroredJob)
_SWEEPS = _Kind("sweep", Sweep)
_POOLS = _Kind("pool", PoolStatus)
_SERVICES = _Kind("service", Service)
_GATEWAYS = _Kind("gateway", Gateway)
_CLUSTERS = _Kind("cluster", Cluster)
_SPENDS = _Kind("spend", list[Spend])
_LEFTOVERS = _Kind("leftover", Leftover)
_DESTINATIONS = _Kind("results", list[Path])
_DECLARED = _Kind("declared", Task)
# state/managed.py reads the keys of these two. The second is kept on the rented controller.
_RESERVED = _Kind("reserved", bool)
_DELIVERED = _Kind("delivered", bool)

_IN_LIST = "key IN (SELECT value FROM json_each(?))"
_IS_PRESENT = "json_extract(data, '$.ended') IS NULL"
_IS_LIVE = "json_extract(data, '$.job.ended') IS NULL"


def lock() -> AbstractContextManager[None]:
    """Return the lock for handing work over and for taking news, so that none falls between."""
    return locks.exclusive("the rented controller", _LOCK_SECONDS)


def record() -> Record | None:
    """Return the record, even if the controller's machine has gone since."""
    return _RECORD.get("")


def create(name_on_cloud: str) -> Record:
    _RECORD.put({"": (new := Record(name_on_cloud))})
    return new


def change(**fields: Any) -> None:
    with database.transaction():
        if not (old := record()):
            raise ClusterNotFound("The rented controller has been deleted.")
        _RECORD.put({"": replace(old, **fields)})


def forget() -> None:
    """Remove the record and all that was under way. The history of jobs and costs stays."""
    with database.transaction():
        _CLUSTERS.delete(_IS_PRESENT)
        for kind in (_POOLS, _SERVICES, _GATEWAYS, _DESTINATIONS, _DECLARED, _RECORD):
            kind.delete()


def describe() -> RentedController | None:
    if not (rental := rentals.named(NAME)):
        return None
    known, offer = record() or Record(""), rental.offer
    machine = (rental.status, offer.infra, offer.machine, round(rental.meter.rate, 6))
    return RentedController(NAME, *machine, known.clouds, known.work, known.failure)


def warnings() -> Iterator[str]:
    """Yield what every command says about a rented controller that is failing or gone."""
    if (known := record()) and known.failure:
        yield (
            "When last asked, the rented controller was failing, and its idle machines stop "
            f"themselves. {known.failure} See ~/.sky_ext/controller/state/logs/controller.log "
            f"after `sky-ext ssh {NAME}`."
        )
    if running := [each.cluster.name for each in leftovers() if each.is_running]:
        yield (
            f"The rented controller was deleted, and left {names.first_few(running)}, which may "
            "be billing. `sky-ext down NAME` deletes a machine, and `sky-ext stop NAME` keeps its "
            "disk."
        )


def store(digest: Digest, seen_jobs: Iterable[MirroredJob]) -> None:
    """Copy a digest into the mirror, with its jobs as they are seen from here."""
    with database.transaction():
        for kind in (_POOLS, _SERVICES, _GATEWAYS):
            kind.delete()
        _CLUSTERS.delete(_IS_PRESENT)
        put_jobs(seen_jobs)
        _SWEEPS.put({each.id: each for each in digest.sweeps})
        _POOLS.put({each.name: each for each in digest.pools})
        _SERVICES.put({each.name: each for each in digest.services})
        _GATEWAYS.put({each.name: each for each in digest.gateways})
        _CLUSTERS.put({each.name_on_cloud or each.name: each for each in digest.clusters})
        _SPENDS.put(digest.spends)


def put_jobs(changed: Iterable[MirroredJob]) -> None:
    _JOBS.put({each.job.id: each for each in changed})


def jobs(ids: Iterable[int]) -> list[MirroredJob]:
    return _JOBS.select(_IN_LIST, json.dumps(list(ids)))


def jobs_named(name: str) -> list[MirroredJob]:
    storable = name.encode(errors="replace").decode()
    return _JOBS.select("json_extract(data, '$.job.name') = ?", storable)


def open_jobs() -> list[MirroredJob]:
    return _JOBS.select("NOT json_extract(data, '$.closed')")


def abandoned_jobs() -> list[MirroredJob]:
    return _JOBS.select("json_extract(data, '$.is_abandoned')")


def jobs_with_saves() -> list[MirroredJob]:
    saved, size = (f"json_extract(data, '$.job.checkpoint.{each}')" for each in ("saved", "size"))
    return _JOBS.select(f"({saved} NOT NULL OR {size} > 0)")


def jobs_on_volume(name_on_cloud: str) -> list[MirroredJob]:
    return _JOBS.select("json_extract(data, '$.volume') = ?", name_on_cloud)


def recent_jobs(first: int) -> list[MirroredJob]:
    """Return the jobs from this id on, and the older ones that are under way or next."""
    under_way = f"{_IS_LIVE} AND json_extract(data, '$.job.status') != 'PENDING'"
    next_up = (
        f"SELECT MIN(key) FROM mirror WHERE kind = 'job' AND {_IS_LIVE} "
        "GROUP BY json_extract(data, '$.handles')"
    )
    return _JOBS.select(f"key >= ? OR ({under_way}) OR key IN ({next_up})", first)


def reserve_job_ids(last: int) -> None:
    """Keep this computer from giving out the ids up to this one."""
    _RESERVED.put({last: True})


def sweeps(ids: Iterable[int]) -> list[Sweep]:
    return _SWEEPS.select(_IN_LIST, json.dumps(list(ids)))


def pools() -> list[PoolStatus]:
    return _POOLS.select()


def services() -> list[Service]:
    return _SERVICES.select()


def gateways() -> list[Gateway]:
    return _GATEWAYS.select()


def expect_gateway(name: str) -> None:
    """Record the intent, before the rented controller is asked to rent a gateway."""
    if not _GATEWAYS.get(name):
        _GATEWAYS.put({name: Gateway(name, "INIT", "", "", "", "", 0.0, [])})


def clusters(past_too: bool = False) -> list[Cluster]:
    return _CLUSTERS.select("1" if past_too else _IS_PRESENT)


def remove_cluster(name: str) -> None:
    _CLUSTERS.delete(f"{_IS_PRESENT} AND json_extract(data, '$.name') = ?", name)


def spending() -> list[Spend]:
    return [each for of_cluster in _SPENDS.select() for each in of_cluster]


def leftovers() -> list[Leftover]:
    return _LEFTOVERS.select()


def put_leftover(leftover: Leftover) -> None:
    _LEFTOVERS.put({leftover.key: leftover})


def remove_leftover(leftover: Leftover) -> None:
    _LEFTOVERS.delete("key = ?", leftover.key)


def expect_results(held: HeldTask) -> None:
    """Record where a task's results belong on this computer."""
    results = held.task.local_results
    with database.transaction():
        places = dict.fromkeys(path.resolve() for path in results.values())
        _DESTINATIONS.put({held.handle: list(places)})
        _DECLARED.put({held.handle: Task(results=results, drives=held.task.drives)})


def destinations(handle: str) -> list[Path]:
    """Return the folders to which a task's results go, as they resolved at its submission."""
    return _DESTINATIONS.get(handle) or []


def declared_results(handle: str) -> Task:
    """Return a task that has only the `results` and `drives` of the one with this handle."""
    return _DECLARED.get(handle) or Task()


def mark_delivered(submissions: Sequence[int]) -> None:
    """On the rented controller, record that the user's computer has all of these."""
    _DELIVERED.put(dict.fromkeys(submissions, True))


def mark_undelivered(submissions: Iterable[int]) -> None:
    _DELIVERED.delete(_IN_LIST, json.dumps(list(submissions)))
