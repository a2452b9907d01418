"""Which of this node's GPUs are at work. The guard looks, and others read what it saw."""

from __future__ import annotations

import json
import time

from . import node, shell, tools

_QUIET_SINCE = f"{node.MEMORY}/quiet-gpus"
_SECONDS = 15


def look() -> bool:
    """Returns whether any is busy. One whose use cannot be read is neither busy nor quiet."""
    use, before, now = percent(), node.load(_QUIET_SINCE) or {}, time.monotonic()
    node.save(_QUIET_SINCE, {gpu: before.get(gpu, now) for gpu in use if not use[gpu]})
    return any(use.values())


def quiet_seconds() -> dict[str, float]:
    """By number, how long each GPU has been at 0%."""
    now = time.monotonic()
    return {gpu: now - since for gpu, since in (node.load(_QUIET_SINCE) or {}).items()}


def memory() -> list[int]:
    """MiB used and in all, over all GPUs."""
    if tools.find("rocm-smi"):
        keys = ("VRAM Total Used Memory (B)", "VRAM Total Memory (B)")
        cards = _amd_cards("--showmeminfo vram")
        return [sum(int(card.get(key, 0)) for card in cards) >> 20 for key in keys]
    rows = _nvidia_rows("memory.used,memory.total")
    return [sum(int(row[column]) for row in rows) for column in (0, 1)]


def percent() -> dict[str, int]:
    """By GPU number."""
    if not tools.find("rocm-smi"):
        return {number: int(use) for number, use in _nvidia_rows("index,utilization.gpu")}
    said = (str(card.get("GPU use (%)")) for card in _amd_cards("--showuse"))
    return {str(number): int(use) for number, use in enumerate(said) if use.isdigit()}


def _amd_cards(flags: str) -> list[dict[str, str]]:
    said = shell.run(f"rocm-smi {flags} --json 2>/dev/null", {}, _SECONDS)["output"]
    try:
        return [card for name, card in json.loads(said).items() if name.startswith("card")]
    except ValueError:
        return []


def _nvidia_rows(two_fields: str) -> list[list[str]]:
    query = f"nvidia-smi --query-gpu={two_fields} --format=csv,noheader,nounits"
    rows = [line.split(", ") for line in shell.run(query, {}, _SECONDS)["output"].splitlines()]
    return [row for row in rows if len(row) == 2 and all(map(str.isdigit, row))]
