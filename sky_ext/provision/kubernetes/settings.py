"""The `kubernetes` section of config.yaml, in our spelling and in SkyPilot's."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import timedelta
from typing import Any, Literal

from sky_ext import gpus
from sky_ext.provision.kubernetes import patches

Selector = Mapping[str, str]  # These are labels that a node must have.
_NAME = re.compile(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?")
_NO_ACCOUNT = ("NO_UPLOAD", "LOCAL_CREDENTIALS")


@dataclass(frozen=True)
class Kueue:
    local_queue_name: str | None = None


@dataclass(frozen=True)
class Metadata:
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Options:
    """What may be set for all contexts, for one, or in a task."""

    namespace: str | None = None  # None is the context's own.
    # A model with no labels is on every node that has a GPU.
    gpus: str | Mapping[str, Selector] | None = None
    image: str | None = None
    image_pull_secrets: tuple[str, ...] = ()
    workdir_claim: str | None = None
    tolerations: tuple[Mapping[str, str], ...] = ()
    service_account: str | None = None
    kueue: Kueue = Kueue()
    custom_metadata: Metadata = Metadata()
    pod_config: Mapping[str, Any] = field(default_factory=dict)
    notice: timedelta | None = None  # An evicted pod asks for this long.
    provision_timeout: int | None = None  # A pod may stay unscheduled for so many seconds.
    remote_identity: str | None = None  # This is SkyPilot's name for `service_account`.

    def __post_init__(self) -> None:
        for model in self.models:
            if not gpus.identify(model):
                raise ValueError(f"{model!r} is not a GPU that `sky-ext gpus --names` lists")
        if len(self.models) > 1 and not all(self.models.values()):
            raise ValueError("with several models in gpus, each needs its nodes' labels")
        if self.remote_identity == "SERVICE_ACCOUNT":
            raise ValueError("sky-ext makes no service account, so name one in service_account")
        if self.notice is not None and self.notice.total_seconds() < 5:
            raise ValueError("notice must leave a job at least 5s to save")
        named = (self.namespace, self.workdir_claim, self.account, self.kueue.local_queue_name)
        for name in filter(None, (*named, *self.image_pull_secrets)):
            if not _NAME.fullmatch(name):
                raise ValueError(f"{name!r} is no name that Kubernetes allows")
        patches.check(self.patch)

    @property
    def models(self) -> Mapping[str, Selector]:
        return {self.gpus: {}} if isinstance(self.gpus, str) else self.gpus or {}

    @property
    def account(self) -> str | None:
        identity = None if self.remote_identity in _NO_ACCOUNT else self.remote_identity
        return self.service_account or identity

    @property
    def patch(self) -> dict[str, Any]:
        """Return all that these options change in a pod, as a part of its manifest."""
        queue = self.kueue.local_queue_name
        labels = {**self.custom_metadata.labels, **({patches.QUEUE: queue} if queue else {})}
        metadata = {"labels": labels, "annotations": dict(self.custom_metadata.annotations)}
        spec = {
            "imagePullSecrets": [{"name": name} for name in self.image_pull_secrets],
            "tolerations": [dict(each) for each in self.tolerations],
            "serviceAccountName": self.account,
        }
        own = {"metadata": _filled(metadata), "spec": _filled(spec)}
        return dict(patches.merged(patches.typed(_filled(own)), patches.typed(self.pod_config)))


@dataclass(frozen=True)
class Pin:
    """Where a context led when some work was submitted."""

    namespace: str
    kubeconfig: tuple[str, ...]


@dataclass(frozen=True)
class Settings(Options):
    """The `kubernetes` section of config.yaml."""

    kubeconfig: str | None = None
    context_configs: Mapping[str, Options] = field(default_factory=dict)
    allowed_contexts: Literal["all"] | tuple[str, ...] | None = None
    pinned: Mapping[str, Pin] = field(default_factory=dict)  # See `account.pinned_settings`.

    def under_task(self, task: Settings, written: Collection[str]) -> Settings:
        """Return these settings under a task's, whose options win over those of each context."""
        own = {each.name: getattr(self, each.name) for each in fields(Settings)}
        own["pinned"] = task.pinned
        if self.allowed_contexts is None:
            own["allowed_contexts"] = task.allowed_contexts
        return _UnderTask(**own, task=task)

    def naming(self, contexts: Collection[str]) -> Settings:
        """Return these settings with the contexts that `use_first` names."""
        return replace(
            self, context_configs={**dict.fromkeys(contexts, Options()), **self.context_configs}
        )

    @property
    def named_contexts(self) -> list[str]:
        allowed = self.allowed_contexts
        return list(allowed if isinstance(allowed, tuple) else self.context_configs)

    def layers(self, context: str) -> list[Options]:
        """Return the options that apply to a context, with the one that wins last."""
        return [self, self.context_configs.get(context, Options()), *self.task_layers(context)]

    def task_layers(self, context: str) -> list[Options]:
        return []

    def options(self, context: str) -> Options:
        """Return a context's single values. Patches add up, so ask `layers` for those."""
        result = Options()
        for layer in self.layers(context):
            given = {name: getattr(layer, name) for name in _SINGLE}
            result = replace(result, **{k: v for k, v in given.items() if v is not None})
        return result


@dataclass(frozen=True)
class _UnderTask(Settings):
    """The section with a task's options, which have no key of their own in any file."""

    task: Settings = field(default_factory=Settings)

    def task_layers(self, context: str) -> list[Options]:
        return self.task.layers(context)

    @property
    def named_contexts(self) -> list[str]:
        return super().named_contexts or self.task.named_contexts


_SINGLE = ("namespace", "gpus", "image", "workdir_claim", "notice", "provision_timeout")


def _filled(mapping: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value}
