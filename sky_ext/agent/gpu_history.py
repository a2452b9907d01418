"""A short record of this node's GPU use, in memory, and each job's average.

It grows while a job runs, a guard is armed or somebody watches. None of that counts as activity.
"""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Any

from . import gpu_use, node

GAP = 10.0
_PATH = f"{node.MEMORY}/gpu-history-1"
_MOST = 360  # an hour


def read() -> dict[str, Any]:
    """Each sample is its time, the mean percent, and the MiB used and in all."""
    return dict(node.load(_PATH) or {"samples": [], "at": None, "percent": {}})


def sample_soon(max_age: float) -> None:
    """In the background, since the vendor's tool may take seconds, or hang."""
    with suppress(OSError):
        if node.age("gpus-asked") >= max_age and node.settings().get("gpus"):
            node.stamp("gpus-asked")
            node.start_daemon("gpu-history", _sample)


def _sample() -> None:
    if percent := gpu_use.percent():
        samples, now = read()["samples"], time.monotonic()
        if samples[1:] and samples[-1][0] - samples[-2][0] < GAP:
            samples.pop()  # the newest is always there, and the rest are a gap apart
        samples.append([now, round(sum(percent.values()) / len(percent)), *gpu_use.memory()])
        node.save(_PATH, {"samples": samples[-_MOST:], "at": now, "percent": percent})


class Average:
    """Of some GPUs, or all, from now on. A young job is sampled more often."""

    def __init__(self, devices: list[str]) -> None:
        self.devices = devices
        self.began = self.counted = time.monotonic()
        self.looked = self.total = 0.0

    def tick(self) -> None:
        if (age := time.monotonic() - self.began) - self.looked >= 0.5:
            self.looked = age
            sample_soon(min(GAP, 1 + age / 10))
            self._count()

    def result(self) -> float | None:
        self._count()
        return self.total / (self.counted - self.began) if self.counted > self.began else None

    def _count(self) -> None:
        latest = read()
        mine = [use for gpu, use in latest["percent"].items() if gpu in (self.devices or [gpu])]
        if mine and latest["at"] > self.counted:
            self.total += sum(mine) / len(mine) * (latest["at"] - self.counted)
            self.counted = latest["at"]
