"""A submission's limits, which count over all attempts, and each machine's part of them."""

from __future__ import annotations

from dataclasses import replace

from sky_ext.state import machines, managed
from sky_ext.state.machines import Halt, HaltCause, Machine
from sky_ext.state.managed import JobRecord, Stage, Submission
from sky_ext.task.spec import Limits
from sky_ext.task.task import Task

IDLE_SECONDS = 300.0  # after which a machine with no job and no controller stops itself
_LAST_RESORT = 60.0  # past max_duration, for a job that has killed what should have ended it
_CRUMB = 0.02  # of the budget: too little to rent with


def guarding(task: Task) -> Limits:
    """Return limits that always stop, since the disk may hold an outcome that nobody has seen."""
    idle = task.limits.idle_seconds
    idle = IDLE_SECONDS if idle is None or idle < 0 else idle
    return replace(task.limits, idle_seconds=idle, down=False, max_duration=None)


def only_idle(stage: Stage) -> Limits:
    """Return the limits for a machine that is started to be asked, with a hard one used up."""
    return Limits() if stage.guard == "never" else replace(guarding(stage.held.task), max_cost=None)


def of_machine(stage: Stage, machine: Machine, ends_after: float | None = None) -> Limits:
    """Return a machine's limits. Its one job's time is up once it has run for `ends_after`."""
    if stage.guard == "never":
        return Limits()
    duration = ends_after + _LAST_RESORT if ends_after else None
    duration = duration or (machine.armed.max_duration if machine.armed else None)
    return replace(guarding(stage.held.task), max_cost=machine.grant, max_duration=duration)


def seconds_left(submission: Submission, job: JobRecord) -> float | None:
    """Return what is left of max_duration. A pipeline's tasks share one that they all have."""
    durations = [stage.held.task.limits.max_duration for stage in submission.stages]
    if (allowed := durations[job.stage]) is None:
        return None
    return max(0.001, allowed - (job.stage_ran if len(set(durations)) > 1 else job.ran))


def unassigned(submission: Submission, stage: int, proven_only: bool = False) -> float | None:
    """Return the dollars of max_cost that are neither spent nor granted to a machine.

    What a machine may have cost while nobody looked counts as spent, unless `proven_only`.
    """
    if (budget := submission.stages[stage].held.task.limits.max_cost) is None:
        return None
    left = budget
    for machine in _counted(submission, stage):
        spent = (
            machine.spent if proven_only or machine.is_waived else machine.spent + machine.unproven
        )
        left -= max(spent, machine.grant or 0) if machine.is_held else spent
    return left if left > budget * _CRUMB else 0.0


def is_cut_short(machine: Machine) -> bool:
    """Return whether it has spent its grant, which would be larger but for unproven spend."""
    if not machine.grant or machine.spent < machine.grant * (1 - _CRUMB):
        return False
    owner = managed.owner_of(machine)
    return unassigned(owner, machine.stage, True) != unassigned(owner, machine.stage)


def _counted(submission: Submission, stage: int) -> list[Machine]:
    """Return the machines that count against a task's max_cost, which the tasks may share."""
    is_shared = len({each.held.task.limits.max_cost for each in submission.stages}) == 1
    every = machines.of(submission.owner, past_too=True)
    return [m for m in every if m.created >= submission.since and (is_shared or m.stage == stage)]


def used_up(stage: Stage) -> Halt:
    return Halt(HaltCause.BUDGET, f"its max_cost of ${stage.held.task.limits.max_cost:g} is spent")
