"""Regions and zones. As in SkyPilot, a region is a country and a zone is a data centre."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from sky_ext.errors import Unsupported
from sky_ext.provision.offers import OfferRequest

ANYWHERE = "any"  # RunPod chooses

# From SkyPilot 0.14.1. Used where the live catalog names no data centre with stock.
_COUNTS = {
    "AP-IN": 2, "AP-JP": 1, "CA-MTL": 4, "EU-CZ": 1, "EU-DK": 1, "EU-FR": 1, "EU-NL": 1,
    "EU-RO": 1, "EU-SE": 2, "EUR-IS": 5, "EUR-NO": 2, "OC-AU": 1, "SEA-SG": 1, "US-CA": 2,
    "US-DE": 1, "US-GA": 2, "US-IL": 1, "US-KS": 3, "US-MD": 1, "US-MO": 2, "US-NC": 2,
    "US-NE": 1, "US-OR": 2, "US-PA": 1, "US-TX": 6, "US-WA": 1,
}  # fmt: skip
KNOWN = [f"{site}-{n}" for site, count in _COUNTS.items() for n in range(1, count + 1)]


class Place(NamedTuple):
    region: str
    zone: str | None = None
    data_centers: tuple[str, ...] = ()  # binding, although the API calls them preferred


def canonical_region(region: str) -> str:
    return ANYWHERE if region.lower() == ANYWHERE else region.upper()


def is_data_center(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Z]+-[A-Z]+-[0-9]+", name))


def country(data_center: str) -> str:
    """The API has no country field. Ids begin with the country, or with a continent before it."""
    first, _, rest = data_center.partition("-")
    return rest.partition("-")[0] if first in ("AP", "EU", "EUR", "OC", "SEA") else first


def known_in(region: str) -> list[str]:
    return [name for name in KNOWN if country(name) == region]


def at(data_center: str) -> Place:
    return Place(country(data_center), data_center, (data_center,))


def wanted(request: OfferRequest) -> Place:
    """The widest place that the request allows. Volumes pin it to their data centre."""
    asked = {canonical_region(name) for name in (request.region, request.zone) if name}
    asked -= {ANYWHERE}
    pinned = {volume.zone for volume in request.volumes.values()}
    zones = sorted(pinned or filter(is_data_center, asked))
    if len(zones) > 1 or (zones and asked - {zones[0], country(zones[0])}):
        cause = "A pod must be in its volumes' data centre" if pinned else "A pod has one place"
        raise Unsupported(f"{cause}, but the task names {' and '.join(sorted(asked | pinned))}.")
    if zones:
        return at(zones[0])
    if not asked:
        return Place(ANYWHERE)
    region = asked.pop()
    if asked or len(region) != 2:
        raise unknown(request.zone or request.region or region)
    return Place(region, None, tuple(known_in(region)))


def stocked(place: Place, stock: Mapping[str, str]) -> list[str]:
    """The data centres within `place` that report stock."""
    return [
        name
        for name, level in stock.items()
        if level != "none"
        and place.zone in (None, name)
        and place.region in (ANYWHERE, country(name))
    ]


def exists(place: Place, listed: Collection[str]) -> bool:
    """A mistyped data centre must not pass for one that is sold out."""
    named = any(name in KNOWN or name in listed for name in place.data_centers)
    return named or place.region == ANYWHERE


def unknown(name: str) -> Unsupported:
    countries = ", ".join(sorted({country(name) for name in KNOWN}))
    return Unsupported(
        f"RunPod lists no region {name!r} for this machine.",
        f"Name a country ({countries}) or a data centre, such as EU-RO-1.",
    )
