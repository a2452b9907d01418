"""Linux VM prices from Azure's Retail Prices API, which needs no login."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any
from urllib.parse import quote

from sky_ext.provision.azure.settings import endpoint
from sky_ext.provision.retry import Transient, retrying

# By size and whether it is spot: dollars an hour for the whole VM.
Prices = dict[tuple[str, bool], float]

_OTHER_PRODUCTS = (" Win", "Cloud Services", "CloudServices", "Dedicated")
_SIZES_PER_QUERY = 10  # keeps the filter short; unfiltered, a region has about nine pages


def fetch(region: str, sizes: Collection[str], patient: bool = False) -> Prices:
    """A plan cannot wait, and has the snapshot to fall back on. `patient` retries."""
    ordered = sorted(sizes)
    prices: Prices = {}
    for start in range(0, len(ordered), _SIZES_PER_QUERY):
        url = _query(region, ordered[start : start + _SIZES_PER_QUERY])
        while url:
            read = functools.partial(_page, url, 30 if patient else 3)
            found, url = retrying(read) if patient else read()
            prices.update(found)
    return prices


def _query(region: str, sizes: list[str]) -> str:
    def equals(field: str, value: str) -> str:
        return "{} eq '{}'".format(field, value.replace("'", "''"))

    terms = (
        equals("serviceName", "Virtual Machines"),
        equals("priceType", "Consumption"),
        equals("armRegionName", region),
        "(" + " or ".join(equals("armSkuName", size) for size in sizes) + ")",
    )
    base = endpoint("https://prices.azure.com")
    return f"{base}/api/retail/prices?$filter={quote(' and '.join(terms))}"


def _page(url: str, timeout: float) -> tuple[Prices, str]:
    import requests

    try:
        response = requests.get(url, timeout=timeout)
        response.raise_for_status()
        page = response.json()
        prices = {
            (row["armSkuName"], row["skuName"].endswith(" Spot")): float(row["retailPrice"])
            for row in page["Items"]
            if _is_linux_vm(row)
        }
        return prices, page.get("NextPageLink") or ""
    except (requests.RequestException, LookupError, TypeError, ValueError) as error:
        raise Transient(f"Azure's price list gave no usable answer: {error}") from error


def _is_linux_vm(row: dict[str, Any]) -> bool:
    other = any(word in row["productName"] for word in _OTHER_PRODUCTS)
    return row["retailPrice"] > 0 and not other and not row["skuName"].endswith(" Low Priority")
