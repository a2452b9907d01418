"""Turns a task's candidates and images into the requests that clouds are asked.

`validate` checks the same names of clouds and GPUs in a task file, offline.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sky_ext import gpus, names
from sky_ext.config import Config
from sky_ext.errors import SkyExtError, TaskError, Unsupported
from sky_ext.offers import TORCH_CUDA, NodeHome, Offer, OfferRequest
from sky_ext.provision import registry
from sky_ext.provision.offers import Feature, Volume
from sky_ext.provision.registry import Cloud
from sky_ext.task import node_paths
from sky_ext.task.forms import Fields, suggest
from sky_ext.task.parsing import ProblemReport, inside, quoted
from sky_ext.task.spec import DEFAULT_DISK_GB, Resources
from sky_ext.task.task import Task
from sky_ext.task.top_level import check_file

Volumes = Mapping[str, tuple[str, Volume]]  # Each mount path has a cloud and a volume.

_USE_INFRA = "Choose one with --infra CLOUD, or let the cheapest win with --infra '*'."

_CUDA_VERSION = re.compile(
    r"""(?<![a-z]) (?: cuda[-_:]? | cu[-_]? ) v? (?P<major> 1\d | [89](?=\.) )
    (?: \.(\d+)               # cu12.8, nvidia/cuda:12.4.1
      | [-_](\d) (?![\w.])    # cuda-12-8, but not the Python in cuda12-3.11
      | _(\d) (?=_)           # cuda_12_8_1
      | (\d) \d? (?!\d)       # cu121, cuda1281
      | (?!\d)                # cuda12
    )""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Candidate:
    """One set of resources that the task would take, with its GPU models resolved."""

    rank: int  # A lower rank wins at any price. All are equal unless the task is ordered.
    resources: Resources  # They have at most one image.
    models: tuple[gpus.Gpu, ...]
    label: str  # This tells it apart in messages.
    is_from_config: bool = False  # `use_first` has added it, for a candidate that names no place.


def read_candidates(task: Task) -> tuple[list[Candidate], list[str]]:
    """Return the candidates that can be planned, and a notice for those that cannot."""
    installed = registry.installed()
    lacking = sorted({each.cloud for each in task.candidates if each.cloud} - {*installed})
    skipped = f"Skipped the candidates on {', '.join(lacking)}: {_installed_clouds()}"
    skipped += f" {_instead_of(lacking)}"
    notices = [skipped] if lacking else []
    notices += [
        f"config.{section} is ignored. {suggest(section, installed, 'No such cloud is installed.')}"
        for section in task.cloud_settings
        if section not in installed
    ]
    candidates: list[Candidate] = []
    problems: list[TaskError] = []
    for position, resources in enumerate(task.candidates):
        if resources.cloud in lacking:
            continue
        try:
            models = gpus.select(resources.accelerator) if resources.accelerator else ()
            rank = position if task.ordered else 0
            candidates += [Candidate(rank, one, models, _label(one)) for one in _placed(resources)]
        except TaskError as problem:
            problems.append(problem)
    if not candidates:
        raise problems[0] if problems else _no_such_cloud(lacking)
    notices += [f"Skipped a candidate: {each.message} {each.hint}" for each in problems]
    return _merged(candidates), list(dict.fromkeys(notices))


def used_first(wanted: Sequence[Candidate], places: Sequence[Resources]) -> list[Candidate]:
    """Return a copy of each candidate that may run anywhere, for each of these places.

    They all rank before the task's own, in the task's order and then in that of the places.
    """
    anywhere = [each for each in wanted if runs_anywhere(each.resources)]
    ranks = 1 + max(each.rank for each in wanted)
    return [
        Candidate(
            (each.rank - ranks) * len(places) + position,
            placed := replace(each.resources, cloud=at.cloud, region=at.region, zone=at.zone),
            each.models,
            _label(placed),
            is_from_config=True,
        )
        for each in anywhere
        for position, at in enumerate(places)
    ]


def runs_anywhere(wanted: Resources) -> bool:
    """Return whether the resources leave the place open, so that `use_first` applies."""
    is_placed = wanted.cloud or wanted.region or wanted.zone or wanted.instance_type
    return not is_placed and not isinstance(wanted.image_id, Mapping)


def namesakes(models: tuple[gpus.Gpu, ...]) -> tuple[gpus.Gpu, ...]:
    """Return the other models of the same memory whose names differ by a letter at the end."""

    def family(gpu: gpus.Gpu) -> tuple[str, float]:
        return re.sub(r"(?<=\d)[A-Z]$", "", gpu.name), gpu.memory_gb

    families = set(map(family, models))
    return tuple(gpu for gpu in gpus.known() if family(gpu) in families and gpu not in models)


