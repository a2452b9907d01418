"""A validated task. Plain dataclasses, so that using one imports no validation library.

Reads a task for a caller whose messages have their own names for overrides, such as flags.

A task as the state file may hold it: of its secrets, only the names.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sky_ext.task import top_level
from sky_ext.task.spec import (
    Bucket,
    GitSource,
    Limits,
    PoolSize,
    Recovery,
    RegistryLogin,
    Resources,
    ServiceSpec,
)
from sky_ext.task.top_level import Label


@dataclass(frozen=True)
class Task:
    name: str | None = None
    run: str | None = None
    setup: str | None = None
    num_nodes: int | None = None  # a new cluster gets 1; on an existing one, `exec` uses 1
    workdir: Path | GitSource | None = None
    envs: Mapping[str, str] = field(default_factory=dict)
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    file_mounts: Mapping[str, Path] = field(default_factory=dict)  # path on the node -> local
    buckets: tuple[Bucket, ...] = ()
    volumes: Mapping[str, str] = field(default_factory=dict)  # path on the node -> volume name
    candidates: tuple[Resources, ...] = (Resources(),)  # any one of these will do
    ordered: bool = False  # earlier candidates win over cheaper ones
    limits: Limits = field(default_factory=Limits)
    registry_login: RegistryLogin | None = None
    cloud_settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # from `config`
    notices: tuple[str, ...] = ()  # one line each: ignored hints, keys given twice
    results: Mapping[str, Path | Bucket] = field(default_factory=dict)  # by path on the head
    notify: str | None = field(default=None, repr=False)  # a webhook's URL, which is a secret
    race: int | None = None  # how many offers may be rented at once; None: as in config.yaml
    race_after: float | None = None  # seconds between one entrant of a race and the next
    service: ServiceSpec | None = None
    recovery: Recovery | None = None
    pool: PoolSize | None = None
    # The task file and the env files, in which a controller can find the secrets again.
    sources: tuple[Path, ...] = field(default=(), compare=False)
    # The mount points of its results' folders. If one is unmounted later, nothing is written there.
    drives: tuple[Path, ...] = field(default=(), compare=False)

    @property
    def cluster_notices(self) -> tuple[str, ...]:
        """For `launch` and `exec`."""
        ignored = "resources.job_recovery is ignored. `sky-ext jobs launch` recovers a job."
        return (*self.notices, ignored) if self.recovery else self.notices

    @property
    def local_results(self) -> dict[str, Path]:
        return {path: place for path, place in self.results.items() if isinstance(place, Path)}

    @staticmethod
    def from_yaml(path: str | os.PathLike[str], **overrides: Any) -> Task:
        """Read a task file. Overrides are named as its keys: `infra="runpod"`, `envs={...}`."""
        return read_file(Path(path), overrides)

    @staticmethod
    def from_dict(mapping: Mapping[str, Any], **overrides: Any) -> Task:
        """Read a mapping with a task file's keys."""
        return read_mapping(mapping, overrides)


def read_file(path: Path, overrides: Mapping[str, Any], *, label: Label = str) -> Task:
    return Task(**top_level.fields_of_file(path, overrides, label))


def read_mapping(
    mapping: Mapping[str, Any], overrides: Mapping[str, Any], *, label: Label = str
) -> Task:
    return Task(**top_level.fields_of_mapping(mapping, overrides, label))


def read_pipeline(
    path: Path, overrides: Mapping[str, Any], *, label: Label = str
) -> tuple[str | None, list[Task]]:
    name, tasks = top_level.fields_of_pipeline(path, overrides, label)
    return name, [Task(**each) for each in tasks]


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
