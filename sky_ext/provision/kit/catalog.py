"""Price snapshots: the bundled ones, and newer ones that `catalog refresh` keeps in the home."""

from __future__ import annotations

import csv
import io
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path

from sky_ext import home


def read_snapshot(cloud: str, package: str = "sky_ext.catalogs") -> list[dict[str, str]]:
    """The rows of `<cloud>.csv`. Every row has the columns `date` and `source`."""
    refreshed = home.path() / "catalogs" / f"{cloud}.csv"
    source = refreshed if refreshed.exists() else resources.files(package) / f"{cloud}.csv"
    return list(csv.DictReader(io.StringIO(source.read_text(encoding="utf-8"))))


def write_snapshot(cloud: str, rows: Sequence[Mapping[str, str]]) -> Path:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    target = home.folder("catalogs") / f"{cloud}.csv"
    home.write(target, text.getvalue())
    return target
