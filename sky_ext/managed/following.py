"""Follows managed jobs until they end. Their controllers write the logs, and this only reads."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence

from sky_ext import waiting
from sky_ext.cluster.follow import LogPiece, follow_logs
from sky_ext.cluster.log_output import LogOutput
from sky_ext.controller.client import Client
from sky_ext.events import Notice, Report, Step
from sky_ext.managed import handlers
from sky_ext.state import rented
from sky_ext.state.summaries import ManagedJob

_RELEASE_SECONDS = 60  # After this long, the deletions are left to the controller.
_FETCH_PAUSE = 3  # A rented controller's results are fetched no more often than this.


def follow(
    client: Client,
    ids: Sequence[int],
    report: Report,
    tail: int = 0,
    wait: bool = True,
    with_logs: bool = True,
    timestamps: bool = False,
) -> None:
    """Report the jobs' logs and, with `wait`, return once they have ended and their machines go."""
    reader = _JobsReader(client, len(ids), report, wait, with_logs)
    output = LogOutput(report, timestamps)
    follow_logs(reader.read, dict.fromkeys(ids, 0), report, wait, tail, output=output)
    if wait:
        for _ in waiting.poll(_RELEASE_SECONDS, 0.1, 0.1):
            if not any(c.call(handlers.is_releasing, ids[0]) for c, _ in client.of_jobs(ids[:1])):
                break


class _JobsReader:
    """Reads jobs' logs for the follower, and reports what the jobs wait for and how they end."""

    def __init__(
        self, client: Client, count: int, report: Report, wait: bool, with_logs: bool
    ) -> None:
        self._client, self._count, self._report = client, count, report
        self._wait, self._with_logs = wait, with_logs
        self._ended, self._trouble, self._waits_for = 0, "", ""
        self._fetched_at, self._has_news = 0.0, False

    def read(self, positions: Mapping[int, int], tail: int) -> Iterator[LogPiece]:
        self._fetch_results()
        found = list(self._ask(positions, tail))
        for job, piece in found:
            yield piece
            if self._wait and self._count > 1 and not (piece.has_more or piece.may_grow):
                self._ended, self._has_news = self._ended + 1, True
                values = "".join(f" {name}={value}" for name, value in job.values.items())
                ending = f"[{self._ended}/{self._count}] Job {job.id}{values}: {job.status}"
                self._report(Notice(ending))
        trouble = next((job.details for job, _ in found if job.waiting), self._waits_for)
        if self._wait and trouble and trouble != self._trouble:
            self._report(Step(trouble[0].upper() + trouble[1:]))
        self._trouble = trouble
        if not (self._wait or found):  # The rest have not started, and so have no log.
            yield from (LogPiece(job_id, b"", at, False, True) for job_id, at in positions.items())

    def _ask(
        self, positions: Mapping[int, int], tail: int
    ) -> Iterator[tuple[ManagedJob, LogPiece]]:
        """Yield each job that has started, with the next piece of its log."""
        unasked, self._waits_for = dict(positions), ""
        for client, ids in self._client.of_jobs(positions):
            its_positions = {job_id: unasked.pop(job_id) for job_id in ids}
            progress = client.call(handlers.progress, its_positions, tail, self._with_logs)
            self._waits_for = self._waits_for or progress.waits_for
            yield from zip(progress.jobs, progress.pieces, strict=True)
        for job in (each.job for each in rented.jobs(unasked)):  # Their logs have come home.
            yield job, handlers.next_piece(job, unasked[job.id], tail, self._with_logs)

    def _fetch_results(self) -> None:
        """Fetch the results of trials that have ended, so that they fill no controller's disk."""
        if self._has_news and time.monotonic() - self._fetched_at > _FETCH_PAUSE:
            self._client.catch_up()
            self._fetched_at, self._has_news = time.monotonic(), False
