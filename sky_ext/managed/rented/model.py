"""What the rented controller tells of its jobs, and where their results wait there."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sky_ext.cluster.status import Cluster, Spend
from sky_ext.managed.model import ManagedJob, PoolStatus, Sweep
from sky_ext.state.managed import Remark
from sky_ext.task.task import HeldTask

OUTBOX = "outbox"  # in its home


@dataclass(frozen=True)
class Sent:
    job: ManagedJob
    batch: int
    handles: tuple[str, ...]  # of its tasks
    fetched: bool = False  # it has ended, and its results are on the user's computer
    closed: bool = False  # so is its log, and nothing more will happen to it
    arrived: tuple[Remark, ...] = ()  # what the user's computer said when it fetched them


@dataclass(frozen=True)
class Digest:
    """All that is under way there, and what has ended and is not yet acknowledged."""

    folder: Path
    now: float
    jobs: tuple[Sent, ...]
    sweeps: tuple[Sweep, ...]
    pools: tuple[PoolStatus, ...]
    clusters: tuple[Cluster, ...]
    spends: Mapping[str, list[Spend]]  # by the names of those
    over: tuple[int, ...]  # batches
    busy: bool
    work: tuple[str, ...]
    lacking: tuple[HeldTask, ...]  # their secrets, which a restart has wiped


def waiting_place(folder: Path, handle: str, destination: Path) -> Path:
    return folder / OUTBOX / handle / destination.relative_to("/")


def logs_place(folder: Path) -> Path:
    """Links to the logs of the batches that are over."""
    return folder / OUTBOX / "jobs"
