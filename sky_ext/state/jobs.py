"""Jobs as this computer last saw them, and those whose end it is waiting for."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from sky_ext import home
from sky_ext.state import database

JobCause = Literal["exit", "lost", "cancelled", "stopped", "limit"]


@dataclass(frozen=True)
class Job:
    id: int
    name: str | None
    status: str  # PENDING, SETTING_UP, RUNNING, SUCCEEDED, FAILED, FAILED_SETUP or CANCELLED
    user: str
    num_nodes: int
    gpus: float  # per node
    submitted: float  # times are Unix seconds, by the head's clock
    started: float | None
    ended: float | None
    exit_code: int | None  # None until it has ended
    reason: str
    setup_skipped: bool | None = None
    cause: JobCause | None = None  # what ended it
    command: str | None = None
    envs: Mapping[str, str] = field(default_factory=dict)  # as given for it, without secrets
    workdir: str | None = None  # on the nodes, if it has a copy of its own
    cost: float | None = None  # once it has ended: its share of the cluster, for that long
    gpu_use: float | None = None  # its GPUs' mean percent during `run`, if they were sampled

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Job:
        return cls(**{item.name: data[item.name] for item in fields(cls) if item.name in data})


@dataclass(frozen=True)
class Awaited:
    """A job that is not collected yet. Its destinations stay here, out of any node's reach."""

    key: str  # of its submit; empty for the jobs that another computer or release may have run
    name_on_cloud: str
    results: Mapping[str, Path] = field(default_factory=dict)
    workdir: str | None = None  # where relative results are, if the job has a copy of its own
    since: float = field(default_factory=time.time)


def await_job(job: Awaited) -> None:
    _write("REPLACE INTO awaited VALUES (?, ?, ?)", job.name_on_cloud, job.key, database.dump(job))


def awaited(name_on_cloud: str | None = None) -> list[Awaited]:
    query = "SELECT data FROM awaited WHERE ? IS NULL OR name_on_cloud = ? ORDER BY rowid"
    return database.read(Awaited, query, name_on_cloud, name_on_cloud)


def collected(job: Awaited) -> None:
    _write("DELETE FROM awaited WHERE name_on_cloud = ? AND key = ?", job.name_on_cloud, job.key)


def save(name_on_cloud: str, seen: list[Job]) -> None:
    rows = [(name_on_cloud, job.id, database.dump(job)) for job in seen]
    with home.writing(), database.transaction() as state:
        state.executemany(
            "INSERT INTO jobs VALUES (?, ?, ?) ON CONFLICT (name_on_cloud, id) "
            "DO UPDATE SET data = excluded.data WHERE data != excluded.data",
            rows,
        )


def saved(name_on_cloud: str) -> list[Job]:
    query = "SELECT data FROM jobs WHERE name_on_cloud = ? ORDER BY id"
    return database.read(Job, query, name_on_cloud)


def forget_closed(jobs_before: float) -> None:
    """Nothing more can be collected from a rental that is gone."""
    closed = "name_on_cloud IN (SELECT name_on_cloud FROM rentals WHERE ended <= ?)"
    _write(f"DELETE FROM awaited WHERE {closed}", time.time())
    _write(f"DELETE FROM jobs WHERE {closed}", jobs_before)


def _write(statement: str, *parameters: Any) -> None:
    with home.writing(), database.transaction() as state:
        state.execute(statement, parameters)
