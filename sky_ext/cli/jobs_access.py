"""The verbs `jobs logs`, `wait`, `ssh` and `download`, and how a followed job's end is told."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Sequence
from typing import Any

import click

from sky_ext import jobs as api
from sky_ext.cli import terminal
from sky_ext.cli.jobs_queue import name_option, selection, show_table
from sky_ext.cli.progress import INTERRUPTED, Progress, run_summary
from sky_ext.errors import UsageError


@click.command()
@selection
@name_option
@click.option("--follow/--no-follow", default=True, help="Stream until the job ends (default).")
@click.option("--tail", type=click.IntRange(0), default=0, metavar="N", help="Start N lines back.")
@click.option("-r", "--refresh", is_flag=True, hidden=True)
def logs(chosen: list[int | str], names: tuple[str, ...], follow: bool, tail: int, **_: Any) -> int:
    """Show the log of a job, of a sweep, or of the latest job. When following, exit with its code.

    \b
    Example:
      sky-ext jobs logs 3 --tail 20
    """
    chosen = [*chosen, *names]
    if chosen[1:]:
        raise UsageError(
            "`jobs logs` shows one job or sweep. A pipeline has one log for all its tasks.",
            "Give one id or name.",
        )
    progress = Progress()
    found = follow_jobs(
        progress,
        lambda: api.logs(*chosen, follow=follow, tail=tail, report=progress),
        lambda: [job.id for job in api.queue(*chosen)][0 if chosen else -1 :],
    )
    return finish(found, False) if follow else 0


def follow_jobs(
    progress: Progress, call: Callable[[], list[api.ManagedJob]], ids: Callable[[], Sequence[int]]
) -> list[api.ManagedJob] | None:
    """Return the jobs that `call` follows, or None after Ctrl-C, which ends only the following."""
    try:
        with progress:
            return call()
    except KeyboardInterrupt:
        if not (known := ids()):
            raise
        terminal.say("\nDetached. The work goes on.")
        say_detached(api.queue(*known))
        return None


def finish(found: list[api.ManagedJob] | None, detach: bool) -> int:
    if found is None:
        return INTERRUPTED
    if detach:
        say_detached(found)
        return 0
    return _say_ended(found)


def say_detached(jobs: Sequence[api.ManagedJob]) -> None:
    which = shlex.quote(jobs[0].name) if jobs[1:] else jobs[0].id
    purposes = {"queue": "See it:", "logs": "Follow it:", "cancel": "Cancel it:"}
    terminal.hints([(text, f"sky-ext jobs {verb} {which}") for verb, text in purposes.items()])


def _say_ended(jobs: Sequence[api.ManagedJob]) -> int:
    """Say how the jobs went, and return the exit code of the first that did not succeed.

    Results that are not saved make the code at least 1.
    """
    failed, job = [each for each in jobs if each.status != "SUCCEEDED"], jobs[0]
    if jobs[1:]:
        show_table(jobs, err=True)
        if failed:
            terminal.hints([("Rerun the failures:", f"sky-ext jobs rerun {shlex.quote(job.name)}")])
    else:
        how = {"SUCCEEDED": "succeeded", "CANCELLED": "was cancelled"}.get(job.status, "failed")
        if job.recoveries:
            how += f" after {job.recoveries} {'recoveries' if job.recoveries > 1 else 'recovery'}"
        if job.details:
            how += f": {job.details}"
        facts = f" {run_summary(job.seconds, job.cost, job.gpu_use)}" if job.started else ""
        terminal.say(f"Managed job {job.id} {how}.{facts}", fg="red" if failed else "green")
        for text, warning in job.remarks:
            (terminal.warn if warning else terminal.say)(text)
    return (failed[0].exit_code or 1) if failed else int(any(job.unfetched for job in jobs))


VERBS = (logs,)
