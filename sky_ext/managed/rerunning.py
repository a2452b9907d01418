"""A command's part in a rerun: it applies the changes, plans, confirms and hands over.

reopening.py has the controller's part.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from sky_ext import waiting
from sky_ext.controller import snapshot
from sky_ext.controller.client import Client, approve
from sky_ext.controller.remote import abandoned
from sky_ext.errors import UsageError
from sky_ext.events import Notice, Report, Step
from sky_ext.managed import (
    checkpoint_files,
    code_version,
    handlers,
    old_results,
    pipelines,
    reopening,
    revising,
    selecting,
    submitting,
)
from sky_ext.managed.jobs_request import JobsRequest, check_counts
from sky_ext.managed.old_results import Overlap
from sky_ext.managed.planning import JobsPlan, Proposal
from sky_ext.managed.reopening import Past, Rerun
from sky_ext.managed.revising import RerunRequest, Revision
from sky_ext.names import job_ids
from sky_ext.state import rented
from sky_ext.state.managed import Stage
from sky_ext.task import changes
from sky_ext.task.task import HeldTask, StoredTask, Task

_NOTICEABLE_GB = 0.1  # A workdir that has grown by this much may need other machines.
_MOST_WARNED = 3
_BESIDE = (
    "The sweep's other trials go on unchanged. These get machines of their own, beyond its "
    "--max-parallel, and count against a max_cost of their own."
)


@dataclass(frozen=True)
class RerunPlan:
    """What a rerun would do with one job, or with some trials of one sweep."""

    name: str
    jobs: tuple[int, ...]
    tasks: tuple[Task, ...]  # These would run. They lack their secrets.
    first_task: int  # This is the index of the first of them in a pipeline.
    changes: tuple[str, ...]  # Each is a line for people.
    code: tuple[str | None, ...]  # Each task runs this version of its workdir.
    keeps_checkpoints: bool | None  # This is None if it has no checkpoints.
    plan: JobsPlan | None  # With None, the machines and their price ceiling stay as approved.
    may_cost_more: bool
    notices: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Part:
    """One submission's share of a rerun, ready for approval."""

    client: Client
    past: Past
    revision: Revision
    proposal: Proposal | None
    overlaps: Mapping[int, Sequence[Overlap]]  # By index, each task that sends a folder has some.
    shown: RerunPlan


def plan(request: RerunRequest, client: Client, report: Report) -> list[RerunPlan]:
    """Return what a rerun would do."""
    return [each.shown for each in _prepare(request, client, report)]


def rerun(
    request: RerunRequest,
    client: Client,
    confirm: Callable[[Sequence[RerunPlan]], bool] | None,
    report: Report,
) -> list[int]:
    """Hand a rerun to the jobs' controllers, and return the ids of the jobs that it takes."""
    if not (parts := _prepare(request, client, report)):
        return []
    for each in parts:
        if each.proposal:
            submitting.check_offers(each.proposal.plan, each.client)
    shown: Sequence[RerunPlan] = [each.shown for each in parts]
    approve(shown, confirm, "rerun")
    for warning in () if confirm else (text for each in shown for text in each.warnings):
        report(Notice(warning, warning=True))
    for its_client in dict.fromkeys(each.client for each in parts):
        _hand_over([each for each in parts if each.client == its_client], request, report)
    selecting.note_rerun(ids := sorted(job for each in shown for job in each.jobs))
    return ids


def _prepare(request: RerunRequest, client: Client, report: Report) -> list[_Part]:
    there = tuple(each.job.id for each in rented.jobs(request.ids))
    here = tuple(sorted({*request.ids} - {*there}))
    if there and not abandoned.live_controller():
        raise reopening.files_went()
    found = [
        (its_client, past)
        for its_client, ids in ((client.rented, there), (client.local, here))
        if ids
        for past in its_client.call(handlers.recall, ids, request.start)
    ]
    request = revising.sorted_variables(request, [past for _, past in found])
    return [_part(its_client, past, request, report) for its_client, past in found]


def _part(client: Client, past: Past, request: RerunRequest, report: Report) -> _Part:
    revision = revising.revise(past, request, client.is_rented)
    tasks = revision.tasks[past.stage :]
    sending = [at for at in range(len(revision.tasks)) if revision.sends_workdir(at)]
    makers = []
    if sending and (depends_on := past.submission.depends_on):
        makers = submitting.makers(client, depends_on, request.ids)
    overlaps = {
        at: old_results.find(revising.new_files(revision.tasks[at]), makers) for at in sending
    }
    proposal = None
    if _needs_plan(past, revision, request):
        proposal = _propose(client, past, tasks, request, report)
    shown = _describe(past, revision, request, proposal)
    stale = dict.fromkeys(each.warning for found in overlaps.values() for each in found)
    for at in () if shown.keeps_checkpoints else sending:
        stale |= dict.fromkeys(checkpoint_files.review_workdir(revision.tasks[at]))
    shown = replace(shown, warnings=(*shown.warnings, *stale))
    return _Part(client, past, revision, proposal, overlaps, shown)


