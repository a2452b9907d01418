"""A batch's limits, which count over all attempts, as each machine and job enforces its part."""

from __future__ import annotations

from dataclasses import replace

from sky_ext.state.book import Book
from sky_ext.state.managed import Batch, JobRecord, JobStatus, Machine, MachinePhase, Outcome, Stage
from sky_ext.task.spec import Limits
from sky_ext.task.task import Task

IDLE_SECONDS = 300.0  # after which a machine with no job and no controller stops itself
_LAST_RESORT = 60.0  # past max_duration, for a job that has killed what should have ended it
_CRUMB = 0.02  # of the budget: too little to rent with


def guarding(task: Task) -> Limits:
    """Always a stop, since the disk may hold an outcome that nobody has seen."""
    idle = task.limits.idle_seconds
    idle = IDLE_SECONDS if idle is None or idle < 0 else idle
    return replace(task.limits, idle_seconds=idle, down=False, max_duration=None)


def only_idle(stage: Stage) -> Limits:
    """For a machine that is started only to be asked, though a hard limit may be used up."""
    return Limits() if stage.guard == "never" else replace(guarding(stage.held.task), max_cost=None)


def of_machine(stage: Stage, machine: Machine, ends_after: float | None = None) -> Limits:
    """`ends_after` is the machine's running time at which its one job's time is up."""
    if stage.guard == "never":
        return Limits()
    duration = ends_after + _LAST_RESORT if ends_after else None
    duration = duration or (machine.armed.max_duration if machine.armed else None)
    return replace(guarding(stage.held.task), max_cost=machine.grant, max_duration=duration)


def seconds_left(batch: Batch, job: JobRecord) -> float | None:
    """The tasks of a pipeline share a limit that all of them have, as one from a flag."""
    durations = [stage.held.task.limits.max_duration for stage in batch.stages]
    if (allowed := durations[job.stage]) is None:
        return None
    return max(0.001, allowed - (job.stage_ran if len(set(durations)) > 1 else job.ran))


def unassigned(book: Book, batch: Batch, stage: int) -> float | None:
    """The dollars of max_cost that are neither spent nor granted to a machine."""
    budgets = [each.held.task.limits.max_cost for each in batch.stages]
    if (budget := budgets[stage]) is None:
        return None
    machines = book.machines("batch = ?", batch.id)
    counted = [
        each.spent if each.phase is MachinePhase.GONE else max(each.spent, each.grant or 0)
        for each in machines
        if each.created >= batch.since and (each.stage == stage or len(set(budgets)) == 1)
    ]
    left = budget - sum(counted)
    return left if left > budget * _CRUMB else 0.0


def out_of_money(stage: Stage) -> Outcome:
    reason = f"its max_cost of ${stage.held.task.limits.max_cost:g} is spent"
    return Outcome(JobStatus.CANCELLED, 130, "limit", reason)
