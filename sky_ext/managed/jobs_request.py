"""Checks what a `jobs launch` or `jobs pool apply` asks for, before anything is planned."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from sky_ext import names
from sky_ext.cluster import conflicts
from sky_ext.errors import TaskError, UsageError
from sky_ext.managed import pipelines
from sky_ext.task import variables
from sky_ext.task.policies import MAX_MACHINES
from sky_ext.task.task import Task

MAX_JOBS = 10_000
DEFAULT_PARALLEL = 4
_SHARED_KEYS = {"workdir", "file_mounts", "volumes"}
_OWN_KEYS = ("results", "checkpoints", "metrics")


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
    # Each of these configurations is crossed with `sweep`. A name that one lacks keeps its value.
    rows: tuple[Mapping[str, str], ...] = ()
    depends_on: tuple[int, ...] = ()
    first_job: int | None = None  # This is its first id, where another computer gives those out.

    @property
    def num_jobs(self) -> int:
        return self.copies * (len(self.rows) or 1) * math.prod(map(len, self.sweep.values()))

    @property
    def is_sweep(self) -> bool:
        return bool(self.sweep or self.rows) or self.copies > 1

    @property
    def swept(self) -> dict[str, tuple[str, ...]]:
        """Return the values that each swept variable takes."""
        columns = dict.fromkeys(name for row in self.rows for name in row)
        listed = {name: dict.fromkeys(r[name] for r in self.rows if name in r) for name in columns}
        return {name: tuple(values) for name, values in {**listed, **self.sweep}.items()}

    def grid(self) -> list[dict[str, str]]:
        """Return each job's swept values. The last variable changes fastest."""
        points = itertools.product(self.rows or [{}], itertools.product(*self.sweep.values()))
        each = [{**row, **dict(zip(self.sweep, point, strict=True))} for row, point in points]
        return [values for values in each for _ in range(self.copies)]


def check(request: JobsRequest) -> tuple[JobsRequest, list[str]]:
    """Return the request as it will be run, and warnings about what it leaves out."""
    check_counts(request)
    request = _with_whole_rows(request)
    tasks, warnings, sweep = request.tasks, [], request.swept
    if tasks[1:] and (request.is_sweep or request.pool):
        what = "go to a pool" if request.pool else "be swept"
        raise UsageError(f"A pipeline cannot {what}.", "Put its steps in the `run` of one task.")
    for task in tasks:
        if task.pool:
            raise TaskError("The task describes a pool.", "Use `sky-ext jobs pool apply`.")
        if not (task.run or (task.setup and not request.pool)):
            raise TaskError("The task has nothing to run.", "Give it `run`, or a command.")
        _check_sweep(task, sweep, bool(request.pool))
        if request.is_sweep and not request.pool:
            conflicts.check_own_copy(task, task)
            if request.num_jobs > 1:
                conflicts.check_results(task, task)
        if task.service:
            warnings.append("`service` is ignored. `sky-ext serve up` makes a service.")
    tasks, said = pipelines.link(tasks)
    warnings += said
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
    swept = ({name: value} for name, values in sweep.items() for value in values)
    if exposed := sorted({name for env in swept for name in variables.secret_like(env)} - told):
        warnings.append(variables.secret_advice(exposed))
    unswept = (
        replace(task, envs={k: v for k, v in task.envs.items() if k not in sweep}) for task in tasks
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


def _with_whole_rows(request: JobsRequest) -> JobsRequest:
    """Give each configuration the task's own values for what it leaves open."""
    columns = dict.fromkeys(name for row in request.rows for name in row)
    if both := columns.keys() & request.sweep.keys():
        raise UsageError(f"The list of trials and --sweep both give {min(both)}.", "Remove one.")
    own, rows = request.tasks[0].envs, []
    for row in request.rows:
        values = {name: row.get(name, own.get(name)) for name in columns}
        rows.append({name: value for name, value in values.items() if value is not None})
    return replace(request, rows=tuple(rows))


def check_counts(request: JobsRequest) -> None:
    """Raise for a bad name, or for a number of jobs, machines or GPUs that is out of range."""
    if not request.tasks:
        raise UsageError("There is no task.", "Give a task, or a list of them for a pipeline.")
    if not request.name.isprintable() or not 0 < len(request.name) <= names.MAX_NAME:
        fix = f"Use 1 to {names.MAX_NAME} printable characters."
        raise UsageError(f"{request.name[:80]!r} is not a job's name.", fix)
    if request.name.isdigit() or names.are_ids(request.name):
        raise UsageError(f"The name {request.name} would be taken for an id.", "Add a letter.")
    if not 0 < request.num_jobs <= MAX_JOBS or request.copies < 1:
        raise UsageError(
            f"That makes {request.num_jobs:,} jobs, and one command takes 1 to {MAX_JOBS:,}.",
            "Change --num-jobs, --sweep or --sweep-file.",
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
        filled = {*task.keys_filled_from(name)} if task.filled else set()
        if not in_pool and (re.search(use, shared) or filled & _SHARED_KEYS):
            raise UsageError(
                f"{name} is swept, but setup or a mount uses it, and trials share those.",
                f"Use ${name} only in `run`, or launch a sweep for each of its values.",
            )
        for key in _OWN_KEYS:
            if key in filled or re.search(use, repr(getattr(task, key))):
                raise UsageError(
                    f"{name} is swept, but `{key}` uses it.",
                    f"Leave it out there: each trial has its own workdir and its own {key}.",
                )
