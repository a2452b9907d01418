"""Turns a request for jobs into the plan that the user approves, and the terms that go with it.

A job that goes to a pool rents nothing. Its plan checks that it fits the workers, and warns if the
pool's local files have been edited since the pool was applied.
"""

from __future__ import annotations

import json
import math
import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sky_ext import codec
from sky_ext.cluster import conflicts, volumes
from sky_ext.config import Config
from sky_ext.controller import accounts, snapshot
from sky_ext.errors import TaskError, UsageError
from sky_ext.events import Notice, Report
from sky_ext.managed import allocation, checkpoints, selecting
from sky_ext.managed.code_version import code_files, content_mark
from sky_ext.managed.jobs_request import DEFAULT_PARALLEL, JobsRequest
from sky_ext.offers import Feature
from sky_ext.planner import fit, misfits, planning
from sky_ext.planner.plans import Plan, Purpose
from sky_ext.provision import registry
from sky_ext.remote import transfer
from sky_ext.remote.download_index import DownloadIndex
from sky_ext.state import database, machines, managed
from sky_ext.state.machines import Placement
from sky_ext.state.managed import Stage, Submission
from sky_ext.task import node_paths
from sky_ext.task.spec import Approval, Limits, Recovery
from sky_ext.task.task import HeldTask, Task

_EMPTY_POOL = "The pool has a size of 0, so the job waits until you give it workers."
_UNGUARDED = (
    "These machines cannot stop themselves. If the controller pauses or is lost, they bill until "
    "it runs again or you run `sky-ext down`."
)
_NO_IDLE_LIMIT = (
    "These machines cannot stop, so no idle limit applies. While the controller is paused, they "
    "hold their GPUs even after their jobs have ended."
)
_FEWER_MACHINES = "It uses no more machines, since their traffic would use up max_cost."
_DISPOSABLE = (
    "The machines' disks are disposable: a machine is deleted when it is lost or its work is "
    "done. Name what to resume from in `checkpoints`, and what to bring back in `results`."
)

_POOL_FILES = "sources-1.json"  # It is in the snapshot, so it goes where the pool does.


@dataclass(frozen=True)
class Terms:
    """The approved part of a `Stage`."""

    limits: Limits
    ceiling: float | None = None
    planned: Placement | None = None
    share: float = 1.0
    accept_unenforced: bool = False
    accounts: Mapping[str, str] | None = None
    approval: Approval | None = None
    code: str | None = None

    def stage(self, held: HeldTask) -> Stage:
        """Return the stage that runs this task on these terms."""
        stored = replace(held.stored, task=replace(held.task, limits=self.limits))
        approved = {key: value for key, value in vars(self).items() if key != "limits"}
        return Stage(replace(held, stored=stored), **approved)


@dataclass(frozen=True)
class PoolFiles:
    """A pool's local files, as they were when it was applied."""

    folder: Path  # The command ran here, and the task's paths start here.
    task_file: Path | None
    # This has each file's signature and content mark, by source and name.
    files: Mapping[str, Mapping[str, tuple[str, ...]]]


@dataclass(frozen=True)
class JobsPlan:
    """What a submission would rent."""

    name: str
    plans: tuple[Plan, ...]  # Each task has one, unless the jobs go to a pool.
    num_jobs: int
    machines: int  # This is the most at once.
    jobs_per_machine: int = 1
    notices: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()  # These are background, which `-v` shows.
    outgoing_cost: float = 0.0  # A pool's present workers cost this an hour until replaced.

    @property
    def most_machines(self) -> int:
        """Return the most that are rented at once, with the entrants of their races."""
        return self.machines * max((plan.machines_at_once for plan in self.plans), default=1)

    @property
    def hourly_cost(self) -> float:
        """Return the cost with all machines up, on the first choice of the dearest task."""
        return max((self._hourly_cost(plan) for plan in self.plans if plan.choices), default=0.0)

    def _hourly_cost(self, plan: Plan) -> float:
        """Count as rented those machines for which the user's own hardware has no room now."""
        if fallback := plan.fallback:
            return max(0, self.machines - plan.free_machines) * fallback.hourly_cost
        return self.machines * plan.choices[0].hourly_cost

    @property
    def ceiling(self) -> float:
        """Return the most that all machines can cost an hour, with the entrants of their races."""
        ceilings = (plan.ceiling * plan.machines_at_once for plan in self.plans)
        return self.machines * max(ceilings, default=0.0) + self.outgoing_cost


