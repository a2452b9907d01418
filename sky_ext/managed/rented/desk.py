"""What the rented controller is asked beyond the ordinary desk. It runs there."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Mapping
from contextlib import ExitStack

from sky_ext import home, on_controller
from sky_ext.cluster import status as clusters
from sky_ext.cluster.status import Spend
from sky_ext.managed import desk, head, view
from sky_ext.managed.jobs_request import JobsRequest
from sky_ext.managed.planning import Proposal
from sky_ext.managed.rented import model
from sky_ext.managed.rented.model import Digest, Sent
from sky_ext.remote.listing import SNAPSHOTS
from sky_ext.state import (
    controller,
    database,
    gateways,
    machines,
    managed,
    rentals,
    rented,
    services,
)
from sky_ext.state.managed import Submission
from sky_ext.task.task import HeldTask

Secrets = Mapping[str, Mapping[str, str]]

_ABANDONED_SECONDS = 86400  # after which files that came without their job are removed


def propose(order: JobsRequest) -> Proposal:
    return desk.propose(order)


def accept(
    order: JobsRequest, proposal: Proposal, held: tuple[HeldTask, ...], secrets: Secrets
) -> tuple[int, ...]:
    _keep(secrets)
    return desk.accept(order, proposal, held, secrets)


def entrust(secrets: Secrets) -> None:
    _keep(secrets)
    controller.send_secrets(secrets)


def tasks_of(ids: tuple[int, ...]) -> list[HeldTask]:
    with database.snapshot():
        batches = map(managed.submission, {job.submission for job in managed.by_ids(ids)})
        return [stage.held for batch in batches for stage in batch.stages]


def rerun(ids: tuple[int, ...], secrets: Secrets) -> None:
    with ExitStack() as undo:  # After a refusal, the other trials keep their values.
        undo.callback(_keep, {handle: on_controller.secrets(handle) for handle in secrets})
        _keep(secrets)
        with database.transaction() as state:
            for job in managed.by_ids(ids):
                rented.remove(state, "delivered", "key = ?", job.submission)
        desk.rerun(ids, (), {})
        undo.pop_all()


def digest(since: float, refresh: bool) -> Digest:
    """With the machines that have ended `since` then. `refresh` asks the clouds about the rest."""
    if refresh and (names := [each.name for each in rentals.present()]):
        clusters.status(names, refresh=True)
    with database.snapshot():
        now, batches = time.time(), managed.undelivered()
        jobs = tuple(each for batch in batches for each in _sent(batch))
        sweeps = tuple(view.sweep(each) for each in batches if each.kind == "sweep")
    live, over = [b for b in batches if not b.ended], tuple(b.id for b in batches if b.ended)
    _gather_logs([each.job.id for each in jobs if each.batch in over])
    present, kept = clusters.status(), {each.name for each in machines.held()}
    past = [each for each in clusters.cost_report((now - since) / 86400) if each.ended]
    left = [f"the machine {each.name}" for each in present if each.name not in kept]
    held = [stage.held for batch in live for stage in batch.stages]
    served, fronts = services.every(), gateways.present()
    held += [task for each in served for task in each.held]
    left[:0] = [f"the service {each.name}" for each in served]
    left += [f"the gateway {each.name}" for each in fronts]
    return Digest(
        home.path(),
        now,
        jobs,
        sweeps,
        tuple(desk.pools(())),
        (*present, *past),
        _spends({each.name for each in (*present, *past)}),
        over,
        any(not each.dormant for each in live) or bool(served or fronts),
        tuple(dict.fromkeys([*(each.title for each in live), *left])),
        tuple(each for each in held if each.sources and not on_controller.secrets(each.handle)),
    )


def acknowledge(over: tuple[int, ...]) -> None:
    """The user's computer has their outcomes, logs and results."""
    with database.transaction() as state:
        rented.put(state, "delivered", dict.fromkeys(over, True))
    with database.snapshot():
        delivered = [managed.submission(each) for each in over]
        with_files = managed.with_files()
    for stage in (stage for batch in delivered for stage in batch.stages):
        shutil.rmtree(home.path() / model.OUTBOX / stage.held.handle, ignore_errors=True)
    needed = {stage.held.handle for batch in with_files for stage in batch.stages}
    needed |= {held.handle for each in services.every() for held in each.held}
    for folder in home.folder(SNAPSHOTS).iterdir():
        if folder.name not in needed and time.time() - folder.stat().st_ctime > _ABANDONED_SECONDS:
            shutil.rmtree(folder, ignore_errors=True)


def _keep(secrets: Secrets) -> None:
    for handle, values in secrets.items():
        on_controller.keep_secrets(handle, dict(values))


def _sent(batch: Submission) -> list[Sent]:
    handles = tuple(stage.held.handle for stage in batch.stages)
    found = view.jobs(managed.jobs_of(batch))
    return [Sent(job, batch.id, handles) for job in found]


def _spends(names: set[str]) -> dict[str, list[Spend]]:
    found: dict[str, list[Spend]] = {name: [] for name in names}
    for each in clusters.spending():
        found.get(each.cluster, []).append(each)
    return found


def _gather_logs(ids: list[int]) -> None:
    shutil.rmtree(place := model.logs_place(home.path()), ignore_errors=True)
    place.mkdir(parents=True)
    for log in map(head.job_log, ids):
        for part in map(log.with_suffix, (".log.old", ".log", ".at")):
            if part.exists():
                os.link(part, place / part.name)
