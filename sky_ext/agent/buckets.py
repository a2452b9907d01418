"""Buckets on this node."""

from __future__ import annotations

from typing import Any

from .wire import Link


def attach(link: Link, **arguments: Any) -> Any:
    raise NotImplementedError


def flush() -> list[str]:
    """Write back what has changed. Returns a sentence for each bucket that is not saved."""
    return []


def wake() -> None:
    """Called at each boot of a claimed node."""
