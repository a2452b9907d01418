"""The verb `jobs`, and under it `launch`, `cancel`, `rerun` and `resume`."""

from __future__ import annotations

import csv
from collections.abc import Sequence
from typing import Any

import click

import sky_ext
from sky_ext import jobs as api
from sky_ext import parallel
from sky_ext.cli import arguments, checkpoints, jobs_access, jobs_queue, terminal
from sky_ext.cli.jobs_access import finish, follow_jobs
from sky_ext.cli.jobs_queue import name_option, named, selection, show_warnings
from sky_ext.cli.plan import jobs_confirmation, jobs_dry_run, verbose_option
from sky_ext.cli.pools import pool
from sky_ext.cli.progress import Progress
from sky_ext.errors import UsageError
from sky_ext.events import Event, Notice, Report, Step

_CANCEL_SECONDS = 120

_detach = click.option("-d", "--detach-run", "detach", is_flag=True, help="Return once submitted.")


@click.group()
def jobs() -> None:
    """Run jobs that survive the loss of their machine, and whose machines go when they end.

    \b
    Example:
      sky-ext jobs launch --use-spot train.yaml
      sky-ext jobs queue
    """
    click.get_current_context().with_resource(api.reporting(_show_event))


def _show_event(event: Event) -> None:
    """Show the steps and warnings of a rented controller that must be started first."""
    if isinstance(event, Notice) and event.warning:
        terminal.warn(event.text)
    elif isinstance(event, Step):
        terminal.say(event.text, dim=True)


for verb in (pool, *jobs_queue.VERBS, *jobs_access.VERBS, *checkpoints.VERBS):
    jobs.add_command(verb)


@jobs.command()
@click.argument("entrypoint", metavar="FILE|COMMAND", nargs=-1, type=click.Path(readable=False))
@terminal.yes_option
@_detach
@click.option("--dryrun", is_flag=True, help="Show the plan and rent nothing.")
@verbose_option
@terminal.output_option
@click.option("--num-jobs", type=int, default=1, metavar="N", help="Run N copies, as a sweep.")
@click.option("--sweep", multiple=True, metavar="NAME=A,B", help="A trial for each value.")
@click.option("--max-parallel", type=int, metavar="N", help="A sweep's most machines. Default: 4.")
@click.option("--trial-gpus", type=float, metavar="N", help="GPUs per trial. Default: all.")
@click.option("-p", "--pool", metavar="NAME", help="Run on this pool's workers.")
@click.option("--job-recovery", metavar="STRATEGY", help="EAGER_NEXT_REGION, FAILOVER or NONE.")
@click.option("--keep-failed", metavar="TIME", help="Keep a failed job's machine this long: 30m.")
@click.option("--max-wait", metavar="TIME", help="Wait this long for capacity. Default: 12h.")
@click.option("-c", "--cluster", hidden=True)
@click.option("-r", "--retry-until-up", is_flag=True, hidden=True)  # A job does this anyway.
@arguments.race_options
@arguments.managed_limit_options
@arguments.task_options
def launch(entrypoint: tuple[str, ...], yes: bool, detach: bool, **options: Any) -> int:
    """Run a task, a pipeline or a sweep.

    Lost machines are replaced, and all are deleted at the end.

    \b
    Example:
      sky-ext jobs launch --use-spot --max-cost 40 train.yaml
      sky-ext jobs launch train.yaml --sweep LR=1e-3,1e-4 --sweep BATCH=32,64
    """
    sweep = _sweep_grid(options["sweep"])
    options["strategy"] = options["job_recovery"]
    given = [key for key in ("strategy", "keep_failed", "max_wait") if options[key] is not None]
    options["job_recovery"] = {key: options[key] for key in given} or None
    options["task_name"] = options["task_name"] or options["cluster"]
    if both := sweep.keys() & {pair.partition("=")[0] for pair in options["env"]}:
        raise UsageError(f"--env and --sweep both give {min(both)}.", "Remove one.")
    options["env"] = (*options["env"], *(f"{name}=${{{name}}}" for name in sweep))
    name, tasks = arguments.read_tasks(entrypoint, options)
    keys = ("num_jobs", "max_parallel", "trial_gpus", "pool")
    order = {"sweep": sweep, **{key: options[key] for key in keys}}
    order["accept_unenforced"] = options["accept_unenforced_limits"]
    if options["dryrun"]:
        with Progress(quiet_steps=True) as progress:
            plan = api.plan(tasks, name, report=progress, **order)
        return jobs_dry_run(plan, tasks, options["output"], options["verbose"])
    if options["output"] == "json" and not detach:
        raise UsageError("-o json is for a plan or a submission.", "Add --dryrun or -d.")
    progress = Progress()
    confirm = jobs_confirmation(tasks, yes, options["verbose"], progress)
    found = follow_jobs(
        progress,
        lambda: api.launch(tasks, name, detach=detach, confirm=confirm, report=progress, **order),
        lambda: progress.managed.ids if progress.managed else (),
    )
    if found is not None and options["output"] == "json":
        terminal.print_json([vars(job) for job in found])
    return finish(found, detach)


