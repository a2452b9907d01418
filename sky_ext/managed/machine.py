"""The reconcile step for one machine: from its records, take the next action.

It keeps nothing between steps, so the controller may die at any line.
"""

from __future__ import annotations

from sky_ext import errors
from sky_ext.managed import leaving, renting, silence, tending
from sky_ext.managed.port import Host
from sky_ext.state import book as books
from sky_ext.state.managed import MachinePhase

_LONGEST_PAUSE = 0.5  # so that a cancel is seen during a long wait


def step(name: str, host: Host) -> float | None:
    """Returns the seconds until the next step is due, or None once the machine is gone."""
    with books.reading() as book:
        machine = book.machine(name)
        batch, keeper = book.batch(machine.batch), book.keeper(name)
        held = book.jobs_on(name)
    if machine.phase is MachinePhase.GONE:
        return None
    if keeper and keeper.dismissed and not machine.obeyed:
        return _LONGEST_PAUSE  # staffing tells it to leave
    done = not held or all(job.attempt and job.attempt.lost for job in held)
    if machine.phase < MachinePhase.LEAVING and machine.draining and done:
        with books.writing() as book:
            book.change_machine(name, phase=MachinePhase.LEAVING, next_try=0, waited=0)
        return 0
    called_off = machine.phase < MachinePhase.LEAVING and held and all(j.called_off for j in held)
    if host.now() < machine.next_try and not called_off:
        return min(machine.next_try - host.now(), _LONGEST_PAUSE)
    if machine.phase is MachinePhase.LEAVING:
        return leaving.leave(machine, batch, host)
    if machine.phase is MachinePhase.RENTING:
        return renting.rent(machine, batch, host)
    try:
        if machine.phase is MachinePhase.SETTING_UP:
            return renting.set_up(machine, batch, host)
        return tending.tend(machine, batch, host)
    except errors.NodeError as error:
        return silence.look_into(name, batch, host, error)
