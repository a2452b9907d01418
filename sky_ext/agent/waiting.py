"""How the agent waits: for a condition, under a deadline, and between tries."""

from __future__ import annotations

import time
from collections.abc import Callable


def until(condition: Callable[[], object], seconds: float, gap: float = 0.01) -> bool:
    """Check the condition every `gap` seconds, and return whether it came true in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(gap)
    return True


def backoff(failures: int, first: float, longest: float, growth: float = 2) -> float:
    """Return the wait after `failures` in a row, which grows from `first` up to `longest`."""
    steps = min(max(failures - 1, 0), 500)  # A much larger power would not fit a float.
    return min(first * growth**steps, longest)