@dataclass(frozen=True)
class Proposal:
    """A plan for the user, with the terms to store for each task once it is approved."""

    plan: JobsPlan
    terms: tuple[Terms, ...]
    pool_sources: PoolFiles | None = None  # These belong to the pool that the jobs go to.
    pool_task: Task | None = None  # That pool's workers are prepared by this.


def propose(request: JobsRequest, config: Config) -> Proposal:
    """Return the plan and the terms for a request. It rents and stores nothing."""
    if request.pool:
        return _into_pool(request, config)
    plans, terms = zip(*(_of_task(request, task, config) for task in request.tasks), strict=True)
    each = allocation.jobs_per_machine(terms[0].share)
    allowed = request.max_parallel or _usual_parallel(plans[0])
    most = min(allowed, math.ceil(request.num_jobs / each))
    if plans[0].may_share_disk and conflicts.absolute_results(request.tasks[0]):
        most = 1
    size = request.tasks[0].pool
    fewer: tuple[str, ...] = ()
    if not size and (affordable := plans[0].machines_affordable()) < most:
        most, fewer = int(affordable), (_FEWER_MACHINES,)
    count, most = (0, size.most) if size else (request.num_jobs, most)
    plans = tuple(_within_max_parallel(plan, request, most) for plan in plans)
    terms = tuple(replace(t, approval=p.approval) for t, p in zip(terms, plans, strict=True))
    is_unguarded = any(choice.is_unguarded for plan in plans for choice in plan.within_ceiling)
    warnings = (_UNGUARDED,) if is_unguarded else ()
    notices = (*dict.fromkeys(_notices(request, plans)), *fewer)
    notices += (_NO_IDLE_LIMIT,) if any(map(_never_stops, plans)) else ()
    remarks: tuple[str, ...] = (_DISPOSABLE,)
    if not all(plan.choices for plan in plans):  # Only a plan with a choice says so itself.
        notices, remarks = (*notices, *remarks), ()
    whole = JobsPlan(request.name, plans, count, most, each, notices, warnings, remarks)
    return Proposal(_beside_old_workers(whole) if size else whole, terms)


def _never_stops(plan: Plan) -> bool:
    """Return whether its first choice is free, so that it needs no waiver, and cannot stop."""
    return any(each.is_own and Feature.SELF_STOP in each.offer.lacks for each in plan.choices[:1])


def _usual_parallel(plan: Plan) -> int:
    """Return a sweep's default count of machines, which fills the user's hosts but no queue."""
    hosts = tuple(each for each in plan.choices if not each.traits.queues)
    return max(DEFAULT_PARALLEL, replace(plan, choices=hosts).free_machines)


def _beside_old_workers(plan: JobsPlan) -> JobsPlan:
    """Add the pool's present workers, which go on billing while new ones come up."""
    with database.snapshot():
        workers = [
            each for version in managed.pool(plan.name) for each in machines.of(version.owner)
        ]
    if not (cost := sum(each.placement.rate for each in workers if each.placement)):
        return plan
    notice = f"That most includes ${cost:.2f}/h for the present workers, in case they are replaced."
    return replace(plan, outgoing_cost=cost, notices=(*plan.notices, notice))


