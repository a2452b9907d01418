"""What a head says of a job's metrics and last error, checked since a node is a stranger's."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sky_ext.agent.jobs.metric_files import LONGEST_TEXT, MOST_FIELDS, plain
from sky_ext.state.managed import JobRecord, JobStatus, Outcome
from sky_ext.task import variables


@dataclass(frozen=True)
class Reading:
    values: Mapping[str, Any] = field(default_factory=dict)
    trouble: str = ""  # This says why some or all of the values are missing.
    last_error: str = ""

    @classmethod
    def from_json(cls, job: Mapping[str, Any]) -> Reading:
        said = job["metrics"] if isinstance(job.get("metrics"), dict) else {}
        given = said["values"] if isinstance(said.get("values"), dict) else {}
        values = {
            name[:LONGEST_TEXT]: _text(value, name) if isinstance(value, str) else plain(value)
            for name, value in itertools.islice(given.items(), MOST_FIELDS)
            if isinstance(value, str | float) or (isinstance(value, int) and abs(value) < 1e20)
        }
        return cls(values, _text(said.get("trouble")), _text(job.get("last_error")))

    def applied(self, job: JobRecord, outcome: Outcome | None, path: str | None) -> JobRecord:
        """Return the job with this reading of the file at `path`. With an outcome, it is the last.

        A lost attempt's values stay until there are newer ones, but never count as a success's.
        """
        succeeded = bool(outcome and outcome.status is JobStatus.SUCCEEDED)
        if job.stage:  # A pipeline's tasks add to those of the earlier ones.
            merged = list({**job.metrics, **self.values}.items())
            job = replace(job, metrics=dict(merged[-2 * MOST_FIELDS :]))
        elif self.values or succeeded:
            job = replace(job, metrics=self.values)
        if outcome and outcome.cause == "exit" and not (succeeded or outcome.no_results):
            job = replace(job, last_error=self.last_error)
        if succeeded and path and self.trouble:
            lack = "lacks some metrics" if self.values else "has no metrics"
            text = (
                f"Job {job.id} {lack} from {path.removeprefix('~/sky_workdir/')}: {self.trouble}."
            )
            job = replace(job, remarks=tuple(dict.fromkeys((*job.remarks, (text, True)))))
        return job


def _text(value: object, name: str = "") -> str:
    """Return a bounded text, masked as a variable of this name would be."""
    text = value[:LONGEST_TEXT] if isinstance(value, str) else ""
    return variables.masked({name: text})[name]
