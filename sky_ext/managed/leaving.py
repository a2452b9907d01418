"""Giving a machine up. Its jobs are placed again only once the cloud confirms that it is gone."""

from __future__ import annotations

from dataclasses import replace

from sky_ext import errors
from sky_ext.cluster.unattended.sight import Sight
from sky_ext.managed import changes
from sky_ext.managed.port import Host
from sky_ext.state import book as books
from sky_ext.state import keepers
from sky_ext.state.book import Book
from sky_ext.state.managed import Batch, Machine, MachinePhase

_PAUSES = (1.0, 60.0)


def leave(machine: Machine, batch: Batch, host: Host) -> float:
    try:
        _note_unfetched(machine, host)
        machine = _end_the_bill(machine, host)
    except errors.SkyExtError as error:
        waited = machine.waited + host.lap()
        pause = min(max(waited / 4, _PAUSES[0]), _PAUSES[1])
        trouble = f"waiting for the cloud to confirm the end of {machine.name}. {error.message}"
        with books.writing() as book:
            book.change_machine(machine.name, waiting=True, waited=waited, trouble=trouble)
            book.change_machine(machine.name, next_try=host.now() + pause)
        return pause
    if machine.unstoppable:
        return _PAUSES[0]
    with books.reading() as book:
        held = book.jobs_on(machine.name)
        batches = {job.batch: book.batch(job.batch) for job in held}
    for job in held:
        if job.attempt and job.attempt.started and machine.spared:
            host.leave_results(batches[job.batch], job, "")
        if job.attempt and job.attempt.started and not (job.attempt.outcome or job.called_off):
            why = job.attempt.lost or machine.lost
            again = "" if changes.runs_once(batches[job.batch], job) else "; finding another"
            host.remark(job.id, f"{machine.name} was lost: {why}. It is gone{again}")
    spent = host.usage().spent
    with books.writing() as book:
        keeper = book.keeper(machine.name)
        if keeper and keeper.dismissed and not book.machine(machine.name).obeyed:
            return _PAUSES[0] / 10  # staffing must see that first, or it would rent another
        _release(book, book.change_machine(machine.name, spent=spent), batch, host.now())
    return 0


def _note_unfetched(machine: Machine, host: Host) -> None:
    """A machine that was taken during a fetch may still have its disk, which must then stay."""
    with books.reading() as book:
        ended = (job for job in book.jobs_on(machine.name) if job.attempt and job.attempt.outcome)
        due = [(book.batch(job.batch), job) for job in ended if not machine.obeyed]
    due = [(batch, job) for batch, job in due if batch.stages[job.stage].held.task.local_results]
    if due and host.look() in (Sight.OFF, Sight.UNKNOWN):
        for batch, job in due:
            host.leave_results(batch, job, f"The fetch was cut off: {machine.lost}.")


def _end_the_bill(machine: Machine, host: Host) -> Machine:
    with books.reading() as book:
        holds_results, is_empty = book.holds_results(machine.name), not book.jobs_on(machine.name)
    if machine.unstoppable and holds_results:
        return machine
    if machine.placement and not (machine.lost or machine.spared):
        try:
            host.save()
        except errors.ClusterError:
            with books.writing() as book:
                spared = "it may hold files that are not in its buckets"
                machine = book.change_machine(machine.name, spared=spared)
    if not (machine.spared or holds_results):
        host.delete()
    elif not host.stop() and is_empty and not machine.spared:
        # It stays in our hands, so that it is deleted as soon as its results are here.
        trouble = "it cannot be stopped, and bills until its results are fetched"
        with books.writing() as book:
            return book.change_machine(
                machine.name, unstoppable=True, waiting=True, trouble=trouble
            )
    return replace(machine, unstoppable=False)


def _release(book: Book, machine: Machine, batch: Batch, now: float) -> None:
    held = book.jobs_on(machine.name)
    for job in held:
        if job.attempt and job.attempt.outcome:
            task = book.batch(job.batch).stages[job.stage].held.task
            if task.local_results and not (machine.spared or book.holds_results(machine.name)):
                remark = (f"Its results were lost with {machine.name}: {machine.lost}.", True)
                job = replace(job, remarks=(*job.remarks, remark), results_lost=True)
            changes.conclude(book, job, machine, now)
        else:
            changes.requeue(book, job, machine, now)
    if held and machine.placement and machine.lost:
        book.change_batch(batch.id, last_lost=machine.placement.offer)
    book.change_machine(machine.name, phase=MachinePhase.GONE, waiting=False, trouble="")
    book.change_machine(machine.name, unstoppable=False)
    keepers.forget(book.state, machine.name)
