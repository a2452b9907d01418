"""The keys that only `jobs` acts on: `resources.job_recovery` and `pool`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sky_ext.task import values
from sky_ext.task.forms import Either, Fields, Key, ListOf, Scalar, Section
from sky_ext.task.parts import PoolSize, Recovery
from sky_ext.task.problems import Report

MAX_MACHINES = 256


def _count(least: int, most: int) -> Scalar:
    def parse(text: str) -> int:
        if not ((value := values.number(text)).is_integer() and least <= value <= most):
            raise ValueError
        return int(value)

    return Scalar(parse, f"a whole number from {least} to {most}", "Write such a number.")


_STRATEGY = values.choice("EAGER_NEXT_REGION", "FAILOVER", "NONE")
_CODE = _count(0, 255)
_WORKERS = _count(0, MAX_MACHINES)
_DELAY = values.duration(bare=1, zero=True)

RECOVERY = Either(
    _STRATEGY,
    Section(
        {
            "strategy": Key(_STRATEGY, "Try another place first, the same one, or none."),
            "max_restarts_on_errors": Key(_count(0, 1_000_000), "Restarts after its own errors."),
            "recover_on_exit_codes": Key(
                Either(_CODE, ListOf(_CODE, "", 256)), "Exit codes that always restart it."
            ),
            "max_wait": Key(values.duration(), "How long to wait for capacity: 30m or 12h."),
            "keep_failed": Key(values.duration(zero=True), "Keep a failed job's machine: 30m."),
        }
    ),
)
POOL = Section(
    {
        "workers": Key(_WORKERS, "A fixed number of workers."),
        "min_workers": Key(_WORKERS, "The fewest workers; may be 0."),
        "max_workers": Key(_WORKERS, "The most workers. It turns autoscaling on."),
        "queue_length_threshold": Key(_count(1, 1_000_000), "More waiting jobs add a worker."),
        "upscale_delay_seconds": Key(_DELAY, "How long the queue must be too long."),
        "downscale_delay_seconds": Key(_DELAY, "How long the queue must be too short."),
    }
)


def recovery(resources: Fields, flags: Fields, report: Report) -> Recovery | None:
    levels = (resources, *resources.get("any_of", ()), *resources.get("ordered", ()))
    for level in levels:
        if level.keys() >= {"job_recovery", "spot_recovery"}:
            cause = "spot_recovery is the old name of job_recovery, and both are given."
            report.problem(level.line_of("spot_recovery"), cause, "Keep only job_recovery.")
    outer, *inner = (_recovery_keys(level) for level in levels)
    if any(each != inner[0] for each in inner):
        cause = "The alternatives differ in job_recovery."
        report.problem(resources.line, cause, "Give it once, directly under `resources`.")
    if not (given := {**outer, **next(iter(inner), {}), **_recovery_keys(flags)}):
        return None
    codes = given.get("recover_on_exit_codes", ())
    return Recovery(
        given.get("strategy", Recovery.strategy),
        given.get("max_restarts_on_errors", 0),
        (codes,) if isinstance(codes, int) else tuple(codes),
        given.get("max_wait", Recovery.max_wait),
        given.get("keep_failed", 0),
    )


def pool(given: Fields | None, report: Report) -> PoolSize | None:
    if given is None:
        return None
    workers, most = given.get("workers"), given.get("max_workers")
    if most is None and (workers is None or "min_workers" in given):
        if given.keys() == given.nodes.keys():  # else a wrong value has been reported
            fix = "Give `workers`, or `max_workers` and perhaps `min_workers`."
            report.problem(given.line, "The pool has no size, or only a minimum.", fix)
        return None
    least: int = given.get("min_workers", min(1, most or 0) if workers is None else workers)
    start: int = least if workers is None else workers
    most = int(least if most is None else most)
    if not least <= start <= most:
        cause = f"The pool cannot have {start} workers, at least {least} and at most {most}."
        report.problem(given.line, cause, "Keep min_workers <= workers <= max_workers.")
    return PoolSize(
        start,
        least,
        most,
        given.get("queue_length_threshold", PoolSize.queue_length),
        given.get("upscale_delay_seconds", PoolSize.up_seconds),
        given.get("downscale_delay_seconds", PoolSize.down_seconds),
    )


def _recovery_keys(level: Fields) -> Mapping[str, Any]:
    given = level.get("job_recovery", level.get("spot_recovery", {}))
    return {"strategy": given} if isinstance(given, str) else dict(given)
