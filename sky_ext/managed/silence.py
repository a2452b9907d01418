"""A head that does not answer. Only its cloud can say that it is lost."""

from __future__ import annotations

from collections.abc import Sequence

from sky_ext import errors
from sky_ext.agent.wire import LOST_CODE
from sky_ext.cluster.unattended.sight import Sight
from sky_ext.managed import changes, limits
from sky_ext.managed.port import Host
from sky_ext.state import book as books
from sky_ext.state.managed import Batch, JobRecord, JobStatus, Machine, MachinePhase, Outcome

_WATCHING_SECONDS = 60.0
_CANCEL_SECONDS = 15.0  # for which a cancelled job's results are waited for
_PAUSES = (0.5, 30.0)


def look_into(name: str, batch: Batch, host: Host, error: errors.NodeError) -> float:
    sight = host.look()
    with books.reading() as book:
        machine, held = book.machine(name), book.jobs_on(name)
    waited = machine.waited + host.lap()
    place = machine.placement.offer.cloud if machine.placement else "its cloud"
    unwanted = all(job.called_off for job in held)
    if sight is Sight.GONE:
        return _lose(machine, f"{place} no longer has it", True, host)
    if sight is Sight.OFF and (preempted := _is_lost(machine, batch, held, host)) is not None:
        return _lose(
            machine, f"{place} {'preempted' if preempted else 'stopped'} it", preempted, host
        )
    if unwanted and (sight is Sight.OFF or waited > _CANCEL_SECONDS):
        return _lose(machine, "it does not answer", False, host)
    trouble = f"waiting for {name} to answer; {place} says that it runs. {error.message}"
    if sight is Sight.UNKNOWN:
        trouble = f"waiting for {name} or {place} to answer. {error.message}"
    elif sight is Sight.OFF:
        trouble = _start_and_ask(machine, batch, held, host)
    allowed = batch.stages[machine.stage].recovery.max_wait
    pause = min(max(waited / 10, _PAUSES[0]), _PAUSES[1]) if trouble else 0
    with books.writing() as book:
        book.change_machine(name, waiting=True, waited=waited, trouble=trouble)
        book.change_machine(name, next_try=host.now() + pause)
        if trouble and waited >= allowed:
            reason = f"{name} could not be asked in max_wait ({allowed:g} s), and may have run it"
            how = Outcome(JobStatus.FAILED, LOST_CODE, "lost", reason)
            changes.call_off(book, book.jobs_on(name), how, host.now())
            spared = "it may hold a finished job's files"
            book.change_machine(name, phase=MachinePhase.LEAVING, lost=reason, spared=spared)
    return pause


def _is_lost(machine: Machine, batch: Batch, held: Sequence[JobRecord], host: Host) -> bool | None:
    """Of a machine that is off: whether it was preempted, or None if it may have stopped itself."""
    if host.is_preempted():
        return True
    idle = limits.guarding(batch.stages[machine.stage].held.task).idle_seconds or 0
    watched = host.now() - machine.seen < min(_WATCHING_SECONDS, idle)
    at_limit = bool(machine.armed and _has_reached(machine, host))
    if not watched or at_limit or any(job.attempt and job.attempt.outcome for job in held):
        return None
    return bool(machine.placement and machine.placement.offer.spot)


def _has_reached(machine: Machine, host: Host) -> bool:
    armed, usage = machine.armed, host.usage()
    assert armed
    pairs = ((usage.spent, armed.max_cost), (usage.ran, armed.max_duration))
    return any(limit is not None and used >= limit for used, limit in pairs)


def _start_and_ask(machine: Machine, batch: Batch, held: Sequence[JobRecord], host: Host) -> str:
    """Its jobs may have finished, so none is run again on a guess. Returns any trouble."""
    stage = batch.stages[machine.stage]
    with books.writing() as book:
        book.change_machine(machine.name, draining=True)
    for job in held if not machine.draining else ():
        host.remark(job.id, f"{machine.name} has stopped; starting it to learn how the job ended")
    try:
        host.restart(stage, limits.only_idle(stage))
    except errors.SkyExtError as error:
        return f"waiting for {machine.name} to start, to learn how the job ended. {error.message}"
    return ""


def _lose(machine: Machine, how: str, explained: bool, host: Host) -> float:
    with books.writing() as book:
        book.change_machine(machine.name, lost=how, explained=explained, next_try=0, waited=0)
        book.change_machine(machine.name, phase=MachinePhase.LEAVING, waiting=False, trouble="")
    return 0
