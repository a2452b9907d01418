"""Works out what a rerun's changes make of a submission's tasks, and refuses what cannot hold."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sky_ext.cluster import conflicts, inventory, prepare
from sky_ext.config import reader
from sky_ext.controller import snapshot
from sky_ext.errors import UsageError
from sky_ext.managed import checkpoints, pipelines, reopening
from sky_ext.managed.reopening import Past
from sky_ext.planner import misfits
from sky_ext.state import rented
from sky_ext.state.managed import Submission
from sky_ext.task import changes, node_paths, resources, secrets, usage, variables
from sky_ext.task.changes import Changes
from sky_ext.task.task import HeldTask, Task

_OF_POOL = ("workdir", "file_mounts", "volumes")  # A job in a pool has the pool's.


@dataclass(frozen=True)
class RerunRequest:
    """What one command asks of some jobs that have ended."""

    ids: tuple[int, ...]
    changes: Changes
    start: str | None = None  # This is a task's name or number.
    fresh: bool = False
    max_parallel: int | None = None
    trial_gpus: float | None = None
    accept_unenforced: bool = False
    sources: tuple[Path, ...] = ()  # The secrets that are given can be found again in these.
    new_secrets: frozenset[str] = frozenset()  # None of the jobs has these yet.

    @property
    def changes_machines(self) -> bool:
        counts = (self.max_parallel, self.trial_gpus)
        return self.accept_unenforced or any(each is not None for each in counts)


@dataclass(frozen=True)
class Revision:
    """A submission's tasks as a rerun is to have them."""

    tasks: tuple[Task, ...]  # These have their secrets, and their results' places on this computer.
    secrets: Mapping[str, Mapping[str, str]]  # These are by the tasks' present handles.
    values: Mapping[str, str]  # These go over the trials' own.
    is_changed: bool  # Otherwise the submission's own tasks will do.
    has_workdir: bool  # The workdir is given anew.
    lines: tuple[str, ...]  # These say what changes.
    notices: tuple[str, ...]
    warnings: tuple[str, ...]

    @property
    def sends_workdir(self) -> bool:
        """Return whether the new workdir is a folder of this computer."""
        return self.has_workdir and isinstance(self.tasks[-1].workdir, Path)


def sorted_variables(request: RerunRequest, pasts: Sequence[Past]) -> RerunRequest:
    """Return the request with each variable as a secret if any of the jobs has it as one."""
    tasks = [stage.held for past in pasts for stage in past.submission.stages]
    known, given = {name for each in tasks for name in each.sources}, request.changes
    # A file of secrets may repeat the job's other variables.
    hidden = {
        name: value
        for name, value in given.secrets.items()
        if name in known or any(each.task.envs.get(name) != value for each in tasks)
    }
    hidden |= {name: value for name, value in given.envs.items() if name in known}
    envs = {name: value for name, value in given.envs.items() if name not in known}
    sorted_ = replace(given, envs=envs, secrets=hidden)
    return replace(request, changes=sorted_, new_secrets=frozenset(hidden.keys() - known))


def revise(past: Past, request: RerunRequest, is_rented: bool) -> Revision:
    """Apply a request to the tasks that run again. The earlier ones take only its limits."""
    old, given = past.submission, request.changes
    _check_use(past, request)
    found = {s.held.handle: snapshot.find_secrets(s.held, given.secrets) for s in old.stages}
    before = [_whole(s.held, found[s.held.handle], request, is_rented) for s in old.stages]
    tasks = [replace(task, limits=given.limits_over(task)) for task in before[: past.stage]]
    tasks += [_changed(task, past, request) for task in before[past.stage :]]
    is_changed = request.changes_machines or given.has_workdir or _has_own_secret(past, found)
    is_changed = is_changed or any(
        replace(new, notices=()) != task for task, new in zip(before, tasks, strict=True)
    )
    lines = dict.fromkeys(_lines(past, request, before, tasks))
    warnings: list[str] = []
    if given.has_workdir:
        tasks, warnings = _with_new_workdir(past, tasks)
    for task in tasks[past.stage :] if is_changed else ():
        prepare.check_inputs(task)
        checkpoints.check_keys(task)
    _check_checkpoints(past, request, before[past.stage], tasks[past.stage])
    notices = [notice for task in tasks[past.stage :] for notice in task.notices]
    for task in before[past.stage :]:
        with_values = replace(task, envs={**task.envs, **past.jobs[0].values})
        notices += usage.near_misses(with_values, given.envs, "rerun")
    if exposed := variables.secret_like(given.envs):
        notices.append(variables.secret_advice(exposed))
    values = {n: v for n, v in given.envs.items() if _differs(past, before[0], n, v)}
    return Revision(
        tuple(tasks),
        found,
        values if old.kind == "sweep" else {},
        is_changed,
        given.has_workdir,
        tuple(lines),
        tuple(dict.fromkeys(notices)),
        tuple(dict.fromkeys(warnings)),
    )