def _placed(resources: Resources) -> list[Resources]:
    """Split resources that have an image for each region into one candidate for each."""
    if resources.image_id is None or isinstance(resources.image_id, str):
        return [resources]
    placed = [
        replace(resources, region=region, image_id=image)
        for region, image in resources.image_id.items()
        if resources.region is None or resources.region.lower() == region.lower()
    ]
    if not placed:
        raise TaskError(
            f"image_id has no image for the region {resources.region}.",
            "Add one, or give a single image for all regions.",
        )
    return placed


def _label(resources: Resources) -> str:
    """Describe a candidate, for messages."""
    parts = (resources.instance_type, resources.accelerator, resources.use_spot and "spot")
    what = " ".join(str(part) for part in parts if part) or "CPU"
    place = resources.zone or resources.region
    return f"{what} in {place}" if place else what


def _merged(candidates: list[Candidate]) -> list[Candidate]:
    """Join those that differ only in the GPU model: Vast allows ten searches a minute."""

    def rest(candidate: Candidate) -> tuple[object, ...]:
        wanted = candidate.resources.accelerator
        others = replace(candidate.resources, accelerator=None)
        return candidate.rank, wanted and wanted.count, others

    merged: list[Candidate] = []
    for candidate in candidates:
        for position, twin in enumerate(merged):
            if rest(twin) == rest(candidate):
                models = tuple(dict.fromkeys(twin.models + candidate.models))
                label = f"{twin.label} or {candidate.label}"
                merged[position] = replace(twin, models=models, label=label)
                break
        else:
            merged.append(candidate)
    return merged


def _installed_clouds() -> str:
    return f"the installed clouds are {', '.join(registry.installed())}."


def _no_such_cloud(lacking: Sequence[str]) -> TaskError:
    return TaskError(
        f"The task names only {', '.join(lacking)}, and {_installed_clouds()}",
        _instead_of(lacking),
    )


def _instead_of(lacking: Sequence[str]) -> str:
    """Say what to do about clouds that are not installed, and may be mistyped."""
    guesses = (suggest(cloud, registry.installed(), "") for cloud in lacking)
    return " ".join([*dict.fromkeys(filter(None, guesses)), _USE_INFRA])


def offer_request(candidate: Candidate, cloud: Cloud, task: Task, volumes: Volumes) -> OfferRequest:
    """Build a candidate's request to one cloud. Raise if the task's volumes are elsewhere."""
    wanted, traits = candidate.resources, cloud.traits
    if traits.is_free and any(each.cloud != cloud.name for each in task.candidates):
        wanted = replace(wanted, use_spot=None)  # That is meant for what the task may rent.
    image = wanted.image_id if isinstance(wanted.image_id, str) else None
    boots_images = traits.node_home is NodeHome.MACHINE and not traits.runs_image
    docker_image, vm_image = split_image(image, boots_images and wanted.cloud is not None)
    nvidia = tuple(gpu for gpu in candidate.models if gpu.vendor == "nvidia")
    any_gpu = wanted.instance_type is not None and not candidate.models
    min_cuda = (wanted.min_cuda or implied_cuda(docker_image)) if nvidia or any_gpu else None
    needs = {
        Feature.MULTI_NODE: (task.num_nodes or 1) > 1,
        Feature.SPOT: wanted.use_spot,
        Feature.PORTS: wanted.ports,
        Feature.VOLUMES: volumes,
        Feature.DOCKER_IMAGE: docker_image,
        Feature.PRIVATE_IMAGE: docker_image and task.registry_login,
        Feature.MOUNT_ANYWHERE: any(map(node_paths.leaves_home, _mount_paths(task))),
        Feature.RESULTS_ANYWHERE: node_paths.outputs_outside_home(task),
    }
    request = OfferRequest(
        gpus=nvidia if min_cuda else candidate.models,
        gpu_count=wanted.accelerator.count if wanted.accelerator else None if any_gpu else 0,
        num_nodes=task.num_nodes or 1,
        cpus=wanted.cpus,
        memory_gb=wanted.memory_gb,
        disk_gb=wanted.disk_gb or _default_disk(volumes),
        disk_tier=wanted.disk_tier,
        region=canonical_region(cloud, wanted.region),
        zone=_zone(wanted, cloud, volumes),
        instance_type=wanted.instance_type,
        spot=bool(wanted.use_spot),
        min_cuda=min_cuda,
        max_hourly_cost=wanted.max_hourly_cost,
        docker_image=docker_image,
        vm_image=vm_image,
        ports=wanted.ports,
        volumes={path: volume for path, (_, volume) in volumes.items()},
        needs=frozenset(feature for feature, needed in needs.items() if needed),
        upload_gb=task.survey.upload_gb,
    )
    if traits.is_free and traits.states_hardware:
        return replace(request, disk_gb=wanted.disk_gb or 0)  # Its disk is not made to order.
    return request


def canonical_region(cloud: Cloud, region: str | None) -> str | None:
    """Return the cloud's own spelling of a region."""
    if region and cloud.has("canonical_region"):
        return cloud.optional.canonical_region(region)
    return region


