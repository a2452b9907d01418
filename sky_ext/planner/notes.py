"""What the user must know about an offer before approving it."""

from __future__ import annotations

from collections.abc import Iterator

from sky_ext.planner import images
from sky_ext.planner.limits import unenforceable
from sky_ext.planner.model import Choice
from sky_ext.provision.offers import Feature
from sky_ext.provision.registry import Cloud
from sky_ext.task.spec import Limits
from sky_ext.task.task import Task

NOT_RESTARTED = "A job that loses its spot machine is not restarted, as one from `jobs launch` is."


def about(
    choice: Choice, cloud: Cloud, task: Task, limits: Limits, sync_interval: float
) -> tuple[str, ...]:
    """The cloud's own notes, then ours."""
    caveats = cloud.capabilities.caveats
    sentences = (
        *choice.offer.notes,
        *(caveat for feature, caveat in caveats.items() if feature in choice.request.needs),
        *_hardware(choice, cloud),
        *_halting(choice, cloud, limits),
        *_buckets(choice, cloud, task, sync_interval),
    )
    if choice.labels and (reason := cloud.lacks(Feature.LABELS, choice.offer)):
        sentences += (f"The labels are ignored. {reason}",)
    return tuple(dict.fromkeys(sentences))


def _hardware(choice: Choice, cloud: Cloud) -> Iterator[str]:
    offer, request = choice.offer, choice.request
    if cloud.capabilities.machines == "own":
        if request.gpus or request.cpus or request.memory_gb:
            yield "The machines are taken as they are: GPUs, CPUs and memory are not checked."
        return
    if (request.cpus and offer.cpus is None) or (request.memory_gb and offer.memory_gb is None):
        yield f"{cloud.title} does not state this machine's vCPUs or memory in advance."
    if offer.cuda and images.too_old_for_torch(offer.cuda, offer, request):
        yield images.torch_warning(offer.cuda)
    if offer.spot:
        yield NOT_RESTARTED
    if offer.stock == "none":
        yield f"{cloud.title} reports this as sold out, so the launch may well fail."


def _halting(choice: Choice, cloud: Cloud, limits: Limits) -> Iterator[str]:
    offer = choice.offer
    if reason := unenforceable(limits, cloud, offer):
        yield f"The limits will not be enforced. {reason}"
    elif cloud.capabilities.machines == "own":
        return
    elif not limits.any and (reason := cloud.lacks(Feature.SELF_STOP, offer)):
        yield f"The nodes cannot stop themselves, even if this launch is cut off. {reason}"
    if cloud.capabilities.stop_loses and not cloud.lacks(Feature.STOP, offer):
        yield f"A stop keeps the workdir and wipes {cloud.capabilities.stop_loses}."


def _buckets(choice: Choice, cloud: Cloud, task: Task, sync_interval: float) -> Iterator[str]:
    mounted = [bucket.path for bucket in task.buckets if bucket.mode != "COPY"]
    if mounted and (reason := cloud.lacks(Feature.FUSE, choice.offer)):
        yield (
            f"{reason} The bucket at {', '.join(mounted)} is copied to the disk instead. Changes "
            f"are written back every {sync_interval:g} s, when a job ends and before a stop or "
            "down; deletions are not."
        )
