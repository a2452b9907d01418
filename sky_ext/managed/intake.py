"""An approved order becomes records, which is all that the controller needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sky_ext.cluster.unattended import holding
from sky_ext.errors import UsageError
from sky_ext.managed import selecting
from sky_ext.managed.order import Order
from sky_ext.managed.planning import Proposal
from sky_ext.state.book import Book
from sky_ext.state.managed import Batch, JobRecord, Pool, Stage
from sky_ext.task.task import HeldTask


def store(
    book: Book, order: Order, proposal: Proposal, held: Sequence[HeldTask], now: float
) -> Batch:
    handle = "json_extract(data, '$.stages[0].held.handle') = ?"
    if again := book.batches(handle, held[0].handle):
        return again[0]
    stages = []
    for each, terms in zip(held, proposal.terms, strict=True):
        stored = replace(each.stored, task=replace(each.task, limits=terms.limits))
        kept = replace(each, stored=stored)
        stages.append(Stage(kept, terms.ceiling, terms.planned, terms.share, terms.guard))
    batch = Batch(
        order.name,
        "sweep" if order.is_sweep else "job",
        tuple(stages),
        id=book.next_id("batches"),
        max_parallel=proposal.plan.machines,
        since=now,
    )
    if order.tasks[0].pool:
        return _store_pool(book, replace(batch, kind="pool"), order.blue_green)
    batch = replace(batch, first_job=order.first_job or book.next_job_id(), num_jobs=order.num_jobs)
    batch = book.put_batch(replace(batch, trial_gpus=order.trial_gpus, in_pool=order.pool))
    _wake_pool(book, batch)
    for rank, values in enumerate(order.grid()):
        book.put_job(JobRecord(batch.first_job + rank, batch.id, batch.crew(), rank, now, values))
    return batch


def reopen(
    book: Book, jobs: Sequence[JobRecord], secrets: Mapping[str, str], now: float
) -> dict[str, dict[str, str]]:
    """Each starts afresh at the task that failed. Returns the secrets, by their task's handle."""
    given = {}
    for batch in map(book.batch, dict.fromkeys(job.batch for job in jobs)):
        if not batch.has_files:
            raise UsageError(f"The files of {batch.title} are no longer kept.", "Launch it again.")
        _wake_pool(book, batch)
        since = now if batch.ended else batch.since
        book.change_batch(batch.id, ended=None, since=since, failures=0, setup_passed=False)
        for held in (stage.held for stage in batch.stages):
            given[held.handle] = holding.find_secrets(held, secrets)
        _vouch(book, batch, given)
    for job in jobs:
        fresh = JobRecord(job.id, job.batch, job.crew, job.rank, job.submitted, job.values)
        book.put_job(replace(fresh, stage=job.stage, cost=job.cost))
    return given


def _vouch(book: Book, batch: Batch, given: Mapping[str, Mapping[str, str]]) -> None:
    """Tie the batch to these values. Its trials share them, so none may change under a trial."""
    stages = []
    for stage in batch.stages:
        held = holding.vouched(stage.held, given[stage.held.handle])
        marks = stage.held.fingerprints.items()
        changed = [name for name, mark in marks if held.fingerprints[name] != mark]
        if changed and book.statuses("batch = ? AND live LIMIT 1", batch.id):
            raise UsageError(
                f"Other trials of {batch.title} still need the {changed[0]} that they were "
                "submitted with.",
                "Wait for them or cancel them, and then rerun with the new value.",
            )
        stages.append(replace(stage, held=held))
    book.change_batch(batch.id, stages=tuple(stages))


def _wake_pool(book: Book, batch: Batch) -> None:
    if batch.in_pool:
        latest = selecting.pool(book, batch.in_pool)[-1]
        if latest.pool and latest.pool.closing:
            raise UsageError(f"The pool {latest.name} is being deleted.", "Apply it again later.")
        book.change_batch(latest.id, dormant=False)


def _store_pool(book: Book, batch: Batch, blue_green: bool) -> Batch:
    task, versions = batch.stages[0].held.task, book.pool(batch.name)
    assert task.pool
    pool = Pool(task.pool, task.pool.start, blue_green=blue_green)
    if not versions:
        return book.put_batch(replace(batch, pool=pool))
    latest = versions[-1]
    assert latest.pool
    if latest.pool.closing:
        raise UsageError(
            f"The pool {batch.name} is being deleted.", "Apply it again once it is gone."
        )
    pool = replace(pool, target=min(max(latest.pool.target, pool.target), task.pool.most))
    before = latest.stages[0].held
    # With files or secrets, what is unchanged here may still differ.
    if replace(before.task, pool=task.pool) == task and not (before.sources or latest.pool.failure):
        kept = replace(pool, version=latest.pool.version)
        holding.release(batch.stages[0].held)
        return book.change_batch(latest.id, pool=kept, max_parallel=task.pool.most, dormant=False)
    book.change_batch(latest.id, pool=replace(latest.pool, superseded=True), dormant=False)
    pool = replace(pool, version=latest.pool.version + 1)
    return book.put_batch(replace(batch, pool=pool, machines_made=latest.machines_made))
