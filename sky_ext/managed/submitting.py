"""A command's part in a submission: it checks, plans, confirms, snapshots and hands over."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from sky_ext import errors, waiting
from sky_ext.cluster import inventory, prepare
from sky_ext.cluster.failures import Failures
from sky_ext.config import reader
from sky_ext.controller import snapshot
from sky_ext.controller.client import Client, approve
from sky_ext.events import ManagedSubmitted, Notice, Report, Step
from sky_ext.managed import (
    checkpoint_files,
    checkpoints,
    code_version,
    handlers,
    jobs_request,
    old_results,
    pipelines,
    planning,
    views,
)
from sky_ext.managed.jobs_request import JobsRequest
from sky_ext.managed.old_results import Maker, Overlap
from sky_ext.managed.planning import JobsPlan, Proposal
from sky_ext.managed.workload import stages_task
from sky_ext.names import job_ids
from sky_ext.planner import misfits
from sky_ext.provision import registry
from sky_ext.remote.inventory import Inventory
from sky_ext.state import controller, database, machines, managed, rented
from sky_ext.state.managed import Submission
from sky_ext.task.task import HeldTask, StoredTask, Task

_MOST_SWEPT_PATHS = 100
_PAUSES = "Recovery pauses while this computer sleeps, unless you run `controller up`."
_PAUSES_HERE = "Recovery pauses while this computer sleeps. Only it can reach your own hardware."
_WHILE_PAUSED = (
    "The controller runs on this computer. While that sleeps, running jobs go on, and a machine "
    "that is left idle stops itself."
)
_RESULTS_THERE = "Results for this computer wait there, and arrive with the next `jobs` command."
_SECRETS_THERE = (
    "Secrets are kept only in the controller's memory. After it restarts, the job cannot be "
    "recovered until a `jobs` command here has sent them again."
)
_KEYS_THERE = (
    "That is what the rented controller sees with its own keys. `sky-ext controller up --key` "
    "gives it more."
)
_STAGING_SECONDS = 3600


def plan(request: JobsRequest, report: Report, is_pool: bool = False) -> JobsPlan:
    """Return what a request would rent."""
    return _propose(request, report, is_pool)[1].plan


def submit(
    request: JobsRequest,
    confirm: Callable[[JobsPlan], bool] | None,
    report: Report,
    is_pool: bool = False,
) -> tuple[int, ...]:
    """Hand a request to the controller that takes it, and return its jobs' ids."""
    request, proposal, client, stale = _propose(request, report, is_pool, check_inputs=True)
    check_offers(proposal.plan, client)
    approve(proposal.plan, confirm, "submitted")
    for warning in () if confirm else proposal.plan.warnings:  # Nobody has been shown the plan.
        report(Notice(warning, warning=True))
    held, secrets, codes = _snapshot(request, is_pool, report)
    for overlaps, kept in zip(stale, held, strict=True):
        old_results.leave_out(overlaps, kept.task)
    if not request.pool:
        terms = (replace(t, code=code) for t, code in zip(proposal.terms, codes, strict=True))
        proposal = replace(proposal, terms=tuple(terms))
    request = replace(request, tasks=tuple(StoredTask.of(task).task for task in request.tasks))
    with client.handing_over(held) as tasks, waiting.uninterruptible():
        if client.is_rented:
            request = _with_ids(request)
        try:
            ids = client.call(handlers.accept, request, proposal, tasks, secrets)
        except errors.NodeUnreachable as error:
            hint = "It may have taken the job all the same: see `sky-ext jobs queue`."
            raise errors.NodeUnreachable(error.message, hint) from error
        if ids:
            report(ManagedSubmitted(request.name, ids))
    return ids


def await_staging(ids: Sequence[int], report: Report) -> None:
    """Wait until jobs that may be queued are at their site, so that this computer may sleep."""
    owners = {job.submission for job in managed.by_ids(ids)}
    for submission in filter(_is_staged_if_queued, map(managed.submission, owners)):
        report(Step("Sending the job to its site"))
        for _ in waiting.poll(_STAGING_SECONDS, 0.1, 1):
            if (obstacle := _staging_obstacle(managed.submission(submission.id))) is not None:
                break
            controller.revive_controller()
        else:
            obstacle = "still sending its files"
        if obstacle:
            text = f"Keep this computer awake until the job is queued. It is {obstacle}"
            report(Notice(text, warning=True))


