"""The controller's work for managed jobs: a round of staffing, and a thread for each machine."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from sky_ext import errors
from sky_ext.agent.jobs import webhook
from sky_ext.cluster.unattended import holding
from sky_ext.config import reader
from sky_ext.managed import machine, staffing
from sky_ext.managed.host import RealHost
from sky_ext.state import book as books
from sky_ext.state.managed import Batch, JobStatus, Machine

log = logging.getLogger(__name__)

_RERUN_SECONDS = 7 * 86400  # for which the files of jobs that did not succeed are kept


def work() -> dict[str, Callable[[], None]]:
    with books.writing() as book:
        ended = staffing.staff(book, time.time())
        machines = book.machines()
    tending = {f"machine {each.name}": partial(_tend, each) for each in machines}
    return tending | {f"wrap up {each.id}": partial(_wrap_up, each) for each in ended}


def _tend(record: Machine) -> None:
    with closing(RealHost(record)) as host:
        while (pause := machine.step(record.name, host)) is not None:
            time.sleep(pause)


def _wrap_up(batch: Batch) -> None:
    with books.reading() as book:
        jobs = book.jobs("batch = ?", batch.id)
    # A head has told of the end of a job that ran its course there.
    untold = any(job.outcome and job.outcome.cause in (None, "lost") for job in jobs)
    if batch.kind == "sweep" or untold:
        counts = Counter(job.status for job in jobs)
        _notify(batch, ", ".join(f"{count} {status}" for status, count in counts.items()))
    with books.writing() as book:
        for each in book.batches("NOT live AND json_extract(data, '$.has_files')"):
            needed = set(book.statuses("batch = ?", each.id).values()) - {JobStatus.SUCCEEDED}
            if not needed or time.time() - (each.ended or 0) > _RERUN_SECONDS:
                book.change_batch(each.id, has_files=False)
                for stage in each.stages:
                    holding.release(stage.held)


def _notify(batch: Batch, summary: str) -> None:
    url = None
    with suppress(errors.SkyExtError):
        url = reader.load(lenient=True).notify
        url = holding.restore(batch.stages[0].held).notify or url
    if url and (problem := webhook.post(url, f"The {batch.title} has ended: {summary}.")):
        log.info("%s", problem)
