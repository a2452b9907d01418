"""Whether nodes can enforce the limits by themselves, and what a plan says about limits."""

from __future__ import annotations

from collections.abc import Iterator

from sky_ext import home
from sky_ext.errors import Unsupported
from sky_ext.planner.fit import Offers
from sky_ext.provision.offers import Feature, Offer
from sky_ext.provision.registry import Cloud
from sky_ext.task.spec import Limits
from sky_ext.task.task import Task

ACCEPT = "To launch there without the limits, add --accept-unenforced-limits."


def needs(limits: Limits) -> tuple[Feature, ...]:
    if not limits.any:
        return ()
    return (Feature.SELF_DELETE,) if limits.down else (Feature.STOP, Feature.SELF_STOP)


def unenforceable(limits: Limits, cloud: Cloud, offer: Offer | None) -> str | None:
    """Why the nodes of this offer could not enforce these limits; None if they can."""
    reason = next(filter(None, (cloud.lacks(feature, offer) for feature in needs(limits))), None)
    if reason and _needs_down(limits, cloud, offer):
        return f"{reason} A limit there needs --down, which deletes the cluster."
    return reason


def guarded(offers: Offers, limits: Limits, cloud: Cloud, accepted: bool) -> Offers:
    """The offers that the limits allow. Raises `Unsupported` with the reason if there is none.

    `accepted` waives limits that cannot work, and not those that only lack --down.
    """

    def passes(offer: Offer | None) -> bool:
        if accepted:
            return not _needs_down(limits, cloud, offer)
        return not unenforceable(limits, cloud, offer)

    usually = passes(None)  # most offers lack nothing beyond what their cloud lacks
    if kept := [each for each in offers if (passes(each) if each.lacks else usually)]:
        return kept
    raise Unsupported(
        f"The limits cannot be enforced. {unenforceable(limits, cloud, offers[0])}",
        "" if _needs_down(limits, cloud, offers[0]) else ACCEPT,
    )


def no_limit_notice() -> str:
    return (
        "No limit is set, so the cluster bills until you run `down`. Add -i MINUTES, --max-cost "
        f"or --max-duration, or set a default such as `autostop: 30m` in {home.path()}/config.yaml."
    )


def warnings(limits: Limits, task: Task) -> Iterator[str]:
    saves = task.results or task.volumes or any(bucket.mode != "COPY" for bucket in task.buckets)
    if limits.any and limits.down and not saves:
        yield (
            "Autodown deletes the disk, and this task mounts no bucket or volume: results that "
            "the job does not send elsewhere will be lost. `results` brings them back."
        )


def _needs_down(limits: Limits, cloud: Cloud, offer: Offer | None) -> bool:
    if not limits.any or limits.down or cloud.lacks(Feature.SELF_DELETE, offer):
        return False
    return bool(cloud.lacks(Feature.STOP, offer) or cloud.lacks(Feature.SELF_STOP, offer))
