"""What is left of the account's calls, which every reply states, and the pace that this allows."""

from __future__ import annotations

import re
import time

_WINDOW = re.compile(r"r=(\d{1,9});\s*t=(\d{1,9})")  # calls that remain, and seconds to the reset
_RESERVE = 6  # for what follows a wait, and for other commands
_HORIZON = 600.0  # no wait is quick for longer, so a day's calls need not last the day
_LONGEST_GAP = 30.0

_windows: dict[str, list[tuple[int, float]]] = {}


def note(url: str, header: str) -> None:
    if found := _WINDOW.findall(header):
        _windows[url] = [(int(calls), time.monotonic() + int(reset)) for calls, reset in found]


def gap(url: str, pollers: int) -> float:
    """Seconds between each poller's calls, so that together they last until the next reset."""
    gaps = [0.0]
    for calls, reset in _windows.get(url, ()):
        left = reset - time.monotonic()
        gaps.append(min(left, min(left, _HORIZON) * pollers / max(calls - _RESERVE, 1)))
    return min(max(gaps), _LONGEST_GAP)