def _mount_paths(task: Task) -> Iterator[str]:
    yield from task.file_mounts
    yield from task.volumes
    yield from (bucket.path for bucket in task.buckets)


def _default_disk(volumes: Volumes) -> int:
    """Return the default disk size, capped by the volumes, since one may hold the workdir."""
    return min([DEFAULT_DISK_GB, *(volume.size_gb for _, volume in volumes.values())])


def _zone(wanted: Resources, cloud: Cloud, volumes: Volumes) -> str | None:
    """Return the zone to ask for. A volume pins the cloud and the zone."""
    zone = wanted.zone
    for path, (home, volume) in volumes.items():
        if home != cloud.name or (zone or volume.zone).lower() != volume.zone.lower():
            raise Unsupported(f"The volume at {path} is in {home}/{volume.zone}.")
        zone = volume.zone
    return zone


def split_image(image: str | None, vm_cloud_named: bool) -> tuple[str | None, str | None]:
    """Return the Docker image and the VM image. A VM image needs its cloud to be named."""
    if image is not None and vm_cloud_named and not image.startswith("docker:"):
        return None, image
    return image and image.removeprefix("docker:"), None


def implied_cuda(docker_image: str | None) -> tuple[int, int] | None:
    """Return the CUDA version that an image's name calls for, if any."""
    name = (docker_image or "").lower().partition("@")[0].rpartition("/")[2]
    found = _CUDA_VERSION.findall(name)
    return max(((int(major), int("".join(minor) or 0)) for major, *minor in found), default=None)


def too_old_for_torch(cuda: tuple[int, int] | None, offer: Offer, request: OfferRequest) -> bool:
    """Return whether a plain `pip install torch` would not find the GPU with this driver.

    A task with an image or a `min_cuda` of its own has said what it needs.
    """
    if not cuda or cuda >= TORCH_CUDA or not offer.gpu:
        return False
    if request.docker_image or request.vm_image or request.min_cuda:
        return False
    model = gpus.identify(offer.gpu)
    return model is not None and model.vendor == "nvidia"


def torch_warning(cuda: tuple[int, int], is_own: bool = False) -> str:
    rent = "" if is_own else f", or set `min_cuda: {TORCH_CUDA[0]}` to rent only newer drivers"
    return (
        f"The driver runs {cuda_text(cuda)} at most, and a plain `pip install torch` needs "
        f"{cuda_text(TORCH_CUDA)} to find the GPU. Install a build for CUDA {cuda[0]}{rent}."
    )


def cuda_text(version: tuple[int, int]) -> str:
    return f"CUDA {version[0]}.{version[1]}"


def validate(path: str | os.PathLike[str]) -> tuple[str, ...]:
    """Check a task file offline. Return its warnings, or raise `TaskError` with all problems."""
    return tuple(check_file(Path(path), _review))


def _review(task: Fields, report: ProblemReport) -> None:
    """Report the clouds, GPUs and cloud settings that a launch would not know."""
    outer, named = task.get("resources", Fields()), set()
    for resources in (outer, *outer.get("any_of", ()), *outer.get("ordered", ())):
        key = "infra" if "infra" in resources else "cloud"
        cloud = resources.get("infra", resources).get("cloud", "*")
        named.add(cloud)
        if cloud == "*" or cloud in registry.installed():
            _review_gpus(resources, report)
        else:
            fix = suggest(cloud, registry.installed(), "--infra puts another in its place.")
            text = f"A launch will skip the cloud {quoted(cloud)}, which is not installed. {fix}"
            report.notice(resources.line_of(key), text)
    _review_settings(task.get("config", Fields()), named, report)


def _review_gpus(resources: Fields, report: ProblemReport) -> None:
    for key in resources.keys() & {"accelerators", "gpus"}:
        for accelerator in resources[key].accelerators:
            try:
                gpus.select(accelerator)
            except TaskError as error:
                report.notice(resources.line_of(key), f"{error.message} {error.hint}")


def _review_settings(config: Fields, named: Collection[str], report: ProblemReport) -> None:
    """Report wrong settings. Those for hardware that the task does not name stop no launch."""
    for cloud, settings in config.items():
        line, entries = config.line_of(cloud), config.nodes[cloud].value
        if (name := names.cloud(cloud)) not in registry.installed():
            report.notice(line, f"{inside('config', cloud)} is ignored. It is no installed cloud.")
            continue
        for key, value in settings.items():
            try:
                registry.load(name, Config(), {key: value})
            except SkyExtError as error:
                at = entries[key].line if isinstance(entries, dict) else line
                if name in named or not is_named_only(name):
                    report.problem(at, error.message, error.hint)
                else:
                    report.notice(at, f"A launch on {name} would refuse this. {error.message}")


def is_named_only(name: str) -> bool:
    with suppress(SkyExtError):
        return registry.load(name, Config()).traits.named_only
    return False