def _needs_plan(past: Past, revision: Revision, request: RerunRequest) -> bool:
    """Return whether the machines that were approved may no longer be the right ones."""
    if request.max_parallel is not None or request.trial_gpus is not None:
        return True
    for stage, task in list(zip(past.submission.stages, revision.tasks, strict=True))[past.stage :]:
        old = stage.held.task
        has_grown = task.survey.upload_gb > old.survey.upload_gb + _NOTICEABLE_GB
        needs_other = replace(task.survey, upload_gb=old.survey.upload_gb) != old.survey
        if changes.of_machines(old) != changes.of_machines(task) or has_grown or needs_other:
            return True
    return request.accept_unenforced


def _propose(
    client: Client, past: Past, tasks: Sequence[Task], request: RerunRequest, report: Report
) -> Proposal:
    """Plan the tasks that run again, as a launch of these jobs would."""
    old = past.submission
    is_sweep = old.kind == "sweep"
    most = old.max_parallel if is_sweep and not old.in_pool else None
    wanted = JobsRequest(
        old.name,
        tuple(tasks),
        max_parallel=most if request.max_parallel is None else request.max_parallel,
        trial_gpus=old.trial_gpus if request.trial_gpus is None else request.trial_gpus,
        pool=old.in_pool,
        accept_unenforced=request.accept_unenforced or old.stages[past.stage].accept_unenforced,
        rows=tuple(job.values for job in past.jobs) if is_sweep else (),
    )
    check_counts(wanted)
    if client.is_rented and not old.in_pool and client.uses_own_machines(tasks):
        raise UsageError(
            f"The rented controller has {old.title}, and cannot reach your own machines.",
            "Use `sky-ext jobs launch` to run it there.",
        )
    if not old.in_pool:
        report(Step("Finding offers"))
    return client.call(handlers.propose, wanted)


def _describe(
    past: Past, revision: Revision, request: RerunRequest, proposal: Proposal | None
) -> RerunPlan:
    old, tasks = past.submission, revision.tasks[past.stage :]
    code = [each.code for each in (past.pool or old).stages[past.stage :]]
    if renewed := revision.new_workdirs:
        new = {
            w: code_version.of(w, None, revision.tasks)
            for w in {revision.tasks[at].workdir for at in renewed}
        }
        for at in renewed:
            code[at - past.stage] = new[revision.tasks[at].workdir]
    is_beside = revision.is_changed and past.others_run and not old.in_pool
    is_afresh = reopening.starts_afresh(past.jobs[0], past.stage, request.fresh)
    declared = tasks[0].checkpoints or old.stages[past.jobs[0].stage].held.task.checkpoints
    notices = [*revision.notices, *_notices(past, request, is_afresh if declared else None)]
    kept = (job for job in past.jobs if not reopening.starts_afresh(job, past.stage, request.fresh))
    mixed = [
        f"{text} --fresh avoids that."
        for job in kept
        for text in reopening.mixed_values(job, revision.values)
    ]
    return RerunPlan(
        old.name,
        tuple(job.id for job in past.jobs),
        tuple(StoredTask.of(task).task for task in tasks),
        past.stage,
        revision.lines,
        tuple(code),
        not is_afresh if declared else None,
        proposal.plan if proposal else None,
        is_beside or _may_cost_more(past, tasks, proposal),
        tuple(notices),
        (*revision.warnings, *mixed[:_MOST_WARNED], *([_BESIDE] if is_beside else ())),
    )


def _notices(past: Past, request: RerunRequest, is_afresh: bool | None) -> Iterator[str]:
    """Yield what happens to the jobs' checkpoints, and to the jobs around them."""
    if is_afresh:
        why = "of --fresh" if request.fresh else "it goes back to an earlier task"
        if past.jobs[0].status == "SUCCEEDED":
            why = "it had succeeded"
        yield f"Checkpoints are not kept, because {why}: it starts from nothing."
    elif is_afresh is not None:
        yield "Checkpoints are kept: it goes on from the last save, if any. --fresh drops them."
    elif request.fresh:
        yield "--fresh is not needed: the task has no checkpoints."
    if depends_on := past.submission.depends_on:
        yield f"It starts only after the success of {job_ids(depends_on)}."
    if left := past.left_behind:
        yield f"What depends on it stays cancelled until it is rerun: {job_ids(left)}."


