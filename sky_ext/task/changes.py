"""Lays overrides over a task that has been read already, as a rerun does, and names what differs.

The task file may be gone or edited by then, so nothing here reads it.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sky_ext.errors import UsageError
from sky_ext.names import first_few
from sky_ext.task import mounts, policies, resources, top_level, variables
from sky_ext.task.forms import Fields
from sky_ext.task.parsing import ProblemReport
from sky_ext.task.spec import GitSource, Limits, Recovery, Resources
from sky_ext.task.task import Task
from sky_ext.task.top_level import Label
from sky_ext.task.variables import Variables

_FIXED = {
    "name": "A rerun keeps the job's id and name",
    "results": "A rerun's results replace those of the earlier run, in the same place",
    "notify": "A rerun keeps the job's webhook",
}
_OF_WORKDIR = ("workdir", "git_url", "git_ref")
_PLAIN = ("num_nodes", "setup", "run", "race", "race_after")
_RECOVERY_FIELDS = {"max_restarts_on_errors": "max_restarts", "recover_on_exit_codes": "exit_codes"}
_WORDS = {"accelerator": "gpus", "memory_gb": "memory", "disk_gb": "disk_size"}
_WORDS |= {"idle_seconds": "autostop", "strategy": "job_recovery"}
_TIMES = ("idle_seconds", "max_duration", "gpu_idle", "max_wait", "keep_failed", "race_after")


@dataclass(frozen=True)
class Changes:
    """Overrides that have been read."""

    flags: Fields
    envs: Mapping[str, str]
    secrets: Mapping[str, str]

    @classmethod
    def read(cls, overrides: Mapping[str, Any], label: Label = str) -> Changes:
        """Read overrides that are named as a task's keys. `label` gives their names in messages."""
        for key, why in _FIXED.items():
            if overrides.get(key):
                raise UsageError(f"{why}, so it takes no {label(key)}.", "Use `jobs launch`.")
        report = ProblemReport("The command", UsageError)
        flags = top_level.read_overrides(overrides, label, report)
        given = Variables(report, offline=False)
        for key in ("envs", "secrets"):
            given.add(flags.pop(key, None), 0, secret=key == "secrets")
        given.require_values()
        report.raise_problems()
        if report.notices:
            raise UsageError(report.notices[0], "Leave it out.")
        return cls(flags, given.known(secret=False), given.known(secret=True))

    @property
    def has_workdir(self) -> bool:
        return any(key in self.flags for key in _OF_WORKDIR)

    def without_workdir(self) -> Changes:
        flags = copy.copy(self.flags)
        for key in _OF_WORKDIR:
            flags.pop(key, None)
        flags.nodes = {key: node for key, node in flags.nodes.items() if key not in _OF_WORKDIR}
        return replace(self, flags=flags)

    def limits_over(self, task: Task) -> Limits:
        return policies.build_limits(self.flags).over(task.limits)

    def over(self, task: Task) -> Task:
        """Return the task with all changes but the variables, and with notices about them."""
        flags, report = self.flags, ProblemReport("The command", UsageError)
        candidates = resources.overridden(task.candidates, flags, report)
        gpus = flags.get("gpus", flags.get("accelerators"))
        changed = replace(
            task,
            **{key: flags[key] for key in _PLAIN if key in flags},
            workdir=self._workdir(task, report),
            candidates=candidates,
            ordered=len(candidates) > 1 and (task.ordered or bool(gpus and gpus.ordered)),
            limits=self.limits_over(task),
            recovery=self._recovery(task, report),
            cloud_settings=top_level.cloud_settings({"config": task.cloud_settings}, flags),
        )
        report.raise_problems()
        if task.filled and "workdir" in flags:
            changed = replace(changed, filled={**task.filled, "workdir": ()})
        return replace(changed, notices=report.notices)

    def _workdir(self, task: Task, report: ProblemReport) -> Path | GitSource | None:
        if not self.has_workdir:
            return task.workdir
        own = Fields()
        if isinstance(task.workdir, GitSource):
            own["workdir"] = source = Fields()
            source.update(vars(task.workdir))
        return mounts.Mounts(Variables(report, False), report, False).workdir(own, self.flags)

    def _recovery(self, task: Task, report: ProblemReport) -> Recovery | None:
        if not (read := policies.build_recovery(Fields(), self.flags, report)):
            return task.recovery
        given = self.flags.get("job_recovery", self.flags.get("spot_recovery")) or ()
        keys = ["strategy"] if isinstance(given, str) else given
        fields = [_RECOVERY_FIELDS.get(key, key) for key in keys]
        return replace(task.recovery or Recovery(), **{key: getattr(read, key) for key in fields})


def of_machines(task: Task) -> tuple[object, ...]:
    """Return the parts of a task that decide what is rented for it, and at what price."""
    how = (task.race, task.race_after, task.cloud_settings, task.limits.max_cost)
    return (task.candidates, task.ordered, task.num_nodes or 1, *how)


def of_variable(name: str, before: Sequence[str | None], after: str) -> str:
    """Return the line for a variable that some jobs had these values of. Secrets are masked."""
    *old, new = (each and variables.masked({name: each})[name] for each in (*before, after))
    return line(name, first_few([_text(each) for each in old]), new)


def by_task(tasks: Sequence[Task], first: int, texts: Iterable[Iterable[str]]) -> list[str]:
    """Return the texts of a pipeline's tasks from the index `first` on, each with whose it is."""
    whose: dict[str, list[str]] = {}
    for index, (task, own) in enumerate(zip(tasks, texts, strict=True), first):
        for text in own:
            whose.setdefault(text, []).append(title(task, index))
    return [f"{text} ({', '.join(names)})" if tasks[1:] else text for text, names in whose.items()]


def title(task: Task, index: int) -> str:
    return task.name or f"task {index + 1}"


def differences(old: Task, new: Task) -> Iterator[str]:
    """Yield a line for each change, apart from those of the variables and the workdir."""
    before, after = _facts(old), _facts(new)
    yield from (line(key, before[key], after[key]) for key in after if before[key] != after[key])
    yield from (f"{key} is new" for key in ("setup", "run") if vars(old)[key] != vars(new)[key])
    if old.cloud_settings != new.cloud_settings:  # A setting may be private.
        yield "config is new"


def _facts(task: Task) -> dict[str, str]:
    """Return the task's resources, limits and recovery as texts, by the keys that users know."""
    own = {**vars(task.limits), **vars(task.recovery or Recovery()), "keys": None}
    own.update(num_nodes=task.num_nodes or 1, race=task.race, race_after=task.race_after)
    every = {key: [getattr(each, key) for each in task.candidates] for key in vars(Resources())}
    return {
        _WORDS.get(key, key): " or ".join(dict.fromkeys(_shown(key, each) for each in values))
        for key, values in {**every, **{key: [value] for key, value in own.items()}}.items()
    }


def _shown(key: str, value: object) -> str:
    if isinstance(value, tuple):
        return ("." if key == "min_cuda" else ", ").join(map(str, value)) or "unset"
    if key in _TIMES and isinstance(value, int | float):
        return f"{value:.10g} s" if value >= 0 else "off"
    return _text(value)


def line(name: str, before: object, after: object) -> str:
    return f"{name}: {_text(before)} -> {_text(after)}"


def _text(value: object) -> str:
    if value is None:
        return "unset"
    return f"{value:g}" if isinstance(value, float) else str(value)
