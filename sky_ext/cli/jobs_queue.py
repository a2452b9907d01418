"""The verbs `jobs queue` and `jobs show`, and the table of jobs."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import click

from sky_ext import jobs as api
from sky_ext.cli import arguments, comparing, job_details, terminal
from sky_ext.cli.terminal import counted, duration, money
from sky_ext.errors import UsageError

_ROWS = 50
_MAX_NAMED = 5

_Column = tuple[str, Callable[[api.ManagedJob], object]]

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
@click.option(
    "-l",
    "--limit",
    type=click.IntRange(1, 10**9),
    metavar="N",
    help="The last N jobs, or the best N.",
)
@click.option("--skip-finished", is_flag=True, help="Only the jobs that have not ended.")
@click.option(
    "-s", "--status", is_flag=False, flag_value="", metavar="A,B", help="Only these statuses."
)
@click.option("-v", "--verbose", is_flag=True, help="Show where each job runs.")
@click.option("-r", "--refresh", is_flag=True, hidden=True)  # The list is never stale.
@click.option("--sort", metavar="KEY", help="Order by this metric or value, and name the best.")
@click.option(
    "--highest/--lowest", default=None, help="Which is best. The default goes by the key's name."
)
@terminal.output_or_csv_option
def queue(chosen: list[int | str], names: tuple[str, ...], output: str, **options: Any) -> None:
    """List managed jobs, or all trials of a sweep.

    \b
    Example:
      sky-ext jobs queue
      sky-ext jobs queue my-sweep --status FAILED
      sky-ext jobs queue my-sweep --sort loss
    """
    sort, highest = options["sort"], options["highest"]
    if sort == "" or (sort is None and highest is not None):
        raise UsageError("There is no key to sort by.", "Give one, as in `--sort loss`.")
    chosen, wanted = [*chosen, *names], _wanted_statuses(options)
    whole = chosen or wanted or options["everything"] or sort or output != "table"
    limit = options["limit"] or (None if whole else _ROWS)
    found = api.queue(*chosen, newest=None if wanted or sort else limit)
    found = [job for job in found if not wanted or job.status in wanted]
    verdict = comparing.verdict(found, sort, highest) if sort and found else ""
    if sort:
        found = api.ranked(found, sort, highest=highest)[:limit]
    elif options["limit"]:
        found = found[-options["limit"] :]
    if output == "json":
        terminal.print_json([as_json(job) for job in found])
    elif output == "csv":
        comparing.print_csv(found)
    else:
        show_table(found, options["verbose"], sort=sort)
        if found and not whole and len(found) < found[-1].id:
            terminal.result(f"{found[-1].id - len(found)} more are not shown; --all shows them.")
    if verdict:
        (terminal.result if output == "table" else terminal.say)(verdict)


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


@click.command()
@selection
@name_option
@terminal.output_option
def show(chosen: list[int | str], names: tuple[str, ...], output: str) -> None:
    """Show one job, or the latest: its attempts, checkpoint, metrics and results.

    \b
    Example:
      sky-ext jobs show 3
    """
    chosen = [*chosen, *names]
    found = api.queue(*chosen) if chosen else api.queue(newest=1)[-1:]
    if not found:
        raise api.JobNotFound("There are no managed jobs.", "`sky-ext jobs launch` starts one.")
    if found[1:]:
        raise UsageError(
            f"`jobs show` shows one job, and that is {named([job.id for job in found])}.",
            f"Give one id, such as {found[0].id}. `sky-ext jobs queue NAME` lists the trials.",
        )
    if output == "json":
        terminal.print_json(as_json(found[0]))
    else:
        job_details.show(found[0])
        show_warnings(found)


def as_json(job: api.ManagedJob) -> dict[str, Any]:
    return {**vars(job), "params": job.params}


def show_table(
    jobs: Sequence[api.ManagedJob],
    verbose: bool = False,
    err: bool = False,
    sort: str | None = None,
) -> None:
    """Write a row for each job. Sorted jobs, and those of one sweep, show their metrics too."""
    write = terminal.say if err else terminal.result
    if not jobs:
        write("No managed jobs.")
        return
    compares = sort or len({job.sweep or job.id for job in jobs}) == 1
    metrics = comparing.names_in(job.metrics for job in jobs) if compares else []
    metrics.sort(key=lambda name: name != sort)
    columns, optional = _columns(jobs, verbose, sort, metrics[: comparing.MOST_METRICS])
    rows = [[cell(job) for _, cell in columns] for job in jobs]
    terminal.table([header for header, _ in columns], rows, err, optional)
    if hidden := len(metrics[comparing.MOST_METRICS :]):
        write(f"`-o csv` and `jobs show` have {counted(hidden, 'more metric')}.")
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


def _columns(
    jobs: Sequence[api.ManagedJob], verbose: bool, sort: str | None, metrics: Sequence[str]
) -> tuple[list[_Column], list[str]]:
    """Return the table's columns, and the headers of those that a narrow terminal may lose."""
    now, params = time.time(), comparing.names_in(job.values for job in jobs) if sort else []
    columns: list[_Column] = [
        ("ID", lambda job: job.id),
        ("NAME", lambda job: job.name),
        ("STATUS", job_details.status),
        *(_named_column(name, attrgetter("values")) for name in params),
        *(_named_column(name, attrgetter("metrics")) for name in metrics),
        ("RECOVERIES", lambda job: job.recoveries),
        ("AGE", lambda job: duration(now - job.submitted)),
        ("RAN", lambda job: duration(job.seconds) if job.started else "-"),
        ("COST", lambda job: terminal.money_range(job.cost, job.cost_at_most)),
    ]
    if any(job.checkpoint for job in jobs):
        columns.append(("SAVED", job_details.last_save))
    if verbose:
        columns += [("CLUSTER", lambda j: j.cluster or "-"), ("INFRA", lambda j: j.infra or "-")]
    optional = ["AGE", "RECOVERIES", "RAN"] if verbose or metrics or params else ["AGE"]
    optional += [comparing.shown(name) for name in reversed(metrics[1:])]
    return [*columns, ("DETAILS", lambda job: _details(job, with_values=not sort))], optional


def _named_column(name: str, among: Callable[[api.ManagedJob], Mapping[str, Any]]) -> _Column:
    return comparing.shown(name), lambda job: comparing.shown(among(job).get(name))


def _details(job: api.ManagedJob, with_values: bool) -> str:
    details = comparing.assignments(job.values) if with_values else []
    if job.tasks[1:]:
        details.append(f"task {job.task + 1} of {len(job.tasks)}, {job.tasks[job.task]}")
    if why := ": ".join(filter(None, (job.details, job.last_error))):
        details.append(f"({why})" if details else why)
    return " ".join(details)


def show_warnings(jobs: Sequence[api.ManagedJob]) -> None:
    every = [text for job in jobs for text, warning in job.remarks if warning]
    every += [job.checkpoint.warning for job in jobs if job.checkpoint and job.checkpoint.warning]
    texts = list(dict.fromkeys(every))
    for text in texts[-_MAX_NAMED:]:
        terminal.warn(text)
    if texts[_MAX_NAMED:]:
        terminal.warn(f"There are {len(texts) - _MAX_NAMED} more; see `jobs queue -o json`.")


VERBS = (queue, show)
