"""GPU prices across clouds: live where a cloud answers, else from its snapshot."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from sky_ext import errors, gpus
from sky_ext.config import Config
from sky_ext.planner import asking, fit
from sky_ext.planner.candidates import canonical_region
from sky_ext.provision import registry, snapshots
from sky_ext.provision.offers import Feature, Offer, OfferRequest
from sky_ext.provision.registry import Cloud

LISTING_TIMEOUT = 15.0  # shorter than a plan's, since the snapshot can stand in
REFRESH_TIMEOUT = 900.0


@dataclass(frozen=True)
class Query:
    models: tuple[gpus.Gpu, ...]
    count: float | None = None
    cloud: str | None = None
    region: str | None = None
    zone: str | None = None
    spot: bool = False


@dataclass(frozen=True)
class Listing:
    offers: list[Offer]  # cheapest first
    not_live: dict[str, errors.SkyExtError]  # by cloud: why it has no live price


def listing(query: Query, config: Config) -> Listing:
    names = asking.enabled(config, [query.cloud] if query.cloud else ())
    answers = asking.ask_all(
        names,
        lambda name: _offers(name, query, config, live=True),
        grace=config.plan_timeout,
        timeout=max(LISTING_TIMEOUT, config.plan_timeout),
    )
    offers: list[Offer] = []
    not_live: dict[str, errors.SkyExtError] = {}
    for name, answer in answers.items():
        if isinstance(answer, errors.UsageError):
            raise answer
        if isinstance(answer, errors.SkyExtError):
            not_live[name] = answer
            if isinstance(answer, errors.Unsupported):
                continue
            answer = asking.guarded(name, functools.partial(_offers, name, query, config, False))
            if isinstance(answer, errors.SkyExtError):
                not_live[name] = answer
                continue
        offers += answer
    return Listing(sorted(offers, key=lambda offer: offer.price), not_live)


def cheapest(offers: Iterable[Offer], kind: Callable[[Offer], object]) -> list[Offer]:
    """One offer of each kind, in stock if any is; cheapest first."""
    best: dict[object, Offer] = {}
    for offer in sorted(offers, key=lambda offer: (offer.stock == "none", offer.price)):
        best.setdefault(kind(offer), offer)
    return sorted(best.values(), key=lambda offer: offer.price)


def refresh(config: Config, named: Sequence[str] = ()) -> dict[str, int | errors.SkyExtError]:
    """The number of prices saved for each cloud. A cloud that fails keeps its old snapshot."""

    def fetch(name: str) -> list[dict[str, str]] | None:
        cloud = registry.load(name, config)
        if not cloud.has("fetch_catalog"):
            if named:
                raise errors.Unsupported("It has no price list to fetch.")
            return None
        rows = cloud.optional.fetch_catalog(cloud.settings)
        if not rows:
            raise errors.CloudUnreachable("It returned no prices.")
        if not all(row.get("date") and row.get("source") for row in rows):
            raise errors.PluginError(f"The {name} plugin gave prices without a date or a source.")
        return rows

    answers = asking.ask_all(asking.enabled(config, named), fetch, timeout=REFRESH_TIMEOUT)
    saved: dict[str, int | errors.SkyExtError] = {}
    for name, answer in answers.items():
        if isinstance(answer, errors.SkyExtError):
            saved[name] = answer
        elif answer is not None:
            saved[name] = asking.guarded(name, functools.partial(_save, name, answer))
    return saved


def _save(name: str, rows: list[dict[str, str]]) -> int:
    snapshots.write(name, rows)
    return len(rows)


def _offers(name: str, query: Query, config: Config, live: bool) -> list[Offer]:
    cloud = registry.load(name, config)
    if cloud.capabilities.machines == "own" and query.cloud is None:
        return []
    request = _request(query, cloud)
    if live:
        offers = cloud.api.list_offers(request, cloud.settings)
    elif cloud.has("catalog_offers"):
        offers = [
            replace(offer, price_date=offer.price_date or "undated", stock=None)
            for offer in cloud.optional.catalog_offers(request, cloud.settings)
        ]
    else:
        return []
    try:
        return list(fit.fitting(offers, replace(request, disk_gb=0)))
    except errors.OfferUnavailable:
        return []


def _request(query: Query, cloud: Cloud) -> OfferRequest:
    if query.spot and (reason := cloud.lacks(Feature.SPOT)):
        raise errors.Unsupported(reason)
    return OfferRequest(
        gpus=query.models,
        gpu_count=query.count,
        region=canonical_region(cloud, query.region),
        zone=query.zone,
        spot=query.spot,
        needs=frozenset({Feature.SPOT} if query.spot else ()),
        prices_only=True,
    )
