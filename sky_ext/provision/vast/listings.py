"""Searches for hosts' listings, and checks each row again: Vast drops filters silently."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sky_ext.gpus import Gpu
from sky_ext.provision.offers import OfferRequest
from sky_ext.provision.vast import gpu_names
from sky_ext.provision.vast.api import Row
from sky_ext.provision.vast.settings import Settings

DEFAULT_IMAGE = "vastai/base-image:cuda-12.9-mini-py312-2026-08-21"
DEFAULT_IMAGE_CUDA = (12, 9)
MIN_DISK_GB = 8
HOURS_A_MONTH = 720
LOWEST_BID, HIGHEST_BID = 0.001, 128.0

_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "eq": operator.eq,
    "gte": operator.ge,
    "lte": operator.le,
    "in": lambda value, allowed: value in allowed,
}


@dataclass(frozen=True)
class Listing:
    """One row of a search. Prices are for the whole offer, not for each GPU."""

    row: Row
    gpu: Gpu
    count: int
    on_demand: float
    disk_price: float
    disk_gb: int
    bid: float | None

    @property
    def price(self) -> float:
        return self.on_demand if self.bid is None else self.bid

    @property
    def ask(self) -> dict[str, Any]:
        """What a create needs, and what was quoted."""
        quoted = ("id", "machine_id", "gpu_name", "gpu_ram", "num_gpus", "dph_base", "storage_cost")
        return {**{key: self.row[key] for key in quoted}, "disk": self.disk_gb, "bid": self.bid}


def filters(request: OfferRequest, settings: Settings) -> dict[str, Row]:
    """All but the GPU's. Each is stated, since the bare API has no defaults."""
    cuda = max(request.min_cuda or (0, 0), (0, 0) if request.docker_image else DEFAULT_IMAGE_CUDA)
    least = {
        "disk_space": disk_gb(request),
        "direct_port_count": max(len({22, *request.ports}), settings.min_direct_ports),
        "cuda_max_good": float("{}.{}".format(*cuda)),
        "compute_cap": 600,
        "reliability2": settings.min_reliability,
        "inet_down": settings.min_download_mbps,
        "inet_up": settings.min_upload_mbps,
        "duration": settings.min_hours_left * 3600,
        "cpu_cores_effective": request.cpus.value if request.cpus else 0,
        "cpu_ram": request.memory_gb.value * 1024 if request.memory_gb else 0,
    }
    found: dict[str, Row] = {key: {"gte": value} for key, value in least.items() if value}
    found.update(rentable={"eq": True}, rented={"eq": False}, cpu_arch={"eq": "amd64"})
    if settings.verified_only:
        found["verified"] = {"eq": True}
    if settings.datacenter_only:
        found["datacenter"] = {"eq": True}
    if settings.max_bandwidth_cost is not None:
        found["inet_down_cost"] = found["inet_up_cost"] = {
            "lte": settings.max_bandwidth_cost / 1024
        }
    if countries := [request.region] if request.region else settings.countries:
        found["geolocation"] = {"in": sorted(map(country, countries))}
    return found


def query(conditions: Mapping[str, Row], request: OfferRequest, limit: int) -> Row:
    """Always on-demand: its rows carry the lowest bid too, while a bid search hides the price
    that a bid must stay under."""
    return {
        **conditions,
        "type": "on-demand",
        "allocated_storage": disk_gb(request),
        "order": [["min_bid" if request.spot else "dph_total", "asc"]],
        "limit": limit,
    }


def same_machine(ask: Mapping[str, Any]) -> Row:
    """Finds an offer again. A filter on its own id is known to match nothing."""
    conditions = {key: {"eq": ask[key]} for key in ("machine_id", "num_gpus")}
    return {**conditions, "type": "on-demand", "allocated_storage": ask["disk"], "limit": 8}


def read(
    row: Row, conditions: Mapping[str, Row], request: OfferRequest, settings: Settings
) -> Listing | None:
    """None for a row that breaks a condition, lacks a figure, or cannot be had for a fair bid."""
    try:
        gpu = gpu_names.model(row["gpu_name"], row["gpu_ram"])
        if gpu is None or (request.gpus and gpu not in request.gpus) or not _meets(row, conditions):
            return None
        size = disk_gb(request)
        disk_price = row["storage_cost"] * size / HOURS_A_MONTH
        bid = _bid(row, disk_price, request, settings) if request.spot else None
        listing = Listing(row, gpu, row["num_gpus"], float(row["dph_base"]), disk_price, size, bid)
        complete = row["machine_id"] and row["inet_down_cost"] + row["inet_up_cost"] >= 0
    except (KeyError, TypeError, ValueError, AttributeError):
        return None
    fair = bid is not None or not request.spot
    return listing if complete and fair and 0 < listing.price < math.inf else None


def change_since(ask: Mapping[str, Any], row: Row) -> str | None:
    """How an offer is now worse than it was quoted."""
    if any(row.get(key, ask[key]) != ask[key] for key in ("gpu_name", "gpu_ram", "num_gpus")):
        return f"it is now {row.get('num_gpus')} x {row.get('gpu_name')}"
    if (space := row.get("disk_space") or ask["disk"]) < ask["disk"]:
        return f"it has only {space:.0f} GB of disk left"
    if (cost := row.get("storage_cost") or 0) > ask["storage_cost"] * 1.001:
        return f"its disk now costs ${cost:.2f} per GB-month, up from ${ask['storage_cost']:.2f}"
    price = row.get("dph_base") or ask["dph_base"]
    if ask["bid"] is None:
        dearer = price > ask["dph_base"] * 1.001
        return f"it now costs ${price:.3f}/h, up from ${ask['dph_base']:.3f}/h" if dearer else None
    if not (row.get("min_bid") or 0) <= ask["bid"] <= price:
        return f"a bid of ${ask['bid']:.3f}/h no longer lies between its lowest and on-demand price"
    return None


def country(geolocation: Any) -> str:
    """From "Nevada, US", ", US" or "us"."""
    return str(geolocation or "").rpartition(",")[2].strip().upper() or "unknown"


def disk_gb(request: OfferRequest) -> int:
    return max(request.disk_gb, MIN_DISK_GB)


def _meets(row: Row, conditions: Mapping[str, Row]) -> bool:
    values = {
        **row,
        "verified": row.get("verification") == "verified",
        "datacenter": row.get("hosting_type") == 1,
        "geolocation": country(row.get("geolocation")),
    }
    return all(
        _OPERATORS[name](values[key], bound)
        for key, tests in conditions.items()
        for name, bound in tests.items()
    )


def _bid(row: Row, disk_price: float, request: OfferRequest, settings: Settings) -> float | None:
    """A little over the lowest bid, but never over on-demand or this node's share of the cap."""
    lowest = max(row["min_bid"], LOWEST_BID)
    ceilings = [lowest * (1 + settings.bid_margin), row["dph_base"], HIGHEST_BID]
    if request.max_hourly_cost is not None:
        # The sliver keeps rounding from lifting the sum over the cap.
        ceilings.append(request.max_hourly_cost / request.num_nodes - disk_price - 1e-9)
    ceiling: float = min(ceilings)
    return max(lowest, min(ceiling, round(ceiling, 4))) if ceiling >= lowest else None
