"""The price snapshot: a median for each GPU model and count, so estimates and never quotes."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict

from sky_ext import gpus
from sky_ext.errors import CloudUnreachable
from sky_ext.provision import snapshots
from sky_ext.provision.offers import Offer, OfferRequest
from sky_ext.provision.vast import gpu_names, listings, offers
from sky_ext.provision.vast.api import VastApi
from sky_ext.provision.vast.listings import Listing
from sky_ext.provision.vast.settings import Settings

NOTE = "A median of many hosts' prices, without disk and bandwidth."


def catalog_offers(request: OfferRequest, settings: Settings) -> list[Offer]:
    offers.check_request(request, settings)
    countries = {code.upper() for code in settings.countries}
    if request.region:
        countries = {listings.country(request.region)}
    found = []
    for row in snapshots.read("vast"):
        gpu = gpu_names.model(row["gpu_name"], float(row["gpu_ram_mib"]))
        count, price = int(row["num_gpus"]), row["min_bid" if request.spot else "price"]
        kind = gpu_names.instance_type(row["gpu_name"], count)
        if (
            gpu
            and price
            and (not request.gpus or gpu in request.gpus)
            and (not request.gpu_count or count == request.gpu_count)
            and (request.instance_type or kind).lower() == kind.lower()
            and (not countries or row["country"] in countries)
        ):
            found.append(
                Offer(
                    cloud="vast",
                    instance_type=kind,
                    region=row["country"],
                    price=float(price),
                    gpu=gpu.name,
                    gpu_count=count,
                    gpu_memory_gb=gpu.memory_gb,
                    disk_gb=listings.disk_gb(request),
                    spot=request.spot,
                    price_date=row["date"],
                    notes=(NOTE,),
                )
            )
    return found


def fetch_catalog(settings: Settings) -> list[dict[str, str]]:
    """Four searches, which take up to a tenth of the day's quota."""
    api = VastApi()
    request = OfferRequest(gpu_count=None, disk_gb=listings.MIN_DISK_GB)
    kinds: dict[tuple[str, int], list[Listing]] = defaultdict(list)
    for models in offers.by_memory(gpus.known()):
        conditions = {**listings.filters(request, settings), **offers.gpu_filters(models, request)}
        # The cheapest rows would drag the medians down.
        query = {
            **listings.query(conditions, request, offers.MAX_ROWS),
            "order": [["score", "desc"]],
        }
        for row in api.search(query):
            if (item := listings.read(row, conditions, request, settings)) and item.gpu in models:
                kinds[item.gpu.name, item.count].append(item)
    if not kinds:
        raise CloudUnreachable("Vast.ai's search gave no offers.", "Loosen the `vast` settings.")
    return [_row(kinds[kind]) for kind in sorted(kinds)]


def _row(like: list[Listing]) -> dict[str, str]:
    middle = sorted(like, key=lambda item: item.on_demand)[(len(like) - 1) // 2]
    bids = [item.row["min_bid"] for item in like if item.row.get("min_bid")]
    return {
        "gpu_name": middle.row["gpu_name"],
        "num_gpus": str(middle.count),
        "gpu_ram_mib": f"{middle.row['gpu_ram']:.0f}",
        "price": f"{middle.on_demand:.4f}",
        "min_bid": f"{statistics.median_low(bids):.4f}" if bids else "",
        "country": listings.country(middle.row.get("geolocation")),
        "date": time.strftime("%Y-%m-%d", time.gmtime()),
        "source": "Vast.ai offer search",
    }
