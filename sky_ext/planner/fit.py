"""Checks a cloud's offers against the request, and says which demand none of them met."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from sky_ext import gpus
from sky_ext.errors import OfferUnavailable, Unsupported
from sky_ext.planner import images
from sky_ext.provision.offers import Feature, Offer, OfferRequest
from sky_ext.task.model import Amount

# Whether an offer passes, and what to say of the offers that came this far if none does.
Demand = tuple[Callable[[Offer], object], Callable[[Sequence[Offer]], Exception]]

_LISTED = 8


def fitting(offers: Sequence[Offer], demands: Iterable[Demand]) -> Sequence[Offer]:
    """Raises a `CloudError` with the reason when no offer is left."""
    for passes, explain in demands:
        passed = list(filter(passes, offers))
        if not passed:
            raise explain(offers)
        offers = passed
    return offers


def demands(request: OfferRequest, hardware: bool = True) -> Iterator[Demand]:
    yield (lambda offer: 0 <= offer.node_cost < math.inf), _none("has a usable price")
    if hardware:
        yield from _gpu(request)
    yield from _place(request)
    if hardware:
        yield from _size(request)
    kind = "spot" if request.spot else "on demand"
    yield (lambda offer: offer.spot == request.spot), _none(f"is {kind}")


def feature(needed: Feature) -> Demand:
    return (
        lambda offer: not offer.lacks or needed not in offer.lacks,
        lambda offers: Unsupported(offers[0].lacks[needed]),
    )


def price(cap: float, num_nodes: int) -> Demand:
    def explain(offers: Sequence[Offer]) -> Exception:
        least = min(offer.node_cost for offer in offers) * num_nodes
        return OfferUnavailable(
            f"The cheapest fit costs ${least:.2f}/h, above max_hourly_cost of ${cap:g}."
        )

    return (lambda offer: offer.node_cost * num_nodes <= cap + 1e-9), explain


def same_count(have: float, wanted: float) -> bool:
    return abs(have - wanted) < 0.01  # a sixth of a GPU is written 0.167 or 0.166


def meets(have: float | None, wanted: Amount) -> bool:
    """A size that the cloud does not state passes: it was told the minimum."""
    if have is None:
        return True
    return have >= wanted.value if wanted.at_least else abs(have - wanted.value) < 0.5


def _gpu(request: OfferRequest) -> Iterator[Demand]:
    if name := request.instance_type:
        yield (
            lambda offer: offer.instance_type.lower() == name.lower(),
            _none(f"is of type {name}", lambda offer: offer.instance_type),
        )
    if not request.gpus:
        if not name:
            yield (lambda offer: not offer.gpu_count), _none("comes without a GPU")
        return
    least = {gpu.name: gpu.memory_gb * gpus.MEMORY_SLACK for gpu in request.gpus}

    def right_model(offer: Offer) -> bool:
        share = min(offer.gpu_count, 1)
        return offer.gpu in least and (offer.gpu_memory_gb or math.inf) >= least[offer.gpu] * share

    yield right_model, _none("has that GPU", lambda offer: offer.gpu or "no GPU")
    if (count := request.gpu_count) is not None:
        yield (
            lambda offer: same_count(offer.gpu_count, count),
            _none(f"has exactly {count:g} of that GPU in a node", lambda offer: offer.gpu_count),
        )


def _place(request: OfferRequest) -> Iterator[Demand]:
    if region := (request.region or "").lower():
        yield (
            lambda offer: region in (offer.region.lower(), (offer.zone or "").lower()),
            _none(f"is in {request.region}", lambda offer: offer.region),
        )
    if zone := (request.zone or "").lower():
        yield (
            lambda offer: zone == (offer.zone or offer.region).lower(),
            _none(f"is in {request.zone}", lambda offer: offer.zone or offer.region),
        )


def _size(request: OfferRequest) -> Iterator[Demand]:
    if cpus := request.cpus:
        yield (
            lambda offer: meets(offer.cpus, cpus),
            _none(f"has {_amount(cpus)} vCPUs", lambda offer: offer.cpus),
        )
    if memory := request.memory_gb:
        yield (
            lambda offer: meets(offer.memory_gb, memory),
            _none(f"has {_amount(memory)} GB of memory", lambda offer: offer.memory_gb),
        )
    yield (
        lambda offer: offer.disk_gb >= request.disk_gb,
        _none(f"has {request.disk_gb} GB of disk", lambda offer: offer.disk_gb),
    )
    if cuda := request.min_cuda:
        yield (
            lambda offer: offer.cuda is None or offer.cuda >= cuda,
            _none(
                f"has a driver for {images.cuda_text(cuda)}",
                lambda offer: offer.cuda and images.cuda_text(offer.cuda),
            ),
        )


def _amount(amount: Amount) -> str:
    return f"{'at least' if amount.at_least else 'exactly'} {amount.value:g}"


def _none(
    demand: str, value: Callable[[Offer], str | float | None] | None = None
) -> Callable[[Sequence[Offer]], Exception]:
    def explain(offers: Sequence[Offer]) -> Exception:
        found = sorted({value(offer) or 0 for offer in offers}) if value else []
        words = [each if isinstance(each, str) else f"{each:g}" for each in found]
        listed = ", ".join(words[:_LISTED]) + (" and more" if words[_LISTED:] else "")
        return OfferUnavailable(f"No offer {demand}" + (f"; it has {listed}." if words else "."))

    return explain
