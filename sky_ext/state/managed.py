"""What is stored about managed jobs. A new field needs a default, so that old records load."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from sky_ext.offers import Offer, OfferRequest
from sky_ext.state.jobs import JobCause
from sky_ext.task.spec import Limits, PoolSize, Recovery
from sky_ext.task.task import HeldTask

Remark = tuple[str, bool]  # a text, and whether it is a warning


class JobStatus(str, enum.Enum):
    PENDING = "PENDING"
    STARTING = "STARTING"
    RUNNING = "RUNNING"
    RECOVERING = "RECOVERING"
    CANCELLING = "CANCELLING"
    SUCCEEDED = "SUCCEEDED"
    CANCELLED = "CANCELLED"
    FAILED = "FAILED"
    FAILED_SETUP = "FAILED_SETUP"
    FAILED_PRECHECKS = "FAILED_PRECHECKS"
    FAILED_NO_RESOURCE = "FAILED_NO_RESOURCE"

    def __str__(self) -> str:
        return self.value

    @property
    def is_final(self) -> bool:
        return self.value.startswith(("SUCCEEDED", "CANCELLED", "FAILED"))


@dataclass(frozen=True)
class Outcome:
    status: JobStatus
    exit_code: int
    cause: JobCause | None  # None: it never ran
    reason: str = ""
    gpu_use: float | None = None
    no_results: bool = False  # it exited with 0 and made none of its results
    unsaved_mounts: bool = False  # as it ended, a mounted bucket did not take all of its files


@dataclass(frozen=True)
class Placement:
    offer: Offer
    request: OfferRequest
    rate: float  # dollars an hour, for all nodes


@dataclass(frozen=True)
class Stage:
    """One task of a batch. Only a pipeline has several."""

    held: HeldTask
    ceiling: float | None = None  # dollars an hour; None until a first offer has been seen
    planned: Placement | None = None  # the plan's first choice
    share: float = 1.0  # of such a machine, that one job takes
    guard: Literal["always", "where possible", "never"] = "always"  # as the user has accepted

    @property
    def recovery(self) -> Recovery:
        return self.held.task.recovery or Recovery()


@dataclass(frozen=True)
class Pool:
    size: PoolSize
    target: int
    version: int = 1
    blue_green: bool = False
    superseded: bool = False
    closing: bool = False
    pressure: int = 0  # 1 while the queue is too long, and -1 while it is too short
    pressure_since: float = 0.0
    failure: str = ""  # why it rents no more workers


@dataclass(frozen=True)
class Batch:
    """What one command submitted: a job or pipeline, a sweep, or a version of a pool."""

    name: str
    kind: Literal["job", "sweep", "pool"]
    stages: tuple[Stage, ...]
    id: int = 0
    first_job: int = 0
    num_jobs: int = 0
    max_parallel: int = 1
    trial_gpus: float | None = None
    in_pool: str | None = None  # its jobs go there, and it rents nothing
    pool: Pool | None = None
    since: float = 0.0  # its submission or latest rerun, from which its limits count
    ended: float | None = None  # set once its machines are gone too
    dormant: bool = False  # a pool with nothing to do, which needs no controller
    machines_made: int = 0
    failures: int = 0  # machines in a row that could not be prepared
    setup_passed: bool = False
    last_lost: Offer | None = None
    has_files: bool = True  # its snapshot, which a rerun needs

    def crew(self, stage: int = 0) -> str:
        """Jobs run on the machines of their crew."""
        pool = self.name if self.pool else self.in_pool
        return f"pool {pool}" if pool else f"{self.id} {stage}"

    @property
    def title(self) -> str:
        return f"managed job {self.first_job}" if self.kind == "job" else f"{self.kind} {self.name}"

    @property
    def shares_machines(self) -> bool:
        return self.kind != "job" or bool(self.in_pool)


class MachinePhase(enum.IntEnum):
    """It only moves forward."""

    RENTING = enum.auto()
    SETTING_UP = enum.auto()  # of a pool's worker; other machines run setup with their first job
    READY = enum.auto()
    LEAVING = enum.auto()
    GONE = enum.auto()


@dataclass(frozen=True)
class Machine:
    """A cluster that the controller keeps, from the wish for it until it is confirmed gone."""

    name: str
    batch: int
    stage: int
    crew: str
    number: int
    created: float
    phase: MachinePhase = MachinePhase.RENTING
    placement: Placement | None = None
    boot: str = ""  # of its head, when it was prepared
    grant: float | None = None  # its part of the batch's max_cost
    armed: Limits | None = None
    spent: float = 0.0  # on every rental under its name
    seen: float = 0.0  # when its head last answered, or a little earlier
    trouble: str = ""  # for people: what it is doing or waiting for
    waiting: bool = False  # for capacity, an answer or a secret
    waited: float = 0.0  # not counting time that the controller slept or was dead
    next_try: float = 0.0
    draining: bool = False  # takes no more jobs
    keep_until: float = 0.0
    lost: str = ""  # how
    explained: bool = True  # the cloud took it, as opposed to something that a job may have done
    spared: str = ""  # why it is stopped and left to the user, in place of being deleted
    unstoppable: bool = False  # it runs on until its results are fetched, since it cannot stop
    obeyed: bool = False  # a `down` or `stop` of it has ended its batch

    @property
    def stays(self) -> bool:
        return self.phase < MachinePhase.LEAVING and not self.draining

    @property
    def takes_jobs(self) -> bool:
        return self.phase is MachinePhase.READY and not (self.draining or self.waiting)


@dataclass(frozen=True)
class Attempt:
    """A job's place on a machine. It is given up only once the job surely does not run there."""

    machine: str
    key: str  # of the submit
    gpus: float
    share: float
    started: float | None = None
    ended: float | None = None
    outcome: Outcome | None = None  # stored before the results are fetched
    lost: str = ""  # the head's word on how
    errors: int = 0  # failed tries to submit it, or to fetch its results
    sent: bool = False  # the head may have it; noted only for a job that must not run twice


@dataclass(frozen=True)
class JobRecord:
    id: int
    batch: int
    crew: str
    rank: int
    submitted: float
    values: Mapping[str, str] = field(default_factory=dict)
    status: JobStatus = JobStatus.PENDING
    stage: int = 0
    attempt: Attempt | None = None
    called_off: Outcome | None = None  # how it is to end, once it surely runs nowhere
    outcome: Outcome | None = None
    started: float | None = None
    ended: float | None = None
    ran: float = 0.0  # seconds, in the attempts that are over
    stage_ran: float = 0.0
    cost: float = 0.0
    recoveries: int = 0
    mishaps: int = 0  # those of the recoveries that no cloud explains
    restarts: Mapping[str, int] = field(default_factory=lambda: {"errors": 0, "codes": 0})
    last_machine: str | None = None
    trouble: str = ""
    remarks: tuple[Remark, ...] = ()
    results_lost: bool = False  # its machine vanished before they were fetched
