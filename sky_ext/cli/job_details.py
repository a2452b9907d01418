"""The words for how one managed job stands, and the page of `jobs show`."""

from __future__ import annotations

import time

from sky_ext import jobs as api
from sky_ext.cli import comparing, terminal
from sky_ext.cli.terminal import duration, money

_LONGEST = 4096
_ATTEMPT_HEADERS = ("CLUSTER", "INFRA", "MACHINE", "STARTED", "ENDED", "RAN", "COST", "END")


def status(job: api.ManagedJob) -> str:
    """Return its status for a table, where a limit does not read as a cancel."""
    if not job.limit:
        return job.status.value
    return "LIMIT" if job.limit == "other" else f"{job.limit.upper()}_LIMIT"


def ending(job: api.ManagedJob) -> str:
    """Return what an ended job did, such as "succeeded"."""
    if job.limit:
        return "reached a limit" if job.limit == "other" else f"reached its {job.limit} limit"
    return {"SUCCEEDED": "succeeded", "CANCELLED": "was cancelled"}.get(job.status, "failed")


def last_save(job: api.ManagedJob) -> str:
    if not job.checkpoint:
        return "-"
    saved = job.checkpoint.saved
    return f"{duration(time.time() - saved)} ago" if saved else "never"


def show(job: api.ManagedJob) -> None:
    """Write all that is known of a job."""
    for label, text in _facts(job).items():
        if text:
            terminal.result(f"{label + ':':<12}{comparing.shown(text, _LONGEST)}")
    terminal.result()
    if job.attempts:
        headers = ["TASK", *_ATTEMPT_HEADERS] if job.tasks[1:] else list(_ATTEMPT_HEADERS)
        rows = [_attempt_row(job, each) for each in job.attempts]
        terminal.table([*headers, "DETAILS"], rows, optional=["ENDED", "MACHINE", "CLUSTER"])
    else:
        terminal.result("No attempt is on record." if job.started else "No attempt has started.")
    for headers, values in (
        (["METRIC", "VALUE"], job.metrics),
        (["RESULT", "AT"], job.result_paths),
    ):
        if values:
            terminal.result()
            pairs = values.items()
            terminal.table(
                headers, [[comparing.shown(e, _LONGEST) for e in pair] for pair in pairs]
            )


def _facts(job: api.ManagedJob) -> dict[str, str]:
    code = "" if job.exit_code is None else f", exit code {job.exit_code}"
    task = f"{job.task + 1} of {len(job.tasks)}, {job.tasks[job.task]}" if job.tasks[1:] else ""
    return {
        "Job": f"{job.id}, {job.name}",
        "Status": status(job) + code,
        "Details": " ".join(job.details.split()),
        "From its log": job.last_error,
        "Task": task,
        "Pool": job.pool or "",
        "Values": " ".join(comparing.assignments(job.values)),
        "Code": job.code or "",
        "Submitted": _clock(job.submitted),
        "Ran": duration(job.seconds) if job.started else "",
        "Recoveries": f"{job.recoveries}, of which {job.restarts} after its own errors"
        if job.restarts
        else str(job.recoveries or ""),
        "Cost": terminal.money_range(job.cost, job.cost_at_most),
        "Checkpoint": _checkpoint(job),
    }


def _checkpoint(job: api.ManagedJob) -> str:
    if not (kept := job.checkpoint):
        return ""
    if not kept.saved:
        return f"{kept.path}, never saved"
    place = f"in {kept.bucket}" if kept.bucket else "where the controller runs"
    return f"{kept.path}, saved {last_save(job)}; {terminal.size(kept.size)} kept {place}"


def _attempt_row(job: api.ManagedJob, attempt: api.JobAttempt) -> list[str]:
    task = [job.tasks[attempt.task]] if job.tasks[1:] else []
    place = [attempt.cluster, attempt.infra or "-", attempt.hardware or "-"]
    ran = duration((attempt.ended or time.time()) - attempt.started)
    times = [_clock(attempt.started), _clock(attempt.ended) if attempt.ended else "-", ran]
    lost = f"{duration(attempt.lost_seconds)} of work was lost" if attempt.lost_seconds else ""
    details = "; ".join(filter(None, (attempt.reason, lost)))
    return [*task, *place, *times, money(attempt.cost), attempt.end or "-", details]


def _clock(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
