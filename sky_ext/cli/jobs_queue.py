"""The verbs `jobs queue` and `jobs show`, and the table of jobs."""

from __future__ import annotations

import shlex
import time
from collections.abc import Sequence
from typing import Any

import click

from sky_ext import jobs as api
from sky_ext.cli import arguments, terminal
from sky_ext.cli.terminal import counted, duration, money
from sky_ext.errors import UsageError

_ROWS = 50
_MAX_NAMED = 5

selection = click.argument(
    "chosen", metavar="[ID|NAME]...", nargs=-1, callback=arguments.ids_or_names
)
name_option = click.option(
    "-n", "--name", "names", multiple=True, metavar="NAME", help="The job or sweep of this name."
)


@click.command()
@selection
@name_option
@click.option("-a", "--all", "everything", is_flag=True, help=f"All jobs, not the last {_ROWS}.")
@click.option("-l", "--limit", type=click.IntRange(1, 10**9), metavar="N", help="The last N jobs.")
@click.option("--skip-finished", is_flag=True, help="Only the jobs that have not ended.")
@click.option(
    "-s", "--status", is_flag=False, flag_value="", metavar="A,B", help="Only these statuses."
)
@click.option("-v", "--verbose", is_flag=True, help="Show where each job runs.")
@click.option("-r", "--refresh", is_flag=True, hidden=True)  # The list is never stale.
@terminal.output_option
def queue(chosen: list[int | str], names: tuple[str, ...], output: str, **options: Any) -> None:
    """List managed jobs, or all trials of a sweep.

    \b
    Example:
      sky-ext jobs queue
      sky-ext jobs queue my-sweep --status FAILED
    """
    chosen, wanted = [*chosen, *names], _wanted_statuses(options)
    whole = chosen or wanted or options["everything"] or output == "json"
    limit = options["limit"] or (None if whole else _ROWS)
    found = api.queue(*chosen, newest=None if wanted else limit)
    found = [job for job in found if not wanted or job.status in wanted]
    if options["limit"]:
        found = found[-options["limit"] :]
    if output == "json":
        terminal.print_json([vars(job) for job in found])
    else:
        show_table(found, options["verbose"])
        if found and not whole and len(found) < found[-1].id:
            terminal.result(f"{found[-1].id - len(found)} more are not shown; --all shows them.")


def _wanted_statuses(options: dict[str, Any]) -> set[api.JobStatus]:
    words = {word.strip().upper() for word in (options["status"] or "").split(",")} - {""}
    if unknown := words - set(api.JobStatus):
        raise UsageError(f"{min(unknown)!r} is no status.", f"Use {', '.join(api.JobStatus)}.")
    wanted = set(map(api.JobStatus, words))
    if options["skip_finished"] or options["status"] == "":
        if final := [each for each in wanted if each.is_final]:
            raise UsageError(f"--skip-finished leaves out every {min(final)} job.", "Remove it.")
        return {each for each in wanted or api.JobStatus if not each.is_final}
    return wanted


def show_table(jobs: Sequence[api.ManagedJob], verbose: bool = False, err: bool = False) -> None:
    write = terminal.say if err else terminal.result
    if not jobs:
        write("No managed jobs.")
        return
    headers = ["ID", "NAME", "STATUS", "RECOVERIES", "AGE", "RAN", "COST"]
    optional = ["AGE"]
    if verbose:
        headers += ["CLUSTER", "INFRA"]
        optional += ["RECOVERIES", "RAN"]
    terminal.table([*headers, "DETAILS"], [_row(job, verbose) for job in jobs], err, optional)
    for sweep in api.sweeps(jobs):
        counts = ", ".join(f"{count} {status}" for status, count in sweep.counts.items())
        machines = f" on {counted(sweep.machines, 'machine')}" if sweep.machines else ""
        cost = f" Its machines have cost {money(sweep.cost)}." if sweep.cost else ""
        write(f"Sweep {sweep.name}: {counts}{machines}.{cost}")
    show_warnings(jobs)


def named(ids: Sequence[int]) -> str:
    """Name a few jobs by their ids, or many by their count."""
    if ids[_MAX_NAMED:]:
        return f"{len(ids)} jobs"
    noun = "jobs" if len(ids) > 1 else "job"
    return f"{noun} {', '.join(map(str, ids))}"


def _row(job: api.ManagedJob, verbose: bool) -> list[object]:
    details = [f"{name}={shlex.quote(value)}" for name, value in job.values.items()]
    if job.tasks[1:]:
        details.append(f"task {job.task + 1} of {len(job.tasks)}, {job.tasks[job.task]}")
    if job.details:
        details.append(f"({job.details})" if details else job.details)
    ran = duration(job.seconds) if job.started else "-"
    row = [job.id, job.name, job.status, job.recoveries, duration(time.time() - job.submitted)]
    place = [job.cluster or "-", job.infra or "-"] if verbose else []
    return [*row, ran, terminal.money_range(job.cost, job.cost_at_most), *place, " ".join(details)]


def show_warnings(jobs: Sequence[api.ManagedJob]) -> None:
    texts = list(dict.fromkeys(text for job in jobs for text, warning in job.remarks if warning))
    for text in texts[-_MAX_NAMED:]:
        terminal.warn(text)
    if texts[_MAX_NAMED:]:
        terminal.warn(f"There are {len(texts) - _MAX_NAMED} more; see `jobs queue -o json`.")


VERBS = (queue,)
