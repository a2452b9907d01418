"""A validated task, the functions that read one, and the forms in which one is stored."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sky_ext.task import top_level
from sky_ext.task.spec import (
    Arrival,
    Bucket,
    Checkpoints,
    GitSource,
    Limits,
    PoolSize,
    Recovery,
    RegistryLogin,
    Resources,
    ServiceSpec,
    Survey,
)
from sky_ext.task.top_level import Label

_REGISTRY = "SKYPILOT_DOCKER_"  # The secrets with this prefix are needed only for the pull.


@dataclass(frozen=True)
class Task:
    """What to run, and on what kind of machines."""

    name: str | None = None
    run: str | None = None
    setup: str | None = None
    num_nodes: int | None = None  # With None, a new cluster gets one node, and `exec` uses one.
    workdir: Path | GitSource | None = None
    envs: Mapping[str, str] = field(default_factory=dict)
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    file_mounts: Mapping[str, Path] = field(default_factory=dict)  # The keys are paths on the node.
    buckets: tuple[Bucket, ...] = ()
    volumes: Mapping[str, str] = field(default_factory=dict)  # It maps paths to volumes' names.
    candidates: tuple[Resources, ...] = (Resources(),)  # Any one of these will do.
    ordered: bool = False  # Earlier candidates win over cheaper ones.
    limits: Limits = field(default_factory=Limits)
    registry_login: RegistryLogin | None = None
    cloud_settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    notices: tuple[str, ...] = ()  # Each is one line, such as about a key that is ignored.
    # The keys are paths on the head.
    results: Mapping[str, Path | Bucket] = field(default_factory=dict)
    notify: str | None = field(default=None, repr=False)  # A webhook's URL is a secret.
    race: int | None = None  # This many offers may be rented at once. None follows config.yaml.
    race_after: float | None = None  # A race waits this many seconds between its attempts.
    service: ServiceSpec | None = None
    recovery: Recovery | None = None
    pool: PoolSize | None = None
    # A controller can find the secrets again in these files: the task file and the env files.
    sources: tuple[Path, ...] = field(default=(), compare=False)
    # The results' folders are on these mount points. If one is unmounted, nothing is written there.
    drives: tuple[Path, ...] = field(default=(), compare=False)
    survey: Survey = field(default=Survey(), compare=False)  # A launch fills it in before it plans.
    checkpoints: Checkpoints | None = None
    metrics: str | None = None  # This is a file's path on the head, which starts with `~` or `/`.
    # Earlier tasks' results arrive in folders that it mounts. managed/pipelines.py sets this.
    arrivals: tuple[Arrival, ...] = ()
    # These of its results also hold the files that earlier tasks made there. It sets this too.
    continued: tuple[str, ...] = ()
    # By key, these variables were filled in as it was read. With None, that is not known.
    filled: Mapping[str, tuple[str, ...]] | None = field(default=None, compare=False)
    # In a snapshot, the workdir is a copy of this folder. Older releases stored none.
    origin: Path | None = field(default=None, compare=False)

    @property
    def cluster_notices(self) -> tuple[str, ...]:
        """Return the notices for `launch` and `exec`, which recover no job."""
        why = "Only `sky-ext jobs launch` waits for capacity and recovers a job."
        keys = self.recovery.keys if self.recovery else ()
        return (*self.notices, *(f"{key} is ignored. {why}" for key in keys))

    @property
    def local_results(self) -> dict[str, Path]:
        return {path: place for path, place in self.results.items() if isinstance(place, Path)}

    def with_origin(self) -> Task:
        """Return the task with a note of where its workdir is, for when that is copied."""
        return replace(
            self, origin=self.workdir.resolve() if isinstance(self.workdir, Path) else None
        )

    def keys_filled_from(self, name: str) -> list[str]:
        """Return the keys whose paths hold a variable's value, which is then too late to change."""
        if self.filled is not None:
            return [key for key, names in self.filled.items() if name in names]
        paths = {
            "workdir": isinstance(self.workdir, GitSource) and vars(self.workdir),
            "file_mounts": (self.file_mounts, self.buckets),
            **{key: getattr(self, key) for key in ("volumes", "results", "checkpoints", "metrics")},
        }
        value = re.escape(self.envs.get(name) or f"${{{name}}}")
        return [key for key, each in paths.items() if re.search(rf"\W{value}\W", repr(each))]

    @staticmethod
    def from_yaml(path: str | os.PathLike[str], **overrides: Any) -> Task:
        """Read a task file. Overrides are named as its keys: `infra="runpod"`, `envs={...}`."""
        return read_file(Path(path), overrides)

    @staticmethod
    def from_dict(mapping: Mapping[str, Any], **overrides: Any) -> Task:
        """Read a mapping with a task file's keys."""
        return read_mapping(mapping, overrides)


def read_file(path: Path, overrides: Mapping[str, Any], *, label: Label = str) -> Task:
    """Read a task file. `label` gives what messages call an override, such as its flag."""
    return Task(**top_level.fields_of_file(path, overrides, label))


def read_mapping(
    mapping: Mapping[str, Any], overrides: Mapping[str, Any], *, label: Label = str
) -> Task:
    """Read a mapping with a task file's keys."""
    return Task(**top_level.fields_of_mapping(mapping, overrides, label))


def read_pipeline(
    path: Path, overrides: Mapping[str, Any], *, label: Label = str
) -> tuple[str | None, list[Task]]:
    """Read a file of one or more tasks. Return the pipeline's name, if any, and the tasks."""
    name, tasks = top_level.fields_of_pipeline(path, overrides, label)
    return name, [Task(**each) for each in tasks]


@dataclass(frozen=True)
class StoredTask:
    """A task as the state file may hold it, with only the names of its secrets."""

    task: Task
    secret_names: tuple[str, ...] = ()

    @classmethod
    def of(cls, task: Task) -> StoredTask:
        envs = {key: value for key, value in task.envs.items() if key != f"{_REGISTRY}PASSWORD"}
        blank = replace(
            task, envs=envs, secrets={}, registry_login=None, notices=(), notify=None, sources=()
        )
        masks = {value: f"${{{name}}}" for name, value in task.secrets.items() if value}
        names = tuple(name for name in task.secrets if not name.startswith(_REGISTRY))
        return cls(_in_url(blank, masks), names)

    def restored(self, secrets: Mapping[str, str]) -> Task:
        """Return the task, with those of these secrets that are its own."""
        own = {name: secrets[name] for name in self.secret_names if name in secrets}
        values = {f"${{{name}}}": value for name, value in own.items()}
        return _in_url(replace(self.task, secrets=own), values)


@dataclass(frozen=True)
class HeldTask:
    """A task to be run later, and perhaps many times. Its local paths lead into a snapshot."""

    stored: StoredTask
    handle: str  # It names the snapshot, and the secrets in the controller's memory.
    # Each secret's value came from this file. With None, a variable of its name must supply it.
    sources: Mapping[str, Path | None] = field(default_factory=dict)
    # Each secret's value is recognised by this hash, salted with the handle. 0.1 stored none.
    fingerprints: Mapping[str, str] = field(default_factory=dict)

    @property
    def task(self) -> Task:
        """Return the task without its secrets."""
        return self.stored.task


def _in_url(task: Task, replacements: Mapping[str, str]) -> Task:
    """Replace texts in the URL of a git workdir, which may hold a secret."""
    if not isinstance(source := task.workdir, GitSource):
        return task
    url = source.url
    for old in sorted(replacements, key=len, reverse=True):
        url = url.replace(old, replacements[old])
    return replace(task, workdir=replace(source, url=url))