def _is_staged_if_queued(submission: Submission) -> bool:
    """Return whether its first task runs only on the user's own hardware, which has a queue."""
    held, config = submission.stages[0].held, reader.load()
    if submission.in_pool or submission.waits_for or not stages_task(held, config):
        return False
    named = {each.cloud for each in held.task.candidates}
    if not named <= {*registry.installed()} or not Client.uses_own_machines([held.task]):
        return False
    traits = [registry.load(name, config).traits for name in named if name]
    return all(each.is_free for each in traits) and any(e.queues and e.stages for e in traits)


def _staging_obstacle(submission: Submission) -> str | None:
    """Return "" once each machine has a job, what holds that up, or None while it is under way."""
    if submission.waits_for or submission.halt or not managed.unfinished_of(submission):
        return ""
    held, are_placed = machines.of(submission.owner), True
    for machine in held:
        attempts = [job.attempt for job in managed.jobs_on(machine.name) if job.attempt]
        if machine.wait and machine.wait.cause != "queue":
            return machine.wait.detail
        has_jobs = attempts and all(each.is_staged or each.started for each in attempts[:1])
        is_spare = not (attempts or managed.unplaced(machine.group, 1))
        are_placed = are_placed and bool(has_jobs or is_spare or not machine.stays)
    return "" if held and are_placed else None


def check_offers(plan: JobsPlan, client: Client) -> None:
    """Raise if no offer can ever fit one of the plan's tasks."""
    for each in plan.plans:
        if not each.worth_retrying:
            failure = Failures().failure(each, None)
            raise errors.LaunchFailed(failure.message, _KEYS_THERE) if client.is_rented else failure


def makers(client: Client, ids: tuple[int, ...], rerun: tuple[int, ...] = ()) -> list[Maker]:
    """Return the tasks whose results are yet to arrive here for a job that depends on these."""
    found = client.call(handlers.makers, ids, rerun) if ids else []
    if not client.is_rented:
        return found
    declared = (StoredTask(rented.declared_results(each.held.handle)) for each in found)
    pairs = zip(found, declared, strict=True)
    return [replace(each, held=replace(each.held, stored=stored)) for each, stored in pairs]


def _propose(
    request: JobsRequest, report: Report, is_pool: bool, check_inputs: bool = False
) -> tuple[JobsRequest, Proposal, Client, list[list[Overlap]]]:
    """Check a request, and return it with its plan and the controller that made that.

    Last come the old results that each task is not to be sent.
    """
    request, warnings = jobs_request.check_pool(request) if is_pool else jobs_request.check(request)
    for notice in dict.fromkeys(notice for task in request.tasks for notice in task.notices):
        report(Notice(notice))
    if check_inputs:
        for task in request.tasks:
            prepare.check_inputs(replace(task, pool=None))
            checkpoints.check_keys(task)
    config = reader.load()
    # A job in a pool sends nothing. What it finds there is known once the controller has answered.
    named = [_with_swept_values(task, request) for task in request.tasks]
    found = [
        Inventory() if request.pool else inventory.take(task, config, after=named[:at])
        for at, task in enumerate(named)
    ]
    request = replace(request, tasks=tuple(map(misfits.surveyed, request.tasks, found)))
    warnings += dict.fromkeys(text for each in found for text in each.warnings)
    warnings += dict.fromkeys(w for t in request.tasks for w in checkpoint_files.review_workdir(t))
    if not request.pool:
        report(Step("Finding offers"))
    pool = request.name if is_pool else request.pool
    client = Client(report).for_jobs(request.tasks, pool, creates_pool=is_pool)
    request, client, waits = _with_dependencies(request, client)
    coming = makers(client, request.depends_on)
    stale = [old_results.find(task, coming) for task in named]
    warnings += dict.fromkeys(each.warning for overlaps in stale for each in overlaps)
    proposal = client.call(handlers.propose, request)
    if request.pool and proposal.pool_sources:
        planning.mention_pool_edits(request.pool, proposal.pool_sources, report)
    if workers := proposal.pool_task:
        has_workdir = bool(workers.workdir)
        there = inventory.take(named[0], config, has_workdir=has_workdir, prepared=workers)
        warnings += there.warnings
    notices, remarks = _about_controller(request, client, workers)
    plans = zip(proposal.plan.plans, found, strict=False)
    shown = replace(
        proposal.plan,
        plans=tuple(replace(plan, sent=each.sent) for plan, each in plans),
        notices=(*proposal.plan.notices, *notices, *waits),
        remarks=(*proposal.plan.remarks, *remarks),
        warnings=(*warnings, *proposal.plan.warnings),
    )
    return request, replace(proposal, plan=shown, pool_sources=None, pool_task=None), client, stale


