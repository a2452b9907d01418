"""How many machines each batch should have. It changes only records; machine.py acts on them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from sky_ext import names
from sky_ext.managed import autoscaling, changes, limits, packing
from sky_ext.state import keepers
from sky_ext.state.book import Book, Load
from sky_ext.state.managed import Batch, JobStatus, Machine, MachinePhase, Outcome

_NEARLY_SPENT = 0.7


def staff(book: Book, now: float) -> list[Batch]:
    """One round. Returns the batches that have just ended."""
    for batch in book.batches("awake"):
        _obey_keepers(book, batch, now)
    ended = []
    for batch in book.batches("awake"):
        over = _staff_pool(book, batch, now) if batch.pool else _staff_jobs(book, batch, now)
        if over and not _machines(book, batch):
            ended.append(book.change_batch(batch.id, ended=now))
    return ended


def close_pool(book: Book, name: str, how: Outcome, now: float) -> None:
    for version in book.pool(name):
        assert version.pool
        book.change_batch(version.id, pool=replace(version.pool, closing=True), dormant=False)
        changes.call_off(book, changes.of_batch(book, version), how, now)


def _machines(book: Book, batch: Batch) -> list[Machine]:
    return book.machines("batch = ? AND live", batch.id)


def _obey_keepers(book: Book, batch: Batch, now: float) -> None:
    """`down` or `stop` on one machine ends the whole, or the bill would go on."""
    for machine in _machines(book, batch):
        keeper = book.keeper(machine.name)
        if keeper and keeper.dismissed and not machine.obeyed:
            verb = "stop" if keeper.disk_wanted else "down"
            how = replace(changes.CANCELLED, reason=f"`sky-ext {verb} {machine.name}` ended it")
            if batch.pool:
                close_pool(book, batch.name, how, now)
            changes.call_off(book, changes.of_batch(book, batch), how, now)
            spared = "you stopped it" * keeper.disk_wanted
            book.change_machine(machine.name, obeyed=True)
            book.change_machine(
                machine.name, phase=MachinePhase.LEAVING, lost=how.reason, spared=spared, next_try=0
            )


def _staff_jobs(book: Book, batch: Batch, now: float) -> bool:
    """Returns whether no job is left."""
    machines = _machines(book, batch)
    statuses = book.statuses("batch = ? AND live AND status != 'CANCELLING' LIMIT 1", batch.id)
    if statuses or not machines:  # so that "cancelled" means that the bill has ended
        cancelling = "batch = ? AND live AND status = 'CANCELLING' AND machine IS NULL"
        for job in book.jobs(cancelling, batch.id):
            changes.finish(book, job, job.called_off or changes.CANCELLED, now)
    if not batch.in_pool:
        stage = book.job(batch.first_job).stage
        loads = book.loads(batch.crew(stage))
        wanted = _needed(batch, stage, loads)
        _shrink(book, [each for each in machines if each.stage != stage], 0, loads, now)
        _resize(book, batch, stage, wanted, loads, now)
    return not book.statuses("batch = ? AND live LIMIT 1", batch.id)


def _needed(batch: Batch, stage: int, loads: Sequence[Load]) -> int:
    def for_jobs(count: int) -> int:
        return math.ceil(count / packing.places(batch.stages[stage].share))

    live = [each for each in loads if each.status is not JobStatus.CANCELLING]
    busy = {each.machine for each in live if each.status is JobStatus.RUNNING}
    unstarted = sum(each.jobs for each in live if each.status is not JobStatus.RUNNING)
    every = for_jobs(sum(each.jobs for each in live))
    return min(batch.max_parallel, every, len(busy) + for_jobs(unstarted))


def _staff_pool(book: Book, batch: Batch, now: float) -> bool:
    """Returns whether this version wants no more workers, ever."""
    pool, loads, machines = batch.pool, book.loads(batch.crew()), _machines(book, batch)
    assert pool
    if pool.closing or pool.superseded:
        kept = 0 if pool.closing else autoscaling.still_needed(book, batch)
        _shrink(book, machines, kept, loads, now, busy_too=True)
        return True
    waiting = sum(each.jobs for each in loads if not each.machine and each.status != "CANCELLING")
    scaled = autoscaling.scaled(pool, waiting, now)
    if pool.failure:
        _shrink(book, [each for each in machines if not each.placement], 0, loads, now)
        if not _machines(book, batch):
            # An earlier version's workers take only the jobs that were sent before this one.
            has_old = book.machines("live AND crew = ?", batch.crew())
            unplaced = changes.unplaced(book, batch.crew())
            stranded = [job for job in unplaced if job.batch > batch.id or not has_old]
            reason = f"the pool has no worker: {pool.failure}"
            failed = Outcome(JobStatus.FAILED_SETUP, 1, None, reason)
            changes.call_off(book, stranded, failed, now)
    else:
        _resize(book, batch, 0, scaled.target, loads, now)
    dormant = not (loads or _machines(book, batch)) and bool(pool.failure or not scaled.target)
    latest = book.batch(batch.id)
    assert latest.pool
    if scaled != pool or dormant:
        book.change_batch(
            batch.id, pool=replace(scaled, failure=latest.pool.failure), dormant=dormant
        )
    return False


def _resize(
    book: Book, batch: Batch, stage: int, wanted: int, loads: Sequence[Load], now: float
) -> None:
    machines = _machines(book, batch)
    staying = [each for each in machines if each.stays and each.stage == stage]
    _shrink(book, staying, wanted, loads, now)
    # A machine on its way out counts until it is confirmed gone.
    hires = min(wanted - len(staying), batch.max_parallel - len(machines))
    money = limits.unassigned(book, batch, stage)
    if money == 0 and wanted and not machines:
        how = limits.out_of_money(batch.stages[stage])
        if batch.pool:
            book.change_batch(batch.id, pool=replace(batch.pool, failure=how.reason))
        changes.call_off(book, changes.unplaced(book, batch.crew(stage)), how, now)
    elif money != 0 and hires > 0:
        parts = batch.max_parallel - len(machines) if batch.pool else wanted - len(staying)
        for _ in range(hires):
            _hire(book, batch.id, stage, money and money / parts, now)
    elif money and len(staying) >= wanted:
        for machine in staying:  # a pool keeps back the money of workers that it may yet add
            if machine.grant and (not batch.pool or machine.spent > machine.grant * _NEARLY_SPENT):
                book.change_machine(machine.name, grant=machine.grant + money / len(staying))


def _shrink(
    book: Book,
    machines: Sequence[Machine],
    wanted: int,
    loads: Sequence[Load],
    now: float,
    busy_too: bool = False,
) -> None:
    """Those that are not ready go first. A busy one first finishes its jobs."""
    staying = [each for each in machines if each.stays]
    busy = {load.machine for load in loads}
    free = [each for each in staying if busy_too or each.name not in busy]
    free.sort(key=lambda each: (each.name in busy, each.phase, not each.waiting, -each.number))
    for machine in free[: max(0, len(staying) - wanted)]:
        if machine.keep_until <= now:
            book.change_machine(machine.name, draining=True)


def _hire(book: Book, batch_id: int, stage: int, grant: float | None, now: float) -> None:
    batch = book.batch(batch_id)
    stem = f"{names.slug(batch.name)[:18].rstrip('-')}-{batch.first_job or f'p{batch.id}'}"
    number = batch.machines_made + 1
    while book.is_taken(name := f"{stem}-{number}"):
        number += 1
    book.change_batch(batch.id, machines_made=number)
    book.put_machine(Machine(name, batch.id, stage, batch.crew(stage), number, now, grant=grant))
    keepers.put(book.state, keepers.Keeper(name, batch.title))
