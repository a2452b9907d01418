"""Finds what the user must know about an offer, and whether it can keep the task's limits.

An offer is ruled out if its nodes cannot enforce the limits, or if its autodown would delete
results that have not been fetched.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from sky_ext import home
from sky_ext.config import Config
from sky_ext.errors import Unsupported
from sky_ext.planner import own_hardware
from sky_ext.planner.candidates import too_old_for_torch, torch_warning
from sky_ext.planner.fit import Offers
from sky_ext.planner.plans import Choice, Purpose
from sky_ext.provision.offers import Feature, Offer
from sky_ext.provision.registry import Cloud
from sky_ext.task.spec import Limits
from sky_ext.task.task import Task

_USE_A_BUCKET = "Send the results to a bucket, as in `results: {ckpt: s3://BUCKET/runs}`."

_NOT_RESTARTED = "A preemption ends the job. `sky-ext jobs launch` would restart it."
NO_LIMIT = "No limit is set, so it bills until `down`. Add -i MINUTES or --max-cost USD."
NO_LIMIT_IF_RENTED = NO_LIMIT.replace("it bills", "a rented machine bills")
_NOTABLE_DOLLARS = 1.0

# These say why an offer that cannot enforce the limits is ruled out, and what to do about it.
_UNENFORCEABLE = (
    "The limits cannot be enforced.",
    "To launch there without the limits, add --accept-unenforced-limits.",
)
_UNGUARDED = {
    Purpose.JOBS: (
        "A machine that cannot stop itself needs --accept-unenforced-limits.",
        "With that flag, it bills on while the controller is paused or lost.",
    ),
    Purpose.REPLICA: (
        "A replica that cannot delete itself needs --accept-unenforced-limits.",
        "With that flag, it bills on while the gateway and the controller are lost.",
    ),
}


@dataclass(frozen=True)
class Circumstances:
    """What decides, beside an offer itself, what there is to say about it."""

    task: Task
    limits: Limits
    config: Config
    purpose: Purpose


def annotated(choice: Choice, cloud: Cloud, launch: Circumstances) -> Choice:
    """Return the choice with all that there is to know about its offer, the gravest first."""
    offer, limits, capabilities = choice.offer, launch.limits, cloud.capabilities
    caveats = {
        key: text for key, text in capabilities.caveats.items() if key in choice.request.needs
    }
    # Whether a limit works has been checked, and `_stopping` says when a stop is a risk.
    background = {*capabilities.background, Feature.STOP, Feature.SELF_STOP, Feature.SELF_DELETE}
    is_limited = limits.any and not unenforceable(limits, cloud, offer)
    has_results = is_limited and launch.task.local_results
    bucket_notes, bucket_remarks = _copied_buckets(choice, cloud, launch)
    notes = [
        *([choice.misfit.warning] if choice.misfit else []),
        *offer.notes,
        *(text for feature, text in caveats.items() if feature not in background),
        *_hardware(choice, cloud, launch.purpose),
        *own_hardware.notes(choice, launch.task, limits, launch.purpose),
        *_traffic(choice, limits),
        *_halting(choice, cloud, limits, launch.purpose),
        *bucket_notes,
        *(_stopping(cloud, offer, launch) if is_limited else ()),
    ]
    if choice.labels and (reason := cloud.lacks(Feature.LABELS, offer)):
        notes.append(f"The labels are ignored. {reason}")
    remarks = [*offer.remarks, *(caveats[feature] for feature in caveats if feature in background)]
    remarks += bucket_remarks
    if has_results:
        remarks += _result_remarks(launch, cloud)
    offer = replace(offer, notes=tuple(dict.fromkeys(notes)), remarks=tuple(dict.fromkeys(remarks)))
    return replace(choice, offer=offer)


def _hardware(choice: Choice, cloud: Cloud, purpose: Purpose) -> Iterator[str]:
    """Yield the notes on the machine's sizes, driver, spot terms and stock."""
    offer, request = choice.offer, choice.request
    if not cloud.traits.states_hardware:
        if request.gpus or request.cpus or request.memory_gb:
            yield "The machines are taken as they are: GPUs, CPUs and memory are not checked."
        return
    if (request.cpus and offer.cpus is None) or (request.memory_gb and offer.memory_gb is None):
        yield f"{cloud.title} does not state this machine's vCPUs or memory in advance."
    if offer.cuda and not choice.misfit and too_old_for_torch(offer.cuda, offer, request):
        yield torch_warning(offer.cuda, choice.is_own)
    if offer.spot and purpose is Purpose.CLUSTER:
        yield _NOT_RESTARTED
    if offer.stock == "none" and not choice.is_own:
        yield f"{cloud.title} reports this as sold out, so the launch may well fail."


