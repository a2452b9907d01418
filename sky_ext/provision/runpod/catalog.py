"""What RunPod sells and at what unit price: from its API, or from the snapshot."""

from __future__ import annotations

import datetime
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from sky_ext import parallel
from sky_ext.provision import snapshots
from sky_ext.provision.runpod.api import CPU_TYPES, GPU_TYPES, Api
from sky_ext.provision.runpod.nodes import Json
from sky_ext.provision.runpod.settings import Settings

SECURE = "SECURE"
COMMUNITY = "COMMUNITY"
CLUSTER = "CLUSTER"
CPU = "CPU"
LOWEST = "LOWEST"  # in a snapshot: the cheaper of Secure and Community, whichever that was

Version = tuple[int, int]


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


def from_snapshot() -> list[Product]:
    def number(text: str) -> float | None:
        return float(text) if text else None

    return [
        Product(
            row["id"],
            row["tier"],
            float(row["unit_price"]),
            int(row["max_count"] or 1),
            number(row["gpu_memory_gb"]),
            number(row["unit_cpus"]),
            number(row["unit_memory_gb"]),
            date=row["date"],
        )
        for row in snapshots.read("runpod")
    ]


def live_gpus(api: Api, tier: str, count: int, **filters: str) -> list[Product]:
    """Stock depends on the tier and the count, so each needs a query of its own."""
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
    """The API quotes no price for Instant Clusters, so those rows keep their date."""
    api = Api()
    listings = parallel.map_all(
        lambda tier: live_cpus(api) if tier == CPU else live_gpus(api, tier, 1),
        (SECURE, COMMUNITY, CPU),
    )
    rows = [_row(product) for listing in listings for product in listing]
    return rows and rows + [row for row in snapshots.read("runpod") if row["tier"] == CLUSTER]


def _gpu(reply: Json, tier: str, count: int) -> Product | None:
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
        "date": datetime.date.today().isoformat(),
        "source": "RunPod catalog API",
    }
