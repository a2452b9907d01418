"""What a context can give a request. Whether there is room now, only its scheduler knows."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sky_ext import errors, parallel
from sky_ext.gpus import Gpu
from sky_ext.provision import kit
from sky_ext.provision.kubernetes import account, hardware, pods, volumes
from sky_ext.provision.kubernetes.api import NoRight, Object, Place
from sky_ext.provision.kubernetes.hardware import GpuKind, Machine
from sky_ext.provision.kubernetes.settings import Options, Settings
from sky_ext.provision.offers import Feature, Offer, OfferRequest

DEFAULT_IMAGE = "python:3.12-bookworm"
_NOTICE_SECONDS = 120
# A task that names no size reserves what even the smallest GPU machines have. It may use more.
_CPUS_PER_GPU, _GB_PER_GPU = 2, 8
_CPUS_ALONE, _GB_ALONE = 1, 2
_SHARE = 0.5  # The node's other pods have reserved some of it.
_NO_STOP = "Without the setting workdir_claim, a pod's disk goes with it, so it cannot be stopped."
_NO_CLAIM = (
    "Its disk goes with the pod, as at an eviction. Only results and checkpoints that have been "
    "fetched or sent to a bucket outlive it, so a pod keeps its GPUs until they are. The setting "
    "workdir_claim would keep the workdir, and allow a stop."
)


def list_offers(request: OfferRequest, settings: Settings) -> list[Offer]:
    """Offer each kind of GPU that fits. A context that cannot be asked holds up no other."""
    if (request.gpu_count or 0) % 1:
        raise errors.Unsupported("Kubernetes gives whole GPUs, not a share of one.")

    def offers_of(context: str) -> list[Offer]:
        return _search(account.place_of(context, settings), settings, request).offers()

    named = account.contexts_for(request.region or request.zone, settings)
    return kit.offers_of_places(offers_of, named)


def _search(place: Place, settings: Settings, request: OfferRequest) -> _Search:
    """Check that the user could launch and delete there, and see what the nodes have."""
    options = settings.options(place.context)
    needs = [account.NEEDED, *([account.FOR_A_CLAIM] if options.workdir_claim else [])]
    needs += [account.FOR_A_LOGIN] if Feature.PRIVATE_IMAGE in request.needs else []
    claims = {path: volumes.claim_name(each, place) for path, each in request.volumes.items()}

    def look() -> list[Machine] | None:
        return _machines(place) if request.gpu_count != 0 else None

    def check() -> None:
        account.require(place, account.rules_in(place), *needs)
        for claim in {*claims.values(), options.workdir_claim}:
            if claim and not request.prices_only:
                volumes.check_claim(place, claim, request.num_nodes)

    machines, _ = parallel.map_all(lambda ask: ask(), (look, check))
    return _Search(place, settings, options, request, machines, claims)


def _machines(place: Place) -> list[Machine] | None:
    try:
        return list(map(hardware.machine, place.listing("/api/v1/nodes")["items"]))
    except NoRight:
        return None


@dataclass(frozen=True)
class _Search:
    """One request, put to one context."""

    place: Place
    settings: Settings
    options: Options
    request: OfferRequest
    machines: Sequence[Machine] | None  # It is None where the user may not list nodes.
    claims: dict[str, str]

    def offers(self) -> list[Offer]:
        request = self.request
        if request.gpu_count == 0:
            return [self._offer(None, None, 0, ())]
        found = []
        for kind, machines in self._kinds().items():
            count = int(request.gpu_count or max((each.gpus for each in machines), default=1))
            fitting = [each for each in machines if self._fits(each, count)]
            model = self._model(kind)
            # An autoscaler may add more of a kind, so one node that is large enough will do.
            if (model or request.prices_only) and (fitting or not machines):
                found.append(self._offer(kind, model, count, fitting))
        if not found and (self.machines is None or not request.prices_only):
            raise self._misfit()
        return found

    def _kinds(self) -> dict[GpuKind, list[Machine]]:
        """Return the kinds of GPU with their nodes. One that is only stated may have none yet."""
        kinds: dict[GpuKind, list[Machine]] = {}
        for each in self.machines or ():
            if each.kind:
                kinds.setdefault(each.kind, []).append(each)
        seen = {model for kind in kinds for model in kind.models}
        for name, selector in self.options.models.items():
            if not seen & {*(kind := hardware.stated(name, selector)).models}:
                kinds[kind] = []
        return kinds

    def _model(self, kind: GpuKind) -> Gpu | None:
        """Return the model to offer. The request must be content with the kind's least memory."""
        wanted = [e for e in kind.models if e in self.request.gpus or not self.request.gpus]
        least = min((each.memory_gb for each in kind.models), default=0)
        return next((each for each in wanted if each.memory_gb == least), None)

    def _fits(self, machine: Machine, gpus: int) -> bool:
        cpus, memory = (e.value if e else 0 for e in (self.request.cpus, self.request.memory_gb))
        return gpus <= machine.gpus and cpus <= machine.cpus and memory <= machine.memory_gb

    def _size(self, gpus: int, machines: Sequence[Machine]) -> tuple[float, float]:
        """Return the CPUs and the gigabytes to reserve."""
        cpus, memory = (
            (_CPUS_PER_GPU * gpus, _GB_PER_GPU * gpus) if gpus else (_CPUS_ALONE, _GB_ALONE)
        )
        most_cpus = max((_SHARE * each.cpus * gpus / each.gpus for each in machines), default=cpus)
        most_gb = max(
            (_SHARE * each.memory_gb * gpus / each.gpus for each in machines), default=memory
        )
        request = self.request
        return (
            request.cpus.value if request.cpus else round(min(cpus, most_cpus), 2),
            request.memory_gb.value if request.memory_gb else round(min(memory, most_gb), 2),
        )

    def _offer(
        self, kind: GpuKind | None, model: Gpu | None, gpus: int, machines: Sequence[Machine]
    ) -> Offer:
        request, claim = self.request, self.options.workdir_claim
        cpus, memory_gb = self._size(gpus, machines)
        timeout = self.options.provision_timeout
        pod = self._pod(kind, gpus, cpus, memory_gb)
        if request.prices_only:  # A listing tells of the nodes, and not of a pod.
            cpus = max((each.cpus for each in machines), default=0)
            memory_gb = round(max((each.memory_gb for each in machines), default=0))
        return Offer(
            cloud="k8s",
            instance_type=f"{kind.name}:{gpus}" if kind else "pod",
            region=self.place.context,
            price=0.0,
            gpu=model.name if model else kind.name if kind else None,
            gpu_count=gpus,
            gpu_memory_gb=model.memory_gb if model else None,
            cpus=cpus or None,
            memory_gb=memory_gb or None,
            disk_gb=request.disk_gb,
            lacks={} if claim else dict.fromkeys((Feature.STOP, Feature.SELF_STOP), _NO_STOP),
            notes=() if request.prices_only else tuple(self._notes()),
            time_limit=pod["spec"].get("activeDeadlineSeconds"),
            # The scheduler grants the sizes, and an image need not have AMD's tools.
            is_checked=not (model and model.vendor == "nvidia"),
            details={
                "place": self.place.to_json(),
                "pod": pod,
                "workdir_claim": claim,
                "provision_timeout": timeout if timeout is not None and timeout >= 0 else None,
            },
        )

    def _pod(self, kind: GpuKind | None, gpus: int, cpus: float, memory_gb: float) -> Object:
        """Return the pod. Only a size that the task gives exactly is also a limit."""
        request, options = self.request, self.options
        requests = {
            "cpu": f"{math.ceil(cpus * 1000)}m",
            "memory": f"{math.ceil(memory_gb * 1024)}Mi",
        }
        asked = {"cpu": request.cpus, "memory": request.memory_gb}
        limits = {key: requests[key] for key, each in asked.items() if each and not each.at_least}
        limits |= {kind.resource: str(gpus)} if kind else {}
        if request.disk_gb and not options.workdir_claim:
            requests["ephemeral-storage"] = f"{request.disk_gb}Gi"
        shape = pods.Shape(
            image=request.docker_image or options.image or DEFAULT_IMAGE,
            requests=requests,
            limits=limits,
            gpu_resource=kind.resource if kind else None,
            selector=dict(kind.selector) if kind else {},
            grace_seconds=int(options.notice.total_seconds())
            if options.notice
            else _NOTICE_SECONDS,
            workdir_claim=options.workdir_claim,
            claims=self.claims,
        )
        return pods.planned(
            shape, [each.patch for each in self.settings.layers(self.place.context)]
        )

    def _notes(self) -> Iterator[str]:
        claim = self.options.workdir_claim
        yield f"It runs in the namespace {self.place.namespace}."
        yield f"The workdir is on the volume claim {claim}, until `down`." if claim else _NO_CLAIM
        for layer in self.settings.task_layers(self.place.context):
            changes: dict[str, Any] = {
                **layer.patch,
                **({"image": layer.image} if layer.image else {}),
            }
            if changes:  # A patch can mount a host's folders or a Secret, so none goes unseen.
                yield f"The task file changes the pod: {json.dumps(changes)}"

    def _misfit(self) -> errors.Unsupported:
        """Return the error that says what the cluster has instead."""
        title, stated = self.place.title, ", ".join(self.options.models)
        hint = (
            f"If it has such GPUs, say so in config.yaml: `kubernetes: {{context_configs: "
            f"{{{self.place.context}: {{gpus: {{H100: {{LABEL: VALUE}}}}}}}}}}`, with a label of "
            "their nodes, or `gpus: H100` if there is no other model."
        )
        if self.machines is None:
            known = f"the settings state only {stated}" if stated else "the settings state no GPUs"
            return errors.Unsupported(f"You may not list the nodes of {title}, and {known}.", hint)
        shapes = [
            f"{e.kind.name}:{e.gpus}, {e.cpus:g} CPUs, {e.memory_gb:.0f} GB"
            for e in self.machines
            if e.kind
        ]
        counted = [f"{shapes.count(each)} x ({each})" for each in dict.fromkeys(shapes)]
        has = f"Its GPU nodes are {', '.join(counted[:6])}" if shapes else "It has no GPU node now"
        return errors.Unsupported(f"{title} has no node with what the task asks for. {has}.", hint)
