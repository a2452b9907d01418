"""Whether an autodown can spare a task's results, and what a plan says about them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from sky_ext.errors import Unsupported
from sky_ext.offers import Feature, Offer
from sky_ext.provision.registry import Cloud
from sky_ext.task.spec import Limits
from sky_ext.task.task import Task

_USE_A_BUCKET = "Send the results to a bucket, as in `results: {ckpt: s3://BUCKET/runs}`."


def needs(task: Task, limits: Limits) -> tuple[Feature, ...]:
    """To spare results that were not fetched, a node must be able to stop in place of deleting."""
    autodown = limits.any and limits.down
    return (Feature.STOP, Feature.SELF_STOP) if autodown and task.local_results else ()


def sparing(offers: Sequence[Offer], task: Task, limits: Limits, cloud: Cloud) -> Sequence[Offer]:
    """The offers on which that works. Raises `Unsupported` with the reason if there is none."""
    if not (features := needs(task, limits)):
        return offers

    def lack(offer: Offer) -> str | None:
        if cloud.lacks(Feature.SELF_DELETE, offer):  # the user has accepted that it never will
            return None
        return next(filter(None, (cloud.lacks(feature, offer) for feature in features)), None)

    if kept := [offer for offer in offers if not lack(offer)]:
        return kept
    cause = "Autodown would delete results that this computer has not fetched in time."
    raise Unsupported(f"{cause} {lack(offers[0])}", _USE_A_BUCKET)


def notes(task: Task, limits: Limits, cloud: Cloud, wait: float) -> Iterator[str]:
    if not (task.local_results and limits.any):
        return
    action = "stops in place of deleting, and its disk bills" if limits.down else "stops with them"
    yield (
        f"This computer fetches the results when the job ends. If it is asleep or offline, the "
        f"cluster waits {wait:g} s at its limit, then {action}; `start` then fetches them."
    )
    if caveat := cloud.capabilities.caveats.get(Feature.STOP):
        yield f"A stopped machine here may not start again. {caveat} {_USE_A_BUCKET}"