@jobs.command()
@selection
@name_option
@click.option("-p", "--pool", metavar="NAME", help="All jobs of this pool.")
@click.option("-a", "--all", "everything", is_flag=True, help="All managed jobs.")
@terminal.yes_option
def cancel(
    chosen: list[int | str], names: tuple[str, ...], pool: str | None, everything: bool, yes: bool
) -> int:
    """Cancel jobs or sweeps, and wait until their machines are gone.

    \b
    Example:
      sky-ext jobs cancel 3
    """
    chosen = [*chosen, *names]
    if not (yes or chosen) and bool(pool) != everything:
        terminal.confirm(f"Cancel all managed jobs{f' in {pool}' if pool else ''}?")
    if not (ids := api.cancel(*chosen, pool=pool, everything=everything)):
        terminal.say("No such job was waiting or running.")
        if chosen and (kept := _kept_for_debugging(api.queue(*chosen))):
            terminal.say(f"What was kept for debugging is being deleted: {', '.join(kept)}.")
        return 0
    terminal.say(f"Cancelling {named(ids)}. This goes on if you leave.", dim=True)
    if failure := sky_ext.controller_status().failure:
        terminal.say(
            "The machines that nothing else needs are stopped. The controller does the rest once "
            f"it can. {failure}"
        )
        return 0
    with Progress() as progress:
        parallel.within(_CANCEL_SECONDS, lambda: api.wait(ids, report=_only_steps(progress)))
    return _say_cancelled(api.queue(ids))


def _kept_for_debugging(ended: Sequence[api.ManagedJob]) -> list[str]:
    held = {job.cluster for job in ended if not (job.kept_on or job.pool)}
    return [each.name for each in sky_ext.last_status() if each.name in held and each.keeper]


def _only_steps(report: Report) -> Report:
    """Pass on what a cancel waits for, and not each job's end."""
    return lambda event: report(event) if isinstance(event, Step) else None


@jobs.command()
@selection
@name_option
@terminal.yes_option
@_detach
@arguments.secret_options
def rerun(
    chosen: list[int | str], names: tuple[str, ...], yes: bool, detach: bool, **options: Any
) -> int:
    """Run the jobs or trials that did not succeed again.

    They keep their ids, files, variables and price ceiling, so the flags below only supply their
    secrets. Once all had ended, max_cost counts anew.

    \b
    Example:
      sky-ext jobs rerun my-sweep
    """
    if not (chosen := [*chosen, *names]):
        raise UsageError("Give a job's id or a sweep's name.", "`sky-ext jobs queue` lists them.")
    ended = [job for job in api.queue(*chosen) if job.status.is_final]
    if not (ids := [job.id for job in ended if job.status != "SUCCEEDED"]):
        terminal.say("None of these has failed or been cancelled.")
        return 0
    if not yes:
        terminal.confirm(f"Run {named(ids)} again?")
    found: list[api.ManagedJob] | None = api.rerun(*ids, secrets=arguments.read_secrets(options))
    if not found:  # Another command was quicker.
        found = api.queue(ids)
    if not detach:
        progress = Progress()
        found = follow_jobs(progress, lambda: api.logs(*ids, report=progress), lambda: ids)
    return finish(found, detach)


@jobs.command()
@selection
@name_option
def resume(chosen: list[int | str], names: tuple[str, ...]) -> None:
    """Let jobs go on that wait for your word.

    `jobs queue` says what each one waits for, and what this means for it.

    \b
    Example:
      sky-ext jobs resume 3
    """
    if not (chosen := [*chosen, *names]):
        raise UsageError("Give a job's id or a sweep's name.", "`sky-ext jobs queue` lists them.")
    if ids := [job.id for job in api.resume(*chosen)]:
        terminal.say(f"Resumed {named(ids)}.")
    else:
        terminal.say("None of these waits for your word.")


def _sweep_grid(pairs: Sequence[str]) -> dict[str, list[str]]:
    """Parse the --sweep flags. Values stay as typed, and one with a comma is in double quotes."""
    grid: dict[str, list[str]] = {}
    for pair in pairs:
        name, _, text = pair.partition("=")
        try:
            values = next(csv.reader([text], skipinitialspace=True, strict=True))
        except csv.Error:
            values = []
        if not values or ("" in values and '""' not in text):
            raise UsageError(
                f"--sweep {pair[:60]!r} lacks a value, or has a stray comma or quote.",
                """Write --sweep LR=0.1,0.01. Quote a value with a comma: 'S="1,2","3,4"'.""",
            )
        if (name := name.strip()) in grid:
            raise UsageError(f"--sweep names {name} twice.", f"Write --sweep {name}=A,B,C.")
        grid[name] = values
    return grid


def _say_cancelled(jobs: Sequence[api.ManagedJob]) -> int:
    """Say what became of the cancelled jobs, and return 1 if an end is not confirmed."""
    if done := [job.id for job in jobs if job.status == "CANCELLED"]:
        terminal.say(f"Cancelled {named(done)}.")
    if others := [job.id for job in jobs if job.status.is_final and job.id not in done]:
        terminal.say(f"Before the cancel arrived, {named(others)} had ended.")
    show_warnings(jobs)
    if left := [job for job in jobs if not job.status.is_final]:
        terminal.warn(
            f"The end of {named([job.id for job in left])} is not confirmed, so a machine may be "
            f"billing. The controller keeps at it. {left[0].details}"
        )
    return int(bool(left))
