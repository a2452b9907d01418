"""Spaces out calls to an endpoint once Vast has said that they come too fast.

Waiting from the first call on would cost seconds in every command, for limits that few reach.
"""

from __future__ import annotations

import threading
import time

from sky_ext import waiting

# The least seconds between calls that Vast documents.
GAPS = {"search": 6.0, "create": 4.5, "list": 1.0, "show": 2.0, "change": 1.0, "destroy": 3.0}

_lock = threading.Lock()
_next_turn: dict[tuple[str, str], float] = {}


def gap(endpoint: str) -> float:
    return GAPS.get(endpoint, 1.0)


def slow_down(url: str, endpoint: str) -> None:
    with _lock:
        _next_turn.setdefault((url, endpoint), 0.0)


def wait_for_turn(url: str, endpoint: str) -> None:
    with _lock:
        if (url, endpoint) not in _next_turn:
            return
        now = time.monotonic()
        turn = max(now, _next_turn[url, endpoint])
        _next_turn[url, endpoint] = turn + gap(endpoint)
    waiting.sleep(turn - now)