def _within_max_parallel(plan: Plan, request: JobsRequest, working: int) -> Plan:
    """Cut a race to the room that --max-parallel leaves, since its entrants are machines too."""
    if not (plan.race and (most := request.max_parallel)):
        return plan
    if (room := most // working) >= plan.race.size:
        return plan
    outcome = f"A race has only {room} entrants" if room > 1 else "There is no race"
    needed = plan.race.size * working
    notice = f"{outcome}: --max-parallel is {most}, and it would take {needed} machines."
    return replace(plan.racing_at_most(room), notices=(*plan.notices, notice))


def _of_task(request: JobsRequest, task: Task, config: Config) -> tuple[Plan, Terms]:
    """Return the offers for one task, and the terms on which its machines would be rented."""
    own = task.limits.over(config.limits)
    terms = Terms(own, accept_unenforced=request.accept_unenforced)
    config, mounted = config.without_limits(), volumes.resolve(task, config)
    guarded = replace(task, limits=allocation.guard_limits(replace(task, limits=own)))
    plan = planning.plan(guarded, config, mounted, request.accept_unenforced, Purpose.JOBS)
    plan = replace(plan, limits=replace(plan.limits, max_duration=own.max_duration))
    plan = plan.under(plan.approval)
    if _never_stops(plan) and not plan.rented:
        plan = replace(plan, limits=replace(plan.limits, idle_seconds=None))
    terms = replace(terms, accounts=accounts.of_this_shell(plan, task, config))
    if not plan.choices:
        return plan, terms
    first = plan.choices[0]
    has = first.offer.gpu_count or first.request.gpu_count or 0
    if request.trial_gpus and request.trial_gpus > has:
        raise UsageError(
            f"A trial takes {request.trial_gpus:g} GPUs, and the machine has {has:g}.",
            "Ask for a larger machine with --gpus, or lower --trial-gpus.",
        )
    if _asks_for_packing(request, has):
        conflicts.check_packing(task)
    kind = Submission(
        request.name, "sweep" if request.is_sweep else "job", (), trial_gpus=request.trial_gpus
    )
    share = allocation.job_size(kind, task, first.offer, first.request)[1]
    place = Placement(first.offer, first.request, first.hourly_cost)
    return plan, replace(terms, ceiling=plan.ceiling, planned=place, share=share)


def _into_pool(request: JobsRequest, config: Config) -> Proposal:
    """Return the proposal for jobs that go to a pool. Raise if they do not fit its workers."""
    assert request.pool
    with database.snapshot():
        pool = selecting.pool(request.pool)[-1]
        others = {job.submission for job in managed.unfinished_of(pool)}
        unfinished = [managed.submission(each).stages[0].held.task for each in others]
    assert pool.pool
    task, place, held = request.tasks[0], pool.stages[0].planned, pool.stages[0].held
    if pool.pool.closing:
        raise UsageError(
            f"The pool {request.pool} is being deleted.", "Apply it again once it is gone."
        )
    if place and (found := fit.differences(task, place.offer, place.request, for_exec=True)):
        lines = "".join(f"\n  {each}" for each in found).replace("the cluster", "a worker")
        fix = "Ask for less, or launch it without --pool."
        raise UsageError(f"The job does not fit the pool {request.pool}:{lines}", fix)
    _check_apart(request, pool, unfinished)
    notices = tuple(conflicts.notices(task, held.task)) if request.num_jobs > 1 else ()
    own = task.limits.over(Limits(max_duration=config.limits.max_duration))
    if own != task.limits:
        notices += (f"The max_duration in config.yaml ends a job after {own.max_duration:g} s.",)
    warnings: tuple[str, ...] = () if pool.pool.size.most else (_EMPTY_POOL,)
    if place and task.survey.may_misfit:  # Loading the cloud takes time.
        cloud = registry.load(place.offer.cloud, config)
        warnings += misfits.failures(place.offer, place.request, cloud, task.survey)
    plan = JobsPlan(request.name, (), request.num_jobs, 0, notices=notices, warnings=warnings)
    terms = Terms(own, code=pool.stages[0].code)
    return Proposal(plan, (terms,), saved_pool_files(held.handle), held.task)


def _check_apart(request: JobsRequest, pool: Submission, unfinished: list[Task]) -> None:
    """Raise if jobs in the pool could write each other's files.

    A result that workers share is refused only where another job would write it too.
    """
    assert pool.pool
    task, workers, place = request.tasks[0], pool.stages[0].held.task, pool.stages[0].planned
    conflicts.check_own_copy(task, workers)
    if place:
        conflicts.check_outputs(task, place.offer)
    declared = [path for other in unfinished for path in other.results]
    results = {
        path: destination
        for path, destination in task.results.items()
        if request.num_jobs > 1 or any(node_paths.overlap(path, each) for each in declared)
    }
    contested = replace(task, results=results)
    conflicts.check_results(contested, workers)
    if pool.pool.size.most > 1 and (paths := conflicts.meets_other_machines(contested, place)):
        raise UsageError(
            f"The pool's workers may be on one computer, so its jobs would share {paths[0]}.",
            "Write that result in the workdir, with a relative path.",
        )
    if _asks_for_packing(request, (place.offer.gpu_count or 0) if place else 0):
        conflicts.check_packing(task)


def _asks_for_packing(request: JobsRequest, gpus: float) -> bool:
    """Return whether several trials would run side by side on a machine with these GPUs."""
    return bool(request.trial_gpus and request.num_jobs > 1 and 2 * request.trial_gpus <= gpus)


def _notices(request: JobsRequest, plans: tuple[Plan, ...]) -> Iterator[str]:
    """Yield what the user must know about how the jobs are run and recovered."""
    for task, plan in zip(request.tasks, plans, strict=True):
        if task.recovery and task.recovery.runs_once:
            yield "With job_recovery none, a job whose machine is lost fails and is not run again."
        checkpoints.check_fit(task, plan)
        if request.num_jobs > 1:
            yield from conflicts.notices(task, task)
        if not plan.choices:
            hours = (task.recovery or Recovery()).max_wait / 3600
            yield f"With no capacity, it waits up to {hours:.3g} h (job_recovery.max_wait)."
            yield "With no offer now, the first one seen sets the ceiling. max_hourly_cost caps it."


def read_pool_files(task: Task) -> PoolFiles:
    """Return the present state of a pool's local files."""
    files = {}
    for source in node_paths.local_sources(task).values():
        upload = transfer.Upload.of(source, "")
        files[str(source)] = {
            name: (signature, content_mark(upload.path(name), signature))
            for name, signature in code_files(upload.files).items()
        }
    return PoolFiles(Path.cwd(), next(iter(task.sources), None), files)


def save_pool_files(sources: PoolFiles, handle: str) -> None:
    """Store that state in the pool's snapshot."""
    if sources.files:
        (snapshot.folder(handle) / _POOL_FILES).write_text(json.dumps(codec.encode(sources)))


def saved_pool_files(handle: str) -> PoolFiles | None:
    """Return the state that the pool's snapshot holds, if any."""
    file = snapshot.folder(handle) / _POOL_FILES
    return codec.decode(PoolFiles, json.loads(file.read_text())) if file.exists() else None


def mention_pool_edits(pool: str, sources: PoolFiles, report: Report) -> None:
    """Warn of each of the pool's local folders that has changed since it was applied."""
    for source, before in sources.files.items():
        with suppress(TaskError):  # It has been moved, or cannot be read.
            if _is_edited(transfer.Upload.of(Path(source), ""), before):
                file = shlex.quote(str(sources.task_file or "POOL_FILE"))
                where = "" if sources.folder == Path.cwd() else f" in {sources.folder}"
                text = (
                    f"{source} has changed since the pool {pool} was applied, and this job runs "
                    f"the old files. Run `sky-ext jobs pool apply -p {pool} {file}`{where}, with "
                    "the same flags as before, to send them."
                )
                report(Notice(text, warning=True))


def _is_edited(upload: transfer.Upload, before: Mapping[str, tuple[str, ...]]) -> bool:
    """Return whether a file has changed. A mere touch is no edit, and nor is a fetched result."""
    now = code_files(upload.files)
    with closing(DownloadIndex(create=False)) as index:
        for name in before.keys() | now.keys():
            path, (signature, content) = upload.path(name), before.get(name, ("", ""))
            if now.get(name) == signature:
                continue
            download = index.get(os.path.realpath(path))
            if download and download.ours and now.get(name, download.here) == download.here:
                continue
            if not (signature and name in now and content_mark(path, now[name]) == content):
                return True
    return False
