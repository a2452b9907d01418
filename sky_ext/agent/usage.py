"""What `status --watch` shows of a node. Asking is not activity."""

from __future__ import annotations

import time
from typing import Any

from . import activity, gpu_history, ledger, limits, node, scheduler


def report(max_age: float) -> dict[str, Any]:
    gpu_history.sample_soon(max_age)
    now, rules = time.monotonic(), limits.read()
    samples = [[now - at, *rest] for at, *rest in gpu_history.read()["samples"]]
    found: dict[str, Any] = {"samples": samples, "now": time.time(), "idle": None, "ledger": None}
    if rules:
        idle = min(node.age("armed"), node.age(limits.GATEWAY_HEARD))
        if rules["wait_for"] != "none":
            idle = min(idle, activity.idle_seconds(rules["wait_for"] == "jobs_and_ssh"))
        found.update(idle=min(idle, 1e9), ledger=ledger.count(rules))
    return {**found, "jobs": scheduler.unfinished()[:100]}
