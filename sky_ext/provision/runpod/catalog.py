"""What RunPod sells, where and at what price: from its API, or from the snapshot.

As in SkyPilot, a region is a country and a zone is a data centre. Disk prices are dollars per GB
and month, from RunPod's pricing documentation of 2026-08-20.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sky_ext import parallel
from sky_ext.errors import Unsupported
from sky_ext.provision import kit
from sky_ext.provision.offers import OfferRequest
from sky_ext.provision.runpod.account import Settings
from sky_ext.provision.runpod.api import CPU_TYPES, GPU_TYPES, Api, Json

SECURE = "SECURE"
COMMUNITY = "COMMUNITY"
CLUSTER = "CLUSTER"
CPU = "CPU"
LOWEST = "LOWEST"  # in a snapshot: the cheaper of Secure and Community, whichever that was

Version = tuple[int, int]

ANYWHERE = "any"  # RunPod chooses

# From SkyPilot 0.14.1. Used where the live catalog names no data centre with stock.
_DATA_CENTER_COUNTS = {
    "AP-IN": 2, "AP-JP": 1, "CA-MTL": 4, "EU-CZ": 1, "EU-DK": 1, "EU-FR": 1, "EU-NL": 1,
    "EU-RO": 1, "EU-SE": 2, "EUR-IS": 5, "EUR-NO": 2, "OC-AU": 1, "SEA-SG": 1, "US-CA": 2,
    "US-DE": 1, "US-GA": 2, "US-IL": 1, "US-KS": 3, "US-MD": 1, "US-MO": 2, "US-NC": 2,
    "US-NE": 1, "US-OR": 2, "US-PA": 1, "US-TX": 6, "US-WA": 1,
}  # fmt: skip
DATA_CENTERS = [
    f"{site}-{n}" for site, count in _DATA_CENTER_COUNTS.items() for n in range(1, count + 1)
]


@dataclass(frozen=True)
class Product:
    """One GPU type on one tier, or one CPU flavour. The unit is a GPU, or a vCPU."""

    id: str
    tier: str
    price: float  # per unit and hour
    max_count: int
    gpu_memory_gb: float | None = None
    cpus: float | None = None  # per unit, on the smallest host
    memory_gb: float | None = None
    min_count: int = 1
    date: str | None = None  # None: live
    stock: str | None = None
    stock_by_data_center: Mapping[str, str] = field(default_factory=dict)
    cuda_versions: tuple[Version, ...] = ()  # of hosts that have stock


class Place(NamedTuple):
    """Where a pod may be put."""

    region: str
    zone: str | None = None
    data_centers: tuple[str, ...] = ()  # binding, although the API calls them preferred


def from_snapshot() -> list[Product]:
    return [
        Product(
            row["id"],
            row["tier"],
            float(row["unit_price"]),
            int(row["max_count"] or 1),
            kit.number(row["gpu_memory_gb"]),
            kit.number(row["unit_cpus"]),
            kit.number(row["unit_memory_gb"]),
            date=row["date"],
        )
        for row in kit.read_snapshot("runpod")
    ]


def live_gpus(api: Api, tier: str, count: int, **filters: str) -> list[Product]:
    """Fetch the GPUs of one tier, with their stock for this count."""
    listing = api.listing(
        GPU_TYPES,
        lambda reply: _gpu(reply, tier, count),
        include="AVAILABILITY",
        product=CLUSTER if tier == CLUSTER else "POD",
        cloud=COMMUNITY if tier == COMMUNITY else SECURE,
        count=count,
        **filters,
    )
    # Replies give no host size while there is no stock.
    sizes = {product.id: product for product in from_snapshot() if product.cpus}
    return [
        product
        if product.cpus or product.id not in sizes
        else replace(product, cpus=sizes[product.id].cpus, memory_gb=sizes[product.id].memory_gb)
        for product in listing
        if product
    ]


def live_cpus(api: Api) -> list[Product]:
    return api.listing(CPU_TYPES, _cpu, include="AVAILABILITY", product="POD")


def fetch_catalog(settings: Settings) -> list[dict[str, str]]:
    """Fetch today's prices. The API quotes none for Instant Clusters, so those rows stay."""
    api = Api()
    listings = parallel.map_all(
        lambda tier: live_cpus(api) if tier == CPU else live_gpus(api, tier, 1),
        (SECURE, COMMUNITY, CPU),
    )
    products = [product for listing in listings for product in listing]
    rows = kit.dated(map(_row, products), "RunPod catalog API")
    return rows and rows + [row for row in kit.read_snapshot("runpod") if row["tier"] == CLUSTER]


