"""Waiting for a condition, so that no test depends on how fast this machine is."""

import time


def eventually(condition, timeout=60.0, explain=lambda: ""):
    """Return the first true value of `condition()`, or fail with `explain()`."""
    deadline = time.monotonic() + timeout
    gap = 0.01
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Still not so after {timeout} s. {explain()}")
        time.sleep(gap)
        gap = min(gap * 1.3, 0.2)
    return value
