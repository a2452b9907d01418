"""Handing an order to the rented controller, with its files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from sky_ext import errors, home
from sky_ext.config import reader
from sky_ext.controller import snapshot
from sky_ext.controller.remote import desk as machine_desk
from sky_ext.controller.remote import rpc_client
from sky_ext.events import Report
from sky_ext.managed.jobs_request import JobsRequest
from sky_ext.managed.planning import Proposal
from sky_ext.managed.rented import desk, mirror, model
from sky_ext.provision import registry
from sky_ext.remote import transfer
from sky_ext.state import database, managed, rented
from sky_ext.task.task import HeldTask, Task

KEYS_HINT = (
    "That is what the rented controller sees with its own keys. `sky-ext controller up --key` "
    "gives it more."
)


def takes(order: JobsRequest) -> bool:
    """All but work for a pool of this computer's, or for the user's own machines."""
    if not ((record := mirror.record()) and record.clouds):
        return False
    if pool := order.pool or (order.name if order.tasks[0].pool else None):
        with database.snapshot():
            is_here = bool(managed.pool(pool))
        if is_here or order.pool:
            return not is_here
    named = {each.cloud for task in order.tasks for each in task.candidates}
    clouds = (registry.load(name, reader.load()) for name in registry.installed() if name in named)
    return not any(cloud.capabilities.machines == "own" for cloud in clouds)


def propose(order: JobsRequest) -> Proposal:
    proposal = rpc_client.call(desk.propose, order)
    record = rented.record()
    assert record
    text = (
        "The rented controller looks after this, so this computer may sleep. It can rent on "
        f"{', '.join(record.clouds)}; `sky-ext controller up --key` adds a cloud."
    )
    waits = "Results for this computer wait there, and arrive with the next `jobs` command."
    notices = (text, *[waits] * any(task.local_results for task in order.tasks))
    plan = replace(proposal.plan, notices=(*proposal.plan.notices, *notices))
    return replace(proposal, plan=plan)


def send_files(held: Sequence[HeldTask], report: Report) -> tuple[HeldTask, ...]:
    """Returns the tasks with their paths as the controller has them."""
    folder = rpc_client.call(machine_desk.folder)
    if copies := [path for each in held if (path := snapshot.folder(each.handle)).exists()]:
        with rpc_client.machine() as nodes:
            for path in copies:
                there = str(folder / path.relative_to(home.path()))
                transfer.sync([nodes.head], transfer.Upload.of(path, there), report)
    with database.transaction() as state:
        places = {each.handle: _destinations(each.task) for each in held}
        rented.put(state, "results", places)
        declared = {
            e.handle: Task(results=e.task.local_results, drives=e.task.drives) for e in held
        }
        rented.put(state, "declared", declared)
    return tuple(
        replace(each, stored=replace(each.stored, task=_moved(each, folder))) for each in held
    )


def accept(
    order: JobsRequest,
    proposal: Proposal,
    held: tuple[HeldTask, ...],
    secrets: Mapping[str, Mapping[str, str]],
) -> tuple[int, ...]:
    """This computer gives out the ids, so that no two jobs in its sight share one."""
    with rented.turn():
        rented.change(pending=True)
        with database.transaction() as state:
            first = managed.next_job_id()
            if not order.tasks[0].pool:
                rented.put(state, "reserved", {first + order.num_jobs - 1: True})
        try:
            ids = rpc_client.call(
                desk.accept, replace(order, first_job=first), proposal, held, secrets
            )
        except errors.NodeUnreachable as error:
            hint = "It may have taken the job all the same: see `sky-ext jobs queue`."
            raise errors.NodeUnreachable(error.message, hint) from error
        for each in held:
            snapshot.release(each)
    return ids


def _destinations(task: Task) -> list[Path]:
    return list(dict.fromkeys(path.resolve() for path in task.local_results.values()))


def _moved(held: HeldTask, folder: Path) -> Task:
    def there(path: Path) -> Path:
        return folder / path.relative_to(home.path())

    task = held.task
    results = {
        name: model.waiting_place(folder, held.handle, place.resolve())
        for name, place in task.local_results.items()
    }
    return replace(
        task,
        workdir=there(task.workdir) if isinstance(task.workdir, Path) else task.workdir,
        file_mounts={place: there(path) for place, path in task.file_mounts.items()},
        buckets=tuple(replace(b, uploads=tuple(map(there, b.uploads))) for b in task.buckets),
        results={**task.results, **results},
        drives=(),
    )
