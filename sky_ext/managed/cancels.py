"""Cancels managed jobs. A cancel needs only a credential, even while the controller cannot work."""

from __future__ import annotations

import itertools
import re
import time
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from functools import partial

from sky_ext import errors, home, parallel
from sky_ext.controller.host import Host
from sky_ext.events import ignore
from sky_ext.managed import outcomes
from sky_ext.managed.head import Head
from sky_ext.state import controller, controller_process, database, machines, managed
from sky_ext.state.machines import Machine
from sky_ext.state.managed import JobRecord

_NOTE = re.compile(r"jobs (\d+) (\d+)")  # These are the first and the last id.


def cancel(jobs: Sequence[JobRecord]) -> None:
    """Call these jobs off. If the controller cannot see to that, end their machines' bills here."""
    ids = sorted(job.id for job in jobs)
    try:
        _call_off(ids)
    except errors.StateError:
        for _, run in itertools.groupby(enumerate(ids), lambda pair: pair[1] - pair[0]):
            first, *rest = (job_id for _, job_id in run)
            controller_process.leave_note(f"jobs {first} {max([first, *rest])}")
        is_recorded = False
    else:
        is_recorded = True
    is_failing = not is_recorded or bool(controller.failure())
    with suppress(errors.StateError):
        controller.send_secrets({})
    if is_failing:
        with home.writes_optional():
            parallel.finish_all(partial(_end_bill, set(ids)), _machines_of(jobs))


def record_noted() -> None:
    """Record the cancels that could only be left as notes."""
    for note in controller_process.notes():
        if found := _NOTE.fullmatch(note):
            _call_off(range(int(found[1]), int(found[2]) + 1))
            controller_process.remove_note(note)


def _call_off(ids: Iterable[int]) -> None:
    with database.transaction():
        jobs = managed.by_ids(ids)
        outcomes.call_off(jobs, outcomes.CANCELLED, time.time())
        for kept in _machines_of(jobs):  # One that was kept to debug these jobs goes too.
            if kept.owner.kind != "pool":
                with machines.changing(kept.name) as machine:
                    machine.keep_for_debugging(0)


def _machines_of(jobs: Sequence[JobRecord]) -> list[Machine]:
    """Return the machines that are held for these jobs, or run one of them."""
    owners = {str(job.submission) for job in jobs}
    places = {job.attempt.machine for job in jobs if job.attempt}
    held = (each for each in machines.held() if each.owner.runs_jobs)
    return [each for each in held if each.owner.id in owners or each.name in places]


def _end_bill(cancelled: set[int], machine: Machine) -> None:
    """Cancel the jobs on the head, and stop the machine unless other jobs need it.

    It is not deleted, since nothing here can record what had ended on it.
    """
    with closing(Host(machine)) as host:
        on_it = [job for job in managed.jobs_on(machine.name) if job.id in cancelled]
        with suppress(errors.NodeError):
            if keys := [job.attempt.key for job in on_it if job.attempt]:
                Head(machine, host).withdraw(keys, started_too=True)
        owner = managed.owner_of(machine)
        others = (job for job in managed.unfinished_of(owner) if job.id not in cancelled)
        if not (owner.pool or any(not job.called_off for job in others) or host.stop()):
            host.delete(saves_buckets=True, force=True, purge=False, report=ignore)
