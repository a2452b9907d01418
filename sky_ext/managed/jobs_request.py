"""Checks what a `jobs launch` or `jobs pool apply` asks for, before anything is planned.

The second half checks pipelines. Every task's local files are copied at submission, so an earlier
task's results that arrive here later never reach it. It must not run on an old copy of them.
"""

from __future__ import annotations

import itertools
import math
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from sky_ext import names
from sky_ext.agent import filesystem
from sky_ext.agent.sync.downloads import split_pattern
from sky_ext.cluster import conflicts
from sky_ext.errors import TaskError, UsageError
from sky_ext.task import node_paths, variables
from sky_ext.task.policies import MAX_MACHINES
from sky_ext.task.task import Task

MAX_JOBS = 10_000
DEFAULT_PARALLEL = 4

_BEFORE_OUTPUT = re.compile(r"(>|\b(mkdir|tee|touch|echo)( +-\w+)*|--(out|save)[\w-]*=?)[ \"']*$")


@dataclass(frozen=True)
class JobsRequest:
    """What one command asks for: a job, a pipeline, a sweep or a pool."""

    name: str
    tasks: tuple[Task, ...]
    copies: int = 1
    sweep: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    max_parallel: int | None = None
    trial_gpus: float | None = None
    pool: str | None = None  # Its jobs go to this pool.
    accept_unenforced: bool = False
    blue_green: bool = False  # This applies to a request that describes a pool.
    first_job: int | None = None  # This is its first id, where another computer gives those out.

    @property
    def num_jobs(self) -> int:
        return self.copies * math.prod(map(len, self.sweep.values()))

    @property
    def is_sweep(self) -> bool:
        return bool(self.sweep) or self.copies > 1

    def grid(self) -> list[dict[str, str]]:
        """Return each job's swept values. The last variable changes fastest."""
        rows = itertools.product(*self.sweep.values())
        return [dict(zip(self.sweep, row, strict=True)) for row in rows for _ in range(self.copies)]


def check(request: JobsRequest) -> tuple[JobsRequest, list[str]]:
    """Return the request as it will be run, and warnings about what it leaves out."""
    _check_counts(request)
    tasks, warnings = request.tasks, []
    if tasks[1:] and (request.is_sweep or request.pool):
        what = "go to a pool" if request.pool else "be swept"
        raise UsageError(f"A pipeline cannot {what}.", "Put its steps in the `run` of one task.")
    for task in tasks:
        if task.pool:
            raise TaskError("The task describes a pool.", "Use `sky-ext jobs pool apply`.")
        if not (task.run or (task.setup and not request.pool)):
            raise TaskError("The task has nothing to run.", "Give it `run`, or a command.")
        _check_sweep(task, request.sweep, bool(request.pool))
        if request.is_sweep and not request.pool:
            conflicts.check_own_copy(task, task)
            if request.num_jobs > 1:
                conflicts.check_results(task, task)
        if task.service:
            warnings.append("`service` is ignored. `sky-ext serve up` makes a service.")
    warnings += check_pipeline(tasks)
    if request.pool:
        task = tasks[0]
        mounts = task.file_mounts or task.buckets or task.volumes
        parts = {"setup": task.setup, "workdir": task.workdir, "mounts": mounts}
        if ignored := [key for key, given in parts.items() if given]:
            warnings.append(f"A job in a pool uses the pool's {', '.join(ignored)}, not its own.")
        if task.limits.max_cost is not None:
            raise UsageError(
                "A job in a pool rents nothing, so max_cost cannot bound it.",
                "Give the pool a max_cost, or the job a max_duration.",
            )
        bare = replace(task, setup=None, workdir=None, file_mounts={}, buckets=(), volumes={})
        tasks = (bare,)
    # The task has a notice of its own for a name that tells by itself.
    told = {name for task in tasks for name in variables.secret_like(task.envs)}
    swept = ({name: value} for name, values in request.sweep.items() for value in values)
    if exposed := sorted({name for env in swept for name in variables.secret_like(env)} - told):
        warnings.append(variables.secret_advice(exposed))
    unswept = (
        replace(task, envs={k: v for k, v in task.envs.items() if k not in request.sweep})
        for task in tasks
    )
    return replace(request, tasks=tuple(unswept)), warnings


