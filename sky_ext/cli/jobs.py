"""The verb `jobs`, and under it `launch`, `cancel`, `rerun`, `resume` and `clean`."""

from __future__ import annotations

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import sky_ext
from sky_ext import jobs as api
from sky_ext import parallel
from sky_ext.cli import arguments, jobs_access, jobs_queue, terminal
from sky_ext.cli.jobs_access import finish, follow_jobs
from sky_ext.cli.jobs_plan import jobs_confirmation, jobs_dry_run, rerun_confirmation, show_reruns
from sky_ext.cli.jobs_queue import name_option, named, selection, show_warnings
from sky_ext.cli.plan import View, no_offer, verbose_option
from sky_ext.cli.pools import pool
from sky_ext.cli.progress import Progress
from sky_ext.errors import UsageError
from sky_ext.events import Event, Notice, Report, Step
from sky_ext.task import sweep_file

_CANCEL_SECONDS = 120
_NONE_FAILED = "None of these has failed or been cancelled."

_detach = click.option(
    "-d", "--detach-run", "detach", is_flag=True, help="Print the ids, and return."
)
_managed_options = arguments.combined(
    click.option(
        "--max-parallel", type=int, metavar="N", help="A sweep's most machines. Default: 4."
    ),
    click.option("--trial-gpus", type=float, metavar="N", help="GPUs per trial. Default: all."),
    click.option("--job-recovery", metavar="STRATEGY", help="EAGER_NEXT_REGION, FAILOVER or NONE."),
    click.option(
        "--keep-failed", metavar="TIME", help="Keep a failed job's machine this long: 30m."
    ),
    click.option("--max-wait", metavar="TIME", help="Wait this long for capacity. Default: 12h."),
    arguments.race_options,
    arguments.managed_limit_options,
)


class _Launch(click.Command):
    """Lets --depends-on take all the ids that follow it, as `$(...)` gives those of a sweep."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words: list[str] = []
        for word in args:
            follows = words[-2:-1] == ["--depends-on"] or "".join(words[-1:]).startswith(
                "--depends-on="
            )
            if follows and word.isascii() and word.isdigit() and "--" not in words:
                words[-1] += f",{word}"
            else:
                words.append(word)
        return super().parse_args(ctx, words)


def _dependencies(
    context: click.Context, option: click.Parameter, given: tuple[str, ...]
) -> list[int | str]:
    """Return the jobs that the --depends-on flags name. This is a click callback."""
    words = tuple(word.strip() for each in given for word in each.split(","))
    if "" in words:
        raise click.BadParameter("A job is missing. Check any shell variable that supplies it.")
    return arguments.ids_or_names(context, option, words)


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


for verb in (pool, *jobs_queue.VERBS, *jobs_access.VERBS):
    jobs.add_command(verb)


@jobs.command(cls=_Launch)
@click.argument("entrypoint", metavar="FILE|COMMAND", nargs=-1, type=click.Path(readable=False))
@terminal.yes_option
@_detach
@click.option("--dryrun", is_flag=True, help="Show the plan and rent nothing.")
@verbose_option
@terminal.output_option
@click.option("--num-jobs", type=int, default=1, metavar="N", help="Run N copies, as a sweep.")
@click.option("--sweep", multiple=True, metavar="NAME=A,B", help="A trial for each value.")
@click.option("--sweep-file", metavar="FILE", help="A trial for each row of this CSV file.")
@click.option("-p", "--pool", metavar="NAME", help="Run on this pool's workers.")
@click.option(
    "--depends-on",
    multiple=True,
    metavar="JOB,...",
    callback=_dependencies,
    help="Start after these succeed, and be cancelled otherwise.",
)
@click.option("-c", "--cluster", hidden=True)
@click.option("-r", "--retry-until-up", is_flag=True, hidden=True)  # A job does this anyway.
@_managed_options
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
    file = options["sweep_file"]
    trials = sweep_file.read(Path(file).expanduser()) if file else []
    # A column with an empty cell needs the task's own value, which --env may give.
    swept = [*sweep, *(n for row in trials[:1] for n in row if all(n in e for e in trials))]
    options = _with_recovery(options)
    options["task_name"] = options["task_name"] or options["cluster"]
    if both := {*swept} & {pair.partition("=")[0] for pair in options["env"]}:
        flag = "--sweep" if min(both) in sweep else "--sweep-file"
        raise UsageError(f"--env and {flag} both give {min(both)}.", "Remove one.")
    options["env"] = (*options["env"], *(f"{name}=${{{name}}}" for name in swept))
    name, tasks = arguments.read_tasks(entrypoint, options)
    keys = ("num_jobs", "max_parallel", "trial_gpus", "pool", "depends_on")
    order = {"sweep": sweep, "trials": trials or None, **{key: options[key] for key in keys}}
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
    elif found is not None and detach:
        _print_ids(found)
    return finish(found, detach)


def _with_recovery(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options with the three flags of `job_recovery` as that one key."""
    flags = {**options, "strategy": options["job_recovery"]}
    keys = ("strategy", "keep_failed", "max_wait")
    return {**options, "job_recovery": {k: flags[k] for k in keys if flags[k] is not None} or None}


