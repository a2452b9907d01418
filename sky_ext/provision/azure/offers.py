"""What this subscription can rent now: live prices, less what quota and restrictions rule out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from sky_ext import parallel
from sky_ext.errors import CloudUnreachable, RegionUnavailable, Unsupported
from sky_ext.provision.azure import account, catalog, prices, quota, refusals, roles, subnets
from sky_ext.provision.azure.api import Api, Json, connect
from sky_ext.provision.azure.settings import Settings
from sky_ext.provision.offers import Feature, Offer, OfferRequest

MOST_REASONS = 6


@dataclass(frozen=True)
class Obstacle:
    reason: str
    offer: Offer | None = None  # what could be had without it


@dataclass(frozen=True)
class Search:
    api: Api
    request: OfferRequest
    settings: Settings
    snapshot: catalog.Snapshot
    sizes: list[catalog.Size]
    grant: roles.Grant
    networks: list[Json]

    def region(self, region: str) -> list[Offer | Obstacle]:
        subnet = subnets.choose(self.api, self.networks, region, self.settings)
        reads: tuple[Callable[[], Any], ...] = (
            lambda: quota.read_skus(self.api, region),
            lambda: quota.read_usages(self.api, region),
            lambda: self._live_prices(region),
        )
        skus, usages, live = parallel.map_all(lambda read: read(), reads)
        allowance = quota.Allowance(region, skus, usages)
        return [self._size(size, allowance, live, subnet) for size in self.sizes]

    def _live_prices(self, region: str) -> prices.Prices | None:
        try:
            return prices.fetch(region, [size.name for size in self.sizes])
        except CloudUnreachable:
            return None  # the offers then carry the snapshot's prices, with their date

    def _quote(
        self, size: catalog.Size, region: str, live: prices.Prices | None
    ) -> tuple[float, str | None] | None:
        if live is None:
            return self.snapshot.price(size, region, self.request.spot)
        price = live.get((size.name, self.request.spot))
        return (price, None) if price else None

    def _size(
        self,
        size: catalog.Size,
        allowance: quota.Allowance,
        live: prices.Prices | None,
        subnet: Json | None,
    ) -> Offer | Obstacle:
        request, region = self.request, allowance.region
        if restriction := allowance.restriction(size, request):
            return Obstacle(restriction)
        if not (quote := self._quote(size, region, live)):
            kind = "spot price" if request.spot else "price"
            return Obstacle(f"no {kind} is known for {size.name} in {region}")
        offer = catalog.offer(size, region, *quote, request)
        linked = offer.details["availability_set"]
        if linked and subnet and subnets.clashes_with_infiniband(self.networks, subnet):
            return Obstacle(
                f"the network in {region} overlaps {subnets.INFINIBAND_RANGE}, "
                "which InfiniBand uses"
            )
        # The user's own image may lack the driver for accelerated networking.
        fast = allowance.can(size, "AcceleratedNetworkingEnabled") and not request.vm_image
        offer = self._for_account(offer, subnet, bool(fast))
        shortage = allowance.shortage(size, request)
        return Obstacle(shortage, offer) if shortage else offer

    def _for_account(self, offer: Offer, subnet: Json | None, fast_network: bool) -> Offer:
        grant = self.grant
        details = {
            **offer.details,
            "subnet": subnet and subnet["id"],
            "fast_network": fast_network,
            "identity": grant.identity,
            "principal": grant.principal,
            "assign_role": grant.assign,
        }
        guards = (Feature.SELF_STOP, Feature.SELF_DELETE)
        lacks = dict.fromkeys(guards, grant.lacking) if grant.lacking else {}
        return replace(offer, details=details, lacks={**offer.lacks, **lacks})


def catalog_offers(request: OfferRequest, settings: Settings) -> list[Offer]:
    catalog.check_disk(request)
    snapshot = catalog.Snapshot()
    return [
        catalog.offer(size, region, *quote, request)
        for size in snapshot.sizes
        if size.fits(request)
        for region in snapshot.regions(settings, request.region)
        if (quote := snapshot.price(size, region, request.spot))
    ]


def list_offers(request: OfferRequest, settings: Settings) -> list[Offer]:
    subscription = account.get_account(settings)
    catalog.check_disk(request)
    snapshot = catalog.Snapshot()
    sizes = [size for size in snapshot.sizes if size.fits(request)]
    if not sizes:
        raise _no_size(request, snapshot)
    api = connect(subscription)
    grant = account.preflight(api, settings)
    search = Search(api, request, settings, snapshot, sizes, grant, subnets.visible(api, settings))
    regions = snapshot.regions(settings, request.region)
    found = _merge(regions, parallel.attempt_all(search.region, regions))

    offers = [each for each in found if isinstance(each, Offer)]
    obstacles = [each for each in found if isinstance(each, Obstacle)]
    if request.gpu_count is None and not request.instance_type:
        # A price listing also shows what a quota request would open.
        offers += [
            replace(each.offer, stock="none", notes=(f"Not yet: {each.reason}.",))
            for each in obstacles
            if each.offer
        ]
    if not offers:
        raise _nothing(obstacles)
    return [_with_cheaper(offer, obstacles) for offer in offers]


def _merge(
    regions: list[str], outcomes: list[list[Offer | Obstacle] | Exception]
) -> list[Offer | Obstacle]:
    """One region that fails costs only its own offers, unless it could be the only one open."""
    found: list[Offer | Obstacle] = []
    unanswered = None
    for region, outcome in zip(regions, outcomes, strict=True):
        if isinstance(outcome, RegionUnavailable):
            reason = outcome.message.rstrip(".")
            found.append(Obstacle(reason if region in reason else f"{region}: {reason}"))
        elif isinstance(outcome, CloudUnreachable):
            unanswered = outcome
        elif isinstance(outcome, Exception):
            raise outcome
        else:
            found += outcome
    if unanswered and not any(isinstance(each, Offer) for each in found):
        raise unanswered
    return found


def _with_cheaper(offer: Offer, obstacles: list[Obstacle]) -> Offer:
    """Tell the user when only a quota stands between them and a lower price."""
    cheaper = [
        (each.offer.price, each.reason)
        for each in obstacles
        if each.offer and each.offer.instance_type == offer.instance_type
        if each.offer.price < offer.price
    ]
    if not cheaper:
        return offer
    price, reason = min(cheaper)
    return replace(offer, notes=(*offer.notes, f"It is ${price:.2f}/h elsewhere, but {reason}."))


def _nothing(obstacles: list[Obstacle]) -> Unsupported:
    """Quotas come first, the cheapest first: they are what the user can change."""
    ranked = sorted(obstacles, key=lambda each: each.offer.price if each.offer else float("inf"))
    reasons = list(dict.fromkeys(each.reason for each in ranked))
    more = f"; and {len(reasons) - MOST_REASONS} more" if len(reasons) > MOST_REASONS else ""
    return Unsupported(
        f"No Azure region can take this: {'; '.join(reasons[:MOST_REASONS])}{more}.",
        refusals.QUOTA_HINT if ranked[0].offer else "Name other regions in azure.regions.",
    )


def _no_size(request: OfferRequest, snapshot: catalog.Snapshot) -> Unsupported:
    if request.instance_type:
        return Unsupported(
            f"{request.instance_type} is not among the Azure sizes that sky-ext knows.",
            f"They are: {', '.join(size.name for size in snapshot.sizes)}.",
        )
    models = [gpu.name for gpu in request.gpus]
    near = {f"{size.gpu}:{size.gpu_count:g}" for size in snapshot.sizes if size.gpu in models}
    if models and not near:
        return Unsupported("Azure has no size with that GPU.")
    hint = f"It has {', '.join(sorted(near))}." if near else ""
    return Unsupported("Azure has no size with that number of GPUs, CPUs and memory.", hint)
