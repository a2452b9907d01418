"""What the `jobs` API asks of the place where the controller and its records are.

Every argument and result can go through the codec, so that place may be another computer.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from sky_ext import names as patterns
from sky_ext.errors import UsageError
from sky_ext.managed import changes, selecting, view
from sky_ext.managed.model import ManagedJob, News, PoolStatus, Sweep
from sky_ext.state import book as books
from sky_ext.state import controller
from sky_ext.state.managed import JobRecord, JobStatus, MachinePhase

if TYPE_CHECKING:
    from sky_ext.managed.order import Order
    from sky_ext.managed.planning import Proposal
    from sky_ext.task.task import HeldTask

_MOST_BYTES = 4 << 20  # of logs in one answer


def propose(order: Order) -> Proposal:
    from sky_ext.config import reader
    from sky_ext.managed import planning

    return planning.propose(order, reader.load())


def accept(
    order: Order,
    proposal: Proposal,
    held: tuple[HeldTask, ...],
    secrets: Mapping[str, Mapping[str, str]],
) -> tuple[int, ...]:
    """Store an approved order, and return its jobs' ids. Safe to repeat with the same `held`."""
    from sky_ext.managed import intake

    with books.writing() as book:
        batch = intake.store(book, order, proposal, held, time.time())
    controller.entrust(secrets)
    return tuple(range(batch.first_job, batch.first_job + batch.num_jobs))


def jobs(ids: tuple[int, ...], names: tuple[str, ...], newest: int | None) -> list[ManagedJob]:
    """With no ids or names: all, or the `newest` and those that are under way or next."""
    with books.reading() as book:
        if ids or names:
            found = view.jobs(book, selecting.jobs(book, ids, names))
        else:
            first = book.next_job_id() - newest if newest else 0
            next_up = "id IN (SELECT MIN(id) FROM managed WHERE live GROUP BY batch)"
            recent = f"id >= ? OR (live AND (status != 'PENDING' OR {next_up}))"
            found = view.jobs(book, book.jobs(recent, first))
    if any(job.waiting for job in found):
        controller.entrust({})  # it may lack a variable that this command has
    return found


def sweeps(first_jobs: tuple[int, ...]) -> list[Sweep]:
    with books.reading() as book:
        return [
            view.sweep(book, book.batch(job.batch)) for job in selecting.by_ids(book, first_jobs)
        ]


def news(positions: Mapping[int, int], last_lines: int, with_logs: bool) -> News:
    from sky_ext.cluster import logcopy
    from sky_ext.managed import logs

    with books.reading() as book:
        begun = "id IN (SELECT value FROM json_each(?)) AND (status != 'PENDING' OR ?)"
        records = book.jobs(begun, json.dumps(list(positions)), len(positions) == 1)
        found, crews = view.jobs(book, records), {job.batch for job in records}
        tidy = not any(_is_ending(book, each) for each in crews)
    texts, after, room = {}, {}, _MOST_BYTES
    for number, job in enumerate(found if with_logs else ()):
        if room <= 0:
            found = found[:number]
            break
        data, after[job.id] = logcopy.read_on(logs.of_job(job.id), positions[job.id], last_lines)
        texts[job.id], room = data.decode("latin-1"), room - len(data)
    controller.revive_controller()
    return News(tuple(found), texts, after, tidy)


def _is_ending(book: books.Book, batch_id: int) -> bool:
    machines = book.machines("batch = ? AND live", batch_id)
    due = any(each.keep_until < time.time() and not each.waiting for each in machines)
    return due and not book.statuses("batch = ? AND live LIMIT 1", batch_id)


def cancel(ids: tuple[int, ...], names: tuple[str, ...], pool: str | None) -> list[int]:
    """Cancel these jobs, or the pool's. Returns the ids of those that had not ended."""
    if pool:
        return _cancel(lambda book: changes.of_batch(book, selecting.pool(book, pool)[-1]))
    return _cancel(lambda book: selecting.jobs(book, ids, names, every=True))


def cancel_all() -> list[int]:
    return _cancel(lambda book: book.jobs("live"))


def _cancel(select: Callable[[books.Book], list[JobRecord]]) -> list[int]:
    with books.writing() as book:
        found = select(book)
        changes.call_off(book, found, changes.CANCELLED, time.time())
        batches = {job.batch for job in found}
        for machine in book.machines():  # one that was kept to debug these jobs goes too
            if machine.batch in batches and machine.keep_until:
                book.change_machine(machine.name, keep_until=0)
    controller.entrust({})
    return [job.id for job in found if not job.outcome]


def rerun(
    ids: tuple[int, ...], names: tuple[str, ...], secrets: Mapping[str, str]
) -> tuple[int, ...]:
    """Those that have ended without succeeding."""
    from sky_ext.managed import intake

    with books.writing() as book:
        found = selecting.jobs(book, ids, names)
        failed = [job for job in found if job.outcome and job.status is not JobStatus.SUCCEEDED]
        batches = map(book.batch, {job.batch for job in failed})
        selecting.check_secrets([each.held for one in batches for each in one.stages], secrets)
        given = intake.reopen(book, failed, secrets, time.time())
    controller.entrust(given)
    return tuple(job.id for job in failed)


def pools(wanted: tuple[str, ...]) -> list[PoolStatus]:
    """By names or wildcards, or all."""
    with books.reading() as book:
        for name in wanted:
            if not patterns.is_wildcard(name):
                selecting.pool(book, name)
        every = dict.fromkeys(each.name for each in book.batches("live AND kind = 'pool'"))
        found = [view.pool(book, book.pool(n)) for n in every if patterns.selects(wanted, n)]
        is_waiting = any(each.waiting for each in book.machines("live"))
    if is_waiting:
        controller.entrust({})  # it may lack a variable that this command has
    return found


def resize_pool(name: str, workers: int) -> None:
    with books.writing() as book:
        latest = selecting.pool(book, name)[-1]
        assert latest.pool
        if latest.pool.closing:
            raise UsageError(
                f"The pool {name} is being deleted.", "Apply it again once it is gone."
            )
        size = replace(latest.pool.size, start=workers, least=workers, most=workers)
        pool = replace(latest.pool, size=size, target=workers, failure="")
        book.change_batch(latest.id, pool=pool, max_parallel=workers, dormant=False, failures=0)
    controller.entrust({})


def close_pool(name: str) -> None:
    from sky_ext.managed import staffing

    with books.writing() as book:
        selecting.pool(book, name)
        how = replace(changes.CANCELLED, reason=f"the pool {name} was deleted")
        staffing.close_pool(book, name, how, time.time())
    controller.entrust({})


def worker_log(
    name: str, worker: int | None, position: int, last_lines: int
) -> tuple[str, int, bool]:
    """Its next bytes as Latin-1, the position after them, and whether more may come."""
    from sky_ext.cluster import logcopy
    from sky_ext.managed import logs

    with books.reading() as book:
        versions = selecting.pool(book, name)
        every = sorted(
            book.machines("crew = ?", versions[-1].crew()), key=lambda each: each.created
        )
    if not (found := [each for each in every if worker in (None, each.number)]):
        which = "no worker yet" if worker is None else f"no worker {worker}"
        raise selecting.JobNotFound(
            f"The pool {name} has {which}.", "See `sky-ext jobs pool status`."
        )
    data, position = logcopy.read_on(logs.of_worker(found[-1]), position, last_lines)
    controller.revive_controller()
    return data.decode("latin-1"), position, found[-1].phase < MachinePhase.READY