def _print_ids(found: Sequence[api.ManagedJob]) -> None:
    terminal.result("\n".join(str(job.id) for job in found))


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
@click.option("--dryrun", is_flag=True, help="Show what would run, and change nothing.")
@verbose_option
@click.option("--from", "from_stage", metavar="STAGE", help="Start at this task: name or number.")
@click.option("--fresh", is_flag=True, help="Start without the checkpoints.")
@_managed_options
@arguments.change_options
def rerun(
    chosen: list[int | str], names: tuple[str, ...], yes: bool, detach: bool, **options: Any
) -> int:
    """Run the jobs or trials that did not succeed again, with any changes that the flags give.

    They keep their ids, their checkpoints, and all that you do not change. With --from, a pipeline
    that has succeeded runs again too.

    \b
    Example:
      sky-ext jobs rerun my-sweep
      sky-ext jobs rerun 3 --env BATCH=16 --gpus H100 --workdir .
    """
    if not (chosen := [*chosen, *names]):
        raise UsageError("Give a job's id or a sweep's name.", "`sky-ext jobs queue` lists them.")
    changes, notices = arguments.read_changes(_with_recovery(options))
    for notice in notices:
        terminal.say(notice)
    changes |= {key: options[key] for key in ("from_stage", "fresh", "max_parallel", "trial_gpus")}
    changes["accept_unenforced"] = options["accept_unenforced_limits"]
    changes["secret_files"] = (*options["secret_file"], *options["env_file"])
    with Progress(quiet_steps=options["dryrun"]) as progress:
        if options["dryrun"]:
            plans = api.rerun_plan(*chosen, report=progress, **changes)
            progress.pause()
            return _show_dry_rerun(plans, options["verbose"])
        confirm = rerun_confirmation(yes, options["verbose"], progress)
        started = api.rerun(*chosen, confirm=confirm, report=progress, **changes)
    if not (ids := [job.id for job in started]):
        terminal.say(_NONE_FAILED)
        return 0
    if detach:
        _print_ids(started)
        return finish(started, True)
    progress = Progress()
    return finish(
        follow_jobs(progress, lambda: api.logs(*ids, report=progress), lambda: ids), False
    )


def _show_dry_rerun(plans: Sequence[api.RerunPlan], verbose: bool) -> int:
    show_reruns(plans, View(False, verbose))
    if not plans:
        terminal.say(_NONE_FAILED)
    for plan in (one for each in plans if each.plan for one in each.plan.plans):
        if not plan.worth_retrying:
            raise no_offer(plan)
    return 0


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


@jobs.command()
@selection
@name_option
@click.option("-a", "--all", "everything", is_flag=True, help="Those of all jobs that have ended.")
@terminal.yes_option
def clean(chosen: list[int | str], names: tuple[str, ...], everything: bool, yes: bool) -> None:
    """Delete the checkpoints that failed or cancelled jobs have left.

    \b
    Example:
      sky-ext jobs clean 3
    """
    if bool(chosen := [*chosen, *names]) == everything:
        raise UsageError("Give either jobs or --all.", "`sky-ext status` lists the checkpoints.")
    found = api.queue(*chosen) if chosen else [job for job in api.with_checkpoints() if job.ended]
    kept = {job.id: job.checkpoint for job in found if job.checkpoint}
    kept = {job_id: each for job_id, each in kept.items() if each.may_exist}
    if not kept:
        terminal.say("None of these has left checkpoints.")
        return
    size = terminal.size(sum(each.size for each in kept.values()))
    if not yes:
        terminal.confirm(f"Delete the checkpoints of {named(list(kept))} ({size})?", default=False)
    terminal.say(f"Deleted the checkpoints of {named(api.clean(list(kept)))}.")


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
            f"The end of {named([job.id for job in left])} is not confirmed, so a machine may "
            f"still run. The controller keeps at it. {left[0].details}"
        )
    return int(bool(left))
