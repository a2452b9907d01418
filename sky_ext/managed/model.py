"""What the `jobs` API returns. Times are Unix seconds, and costs are estimates in dollars."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from sky_ext.planner.plans import Plan
from sky_ext.state.jobs import JobCause
from sky_ext.state.managed import JobStatus, Remark
from sky_ext.task import variables

Ids = tuple[int, ...]
Names = tuple[str, ...]


@dataclass(frozen=True)
class ManagedJob:
    """A job, a pipeline, or one trial of a sweep."""

    id: int
    name: str
    status: JobStatus
    recoveries: int  # after lost machines and after its own errors
    restarts: int  # the latter
    exit_code: int | None
    cost: float
    seconds: float  # that it has run, in all attempts
    submitted: float
    started: float | None
    ended: float | None
    cause: JobCause | None = None
    gpu_use: float | None = None  # the mean percent in its last attempt
    waiting: bool = False  # for capacity, an answer or a secret
    details: str = ""  # what it waits for, or why it ended
    values: Mapping[str, str] = field(default_factory=dict)  # of a sweep's variables
    rank: int = 0
    sweep: int | None = None  # the id of its sweep's first trial
    pool: str | None = None
    task: int = 0  # of a pipeline: the index of the current one in `tasks`
    tasks: tuple[str, ...] = ()
    task_id: str = ""  # its SKYPILOT_TASK_ID
    cluster: str | None = None  # where it runs, or last ran
    infra: str | None = None
    remarks: tuple[Remark, ...] = ()  # about its results and machines
    unfetched: bool = False  # it has results that are not at their destination yet
    kept_on: str | None = None  # its machine, while that is kept for the job's files
    cost_at_most: float | None = None  # above `cost` if nobody saw a machine's bill end

    def __post_init__(self) -> None:
        """Mask the values that look like secrets, also in copies that were stored unmasked."""
        object.__setattr__(self, "values", variables.masked(self.values))


@dataclass(frozen=True)
class Sweep:
    id: int  # of its first trial
    name: str
    counts: Mapping[str, int]  # of its trials, by status
    machines: int
    cost: float  # of its machines, with the time between trials


@dataclass(frozen=True)
class Worker:
    id: int
    cluster: str
    version: int
    status: str  # PROVISIONING, STARTING, READY, NOT_READY, SHUTTING_DOWN or KEPT
    infra: str | None
    hourly_cost: float
    jobs: tuple[int, ...]
    details: str = ""


@dataclass(frozen=True)
class PoolStatus:
    name: str
    version: int
    status: str  # READY, STARTING, NO_WORKERS, FAILED or SHUTTING_DOWN
    target: int
    min_workers: int
    max_workers: int
    waiting_jobs: int
    workers: tuple[Worker, ...]
    cost: float
    details: str = ""


@dataclass(frozen=True)
class JobsPlan:
    name: str
    plans: tuple[Plan, ...]  # one for each task; none for jobs that go to a pool
    num_jobs: int
    machines: int  # the most at once
    jobs_per_machine: int = 1
    notices: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def hourly_cost(self) -> float:
        """With all machines up, on the first choice of the dearest task."""
        firsts = [plan.choices[0].hourly_cost for plan in self.plans if plan.choices]
        return self.machines * max(firsts, default=0.0)

    @property
    def ceiling(self) -> float:
        return self.machines * max((plan.ceiling for plan in self.plans), default=0.0)


@dataclass(frozen=True)
class News:
    """For following jobs. A job's status was read before its log, so an ended one's is whole."""

    jobs: tuple[ManagedJob, ...]  # those asked about, less the trials that have not started
    texts: Mapping[int, str]  # the logs' next bytes, as Latin-1
    positions: Mapping[int, int]
    tidy: bool  # no machine is being given up for them


class Desk(Protocol):
    """Where the API takes its questions: desk.py, or rented/routing.py in front of two of them."""

    def jobs(self, ids: Ids, names: Names, newest: int | None) -> list[ManagedJob]: ...

    def sweeps(self, first_jobs: Ids) -> list[Sweep]: ...

    def news(self, positions: Mapping[int, int], last_lines: int, with_logs: bool) -> News: ...

    def cancel(self, ids: Ids, names: Names, pool: str | None) -> list[int]: ...

    def resume(self, ids: Ids, names: Names) -> Ids: ...

    def cancel_all(self) -> list[int]: ...

    def rerun(self, ids: Ids, names: Names, secrets: Mapping[str, str]) -> Ids: ...

    def pools(self, wanted: Names) -> list[PoolStatus]: ...

    def resize_pool(self, name: str, workers: int) -> None: ...

    def close_pool(self, name: str) -> None: ...

    def worker_log(
        self, name: str, worker: int | None, position: int, last_lines: int
    ) -> tuple[str, int, bool]: ...
