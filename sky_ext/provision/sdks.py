"""Imports the clouds' SDKs. That takes a slow laptop seconds, which is no fault of any cloud."""

from __future__ import annotations

import importlib
import math
import time
from typing import Any

from sky_ext.errors import ExtraMissing

_ends: dict[str, float] = {}  # when each module's first import ended; infinite while it lasts


def load(module: str, extra: str) -> Any:
    _ends.setdefault(module, math.inf)
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ExtraMissing.named(extra) from error
    finally:
        _ends[module] = min(_ends[module], time.monotonic())


def loaded_at() -> float:
    """When the last import ended, by `time.monotonic`. While one lasts, it slows every thread."""
    return max(_ends.copy().values(), default=0)
