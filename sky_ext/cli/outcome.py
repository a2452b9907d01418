"""How a command that is attached to a job ends."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sky_ext.cli import terminal

if TYPE_CHECKING:
    from sky_ext import Job

INTERRUPTED = 130
_VISIBLE = 0.00005  # dollars; less would show as nothing


def ended(job: Job) -> int:
    """Say how the job went, and return the exit code that it gives the command."""
    if job.setup_skipped:
        terminal.say("Setup was skipped: it is unchanged. --repeat-setup runs it again.", dim=True)
    ran = job.ended - job.started if job.ended and job.started else None
    facts = "" if ran is None else f" {summary(ran, job.cost, job.gpu_use)}"
    if job.status == "SUCCEEDED":
        terminal.say(f"Job {job.id} succeeded.{facts}", fg="green")
        if job.reason:
            terminal.warn(job.reason)
    elif job.exit_code is not None:
        word = "was cancelled" if job.status == "CANCELLED" else "failed"
        terminal.say(f"Job {job.id} {word}: {job.reason}.{facts}", fg="red")
    return job.exit_code or int(job.unsaved_mounts)


def summary(seconds: float, cost: float | None, gpu_use: float | None) -> str:
    price = f" for {terminal.money(cost)}" if cost and cost >= _VISIBLE else ""
    use = "" if gpu_use is None else f", at {gpu_use:.0f}% average GPU use"
    return f"It ran {terminal.duration(seconds) if seconds >= 1 else 'under 1s'}{price}{use}."


def detached(cluster: str, job_id: int | str | None) -> None:
    job = f" {job_id}" if job_id else ""
    terminal.hints(
        [
            ("Follow it:", f"sky-ext logs {cluster}{job}"),
            ("Cancel it:", f"sky-ext cancel {cluster}{job or ' JOB'}"),
        ]
    )


def interrupted(cluster: str, job_id: int | str | None) -> int:
    terminal.say(f"\nDetached. The job goes on, and {cluster} keeps running.")
    detached(cluster, job_id)
    return INTERRUPTED
