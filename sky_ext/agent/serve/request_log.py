"""A service's requests: a line in the log for each, the recent figures, and the load they make.

Caddy's own entries hold the query and the token, so they come through a pipe and are never stored.
"""

from __future__ import annotations

import json
import math
import os
import re
import threading
import time
from collections import Counter, deque
from contextlib import suppress
from typing import IO, Any

from . import caddy, service_proxy

RECENT_SECONDS = 300
_AVERAGED_SECONDS = 10  # The requests in flight are averaged over this long.
_MOST_DURATIONS = 5000  # The latencies are those of the latest requests.
_MOST_PATH = 300
_TURNED_AWAY = (401, 403, 404)  # A server that checks its own key answers a stranger with these.


def replicas_for(load: dict[str, float], rate: float | None, in_flight: float | None) -> int:
    """Return the number of replicas that this load asks for, given the targets for one replica."""
    by_rate = load["rate"] / rate if rate else 0
    by_flight = load["in_flight"] / in_flight if in_flight else 0
    return max(math.ceil(by_rate), math.ceil(by_flight), bool(load["rate"] or load["in_flight"]))


class Requests:
    def __init__(self, log: IO[bytes]) -> None:
        self.token_names: dict[str, str] = {}
        self.replica_at: dict[str, str] = {}  # This has the latest replica at each slot's path.
        self.is_passthrough = False
        self.served: Counter[str] = Counter()  # This counts each replica's answers.
        # This counts each replica's 5xx answers, and the requests that it dropped.
        self.failed: Counter[str] = Counter()
        self._log, self._lock = log, threading.Lock()
        # Each entry has a second, its requests and its errors.
        self._seconds: deque[list[int]] = deque()
        self._durations: deque[tuple[float, float]] = deque(maxlen=_MOST_DURATIONS)
        self._ended = self._arrived = 0.0  # These count only the requests that are load.
        # Each has a time, the arrivals, and the requests in flight.
        self._samples: deque[tuple[float, float, float]] = deque()
        self._last_load = 0.0
        reader, self.pipe = os.pipe()
        threading.Thread(target=self._read, args=[reader], daemon=True).start()

    def say(self, text: str) -> None:
        with suppress(OSError):  # A full disk must not end the traffic.
            os.write(self._log.fileno(), f"{time.strftime('%Y/%m/%d %H:%M:%S')} {text}\n".encode())

    def measure(self, waiting: float, window: float) -> dict[str, Any]:
        """Return the load and the recent figures. `waiting` is the load that is still open."""
        now = time.monotonic()
        with self._lock:
            caddy.trim_log(service_proxy.LOG)
            arrivals = max(0.0, self._ended + waiting - self._arrived)
            while self._seconds and self._seconds[0][0] < now - RECENT_SECONDS:
                self._seconds.popleft()
            requests, errors = (sum(each[part] for each in self._seconds) for part in (1, 2))
            taken = sorted(length for at, length in self._durations if at >= now - RECENT_SECONDS)
        self._arrived += arrivals
        self._last_load = time.time() if arrivals or waiting else self._last_load
        self._samples.append((now, arrivals, waiting))
        while self._samples[0][0] < now - window:
            self._samples.popleft()
        open_ones = [each[2] for each in self._samples if each[0] >= now - _AVERAGED_SECONDS]
        median, p95 = (taken[int(len(taken) * share)] if taken else None for share in (0.5, 0.95))
        return {
            "rate": round(sum(each[1] for each in self._samples) / window, 6),
            "in_flight": round(sum(open_ones) / len(open_ones), 2),
            "last_load": self._last_load,
            "recent": {"requests": requests, "errors": errors, "median": median, "p95": p95},
        }

    def _read(self, reader: int) -> None:
        rest = b""
        while data := os.read(reader, 1 << 16):
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                with suppress(ValueError, KeyError, TypeError), self._lock:
                    self._take(json.loads(line))
            if len(data) < 1 << 14:  # To wake for each line would cost more than the line does.
                time.sleep(0.02)

    def _take(self, entry: dict[str, Any]) -> None:
        now, duration = time.monotonic(), round(entry["duration"], 3)
        status, headers = entry["status"] or 499, entry["resp_headers"] or {}
        replica = self.replica_at.get(headers.get(caddy.SLOT_HEADER, [""])[-1], "-")
        cause = headers.get(caddy.CAUSE_HEADER, [""])[-1]
        if status == 499:
            cause = "caller_left"
        is_stranger = self.is_passthrough and status in _TURNED_AWAY
        if "counted" in entry and not is_stranger:
            self._ended += 1
            self.served[replica] += status < 499
            self.failed[replica] += status >= 500
        if not self._seconds or self._seconds[-1][0] != int(now):
            self._seconds.append([int(now), 0, 0])
        self._seconds[-1][1] += 1
        self._seconds[-1][2] += status >= 500
        if replica != "-" and status != 101:  # A WebSocket's duration is no latency.
            self._durations.append((now, duration))
        token = self.token_names.get(entry.get("token", "").lstrip("/"), "-")
        asked = _plain(f"{entry['request']['method']} {entry['request']['uri'].partition('?')[0]}")
        line = f"token={token} {asked} status={status} seconds={duration:.3f} replica={replica}"
        self.say(f"{line} cause={_plain(cause)}" if cause else line)


def _plain(text: str) -> str:
    """Make a caller's text safe to log. A caller may have put a token into a path by mistake."""
    masked = re.sub(caddy.TOKEN, "sx-***", text)[:_MOST_PATH]
    return masked.encode("unicode_escape").decode()
