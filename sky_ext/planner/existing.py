"""Whether a task fits a cluster that exists."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from sky_ext import gpus
from sky_ext.errors import CloudError, TaskError
from sky_ext.planner import fit, images
from sky_ext.provision.offers import Offer, OfferRequest
from sky_ext.task.spec import Resources
from sky_ext.task.task import Task

if TYPE_CHECKING:
    from sky_ext.provision.registry import Cloud


def differences(
    task: Task, offer: Offer, request: OfferRequest, for_exec: bool = False
) -> list[str]:
    """How the task's nearest candidate differs from the cluster, ports aside; empty if it fits.

    A job from `exec` may use a part of the cluster: fewer nodes, GPUs or CPUs.
    """
    found = []
    nodes = task.num_nodes or request.num_nodes
    if nodes > request.num_nodes or (nodes < request.num_nodes and not for_exec):
        found.append(_differs("num_nodes", nodes, request.num_nodes))
    found += [
        _differs("volume", path, None) for path in task.volumes if path not in request.volumes
    ]
    each = (_of_candidate(wanted, offer, request, for_exec) for wanted in task.candidates)
    return found + min(each, key=len)


def _of_candidate(
    wanted: Resources, offer: Offer, request: OfferRequest, for_exec: bool
) -> list[str]:
    hardware = list(_hardware(wanted, offer, request, for_exec))
    if hardware and _cloud(offer).capabilities.machines == "own":
        hardware = []
    return [*_place(wanted, offer), *hardware, *_terms(wanted, offer, request)]


def _place(wanted: Resources, offer: Offer) -> Iterator[str]:
    if wanted.cloud not in (None, offer.cloud):
        yield _differs("cloud", wanted.cloud, offer.cloud)
        return
    if wanted.region and not _in_region(wanted.region, offer):
        yield _differs("region", wanted.region, offer.region)
    if wanted.zone and wanted.zone.lower() != (offer.zone or offer.region).lower():
        yield _differs("zone", wanted.zone, offer.zone or offer.region)


def _in_region(region: str, offer: Offer) -> bool:
    places = (offer.region.lower(), (offer.zone or "").lower())
    if region.lower() in places:
        return True
    cloud = _cloud(offer)
    try:
        known = cloud.has("canonical_region")
        return known and cloud.optional.canonical_region(region).lower() in places
    except CloudError:
        return False


def _hardware(
    wanted: Resources, offer: Offer, request: OfferRequest, for_exec: bool
) -> Iterator[str]:
    if wanted.instance_type and wanted.instance_type.lower() != offer.instance_type.lower():
        yield _differs("instance_type", wanted.instance_type, offer.instance_type)
    if accelerator := wanted.accelerator:
        fewer = for_exec and accelerator.count < offer.gpu_count
        try:
            model_fits = offer.gpu in [gpu.name for gpu in gpus.select(accelerator)]
        except TaskError as error:
            yield f"{error.message} {error.hint}"
        else:
            if not (model_fits and (fewer or fit.same_count(offer.gpu_count, accelerator.count))):
                has = offer.gpu and f"{offer.gpu}:{offer.gpu_count:g}"
                yield _differs("accelerators", accelerator, has)
    sizes = (("cpus", wanted.cpus, offer.cpus), ("memory", wanted.memory_gb, offer.memory_gb))
    for key, amount, have in sizes:
        if amount and not (fit.meets(have, amount) or (for_exec and (have or 0) > amount.value)):
            yield _differs(key, amount, f"{have:g}")
    if wanted.disk_gb and wanted.disk_gb > offer.disk_gb:
        yield _differs("disk_size", wanted.disk_gb, offer.disk_gb)
    if wanted.disk_tier and wanted.disk_tier != request.disk_tier:
        yield _differs("disk_tier", wanted.disk_tier, request.disk_tier or "the default")
    if wanted.min_cuda and offer.cuda and offer.cuda < wanted.min_cuda:
        yield _differs("min_cuda", images.cuda_text(wanted.min_cuda), images.cuda_text(offer.cuda))


def _terms(wanted: Resources, offer: Offer, request: OfferRequest) -> Iterator[str]:
    if wanted.use_spot is not None and wanted.use_spot != offer.spot:
        yield _differs("use_spot", str(wanted.use_spot).lower(), str(offer.spot).lower())
    if image := wanted.image_id:
        names = [image] if isinstance(image, str) else list(image.values())
        has = request.docker_image or request.vm_image
        if has not in [name.removeprefix("docker:") for name in names]:
            yield _differs("image_id", " or ".join(names), has or "the default image")
    cost, cap = offer.node_cost * request.num_nodes, wanted.max_hourly_cost
    if cap is not None and cost > cap + 1e-9:
        yield _differs("max_hourly_cost", f"${cap:g}", f"a rate of ${cost:.2f}/h")


def _differs(key: str, wanted: object, has: object) -> str:
    return f"{key}: the task asks for {wanted}, and the cluster has {has or 'none'}"


def _cloud(offer: Offer) -> Cloud:
    """Loaded only to explain away a difference, so that a task that fits stays quick."""
    from sky_ext.config import Config
    from sky_ext.provision import registry

    return registry.load(offer.cloud, Config())
