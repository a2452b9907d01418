"""A task as the state file may hold it: of its secrets, only the names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from sky_ext.task.model import GitSource, Task

_REGISTRY = "SKYPILOT_DOCKER_"  # needed only for the pull


@dataclass(frozen=True)
class StoredTask:
    task: Task
    secret_names: tuple[str, ...] = ()

    @classmethod
    def of(cls, task: Task) -> StoredTask:
        envs = {key: value for key, value in task.envs.items() if key != f"{_REGISTRY}PASSWORD"}
        blank = replace(task, envs=envs, secrets={}, registry_login=None, notices=(), notify=None)
        blank = replace(blank, sources=())
        masks = {value: f"${{{name}}}" for name, value in task.secrets.items() if value}
        names = tuple(name for name in task.secrets if not name.startswith(_REGISTRY))
        return cls(_in_url(blank, masks), names)

    def restored(self, secrets: Mapping[str, str]) -> Task:
        """The task, with those of these secrets that are its own."""
        own = {name: secrets[name] for name in self.secret_names if name in secrets}
        values = {f"${{{name}}}": value for name, value in own.items()}
        return _in_url(replace(self.task, secrets=own), values)


@dataclass(frozen=True)
class HeldTask:
    """A task to be run later, and perhaps many times. Its local paths lead into a snapshot."""

    stored: StoredTask
    handle: str  # names the snapshot, and the secrets in the controller's memory
    # By secret: the file that had its value. With None, a variable of its name must supply it.
    sources: Mapping[str, Path | None] = field(default_factory=dict)
    # By secret: what recognises its value, salted with the handle. Version 0.1 stored none.
    fingerprints: Mapping[str, str] = field(default_factory=dict)

    @property
    def task(self) -> Task:
        """Without its secrets."""
        return self.stored.task


def _in_url(task: Task, replacements: Mapping[str, str]) -> Task:
    if not isinstance(source := task.workdir, GitSource):
        return task
    url = source.url
    for old in sorted(replacements, key=len, reverse=True):
        url = url.replace(old, replacements[old])
    return replace(task, workdir=replace(source, url=url))
