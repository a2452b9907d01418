"""How much this node's GPUs are used: now, over the last hour, and on average during a job.

The history is in memory. It grows while a job runs, a guard is armed or somebody watches, and
sampling does not count as activity.
"""

from __future__ import annotations

import json
import time
from contextlib import suppress
from typing import Any

from . import node, programs

_QUIET_SINCE = f"{node.MEMORY}/quiet-gpus"
_QUERY_SECONDS = 15

SAMPLE_SECONDS = 10.0
_HISTORY = f"{node.MEMORY}/gpu-history-1"
_MOST_SAMPLES = 360  # That is an hour.


def note_use() -> bool:
    """Note which GPUs are quiet, and return whether any is busy.

    One whose use cannot be read is neither busy nor quiet.
    """
    use, before, now = percent(), node.load(_QUIET_SINCE) or {}, time.monotonic()
    node.save(_QUIET_SINCE, {gpu: before.get(gpu, now) for gpu in use if not use[gpu]})
    return any(use.values())


def quiet_seconds() -> dict[str, float]:
    """Return how long each GPU has been at 0%, by its number."""
    now = time.monotonic()
    return {gpu: now - since for gpu, since in (node.load(_QUIET_SINCE) or {}).items()}


def percent() -> dict[str, int]:
    """Return each GPU's use, by its number."""
    if not programs.find("rocm-smi"):
        return {number: int(use) for number, use in _nvidia_rows("index,utilization.gpu")}
    said = (str(card.get("GPU use (%)")) for card in _amd_cards("--showuse"))
    return {str(number): int(use) for number, use in enumerate(said) if use.isdigit()}


def history() -> dict[str, Any]:
    """Return the recent samples.

    Each has its time, the mean percent, and the MiB used and in all.
    """
    return dict(node.load(_HISTORY) or {"samples": [], "at": None, "percent": {}})


def sample_soon(max_age: float) -> None:
    """Take a sample in the background, since the vendor's tool may take seconds, or hang."""
    with suppress(OSError):
        if node.age("gpus-asked") >= max_age and node.settings().get("gpus"):
            node.stamp("gpus-asked")
            node.start_daemon("gpu-history", _sample)


class AverageUse:
    """The mean use of some GPUs, or of all, from now on. A young job is sampled more often."""

    def __init__(self, devices: list[str]) -> None:
        self.devices = devices
        self.began = self.counted = time.monotonic()
        self.looked = self.total = 0.0

    def tick(self) -> None:
        if (age := time.monotonic() - self.began) - self.looked >= 0.5:
            self.looked = age
            sample_soon(min(SAMPLE_SECONDS, 1 + age / 10))
            self._count()

    def result(self) -> float | None:
        self._count()
        return self.total / (self.counted - self.began) if self.counted > self.began else None

    def _count(self) -> None:
        latest = history()
        mine = [use for gpu, use in latest["percent"].items() if gpu in (self.devices or [gpu])]
        if mine and latest["at"] > self.counted:
            self.total += sum(mine) / len(mine) * (latest["at"] - self.counted)
            self.counted = latest["at"]


def _memory() -> list[int]:
    """Return the MiB that are used and that there are, over all GPUs."""
    if programs.find("rocm-smi"):
        keys = ("VRAM Total Used Memory (B)", "VRAM Total Memory (B)")
        cards = _amd_cards("--showmeminfo vram")
        return [sum(int(card.get(key, 0)) for card in cards) >> 20 for key in keys]
    rows = _nvidia_rows("memory.used,memory.total")
    return [sum(int(row[column]) for row in rows) for column in (0, 1)]


def _amd_cards(flags: str) -> list[dict[str, str]]:
    said = programs.run_script(f"rocm-smi {flags} --json 2>/dev/null", {}, _QUERY_SECONDS)["output"]
    try:
        return [card for name, card in json.loads(said).items() if name.startswith("card")]
    except ValueError:
        return []


def _nvidia_rows(two_fields: str) -> list[list[str]]:
    query = f"nvidia-smi --query-gpu={two_fields} --format=csv,noheader,nounits"
    rows = [
        line.split(", ")
        for line in programs.run_script(query, {}, _QUERY_SECONDS)["output"].splitlines()
    ]
    return [row for row in rows if len(row) == 2 and all(map(str.isdigit, row))]


def _sample() -> None:
    if use := percent():
        samples, now = history()["samples"], time.monotonic()
        if samples[1:] and samples[-1][0] - samples[-2][0] < SAMPLE_SECONDS:
            samples.pop()  # The newest is always there, and the rest are a gap apart.
        samples.append([now, round(sum(use.values()) / len(use)), *_memory()])
        node.save(_HISTORY, {"samples": samples[-_MOST_SAMPLES:], "at": now, "percent": use})