def _may_cost_more(past: Past, tasks: Sequence[Task], proposal: Proposal | None) -> bool:
    """Return whether the rerun may cost more than was approved, by the hour or in all."""
    old, stages = past.submission, past.submission.stages[past.stage :]
    pairs: list[tuple[float | None, float | None]] = []
    for before, after in zip((s.held.task.limits for s in stages), tasks, strict=True):
        pairs += [(before.max_cost, after.limits.max_cost)]
        pairs += [(before.max_duration, after.limits.max_duration)]
    if proposal and not old.in_pool:
        pairs.append((old.max_parallel, proposal.plan.machines))
        for stage, terms in zip(stages, proposal.terms, strict=True):
            pairs += [(stage.ceiling or 0.0, terms.ceiling), (stage.share, terms.share)]
            sizes = [each.race_size if each else 1 for each in (stage.approval, terms.approval)]
            pairs.append((sizes[0], sizes[1]))
    return any(a is not None and (b is None or b > a) for a, b in pairs)


def _hand_over(parts: Sequence[_Part], request: RerunRequest, report: Report) -> None:
    """Copy any new files, and give one controller all of its parts at once."""
    client, secrets = parts[0].client, dict[str, Mapping[str, str]]()
    with ExitStack() as undo:
        copies = [_snapshot(each, secrets, undo, report) for each in parts]
        undo.pop_all()
    every = [held for each in copies for held, _ in each]
    with client.handing_over(every) as sent, waiting.uninterruptible():
        there = {each.handle: each for each in sent}
        approved = tuple(
            _approved(part, request, [(there[held.handle], code) for held, code in own])
            for part, own in zip(parts, copies, strict=True)
        )
        client.call(handlers.rerun, approved, secrets)


def _snapshot(
    part: _Part, secrets: dict[str, Mapping[str, str]], undo: ExitStack, report: Report
) -> list[tuple[HeldTask, str | None]]:
    """Return each changed task, held with only its new files, and the version of its code."""
    past, revision = part.past, part.revision
    first = past.stage if revision.is_changed else len(revision.tasks)
    secrets.update(
        (s.held.handle, revision.secrets[s.held.handle]) for s in past.submission.stages[:first]
    )
    found, snapshots = [], list[Task | None]([None] * len(revision.tasks))
    for index, task in list(enumerate(revision.tasks))[first:]:
        sends = revision.sends_workdir(index)
        bare = revising.new_files(task if sends else replace(task, workdir=None))
        held, secrets_of_task = snapshot.hold(bare, report)
        undo.callback(snapshot.release, held)
        secrets[held.handle] = secrets_of_task
        code = part.shown.code[index - first]
        if sends:
            code = code_version.of(task.workdir, held.task.workdir, revision.tasks)
            checkpoint_files.leave_out_downloaded(task, held.task)
            old_results.leave_out(part.overlaps[index], held.task)
            snapshots[index] = held.task
        found.append((held, code))
    pipelines.leave_out_old_results(revision.tasks, snapshots)
    return found


def _approved(
    part: _Part, request: RerunRequest, sent: Sequence[tuple[HeldTask, str | None]]
) -> Rerun:
    past, old = part.past, part.past.submission
    ended = {job.id: job.ended or 0.0 for job in past.jobs}
    plain = Rerun(old.id, ended, past.stage, request.fresh, part.revision.values)
    if not sent:
        return plain
    # The tasks of a pipeline share their limits, so the earlier ones get the new limits too.
    stages = [
        _with_task(each, replace(each.held.task, limits=task.limits))
        for each, task in zip(old.stages[: past.stage], part.revision.tasks, strict=False)
    ]
    for index, (held, code) in enumerate(sent):
        task = StoredTask.of(part.revision.tasks[past.stage + index]).task
        workdir = held.task.workdir if isinstance(held.task.workdir, Path) else task.workdir
        task = replace(task, workdir=workdir, results=held.task.results, drives=held.task.drives)
        stage = _with_task(replace(old.stages[past.stage + index], held=held), task)
        if part.proposal:
            terms = part.proposal.terms[index]
            # An old machine on another cloud may still have to be deleted.
            accounts = {**(stage.accounts or {}), **(terms.accounts or {})} or terms.accounts
            stage = replace(terms.stage(stage.held), accounts=accounts)
        stages.append(replace(stage, code=code))
    return replace(
        plain,
        stages=tuple(stages),
        max_parallel=part.proposal.plan.machines if part.proposal else old.max_parallel,
        trial_gpus=request.trial_gpus or old.trial_gpus,
    )


def _with_task(stage: Stage, task: Task) -> Stage:
    return replace(stage, held=replace(stage.held, stored=replace(stage.held.stored, task=task)))
