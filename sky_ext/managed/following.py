"""Reports the logs of managed jobs until they end. The controller writes them; this only reads."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence

from sky_ext import waiting
from sky_ext.events import Notice, Output, Report, Step
from sky_ext.managed.model import ManagedJob, News

Ask = Callable[[Mapping[int, int], int, bool], News]

_GAP = 0.1
_TIDY_SECONDS = 60  # past which the deletions are left to the controller
_LONGEST_LINE = 1 << 16


def follow(
    ask: Ask,
    ids: Sequence[int],
    report: Report,
    tail: int = 0,
    wait: bool = True,
    logs: bool = True,
) -> None:
    """With several jobs, each line starts with its job's id."""
    positions, held, said = dict.fromkeys(ids, 0), dict.fromkeys(ids, b""), ""
    while positions:
        news = ask(positions, tail, logs)
        positions.update(news.positions)
        for job in news.jobs:
            data = news.texts.get(job.id, "").encode("latin-1")
            done = not data and (job.status.is_final or not wait)
            if ids[1:]:
                data, held[job.id] = _labelled(job.id, held[job.id] + data, done)
            if data:
                report(Output(data))
            if done:
                del positions[job.id]
            if done and wait and ids[1:]:
                report(Notice(_ending(job, len(ids) - len(positions), len(ids))))
        if not (wait or news.jobs):
            return
        trouble = next((job.details for job in news.jobs if job.waiting), "")
        if wait and trouble and trouble != said:
            report(Step(trouble[0].upper() + trouble[1:]))
        tail, said = 0, trouble
        if positions and not any(news.texts.values()):
            waiting.sleep(_GAP)
    deadline = time.monotonic() + _TIDY_SECONDS
    while wait and time.monotonic() < deadline and not ask({ids[0]: 0}, 0, False).tidy:
        waiting.sleep(_GAP)


def _labelled(job_id: int, data: bytes, final: bool) -> tuple[bytes, bytes]:
    """Whole lines, and the rest."""
    *lines, rest = data.split(b"\n")
    if rest and (final or len(rest) > _LONGEST_LINE):
        lines, rest = [*lines, rest], b""
    return b"".join(b"(job %d) %s\n" % (job_id, line) for line in lines), rest


def _ending(job: ManagedJob, done: int, every: int) -> str:
    values = "".join(f" {name}={value}" for name, value in job.values.items())
    return f"[{done}/{every}] Job {job.id}{values}: {job.status}"
