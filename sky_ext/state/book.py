"""Reading and writing the records of managed jobs, several in one transaction."""

from __future__ import annotations

import functools
import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast

from sky_ext import codec
from sky_ext.state import database
from sky_ext.state.jobs import Awaited
from sky_ext.state.keepers import Keeper
from sky_ext.state.managed import Batch, JobRecord, JobStatus, Machine, MachinePhase
from sky_ext.state.records import Rental

T = TypeVar("T")


class Load(NamedTuple):
    """The unfinished jobs of one status on one machine, or on none."""

    machine: str | None
    status: JobStatus
    jobs: int
    share: float


class Book:
    def __init__(self, state: sqlite3.Connection) -> None:
        self.state = state

    def batch(self, batch_id: int) -> Batch:
        return self.batches("id = ?", batch_id)[0]

    def batches(self, condition: str = "live", *parameters: Any) -> list[Batch]:
        return self._select(Batch, "batches", f"{condition} ORDER BY id", *parameters)

    def pool(self, name: str) -> list[Batch]:
        """Its versions that are not over, oldest first."""
        return self.batches("live AND kind = 'pool' AND name = ?", name)

    def machine(self, name: str) -> Machine:
        return self.machines("name = ?", name)[0]

    def machines(self, condition: str = "live", *parameters: Any) -> list[Machine]:
        return self._select(Machine, "machines", f"{condition} ORDER BY name", *parameters)

    def job(self, job_id: int) -> JobRecord:
        return self.jobs("id = ?", job_id)[0]

    def jobs(self, condition: str, *parameters: Any, most: int = -1) -> list[JobRecord]:
        return self._select(
            JobRecord, "managed", f"{condition} ORDER BY id LIMIT ?", *parameters, most
        )

    def jobs_on(self, machine: str) -> list[JobRecord]:
        return self.jobs("machine = ?", machine)

    def loads(self, crew: str) -> list[Load]:
        """Counted by SQLite, since a sweep may have thousands."""
        rows = self.state.execute(
            "SELECT machine, status, COUNT(*), TOTAL(share) FROM managed WHERE crew = ? AND live "
            "GROUP BY machine, status",
            (crew,),
        )
        return [Load(machine, JobStatus(status), *rest) for machine, status, *rest in rows]

    def keeper(self, machine: str) -> Keeper | None:
        return next(iter(self._select(Keeper, "keepers", "cluster = ?", machine)), None)

    def is_taken(self, cluster: str) -> bool:
        query = "SELECT 1 FROM rentals WHERE name = ?1 UNION SELECT 1 FROM machines WHERE name = ?1"
        return bool(self.state.execute(query, (cluster,)).fetchone())

    def rental(self, cluster: str) -> Rental | None:
        return next(
            iter(self._select(Rental, "rentals", "name = ? AND ended IS NULL", cluster)), None
        )

    def unfetched(self) -> list[Awaited]:
        """Return the managed jobs whose results wait on a machine that still exists."""
        present = "name_on_cloud IN (SELECT name_on_cloud FROM rentals WHERE ended IS NULL)"
        return self._select(Awaited, "awaited", f"json_extract(data, '$.managed') AND {present}")

    def holds_results(self, cluster: str) -> bool:
        rental = self.rental(cluster)
        return any(rental and e.name_on_cloud == rental.name_on_cloud for e in self.unfetched())

    def statuses(self, condition: str, *parameters: Any) -> dict[int, JobStatus]:
        rows = self.state.execute(f"SELECT id, status FROM managed WHERE {condition}", parameters)
        return {job_id: JobStatus(status) for job_id, status in rows}

    def next_id(self, table: str) -> int:
        return int(self.state.execute(f"SELECT IFNULL(MAX(id), 0) + 1 FROM {table}").fetchone()[0])

    def next_job_id(self) -> int:
        """Past those that were given to a rented controller."""
        query = "SELECT IFNULL(MAX(key), 0) + 1 FROM mirror WHERE kind = 'reserved'"
        return max(self.next_id("managed"), int(self.state.execute(query).fetchone()[0]))

    def put_batch(self, batch: Batch) -> Batch:
        live = batch.ended is None
        self._put(
            "batches", batch, batch.id, batch.name, batch.kind, live, live and not batch.dormant
        )
        return batch

    def put_machine(self, machine: Machine) -> Machine:
        live = machine.phase is not MachinePhase.GONE
        self._put("machines", machine, machine.name, machine.batch, machine.crew, live)
        return machine

    def put_job(self, job: JobRecord) -> JobRecord:
        place = (job.attempt.machine, job.attempt.share) if job.attempt else (None, 0)
        self._put(
            "managed", job, job.id, job.batch, job.crew, *place, job.status.value, not job.outcome
        )
        return job

    def change_batch(self, batch_id: int, **fields: Any) -> Batch:
        return self.put_batch(replace(self.batch(batch_id), **fields))

    def change_job(self, job_id: int, **fields: Any) -> JobRecord:
        return self.put_job(replace(self.job(job_id), **fields))

    def change_machine(self, name: str, **fields: Any) -> Machine:
        old = self.machine(name)
        new = replace(old, **fields)
        return (
            old if new == old else self.put_machine(replace(new, phase=max(old.phase, new.phase)))
        )

    def _select(self, kind: type[T], table: str, condition: str, *parameters: Any) -> list[T]:
        rows = self.state.execute(f"SELECT data FROM {table} WHERE {condition}", parameters)
        return [cast(T, _decoded(cast(type, kind), text)) for (text,) in rows]

    def _put(self, table: str, record: object, *columns: Any) -> None:
        marks = "?, " * len(columns)
        self.state.execute(
            f"REPLACE INTO {table} VALUES ({marks}?)", (*columns, database.dump(record))
        )


@functools.lru_cache(maxsize=1024)
def _decoded(kind: type, text: str) -> object:
    """The controller reads the same frozen records many times a second."""
    return codec.decode(kind, json.loads(text))


@contextmanager
def reading() -> Iterator[Book]:
    with database.snapshot() as state:
        yield Book(state)


@contextmanager
def writing() -> Iterator[Book]:
    with database.transaction() as state:
        yield Book(state)


def has_work() -> bool:
    with database.snapshot() as state:
        return bool(state.execute("SELECT 1 FROM batches WHERE awake").fetchone())
