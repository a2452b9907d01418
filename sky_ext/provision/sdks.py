"""Imports the clouds' SDKs. That takes a slow laptop seconds, which is no fault of any cloud."""

from __future__ import annotations

import importlib
import importlib.util
import math
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

from sky_ext import parallel
from sky_ext.errors import ExtraMissing

_ends: dict[str, float] = {}  # when each module's first import ended; infinite while it lasts
# An SDK's modules import each other in circles, which two threads at once can find half done.
_importing: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


def require(module: str, extra: str) -> None:
    """Raise `ExtraMissing` unless a module is installed, without importing it.

    This lets a plan rule out a cloud on which the launch would fail.
    """
    with suppress(ImportError):
        if importlib.util.find_spec(module):
            return
    raise ExtraMissing.named(extra)


def load_ahead(modules: Sequence[str], extra: str) -> None:
    """Import modules in the background. A later `load` reports any failure."""
    parallel.Started(lambda: [load(module, extra) for module in modules])


def load(module: str, extra: str) -> Any:
    """Import a module of an SDK, or raise `ExtraMissing`."""
    first = _ends.setdefault(module, math.inf) == math.inf
    try:
        with _importing[extra] if first else nullcontext():
            return importlib.import_module(module)
    except ImportError as error:
        raise ExtraMissing.named(extra) from error
    finally:
        _ends[module] = min(_ends[module], time.monotonic())


def loaded_at() -> float:
    """Return when the last import ended, by `time.monotonic`, or infinity while one lasts."""
    return max(_ends.copy().values(), default=0)