def _with_dependencies(
    request: JobsRequest, client: Client
) -> tuple[JobsRequest, Client, list[str]]:
    """Return the request and its controller, which must be its dependencies', and notices."""
    if not request.depends_on:
        return request, client, []
    there = [each.job for each in rented.jobs(request.depends_on)]
    with database.snapshot():
        here = views.jobs(managed.by_ids(request.depends_on))
    left = [
        [j.id for j in jobs if j.status != "SUCCEEDED" or j.unfetched] for jobs in (here, there)
    ]
    if client.is_rented and left[0] and not request.pool:
        client = client.local
    own, foreign = reversed(left) if client.is_rented else left
    if foreign:
        where = "this computer's" if client.is_rented else "the rented"
        raise errors.UsageError(
            f"The job cannot wait for {job_ids(foreign)}, of {where} controller, since "
            "it needs the other controller.",
            f"Run `sky-ext jobs wait {foreign[0]}`, and launch it after that has succeeded.",
        )
    notices = []
    if failed := [job.id for job in (*here, *there) if job.id in own and job.ended]:
        notices.append(f"It will be cancelled, since {job_ids(failed)} ended badly.")
    elif own:
        notices.append(
            f"It rents nothing until the success of {job_ids(own)}, and is cancelled otherwise."
            + ("" if client.is_rented else " This computer must be awake to start it.")
        )
    ids = tuple(job.id for job in (there if client.is_rented else here))
    return replace(request, depends_on=ids), client, notices


def _with_swept_values(task: Task, request: JobsRequest) -> Task:
    """Return the task with its `run` once for each swept value that may name a file."""
    given = ((name, value) for name, values in request.swept.items() for value in values)
    paths = [(name, value) for name, value in given if os.path.lexists(value)][:_MOST_SWEPT_PATHS]
    runs = [f"({name}={shlex.quote(value)}\n{task.run}\n)" for name, value in paths]
    return replace(task, run="\n".join([*runs, task.run])) if runs and task.run else task


def _about_controller(
    request: JobsRequest, client: Client, workers: Task | None
) -> tuple[list[str], list[str]]:
    """Return the plan's notices and remarks on this controller's taking the request."""
    sources = {name: path for t in request.tasks for name, path in snapshot.sources(t).items()}
    if not (client.is_rented and (record := rented.record())):
        tasks = [workers] if workers else request.tasks
        is_bound = client.uses_own_machines(tasks, with_default=True)
        usual = _PAUSES_HERE if is_bound else _PAUSES
        pauses = checkpoints.notices(request.tasks, is_rented=False) or [usual]
        return pauses, [_WHILE_PAUSED, *([snapshot.needs(sources)] if sources else [])]
    notices = ["The rented controller looks after this, so this computer may sleep."]
    notices += checkpoints.notices(request.tasks, is_rented=True)
    remarks = [
        f"It can rent on {', '.join(record.clouds)}; `sky-ext controller up --key` adds a cloud."
    ]
    if any(task.local_results for task in request.tasks):
        notices.append(_RESULTS_THERE)
    if sources:
        notices.append(_SECRETS_THERE)
    return notices, remarks


def _snapshot(
    request: JobsRequest, is_pool: bool, report: Report
) -> tuple[Sequence[HeldTask], handlers.Secrets, list[str | None]]:
    """Copy the tasks' files. Return the tasks as they are stored, their secrets and versions."""
    held, secrets, codes = [], {}, []
    sources = planning.read_pool_files(request.tasks[0]) if is_pool else None
    with ExitStack() as undo:
        for task in request.tasks:
            kept, values = snapshot.hold(task.with_origin(), report)
            undo.callback(snapshot.release, kept)
            codes.append(code_version.of(task.workdir, kept.task.workdir, request.tasks))
            checkpoint_files.leave_out_downloaded(task, kept.task)
            held.append(kept)
            secrets[kept.handle] = values
        pipelines.leave_out_old_results(request.tasks, [each.task for each in held])
        if sources:
            planning.save_pool_files(sources, held[0].handle)
        undo.pop_all()
    return held, secrets, codes


def _with_ids(request: JobsRequest) -> JobsRequest:
    """Give a request's jobs their ids here, so that the two controllers never share one."""
    with database.transaction():
        first = managed.next_job_id()
        if not request.tasks[0].pool:
            rented.reserve_job_ids(first + request.num_jobs - 1)
    return replace(request, first_job=first)
