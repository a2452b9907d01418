"""Reads a sweep's trials from a table, as spreadsheets save one."""

from __future__ import annotations

from pathlib import Path


def read(path: Path) -> list[dict[str, str]]:
    """Return each trial's values by variable. Raise `UsageError` for a file that is unclear."""
    raise NotImplementedError