def _traffic(choice: Choice, limits: Limits) -> Iterator[str]:
    """Yield a note if the expected traffic is no small part of the bill."""
    cost = choice.traffic_cost
    if limits.max_cost is not None and cost >= limits.max_cost:
        yield f"The expected traffic alone, ${cost:.2f}, would use up max_cost."
    elif cost >= max(_NOTABLE_DOLLARS, choice.hourly_cost):
        yield f"Traffic costs extra here: about ${cost:.2f} for what the task is known to need."


def _halting(choice: Choice, cloud: Cloud, limits: Limits, purpose: Purpose) -> Iterator[str]:
    """Yield the notes on whether the nodes can stop themselves, and what a stop wipes."""
    offer, is_own = choice.offer, choice.is_own
    if is_own and purpose.is_unattended:
        return
    if reason := unenforceable(limits, cloud, offer, purpose):
        yield f"The limits will not be enforced. {reason}"
    elif is_own:
        return
    elif not limits.any and (reason := cloud.lacks(Feature.SELF_STOP, offer)):
        cut_off = "The nodes cannot stop themselves, even if this launch is cut off."
        # The reason tells how to give it an identity, which a gateway is meant to lack.
        yield cut_off if purpose is Purpose.GATEWAY else f"{cut_off} {reason}"
    may_stop = purpose is not Purpose.REPLICA and not cloud.lacks(Feature.STOP, offer)
    if cloud.capabilities.stop_loses and may_stop:
        yield f"A stop keeps the workdir and wipes {cloud.capabilities.stop_loses}."


def _copied_buckets(
    choice: Choice, cloud: Cloud, launch: Circumstances
) -> tuple[list[str], list[str]]:
    """Return a note and a remark if mounted buckets are copied instead."""
    mounted = [bucket.path for bucket in launch.task.buckets if bucket.mode != "COPY"]
    if not (mounted and (reason := cloud.lacks(Feature.FUSE, choice.offer))):
        return [], []
    note = (
        f"The bucket at {', '.join(mounted)} is copied, not mounted. Changes are written back "
        f"every {launch.config.bucket_sync_interval:g} s; deletions are not."
    )
    return [note], [f"{reason} A copy is also written back after a job, and before a stop or down."]


def limit_needs(limits: Limits) -> tuple[Feature, ...]:
    """Return the features that nodes need to enforce these limits."""
    if not limits.any:
        return ()
    return (Feature.SELF_DELETE,) if limits.down else (Feature.STOP, Feature.SELF_STOP)


def unenforceable(
    limits: Limits, cloud: Cloud, offer: Offer | None, purpose: Purpose = Purpose.CLUSTER
) -> str | None:
    """Say why the nodes of this offer could not enforce these limits, or return None."""
    reason = next(
        filter(None, (cloud.lacks(feature, offer) for feature in limit_needs(limits))), None
    )
    if reason and _needs_down(limits, cloud, offer, purpose):
        return f"{reason} A limit there needs --down, which deletes the cluster."
    return reason


def offers_enforcing(
    offers: Offers, limits: Limits, cloud: Cloud, accepted: bool, purpose: Purpose
) -> Offers:
    """Keep the offers that the limits allow. Raise `Unsupported` with the reason if there is none.

    `accepted` waives limits that cannot work, and not those that only lack --down.
    """

    def passes(offer: Offer | None) -> bool:
        if accepted:
            return not _needs_down(limits, cloud, offer, purpose)
        return not unenforceable(limits, cloud, offer)

    usually = passes(None)  # Most offers lack nothing beyond what their cloud lacks.
    if kept := [each for each in offers if (passes(each) if each.lacks else usually)]:
        return kept
    refusal, hint = _UNGUARDED.get(purpose, _UNENFORCEABLE)
    raise Unsupported(
        f"{refusal} {unenforceable(limits, cloud, offers[0], purpose)}",
        "" if _needs_down(limits, cloud, offers[0], purpose) else hint,
    )


