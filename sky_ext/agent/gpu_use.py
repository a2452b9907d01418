"""Which of this node's GPUs are at work. The guard looks, and others read what it saw."""

from __future__ import annotations

import json
import time

from . import node, shell, tools

_QUIET_SINCE = f"{node.MEMORY}/quiet-gpus"
_SECONDS = 15


def look() -> bool:
    """Returns whether any is busy. One whose use cannot be read is neither busy nor quiet."""
    use, before, now = _percent(), node.load(_QUIET_SINCE) or {}, time.monotonic()
    node.save(_QUIET_SINCE, {gpu: before.get(gpu, now) for gpu in use if not use[gpu]})
    return any(use.values())


def quiet_seconds() -> dict[str, float]:
    """By number, how long each GPU has been at 0%."""
    now = time.monotonic()
    return {gpu: now - since for gpu, since in (node.load(_QUIET_SINCE) or {}).items()}


def _percent() -> dict[str, int]:
    if tools.find("rocm-smi"):
        said = shell.run("rocm-smi --showuse --json 2>/dev/null", {}, _SECONDS)["output"]
        try:
            cards = [card for name, card in json.loads(said).items() if name.startswith("card")]
        except ValueError:
            cards = []
        rows = [[str(index), str(card.get("GPU use (%)"))] for index, card in enumerate(cards)]
    else:
        query = "nvidia-smi --query-gpu=index,utilization.gpu --format=csv,noheader,nounits"
        rows = [line.split(", ") for line in shell.run(query, {}, _SECONDS)["output"].splitlines()]
    return {row[0]: int(row[1]) for row in rows if len(row) == 2 and row[1].isdigit()}
