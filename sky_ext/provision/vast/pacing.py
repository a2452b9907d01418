"""Spaces out calls to an endpoint once Vast has said that they come too fast.

Waiting from the first call on would cost seconds in every command, for limits that few reach.
"""

from __future__ import annotations

import random
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from sky_ext import home, waiting
from sky_ext.errors import StateError

# The least seconds between calls that Vast documents. Any other endpoint is given one.
GAPS = {"search": 6.0, "create": 4.5, "list": 1.0, "show": 2.0, "change": 1.0, "destroy": 3.0}
_CONTENDED = "vast-listings-refused"  # a file, through which commands tell each other
_CONTENDED_SECONDS = 10.0


@dataclass
class _Pace:
    gap: float = 0.0
    next_turn: float = 0.0


_lock = threading.Lock()
_paces: dict[tuple[str, str], _Pace] = {}


def slow_down(url: str, endpoint: str, retry_after: float | None) -> float:
    """Take note of a 429, and return how long its caller is to wait."""
    documented = GAPS.get(endpoint, 1.0)
    pause = retry_after if retry_after and retry_after > 0 else documented
    with _lock:
        pace = _paces.setdefault((url, endpoint), _Pace())
        pace.gap = max(pace.gap, min(pause, documented))
    if endpoint == "list":
        with suppress(OSError, StateError):
            (home.folder("locks") / _CONTENDED).touch()
    # Other processes were told the same, and must not all come back at once.
    return pause * random.uniform(1, 1.3)


def is_contended() -> bool:
    """Whether any command on this computer has just been refused a listing."""
    with suppress(OSError):
        age = time.time() - (home.path() / "locks" / _CONTENDED).stat().st_mtime
        return abs(age) < _CONTENDED_SECONDS
    return False


def wait_for_turn(url: str, endpoint: str) -> None:
    with _lock:
        pace, now = _paces.get((url, endpoint), _Pace()), time.monotonic()
        turn = max(now, pace.next_turn)
        pace.next_turn = turn + pace.gap
    waiting.sleep(turn - now)
