"""The launching command's part: check, plan, confirm, snapshot, and hand over."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from sky_ext import errors, waiting
from sky_ext.cluster import prepare
from sky_ext.cluster.rent.tally import Tally
from sky_ext.cluster.unattended import holding
from sky_ext.events import ManagedSubmitted, Notice, Report, Step
from sky_ext.managed import desk
from sky_ext.managed import order as orders
from sky_ext.managed.model import JobsPlan
from sky_ext.managed.order import Order
from sky_ext.managed.planning import Proposal
from sky_ext.task.stored import StoredTask

_PAUSES = (
    "The controller runs on this computer, so recovery pauses while it sleeps. Running jobs go "
    "on, and a machine that is left idle stops itself."
)


def plan(order: Order, report: Report, is_pool: bool = False) -> JobsPlan:
    return _propose(order, report, is_pool)[1].plan


def submit(
    order: Order, confirm: Callable[[JobsPlan], bool] | None, report: Report, is_pool: bool = False
) -> tuple[int, ...]:
    order, proposal = _propose(order, report, is_pool, check_inputs=True)
    for each in proposal.plan.plans:
        if not each.worth_retrying:
            raise Tally().failure(each, None)
    if confirm and not confirm(proposal.plan):
        raise errors.Cancelled("Not confirmed, so nothing was submitted.")
    held, secrets = [], {}
    with ExitStack() as undo:
        for task in order.tasks:
            kept, secrets_of_task = holding.hold(task, report)
            undo.callback(holding.release, kept)
            held.append(kept)
            secrets[kept.handle] = secrets_of_task
        with waiting.uninterruptible():
            ids = desk.accept(_without_secrets(order), proposal, tuple(held), secrets)
            undo.pop_all()
            if ids:
                report(ManagedSubmitted(order.name, ids))
    return ids


def _propose(
    order: Order, report: Report, is_pool: bool, check_inputs: bool = False
) -> tuple[Order, Proposal]:
    order, warnings = orders.checked_pool(order) if is_pool else orders.checked(order)
    for notice in dict.fromkeys(notice for task in order.tasks for notice in task.notices):
        report(Notice(notice))
    for task in order.tasks if check_inputs else ():
        prepare.check_inputs(replace(task, pool=None))
    if not order.pool:
        report(Step("Finding offers"))
    proposal = desk.propose(order)
    places = {name: path for task in order.tasks for name, path in holding.sources(task).items()}
    notices = (*proposal.plan.notices, _PAUSES, *([holding.needs(places)] if places else []))
    shown = replace(proposal.plan, notices=notices, warnings=(*warnings, *proposal.plan.warnings))
    return order, replace(proposal, plan=shown)


def _without_secrets(order: Order) -> Order:
    return replace(order, tasks=tuple(StoredTask.of(task).task for task in order.tasks))
