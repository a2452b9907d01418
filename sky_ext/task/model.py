"""A validated task. Plain dataclasses, so that using one imports no validation library."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sky_ext.task.parts import (
    DEFAULT_DISK_GB,
    Accelerator,
    Amount,
    Bucket,
    GitSource,
    Limits,
    PoolSize,
    Recovery,
    RegistryLogin,
    Resources,
)
from sky_ext.task.service_spec import ServiceSpec

__all__ = [
    "DEFAULT_DISK_GB",
    "Accelerator",
    "Amount",
    "Bucket",
    "GitSource",
    "Limits",
    "PoolSize",
    "Recovery",
    "RegistryLogin",
    "Resources",
    "Task",
]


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
        from sky_ext.task import contents

        return Task(**contents.of_file(Path(path), overrides))

    @staticmethod
    def from_dict(mapping: Mapping[str, Any], **overrides: Any) -> Task:
        """Read a mapping with a task file's keys."""
        from sky_ext.task import contents

        return Task(**contents.of_mapping(mapping, overrides))
