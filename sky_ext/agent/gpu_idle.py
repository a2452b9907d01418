"""The `gpu_idle` limit: the head ends a job whose GPUs have all stood still for too long."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

from . import gpu_use, jobs, node, scheduler


class Watch:
    def __init__(self) -> None:
        self.running_since: dict[int, float] = {}  # a setup leaves the GPUs idle with good reason

    def check(self, allowed: float, grace: float) -> None:
        with node.locked("queue"):
            running = [job for job in jobs.unfinished() if job["status"] == "RUNNING"]
        now = time.monotonic()
        self.running_since = {job["id"]: self.running_since.get(job["id"], now) for job in running}
        for job in running:
            old_enough = now - self.running_since[job["id"]] >= allowed
            if job["gpus"] and old_enough and _is_quiet(job, allowed):
                self.running_since[job["id"]] = float("inf")
                time_text = f"{allowed / 60:g} min" if allowed % 60 == 0 else f"{allowed:g} s"
                reason = f"its GPUs were at 0% for {time_text}, which is the gpu_idle limit"
                node.detach(partial(scheduler.cancel, [job["id"]], reason, "limit", grace))


def _is_quiet(job: dict[str, Any], allowed: float) -> bool:
    """A worker that does not answer may be at work."""

    def all_quiet(rank: str, seconds: dict[str, float]) -> bool:
        return all(seconds.get(str(gpu), 0) >= allowed for gpu in job["devices"].get(rank, ()))

    if not all_quiet("0", gpu_use.quiet_seconds()):
        return False
    if not (workers := job["devices"].keys() - {"0"}):
        return True
    from . import peers

    answers = peers.ask_all("quiet_gpus")
    return all(all_quiet(rank, answers.get(int(rank), {})) for rank in workers)