def new_files(task: Task) -> Task:
    """Return the task without the local files that a rerun always keeps, which are its mounts."""
    buckets = tuple(replace(each, uploads=()) for each in task.buckets)
    return replace(task, file_mounts={}, buckets=buckets)


def _whole(
    held: HeldTask, values: Mapping[str, str], request: RerunRequest, is_rented: bool
) -> Task:
    """Return a stored task with its secrets, and with its results' places on this computer."""
    task = secrets.put_back(held.stored, values)
    task = replace(task, sources=(*request.sources, *filter(None, held.sources.values())))
    if not is_rented:
        return task
    declared = rented.declared_results(held.handle)
    return replace(task, results={**task.results, **declared.results}, drives=declared.drives)


def _changed(task: Task, past: Past, request: RerunRequest) -> Task:
    given = request.changes
    new = given.over(task)
    if (login := new.registry_login) and "image_id" in given.flags:
        found = tuple(resources.from_registry(each, login) for each in new.candidates)
        new = replace(new, candidates=found)
    added = {name: given.secrets[name] for name in request.new_secrets}
    # Trials never share what a swept variable reaches, so it can change without their task.
    envs = {n: v for n, v in given.envs.items() if n in task.envs or not _is_swept(past, n)}
    for name in (*added, *(n for n, value in envs.items() if task.envs.get(n) != value)):
        _check_unfilled(new, name, past.submission)
    if swept := [name for name in added if any(name in job.values for job in past.jobs)]:
        cause = f"{swept[0]} is swept, and swept values are shown and stored."
        raise UsageError(cause, f"Give it with --env {swept[0]}.")
    kept = {name: value for name, value in task.envs.items() if name not in added}
    return replace(new, envs={**kept, **envs}, secrets={**task.secrets, **added})


def _is_swept(past: Past, name: str) -> bool:
    return all(name in job.values for job in past.jobs)


def _differs(past: Past, task: Task, name: str, value: str) -> bool:
    return any(job.values.get(name, task.envs.get(name)) != value for job in past.jobs)


def _has_own_secret(past: Past, found: Mapping[str, Mapping[str, str]]) -> bool:
    """Return whether some trials of an ended sweep get a value that the others must not."""
    held = past.submission.stages[0].held
    is_new = snapshot.with_fingerprints(held, found[held.handle]) != held
    return bool(is_new and held.fingerprints and not (past.is_whole or past.others_run))


def _check_unfilled(task: Task, name: str, submission: Submission) -> None:
    """Refuse a new value for a variable whose old value has become part of a path."""
    unused = ("service", *(_OF_POOL if submission.in_pool else ()))
    if keys := [key for key in task.keys_filled_from(name) if key not in unused]:
        raise UsageError(
            f"{name} was filled into `{keys[0]}` when {submission.title} was submitted, so a "
            "rerun would keep the old value there.",
            f"Use `sky-ext jobs launch --env {name}=...` to change it everywhere.",
        )


