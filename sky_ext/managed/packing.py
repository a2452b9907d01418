"""Which waiting jobs a machine takes, and which of its queued ones it gives back."""

from __future__ import annotations

import math
import os
from collections import Counter
from dataclasses import replace

from sky_ext.cluster import conflicts
from sky_ext.managed import changes
from sky_ext.offers import Offer, OfferRequest
from sky_ext.state.book import Book
from sky_ext.state.managed import Attempt, Batch, JobRecord, Machine
from sky_ext.task import node_paths
from sky_ext.task.task import Task

AHEAD = 50  # trials in a head's own queue, which go on while the controller sleeps
_ROUNDING = 1e-6


def size(batch: Batch, task: Task, offer: Offer, request: OfferRequest) -> tuple[float, float]:
    """The GPUs per node that one job takes on such a machine, and its share of the machine."""
    has = math.ceil(offer.gpu_count or request.gpu_count or 0)
    gpus, shares = batch.trial_gpus, []
    if batch.in_pool:
        wanted = task.candidates[0]
        gpus = gpus or (wanted.accelerator.count if wanted.accelerator else None)
        sizes = ((wanted.cpus, offer.cpus), (wanted.memory_gb, offer.memory_gb))
        shares = [amount.value / whole for amount, whole in sizes if amount and whole]
    elif not gpus:
        gpus = request.gpu_count or has
    if gpus and has:
        shares.append(gpus / has)
    share = min(1.0, max(shares, default=1.0)) if batch.shares_machines else 1.0
    if not batch.in_pool and node_paths.outside_results(task):  # Its trials must take turns.
        share = 1.0
    return min(gpus or (0 if shares else has), has), share


def places(share: float) -> int:
    """How many jobs of this share fit on a machine."""
    return int((1 + _ROUNDING) / share)


def take(book: Book, machine: Machine) -> None:
    """The key is stored before any submit, so that a lost reply never runs a job twice."""
    if not (machine.takes_jobs and machine.placement):
        return
    held, owner = book.jobs_on(machine.name), book.batch(machine.batch)
    room = 1 - sum(job.attempt.share for job in held if job.attempt)
    # After a loss, nobody can tell whether a queued trial had started.
    queues = owner.kind == "sweep" and not owner.stages[0].recovery.runs_once
    ahead = _to_queue(book, machine, len(held)) if queues else 0
    placed = [book.batch(job.batch).stages[job.stage].held.task for job in held if owner.pool]
    replaced_by = _next_version(book, owner)
    for job in changes.unplaced(book, machine.crew, 2 * AHEAD):
        if job.batch > replaced_by:  # It was sent to the pool's new files, which this worker lacks.
            continue
        batch, place = book.batch(job.batch), machine.placement
        task = batch.stages[job.stage].held.task
        if owner.pool and any(conflicts.collide(task, other) for other in placed):
            continue  # It would wait in this head's queue, while another worker may be free.
        gpus, share = size(batch, task, place.offer, place.request)
        if share > room + _ROUNDING and ahead <= 0:
            return
        room, ahead = room - share, ahead - 1
        placed.append(task)
        book.put_job(replace(job, attempt=Attempt(machine.name, os.urandom(8).hex(), gpus, share)))


def surplus(book: Book, machine: Machine, held: list[JobRecord]) -> list[JobRecord]:
    """The queued jobs that it should give back: all if it is on its way out."""
    queued = [job for job in held if job.attempt and not job.attempt.started]
    if machine.draining or not queued:
        return queued
    if book.batch(machine.batch).kind != "sweep":
        return []
    waiting, hunger, _, slots = _siblings(book, machine)
    count = min(hunger - waiting, len(held) - slots)
    return queued[-count:] if count > 0 else []


def _next_version(book: Book, batch: Batch) -> float:
    """The id of the pool's version that followed this one. Ids tell the order of submission."""
    if not (batch.pool and batch.pool.superseded):
        return math.inf
    return book.batches("kind = 'pool' AND name = ? AND id > ?", batch.name, batch.id)[0].id


def _to_queue(book: Book, machine: Machine, held: int) -> int:
    """Up to a fair part of the sweep, less what idle siblings can start at once."""
    waiting, hunger, fair, slots = _siblings(book, machine)
    return min(min(fair, slots + AHEAD) - held, waiting - hunger)


def _siblings(book: Book, machine: Machine) -> tuple[int, int, int, int]:
    """Jobs that wait; free places on the others; a fair part; and this machine's places."""
    batch, counts = book.batch(machine.batch), Counter[str | None]()
    for load in book.loads(machine.crew):
        counts[load.machine] += load.jobs if load.machine or load.status != "CANCELLING" else 0
    crew = [each for each in book.machines("live AND crew = ?", machine.crew) if each.stays]
    others = [each for each in crew if each.takes_jobs and each.name != machine.name]
    hunger = sum(max(0, _slots(batch, each) - counts[each.name]) for each in others)
    fair = math.ceil(counts.total() / max(1, sum(not each.waiting for each in crew)))
    return counts[None], hunger, fair, _slots(batch, machine)


def _slots(batch: Batch, machine: Machine) -> int:
    assert machine.placement
    offer, request = machine.placement.offer, machine.placement.request
    return places(size(batch, batch.stages[0].held.task, offer, request)[1])