def check_pool(request: JobsRequest) -> tuple[JobsRequest, list[str]]:
    """Return a pool's request as it will be applied, and warnings about what it leaves out."""
    names.check(request.name, "pool")
    task, warnings = request.tasks[0], []
    if not task.pool:
        raise TaskError("The pool has no size.", "Add `pool: {workers: N}`, or pass --workers N.")
    if task.results:
        raise TaskError("A pool has no results.", "Declare them in the jobs that you send to it.")
    if task.limits.max_duration is not None:
        raise TaskError("A pool has no max_duration.", "Give it to the jobs, or use max_cost.")
    conflicts.check_own_copy(Task(), task)
    if task.run:
        warnings.append("The pool's `run` is ignored: its workers run the jobs that you send.")
    return replace(request, tasks=(replace(task, run=None),)), warnings


def _check_counts(request: JobsRequest) -> None:
    """Raise for a bad name, or for a number of jobs, machines or GPUs that is out of range."""
    if not request.tasks:
        raise UsageError("There is no task.", "Give a task, or a list of them for a pipeline.")
    if not request.name.isprintable() or not 0 < len(request.name) <= names.MAX_NAME:
        fix = f"Use 1 to {names.MAX_NAME} printable characters."
        raise UsageError(f"{request.name[:80]!r} is not a job's name.", fix)
    if request.name.isdigit():
        raise UsageError(f"The name {request.name} would be taken for an id.", "Add a letter.")
    if not 0 < request.num_jobs <= MAX_JOBS or request.copies < 1:
        raise UsageError(
            f"That makes {request.num_jobs:,} jobs, and one command takes 1 to {MAX_JOBS:,}.",
            "Change --num-jobs or --sweep.",
        )
    if request.max_parallel is not None and not 0 < request.max_parallel <= MAX_MACHINES:
        raise UsageError(f"--max-parallel must be 1 to {MAX_MACHINES}.", "It counts machines.")
    if request.pool and request.max_parallel:
        raise UsageError("A pool has a size of its own.", "Leave out --max-parallel.")
    if (gpus := request.trial_gpus) is not None and not (gpus > 0 and gpus // 1 in (0, gpus)):
        raise UsageError(f"A trial cannot take {gpus:g} GPUs.", "Give a whole number, or 0.5.")


def _check_sweep(task: Task, sweep: Mapping[str, Sequence[str]], in_pool: bool) -> None:
    """Raise for a swept variable that is a secret, or is used in what the trials share."""
    shared = repr((task.setup, task.workdir, task.file_mounts, task.buckets, task.volumes))
    for name, values in sweep.items():
        use = rf"\$\{{?{re.escape(name)}\b"
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise UsageError(f"{name!r} is not a variable's name.", "Write --sweep LR=0.1,0.01.")
        if name in task.secrets:
            raise UsageError(
                f"{name} is a secret, and swept values are shown and stored.", "Rename it."
            )
        if any("\0" in value for value in values):
            raise UsageError(f"A value of {name} holds a NUL character.", "Remove it.")
        if not in_pool and re.search(use, shared):
            raise UsageError(
                f"{name} is swept, but setup or a mount uses it, and trials share those.",
                f"Use ${name} only in `run`, or launch a sweep for each of its values.",
            )
        if re.search(use, repr(task.results)):
            raise UsageError(
                f"{name} is swept, but `results` uses it.",
                "Leave it out there: each trial has its own workdir and its own results folder.",
            )


class _Overlap(NamedTuple):
    """A folder that a task is sent, and in which an earlier task's result arrives."""

    stage: int
    place: str  # This is the folder's path on the node.
    result: str  # This is the result's path or pattern in the folder.
    is_left_out: bool
    warning: str


def check_pipeline(tasks: Sequence[Task]) -> list[str]:
    """Refuse a task that counts on an earlier one's local results, and return warnings."""
    return [each.warning for each in _overlaps(tasks)]


def leave_out_old_results(tasks: Sequence[Task], snapshots: Sequence[Task]) -> None:
    """Remove old copies of earlier tasks' results from the snapshots.

    A task that reads them unseen by `check_pipeline` then fails, and does not succeed on old files.
    """
    for each in _overlaps(tasks):
        root = node_paths.local_sources(snapshots[each.stage])[each.place].resolve()
        old = root / each.result
        if not (each.is_left_out and old.parent.resolve().is_relative_to(root)):
            continue
        is_folder = old.is_dir() and not old.is_symlink()
        for path in list(old.rglob("*")) if is_folder else [old]:
            if path.is_symlink() or path.is_file():  # Folders stay, for a task that writes in them.
                path.unlink()


def _overlaps(tasks: Sequence[Task]) -> Iterator[_Overlap]:
    """Yield each place where a task is sent a folder in which an earlier result arrives."""
    for stage, task in enumerate(tasks):
        uploads = [(each.path, path) for each in task.buckets for path in each.uploads]
        for place, source in [*node_paths.local_sources(task).items(), *uploads]:
            for earlier in range(stage):
                for result in tasks[earlier].local_results:
                    if found := _judge(tasks, earlier, result, stage, place, source.resolve()):
                        yield found


def _judge(
    tasks: Sequence[Task], earlier: int, result: str, stage: int, place: str, source: Path
) -> _Overlap | None:
    """Return the overlap of one result and one folder, if any. Raise if the task may read it."""
    maker, task = tasks[earlier], tasks[stage]
    folder, name = maker.local_results[result].resolve(), _arrives_as(result)
    if not node_paths.overlap(str(arrival := folder / name), str(source)):
        return None
    first, second = (tasks[n].name or f"task {n}" for n in (earlier, stage))
    refusal = UsageError(
        f"{second} would run on the old copy of {arrival}, which the results of {first} fill: "
        "local files are copied when the pipeline is submitted.",
        f"Pass them through a bucket: give {first} `results: {{{result}: s3://BUCKET/run}}`, and "
        f"{second} `file_mounts: {{/input: s3://BUCKET/run}}`. If it does not read them, send "
        "them to a folder that it is not given.",
    )
    # The project's folder is sent for its code, and results often arrive in it too.
    is_project = Path.cwd().is_relative_to(source) or (
        isinstance(maker.workdir, Path) and maker.workdir.resolve() == source
    )
    is_sent = place in node_paths.local_sources(task)
    if not (is_project and is_sent and folder.is_relative_to(source)):
        raise refusal
    inside = arrival.relative_to(source).as_posix()
    there = node_paths.full(f"{place}/{inside}")
    has_bucket = any(node_paths.is_inside(there, each.path) for each in task.buckets)
    if not has_bucket and _reads(task, there, maker, result):
        raise refusal
    is_exact = name != "." and not filesystem.is_pattern(name)
    warning = (
        f"{second} {'is not sent' if is_exact else 'gets only the present copy of'} {arrival}, "
        f"where the results of {first} arrive. Tasks pass files through a bucket or volume."
    )
    return _Overlap(stage, place, inside, is_exact, warning)


def _reads(task: Task, there: str, maker: Task, result: str) -> bool:
    """Return whether `task` names, as an input, a file of the `result` that arrives `there`."""
    read = {path for path in _named(task, inputs_only=True) if _covers(there, path)}
    made = {path for path in _named(maker, inputs_only=False) if _covers(result, path)}
    is_own = any(node_paths.overlap(path, there) for path in task.results)
    if filesystem.is_pattern(there) or there == node_paths.WORKDIR:  # The project's files match.
        inputs = set(_named(maker, inputs_only=True))
        read, made = read - inputs, made - inputs
    if is_own or there == node_paths.WORKDIR:  # What only this task names may be its own.
        names = {posixpath.basename(path) for path in made}
        read = {path for path in read - {there} if posixpath.basename(path) in names}
    return bool(read)


def _arrives_as(result: str) -> str:
    """Return the path or pattern of a result's files in their destination."""
    return "/".join(split_pattern(result)[1]) or posixpath.basename(result)


def _covers(pattern: str, path: str) -> bool:
    """Return whether the path is a match of the pattern, or lies inside one."""
    depth = node_paths.full(pattern).replace("/**", "").count("/")
    is_match = node_paths.overlap(pattern, path) and path.count("/") >= depth
    return is_match and ("**" not in pattern or Path(path).match(posixpath.basename(pattern)))


def _named(task: Task, inputs_only: bool) -> Iterator[str]:
    """Yield the paths in a task's scripts and variables, and in the files that those name."""
    own = "\n".join([task.setup or "", task.run or "", *task.envs.values()])
    for text in (own, *node_paths.named_scripts(own, task).values()):
        for word in node_paths.words(text):
            before = word.string[max(0, word.start() - 40) : word.start()]
            # In a program, a bare word is a variable rather than a path.
            is_path = text is own or "/" in word[0] or before.endswith(("'", '"'))
            is_output = inputs_only and _BEFORE_OUTPUT.search(before)
            if is_path and word[0].strip("*?./") and not is_output:
                yield node_paths.full(word[0])
