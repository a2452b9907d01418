"""From a cloud's price list to offers: machine types, what fits a request, and price snapshots.

A snapshot is a CSV file. One is bundled, and `catalog refresh` keeps a newer one in the home.
"""

from __future__ import annotations

import csv
import datetime
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from sky_ext import errors, gpus, home, parallel
from sky_ext.gpus import Gpu
from sky_ext.offers import Offer, OfferRequest, meets, same_count

HOURS_A_MONTH = 730


@dataclass(frozen=True)
class MachineType:
    """The hardware of one node. A size of None is one that the cloud does not state."""

    name: str
    gpu: Gpu | None = None
    gpu_count: float = 0
    cpus: float | None = None
    memory_gb: float | None = None

    @staticmethod
    def from_row(row: Mapping[str, str]) -> MachineType:
        """Read the column `instance_type`, and any of `gpu`, `gpu_count`, `cpus`, `memory_gb`."""
        return MachineType(
            row["instance_type"],
            gpus.identify(row["gpu"]) if row.get("gpu") else None,
            number(row.get("gpu_count")) or 0,
            number(row.get("cpus")),
            number(row.get("memory_gb")),
        )

    def fits(self, request: OfferRequest) -> bool:
        """Say whether an offer of this type is worth pricing.

        A type that the request names always is, so that the planner can say what it lacks.
        """
        if self.gpu_count and not self.gpu:
            return False  # A model that we do not know cannot be verified.
        if request.instance_type:
            return request.instance_type.lower() == self.name.lower()
        if request.gpus:
            count = request.gpu_count
            right_count = count is None or same_count(self.gpu_count, count)
            right_gpus = self.gpu in request.gpus and right_count
        else:
            right_gpus = not self.gpu_count
        return (
            right_gpus
            and meets(self.cpus, request.cpus)
            and meets(self.memory_gb, request.memory_gb)
        )

    def offer(
        self, cloud: str, region: str, price: float, request: OfferRequest, **fields: Any
    ) -> Offer:
        """Make an offer of this type. `fields` are any others of `Offer`."""
        return Offer(
            cloud,
            self.name,
            region,
            price,
            gpu=self.gpu.name if self.gpu else None,
            gpu_count=self.gpu_count,
            gpu_memory_gb=self.gpu.memory_gb if self.gpu else None,
            cpus=self.cpus,
            memory_gb=self.memory_gb,
            **{"disk_gb": request.disk_gb, "spot": request.spot, **fields},
        )


def offers_from_rows(
    cloud: str, rows: Iterable[Mapping[str, str]], request: OfferRequest, **fields: Any
) -> list[Offer]:
    """Make an offer of each row that fits the request and has a price.

    The columns are those of `MachineType.from_row` and `row_price`, with `region` and, in a
    snapshot, `date`. `fields` go into every offer.
    """
    offers = []
    for row in rows:
        machine, price = MachineType.from_row(row), row_price(row, request.spot)
        if price is not None and machine.fits(request):
            region, date = row.get("region", ""), row.get("date")
            offers.append(machine.offer(cloud, region, price, request, price_date=date, **fields))
    return offers


def row_price(row: Mapping[str, str], spot: bool) -> float | None:
    """Read the column `price` or `spot_price`, in dollars an hour for the whole node."""
    return number(row.get("spot_price" if spot else "price"))


def number(cell: str | None) -> float | None:
    """Read a figure from a cell, or None from an empty one. A whole figure becomes an int."""
    if cell is None or cell == "":
        return None
    value = float(cell)
    return int(value) if value.is_integer() else value


def dated(rows: Iterable[Mapping[str, str]], source: str) -> list[dict[str, str]]:
    """Give rows today's date and their source, as `fetch_catalog` must."""
    today = datetime.date.today().isoformat()
    return [{**row, "date": today, "source": source} for row in rows]


def read_snapshot(cloud: str, package: str = "sky_ext.catalogs") -> list[dict[str, str]]:
    """Read the refreshed snapshot if there is one, and else `<cloud>.csv` in the package."""
    refreshed = home.path() / "catalogs" / f"{cloud}.csv"
    source = refreshed if refreshed.exists() else resources.files(package) / f"{cloud}.csv"
    return list(csv.DictReader(io.StringIO(source.read_text(encoding="utf-8"))))


def write_snapshot(cloud: str, rows: Sequence[Mapping[str, str]]) -> Path:
    """Save a refreshed snapshot in the home, and return its path."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    target = home.folder("catalogs") / f"{cloud}.csv"
    home.write(target, text.getvalue())
    return target


def offers_of_places(ask: Callable[[str], list[Offer]], places: Iterable[str]) -> list[Offer]:
    """Ask places side by side. One that fails holds up no other, unless none has an offer."""
    outcomes = parallel.attempt_all(ask, places)
    failures = errors.cloud_failures(outcomes)
    offers = [offer for each in outcomes if isinstance(each, list) for offer in each]
    if failures and not offers:
        raise min(failures, key=lambda each: isinstance(each, errors.Unsupported))
    return offers