def _needs_down(limits: Limits, cloud: Cloud, offer: Offer | None, purpose: Purpose) -> bool:
    """Return whether the limits would work here with a cluster's --down, and only with it."""
    if purpose is not Purpose.CLUSTER:
        return False
    if not limits.any or limits.down or cloud.lacks(Feature.SELF_DELETE, offer):
        return False
    return bool(cloud.lacks(Feature.STOP, offer) or cloud.lacks(Feature.SELF_STOP, offer))


def default_limit_remark() -> str:
    """Say how to give every cluster a limit."""
    return (
        "Another limit is --max-duration. To give every cluster one, set a default such as "
        f"`autostop: 30m` in {home.path()}/config.yaml."
    )


def limit_warnings(limits: Limits, task: Task) -> Iterator[str]:
    """Yield a warning if an autodown would delete all that the task writes."""
    saves = task.results or task.volumes or any(bucket.mode != "COPY" for bucket in task.buckets)
    if limits.any and limits.down and not saves:
        yield (
            "Autodown deletes the disk, and this task mounts no bucket or volume: results that "
            "the job does not send elsewhere will be lost. `results` brings them back."
        )


def result_needs(task: Task, limits: Limits) -> tuple[Feature, ...]:
    """Return the features by which an autodown keeps unfetched results: it stops instead."""
    autodown = limits.any and limits.down
    return (Feature.STOP, Feature.SELF_STOP) if autodown and task.local_results else ()


def offers_keeping_results(
    offers: Sequence[Offer], task: Task, limits: Limits, cloud: Cloud
) -> Sequence[Offer]:
    """Keep the offers whose autodown can keep unfetched results, or raise `Unsupported`."""
    if not (features := result_needs(task, limits)):
        return offers
    # A node that cannot stop waits for the fetch, which costs nothing here. A deadline would not.
    if cloud.traits.is_free and limits.max_duration is None:
        return offers

    def lack(offer: Offer) -> str | None:
        # The user has accepted that it never deletes itself.
        if cloud.lacks(Feature.SELF_DELETE, offer):
            return None
        return next(filter(None, (cloud.lacks(feature, offer) for feature in features)), None)

    if kept := [offer for offer in offers if not lack(offer)]:
        return kept
    cause = "Autodown would delete results that this computer has not fetched in time."
    raise Unsupported(f"{cause} {lack(offers[0])}", _USE_A_BUCKET)


def _stopping(cloud: Cloud, offer: Offer, launch: Circumstances) -> Iterator[str]:
    """Yield the notes on what is at stake when a limit stops the machine."""
    has_results, deletes = bool(launch.task.local_results), launch.limits.down
    if deletes and has_results and not cloud.lacks(Feature.STOP, offer):
        bills = "" if cloud.traits.is_free else ", and its disk bills"
        yield f"With unfetched results, it stops in place of deleting{bills}."
    may_strand = Feature.STOP in cloud.capabilities.caveats and not cloud.traits.is_free
    if may_strand and (has_results or not deletes):
        stake = "unfetched results" if has_results else "what is on its disk"
        yield f"A stopped machine may not start again, which strands {stake}."


def _result_remarks(launch: Circumstances, cloud: Cloud) -> Iterator[str]:
    """Yield the background on what happens to results at a limit."""
    if launch.purpose is Purpose.CLUSTER:
        action = "stops in place of deleting" if launch.limits.down else "stops with them"
        yield (
            "This computer fetches the results when the job ends. If it is asleep or offline, the "
            f"cluster waits {launch.config.results_wait:g} s at its limit, then {action}; `start` "
            "then fetches them."
        )
    if Feature.STOP in cloud.capabilities.caveats and not cloud.traits.is_free:
        yield _USE_A_BUCKET
