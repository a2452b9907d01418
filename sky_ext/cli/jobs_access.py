"""The verbs `jobs logs`, `wait`, `ssh` and `download`, and how a followed job's end is told."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Sequence
from typing import Any

import click

from sky_ext import jobs as api
from sky_ext.cli import arguments, terminal
from sky_ext.cli.cluster import log_in, timestamps_option
from sky_ext.cli.job_details import ending
from sky_ext.cli.jobs_queue import name_option, selection, show_table
from sky_ext.cli.progress import INTERRUPTED, Progress, run_summary
from sky_ext.errors import UsageError
from sky_ext.task import values
from sky_ext.task.parsing import Invalid


def _id_or_name(context: click.Context, parameter: click.Parameter, word: str) -> int | str:
    return arguments.ids_or_names(context, parameter, (word,))[0]


_job = click.argument("job", callback=_id_or_name)
_node = click.option("--node", metavar="RANK", help="The job's node, by rank or name, such as 1.")


@click.command()
@selection
@name_option
@click.option("--follow/--no-follow", default=True, help="Stream until the job ends (default).")
@click.option("--tail", type=click.IntRange(0), default=0, metavar="N", help="Start N lines back.")
@timestamps_option
@click.option("-r", "--refresh", is_flag=True, hidden=True)
def logs(chosen: list[int | str], names: tuple[str, ...], refresh: bool, **shown: Any) -> int:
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
        progress, lambda: api.logs(*chosen, **shown, report=progress), lambda: _ids(chosen)
    )
    return finish(found, False) if shown["follow"] else 0


@click.command()
@selection
@name_option
@click.option("--timeout", metavar="TIME", help="Exit with 124 after this long, such as 90s or 2h.")
def wait(chosen: list[int | str], names: tuple[str, ...], timeout: str | None) -> int:
    """Wait until these jobs have ended. Exit with the first failure's code.

    By default, wait for all jobs of the latest launch or rerun.

    \b
    Example:
      sky-ext jobs wait 3 4 --timeout 2h
    """
    chosen, seconds, progress = [*chosen, *names], _seconds(timeout), Progress()
    found = follow_jobs(
        progress,
        lambda: api.wait(*chosen, timeout=seconds, report=progress),
        lambda: _ids(chosen) if chosen else [job.id for job in api.latest()],
    )
    if found and not found[1:] and found[0].last_error:  # No log has shown it.
        terminal.say(f"Job {found[0].id} printed: {found[0].last_error}")
    return finish(found, False)


@click.command(context_settings={"allow_interspersed_args": False})
@_job
@_node
@click.argument("ssh_arguments", metavar="[SSH OPTION]... [COMMAND]", nargs=-1)
def ssh(job: int | str, node: str | None, ssh_arguments: tuple[str, ...]) -> None:
    """Log in to a running job's folder, with its variables and GPUs. The rest goes to ssh.

    \b
    Example:
      sky-ext jobs ssh 3
      sky-ext jobs ssh 3 --node 1 nvidia-smi
      sky-ext jobs ssh 3 -N -L 6006:localhost:6006
    """
    with Progress(quiet_steps=True) as progress:
        command, environment = api.ssh_command(job, ssh_arguments, node=node or 0, report=progress)
    log_in(command, environment)


@click.command()
@_job
@click.argument("path", required=False)
@click.argument("local", default=".", type=click.Path(readable=False))
@_node
@click.option(
    "--save", type=click.Choice(["last", "previous", "unfinished"]), help="Copy from this save."
)
def download(job: int | str, path: str | None, local: str, **source: Any) -> None:
    """Copy a file or folder from a running job's folder, into or as LOCAL.

    Without PATH, copy its last saved checkpoint, or else its results so far. A quoted pattern's
    matches go into LOCAL. Run it again to fetch only what is new, or to resume. It never joins
    another job's files: the copy then gets a name of its own.

    \b
    Example:
      sky-ext jobs download 3
      sky-ext jobs download 3 'samples/*.png' ./samples
    """
    with Progress() as progress:
        copy = api.download(job, path, local, **source, report=progress)
    terminal.result(str(copy))


def _ids(chosen: Sequence[int | str]) -> list[int]:
    return [job.id for job in api.queue(*chosen)][0 if chosen else -1 :]


def _seconds(timeout: str | None) -> float | None:
    try:
        return None if timeout is None else float(values.DELAY.parse(timeout.strip()))
    except (ValueError, Invalid):
        raise UsageError(f"--timeout {timeout!r} is not a time.", values.DELAY.usage) from None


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
    which = _words_for(jobs)
    purposes = {"queue": "See it:", "logs": "Follow it:", "cancel": "Cancel it:"}
    if jobs[1:] and which != shlex.quote(jobs[0].name):  # `jobs logs` takes one job or sweep.
        purposes = {"queue": "See them:", "wait": "Wait for them:", "cancel": "Cancel them:"}
    terminal.hints([(text, f"sky-ext jobs {verb} {which}") for verb, text in purposes.items()])


def _words_for(jobs: Sequence[api.ManagedJob]) -> str:
    """Return the words that select these jobs in a command."""
    sweeps = api.sweeps(jobs)
    if jobs[1:] and [sum(each.counts.values()) for each in sweeps] == [len(jobs)]:
        return shlex.quote(sweeps[0].name)
    return " ".join(str(job.id) for job in jobs)


def _say_ended(jobs: Sequence[api.ManagedJob]) -> int:
    """Say how the jobs went, and return the exit code of the first that did not succeed.

    Results that are not saved make the code at least 1.
    """
    failed, job = [each for each in jobs if each.status != "SUCCEEDED"], jobs[0]
    if jobs[1:]:
        show_table(jobs, err=True)
        if failed:
            terminal.hints([("Rerun the failures:", f"sky-ext jobs rerun {_words_for(jobs)}")])
    else:
        how = ending(job)
        if job.recoveries:
            how += f" after {job.recoveries} {'recoveries' if job.recoveries > 1 else 'recovery'}"
        if job.details:
            how += f": {job.details}"
        facts = f" {run_summary(job.seconds, job.cost, job.gpu_use)}" if job.started else ""
        terminal.say(f"Managed job {job.id} {how}.{facts}", fg="red" if failed else "green")
        for text, warning in job.remarks:
            (terminal.warn if warning else terminal.say)(text)
    return (failed[0].exit_code or 1) if failed else int(any(job.unfetched for job in jobs))


VERBS = (logs, wait, ssh, download)
