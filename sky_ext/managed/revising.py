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
from sky_ext.task.spec import GitSource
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
    new_workdirs: frozenset[int]  # The tasks with these indexes get the workdir that is given.
    lines: tuple[str, ...]  # These say what changes.
    notices: tuple[str, ...]
    warnings: tuple[str, ...]

    def sends_workdir(self, index: int) -> bool:
        """Return whether this task has a new workdir, which is a folder of this computer."""
        return index in self.new_workdirs and isinstance(self.tasks[index].workdir, Path)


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
    renewed = _new_workdirs(past, given, before)
    tasks += [
        _changed(before[at], past, request, at in renewed) for at in range(past.stage, len(before))
    ]
    is_changed = request.changes_machines or given.has_workdir or _has_own_secret(past, found)
    is_changed = is_changed or any(
        replace(new, notices=()) != task for task, new in zip(before, tasks, strict=True)
    )
    lines = _lines(past, request, before, tasks, renewed)
    warnings: list[str] = []
    if given.has_workdir:
        tasks, warnings = _with_new_workdir(past, tasks, renewed)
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
        renewed,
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


def _new_workdirs(past: Past, given: Changes, tasks: Sequence[Task]) -> frozenset[int]:
    """Return the indexes of the tasks that get the given workdir, which all had the same one.

    That is the workdir which the flags name, if a task had it, and otherwise the first task's.
    """
    running = range(past.stage, len(tasks))
    if not (given.has_workdir and tasks[1:]):
        return frozenset(running if given.has_workdir else ())
    title, again = past.submission.title, "Launch the pipeline again."
    named = [at for at, task in enumerate(tasks) if _is_named(task, given)]
    if named and named[-1] < past.stage and any(tasks[at].workdir for at in running):
        name = changes.title(tasks[named[-1]], named[-1])
        raise UsageError(
            f"That is the workdir of {name}, and of no task of {title} that would run.",
            f"Add --from {named[-1] + 1} to run {name} again, or give a later task's workdir.",
        )
    first = tasks[next((at for at in named if at in running), past.stage)]
    chosen = frozenset(at for at in running if _source(tasks[at]) == _source(first))
    others = [at for at in running if at not in chosen and tasks[at].workdir]
    if others and not (first.origin or isinstance(first.workdir, GitSource)):
        raise UsageError(f"It is not clear which tasks of {title} are to get this workdir.", again)
    if past.lacks_workdir and (
        gone := [at for at in others if isinstance(tasks[at].workdir, Path)]
    ):
        name = changes.title(tasks[gone[0]], gone[0])
        raise UsageError(f"{name} has another workdir, whose copy is no longer kept.", again)
    return chosen


def _source(task: Task) -> Path | GitSource | None:
    """Return where a stored task's workdir came from or, if that is not known, its copy."""
    return task.origin or task.workdir


def _is_named(task: Task, given: Changes) -> bool:
    """Return whether the flags name the folder or the repository that this task has."""
    if "workdir" in given.flags:
        return bool(task.origin and task.origin == given.over(task).with_origin().origin)
    source = task.workdir
    return isinstance(source, GitSource) and given.flags.get("git_url", source.url) == source.url


def _changed(task: Task, past: Past, request: RerunRequest, has_new_workdir: bool) -> Task:
    given = request.changes
    new = given.over(task).with_origin() if has_new_workdir else given.without_workdir().over(task)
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
    alone = given.without_workdir().over(Task())
    usage.review(alone, use, [*given.envs, *request.new_secrets])  # It raises for our variables.
    for keys, why in usage.unused(alone, use):
        raise UsageError(f"A rerun of {old.title} cannot use {', '.join(keys)}.", why)


def _check_checkpoints(past: Past, request: RerunRequest, old: Task, new: Task) -> None:
    """Refuse to go on from saves that have a folder for each of another number of nodes."""
    kept = [j for j in past.jobs if not reopening.starts_afresh(j, past.stage, request.fresh)]
    if (old.num_nodes or 1) != (new.num_nodes or 1) and any(job.saves.last for job in kept):
        raise UsageError(
            f"The checkpoints of {past.submission.title} were saved with num_nodes "
            f"{old.num_nodes or 1}, and each node gets its own back.",
            "Add --fresh to start without them, or leave out --num-nodes.",
        )


def _with_new_workdir(
    past: Past, tasks: Sequence[Task], renewed: frozenset[int]
) -> tuple[list[Task], list[str]]:
    """Read the new workdir as a launch would. Return the tasks with what that tells, and warnings.

    The mounts may be on another machine by now, so what was found out about them is kept.
    """
    config, found = reader.load(), list[Task]()
    linked, warnings = pipelines.link([new_files(task) for task in tasks])
    for index, (task, bare) in enumerate(zip(tasks, linked, strict=True)):
        if index not in renewed:
            found.append(task)
            continue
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
    past: Past,
    request: RerunRequest,
    before: Sequence[Task],
    after: Sequence[Task],
    renewed: frozenset[int],
) -> list[str]:
    """Return what changes, for people."""

    def of_task(index: int) -> Iterator[str]:
        task, new = before[index], after[index]
        for name, value in request.changes.envs.items():
            had = dict.fromkeys(job.values.get(name, task.envs.get(name)) for job in past.jobs)
            if list(had) != [value]:
                yield changes.of_variable(name, list(had), value)
        yield from changes.differences(task, new)
        if index in renewed:
            yield f"workdir: {new.workdir if isinstance(new.workdir, Path) else 'cloned from git'}"

    old, own = past.submission, map(of_task, range(past.stage, len(after)))
    lines = changes.by_task(after[past.stage :], past.stage, own)
    lines += [f"{name}: a new secret" for name in sorted(request.new_secrets)]
    for key in ("max_parallel", "trial_gpus"):
        if (count := getattr(request, key)) not in (None, getattr(old, key)):
            lines.append(changes.line(key, getattr(old, key), count))
    return lines
