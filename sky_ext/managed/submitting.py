"""The launching command's part: check, plan, confirm, snapshot, and hand over."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from sky_ext import errors, waiting
from sky_ext.cluster import prepare
from sky_ext.cluster.failover import Failures
from sky_ext.controller import snapshot
from sky_ext.controller.remote import manner
from sky_ext.events import ManagedSubmitted, Notice, Report, Step
from sky_ext.managed import desk, jobs_request, planning
from sky_ext.managed.jobs_request import JobsRequest
from sky_ext.managed.model import JobsPlan
from sky_ext.managed.planning import Proposal
from sky_ext.managed.rented import handing
from sky_ext.task.task import StoredTask

_PAUSES = (
    "The controller runs on this computer, so recovery pauses while it sleeps. Running jobs go "
    "on, and a machine that is left idle stops itself. `sky-ext controller up` avoids the pause."
)
_SECRETS_THERE = (
    "Secrets are kept only in the controller's memory. After it restarts, the job cannot be "
    "recovered until a `jobs` command here has sent them again."
)


def plan(order: JobsRequest, report: Report, is_pool: bool = False) -> JobsPlan:
    with manner.reporting(report):
        return _propose(order, report, is_pool)[1].plan


def submit(
    order: JobsRequest,
    confirm: Callable[[JobsPlan], bool] | None,
    report: Report,
    is_pool: bool = False,
) -> tuple[int, ...]:
    with manner.reporting(report):
        return _submit(order, confirm, report, is_pool)


def _submit(
    order: JobsRequest, confirm: Callable[[JobsPlan], bool] | None, report: Report, is_pool: bool
) -> tuple[int, ...]:
    order, proposal, rented = _propose(order, report, is_pool, check_inputs=True)
    for each in proposal.plan.plans:
        if not each.worth_retrying:
            failure = Failures().failure(each, None)
            raise errors.LaunchFailed(failure.message, handing.KEYS_HINT) if rented else failure
    if confirm and not confirm(proposal.plan):
        raise errors.Cancelled("Not confirmed, so nothing was submitted.")
    held, secrets = [], {}
    sources = planning.read_pool_files(order.tasks[0]) if is_pool else None
    with ExitStack() as undo:
        for task in order.tasks:
            kept, secrets_of_task = snapshot.hold(task, report)
            undo.callback(snapshot.release, kept)
            held.append(kept)
            secrets[kept.handle] = secrets_of_task
        jobs_request.leave_out_old_results(order.tasks, [each.task for each in held])
        if sources:
            planning.save_pool_files(sources, held[0].handle)
        tasks = handing.send_files(held, report) if rented else tuple(held)
        accept = handing.accept if rented else desk.accept
        with waiting.uninterruptible():
            ids = accept(_without_secrets(order), proposal, tasks, secrets)
            undo.pop_all()
            if ids:
                report(ManagedSubmitted(order.name, ids))
    return ids


def _propose(
    order: JobsRequest, report: Report, is_pool: bool, check_inputs: bool = False
) -> tuple[JobsRequest, Proposal, bool]:
    """With whether it is for the rented controller."""
    order, warnings = jobs_request.check_pool(order) if is_pool else jobs_request.check(order)
    for notice in dict.fromkeys(notice for task in order.tasks for notice in task.notices):
        report(Notice(notice))
    for task in order.tasks if check_inputs else ():
        prepare.check_inputs(replace(task, pool=None))
    if not order.pool:
        report(Step("Finding offers"))
    rented = handing.takes(order)
    proposal = handing.propose(order) if rented else desk.propose(order)
    if order.pool and proposal.pool_sources:
        planning.mention_pool_edits(order.pool, proposal.pool_sources, report)
    places = {name: path for task in order.tasks for name, path in snapshot.sources(task).items()}
    secrets = [_SECRETS_THERE if rented else snapshot.needs(places)] * bool(places)
    notices = (*proposal.plan.notices, *[_PAUSES] * (not rented), *secrets)
    shown = replace(proposal.plan, notices=notices, warnings=(*warnings, *proposal.plan.warnings))
    return order, replace(proposal, plan=shown, pool_sources=None), rented


def _without_secrets(order: JobsRequest) -> JobsRequest:
    return replace(order, tasks=tuple(StoredTask.of(task).task for task in order.tasks))
