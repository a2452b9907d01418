"""All that the reconcile step asks of the world. host.py is the real thing; tests simulate it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from sky_ext.cluster.unattended.sight import Sight
from sky_ext.planner.plans import Plan
from sky_ext.state.jobs import Job
from sky_ext.state.managed import Batch, JobRecord, Placement, Remark, Stage
from sky_ext.task.spec import Limits

SETUP_KEY = "setup"  # of a pool worker's first job


@dataclass(frozen=True)
class Seen:
    """A job as its head has it, with the times on this computer's clock."""

    job: Job
    log_size: int
    restarts: Mapping[str, int] | None = None
    unsaved: bool = False  # it has results that did not reach their bucket
    in_doubt: bool = False  # its end went unseen on a machine that was fine


@dataclass(frozen=True)
class Answer:
    jobs: Mapping[str, Seen]  # by key; one that the head lacks is left out
    boot: str
    asked: float  # this computer may have slept since, with the answer on its way
    halting: bool = False


class Usage(NamedTuple):
    spent: float
    ran: float
    duds: int  # machines that billed and could not be used


class Host(Protocol):
    """One machine's cloud and head. Every action is safe to repeat.

    Whatever needs the head raises `NodeUnreachable` if it does not answer.
    """

    def now(self) -> float: ...

    def lap(self) -> float:
        """Seconds since the last call, without those that this computer slept."""

    def usage(self) -> Usage: ...

    def rent(
        self, stage: Stage, limits: Limits, arrange: Callable[[Plan], Plan], log: int | None
    ) -> tuple[Placement, str]:
        """Rent, claim and prepare. Returns the head's boot too. Progress goes to that job's log."""

    def arm(self, limits: Limits) -> None: ...

    def submit(self, owner: Batch, jobs: Sequence[tuple[Batch, JobRecord]]) -> None: ...

    def set_up(self, stage: Stage) -> None:
        """Submit a pool's setup, under `SETUP_KEY`."""

    def watch(self, keys: Sequence[str], seconds: float) -> Answer:
        """Waits at most `seconds` for news. The machine is not idle meanwhile."""

    def withdraw(self, keys: Sequence[str], started_too: bool) -> list[str]:
        """Cancel. Returns the keys whose job has not run, and never will."""

    def copy_log(self, job_id: int | None, key: str, seen: Seen) -> None:
        """To that job's log or, with None, to the worker's."""

    def remark(self, job_id: int | None, text: str) -> None: ...

    def fetch(self, batch: Batch, job: JobRecord, seen: Seen) -> list[Remark]: ...

    def leave_results(self, batch: Batch, job: JobRecord, trouble: str) -> None:
        """Record that the job's results wait on this machine, for `start` or `down` to fetch."""

    def settle(self, collected: Sequence[Seen], discarded: Sequence[Seen]) -> None: ...

    def look(self) -> Sight: ...

    def is_preempted(self) -> bool: ...

    def restart(self, stage: Stage, limits: Limits) -> None: ...

    def save(self) -> None:
        """Write the buckets back. Raises `ClusterError` if a file may be unsaved."""

    def stop(self) -> bool:
        """Returns False if it cannot be stopped, and so runs on."""

    def delete(self) -> None:
        """Returns once the cloud confirms that it is gone."""