def _check_use(past: Past, request: RerunRequest) -> None:
    """Refuse the changes that would have no effect on jobs of this kind."""
    old, given = past.submission, request.changes
    if past.lacks_workdir and not given.has_workdir:
        raise UsageError(
            f"The files of {old.title} are no longer kept.",
            "Send them again with --workdir FOLDER, or launch it again.",
        )
    rents = given.flags.keys() & {"max_cost", "setup"} or request.accept_unenforced
    if old.in_pool and (given.has_workdir or rents):
        raise UsageError(
            f"The {old.title} is in the pool {old.in_pool}, whose workdir, setup and spending "
            "limits it uses.",
            f"Change those with `sky-ext jobs pool apply -p {old.in_pool}`, and then rerun it.",
        )
    if old.kind == "job" and (request.max_parallel, request.trial_gpus) != (None, None):
        cause = f"The {old.title} is not a sweep."
        raise UsageError(cause, "Leave out --max-parallel and --trial-gpus.")
    use: usage.Use = "pool job" if old.in_pool else "sweep" if old.kind == "sweep" else "job"
    alone = given.over(Task(workdir=old.stages[past.stage].held.task.workdir))
    for unused in usage.review(alone, use, [*given.envs, *request.new_secrets]):
        if unused.startswith(usage.IGNORED):
            what, _, why = unused.removeprefix(usage.IGNORED).partition(". ")
            raise UsageError(f"A rerun of {old.title} cannot use {what}.", why)


def _check_checkpoints(past: Past, request: RerunRequest, old: Task, new: Task) -> None:
    """Refuse to go on from saves that have a folder for each of another number of nodes."""
    kept = [j for j in past.jobs if not reopening.starts_afresh(j, past.stage, request.fresh)]
    if (old.num_nodes or 1) != (new.num_nodes or 1) and any(job.saves.last for job in kept):
        raise UsageError(
            f"The checkpoints of {past.submission.title} were saved with num_nodes "
            f"{old.num_nodes or 1}, and each node gets its own back.",
            "Add --fresh to start without them, or leave out --num-nodes.",
        )


def _with_new_workdir(past: Past, tasks: Sequence[Task]) -> tuple[list[Task], list[str]]:
    """Read the new workdir as a launch would. Return the tasks with what that tells, and warnings.

    The mounts may be on another machine by now, so what was found out about them is kept.
    """
    config, found = reader.load(), list(tasks[: past.stage])
    linked, warnings = pipelines.link([new_files(task) for task in tasks])
    for task, bare in zip(tasks[past.stage :], linked[past.stage :], strict=True):
        if past.submission.kind == "sweep":
            conflicts.check_own_copy(task, task)
        sent = inventory.take(bare, config, prepared=task, after=found)
        survey = misfits.surveyed(bare, sent).survey
        survey = replace(survey, upload_gb=max(survey.upload_gb, task.survey.upload_gb))
        in_mounts = [each for each in task.arrivals if _is_in_mount(each.place, task)]
        found.append(replace(task, survey=survey, arrivals=(*in_mounts, *bare.arrivals)))
        warnings += sent.warnings
    return found, warnings


def _is_in_mount(place: str, task: Task) -> bool:
    return any(node_paths.is_inside(place, each) for each in task.file_mounts)


def _lines(
    past: Past, request: RerunRequest, before: Sequence[Task], after: Sequence[Task]
) -> Iterator[str]:
    """Yield what changes, for people."""
    old, given = past.submission, request.changes
    for task, new in list(zip(before, after, strict=True))[past.stage :]:
        for name, value in given.envs.items():
            had = dict.fromkeys(job.values.get(name, task.envs.get(name)) for job in past.jobs)
            if list(had) != [value]:
                yield changes.of_variable(name, list(had), value)
        yield from changes.differences(task, new)
    yield from (f"{name}: a new secret" for name in sorted(request.new_secrets))
    if given.has_workdir:
        workdir = after[-1].workdir
        yield f"workdir: {workdir if isinstance(workdir, Path) else 'cloned from git'}"
    for key in ("max_parallel", "trial_gpus"):
        if (count := getattr(request, key)) not in (None, getattr(old, key)):
            yield changes.line(key, getattr(old, key), count)