def _gpu(reply: Json, tier: str, count: int) -> Product | None:
    """Read a GPU type's product on one tier. Return None if it is not sold there."""
    cloud = "community" if tier == COMMUNITY else "secure"
    # A price can appear for a tier that is not sold.
    if not reply[cloud] or not reply["price"][cloud]:
        return None
    return Product(
        str(reply["id"]),
        tier,
        float(reply["price"][cloud]),
        int(reply["maxCount"][cloud]),
        float(reply["memory"]),
        # Unlike the price, these two are totals.
        cpus=reply["minVcpuCount"] / count if reply.get("minVcpuCount") else None,
        memory_gb=reply["minRam"] / count if reply.get("minRam") else None,
        stock=reply.get("availability", "").lower(),
        stock_by_data_center=_stock(reply),
        cuda_versions=tuple(
            _version(entry["version"])
            for entry in reply.get("cudaVersions") or ()
            if entry["available"]
        ),
    )


def _cpu(reply: Json) -> Product:
    return Product(
        str(reply["id"]),
        CPU,
        float(reply["price"]["securePerVcpu"]),
        int(reply["vcpu"]["max"]),
        cpus=1,
        memory_gb=float(reply["ramGbPerVcpu"]),
        min_count=int(reply["vcpu"]["min"]),
        stock=reply.get("availability", "").lower(),
        stock_by_data_center=_stock(reply),
    )


def _version(text: str) -> Version:
    major, minor = text.split(".")
    return int(major), int(minor)


def _stock(reply: Json) -> dict[str, str]:
    return {entry["id"]: entry["availability"].lower() for entry in reply.get("dataCenters") or ()}


def _row(product: Product) -> dict[str, str]:
    figures = {
        "unit_price": product.price,
        "max_count": product.max_count,
        "gpu_memory_gb": product.gpu_memory_gb,
        "unit_cpus": product.cpus,
        "unit_memory_gb": product.memory_gb,
    }
    return {
        "id": product.id,
        "tier": product.tier,
        **{name: "" if value is None else f"{value:g}" for name, value in figures.items()},
    }


def canonical_region(region: str) -> str:
    return ANYWHERE if region.lower() == ANYWHERE else region.upper()


def is_data_center(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Z]+-[A-Z]+-[0-9]+", name))


def country(data_center: str) -> str:
    """Read a data centre's country from its id, since the API has no such field.

    An id begins with the country, or with a continent before it.
    """
    first, _, rest = data_center.partition("-")
    return rest.partition("-")[0] if first in ("AP", "EU", "EUR", "OC", "SEA") else first


def data_centers_in(region: str) -> list[str]:
    return [name for name in DATA_CENTERS if country(name) == region]


def place_at(data_center: str) -> Place:
    return Place(country(data_center), data_center, (data_center,))


def wanted_place(request: OfferRequest) -> Place:
    """Return the widest place that the request allows. Volumes pin it to their data centre."""
    asked = {canonical_region(name) for name in (request.region, request.zone) if name}
    asked -= {ANYWHERE}
    pinned = {volume.zone for volume in request.volumes.values()}
    zones = sorted(pinned or filter(is_data_center, asked))
    if len(zones) > 1 or (zones and asked - {zones[0], country(zones[0])}):
        cause = "A pod must be in its volumes' data centre" if pinned else "A pod has one place"
        raise Unsupported(f"{cause}, but the task names {' and '.join(sorted(asked | pinned))}.")
    if zones:
        return place_at(zones[0])
    if not asked:
        return Place(ANYWHERE)
    region = asked.pop()
    if asked or len(region) != 2:
        raise unknown_place(request.zone or request.region or region)
    return Place(region, None, tuple(data_centers_in(region)))


def stocked_in(place: Place, stock: Mapping[str, str]) -> list[str]:
    """List the data centres within `place` that report stock."""
    return [
        name
        for name, level in stock.items()
        if level != "none"
        and place.zone in (None, name)
        and place.region in (ANYWHERE, country(name))
    ]


def place_exists(place: Place, listed: Collection[str]) -> bool:
    """Say whether RunPod has the place, so that a mistyped one does not pass for sold out."""
    named = any(name in DATA_CENTERS or name in listed for name in place.data_centers)
    return named or place.region == ANYWHERE


def unknown_place(name: str) -> Unsupported:
    countries = ", ".join(sorted({country(name) for name in DATA_CENTERS}))
    return Unsupported(
        f"RunPod lists no region {name!r} for this machine.",
        f"Name a country ({countries}) or a data centre, such as EU-RO-1.",
    )


def running_disk_price(disk_gb: int) -> float:
    return disk_gb * 0.10 / kit.HOURS_A_MONTH


def stopped_disk_price(persistent_gb: int) -> float:
    return persistent_gb * 0.20 / kit.HOURS_A_MONTH


def volume_price(size_gb: int) -> float:
    return (min(size_gb, 1000) * 0.07 + max(size_gb - 1000, 0) * 0.05) / kit.HOURS_A_MONTH
