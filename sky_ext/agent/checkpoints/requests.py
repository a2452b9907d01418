from __future__ import annotations

from typing import Any


def operations(link: Any) -> dict[str, Any]:
    return {}


def release(job: dict[str, Any]) -> None:
    pass
