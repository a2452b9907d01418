"""The verbs `jobs pool apply`, `status`, `logs` and `down`."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

import click

from sky_ext import jobs as api
from sky_ext.cli import arguments, terminal
from sky_ext.cli.jobs_plan import jobs_confirmation, jobs_dry_run
from sky_ext.cli.plan import verbose_option
from sky_ext.cli.progress import Progress
from sky_ext.errors import UsageError
from sky_ext.task.spec import PoolSize
from sky_ext.task.task import Task

_pools = click.argument("patterns", metavar="[POOL]...", nargs=-1)


@click.group()
def pool() -> None:
    """Keep workers that are set up once, and run many jobs on them.

    \b
    Example:
      sky-ext jobs pool apply -p gpus pool.yaml
      sky-ext jobs launch --pool gpus job.yaml
    """


@pool.command()
@click.argument("entrypoint", metavar="[FILE]", nargs=-1, type=click.Path(readable=False))
@click.option("-p", "--pool", "--pool-name", "name", metavar="NAME", help="The pool's name.")
@click.option("--workers", type=click.IntRange(0, 256), metavar="N", help="A fixed size.")
@click.option(
    "--mode",
    type=click.Choice(["rolling", "blue_green"], case_sensitive=False),
    help="Old workers go one by one (default), or once all new ones are ready.",
)
@terminal.yes_option
@click.option("--dryrun", is_flag=True, help="Show the plan and rent nothing.")
@verbose_option
@terminal.output_option
@click.option("-d", "--detach-run", is_flag=True, hidden=True)  # A pool does this anyway.
@arguments.race_options
@arguments.managed_limit_options
@arguments.task_options
def apply(
    entrypoint: tuple[str, ...], name: str | None, workers: int | None, yes: bool, **options: Any
) -> int:
    """Create or update a pool. With only --pool and --workers, resize it.

    \b
    Example:
      sky-ext jobs pool apply -p gpus pool.yaml
      sky-ext jobs pool apply -p gpus --workers 8
    """
    task = arguments.read_task(entrypoint, options)
    if not (name := name or task.name):
        raise UsageError("The pool has no name.", "Give it one with -p NAME.")
    if task.run and entrypoint and not task.sources:
        raise UsageError(
            f"{entrypoint[0]!r} is not a pool file.", "Give a file that ends in .yaml."
        )
    accept = options["accept_unenforced_limits"]
    if options["task_name"] not in (None, name):
        raise UsageError("--name and --pool give the pool different names.", "Remove one.")
    exists = name in [each.name for each in api.pool_status()]
    if exists and not entrypoint and workers is not None:
        if replace(task, name=None) != Task() or options["mode"] or accept:
            terminal.warn(
                f"Without a file, this only resizes {name}, so the other flags are ignored. "
                "To change its workers, apply a pool file."
            )
        if options["dryrun"]:
            return _resize_plan(name, workers, options["output"])
        if not yes:
            terminal.confirm(f"Resize the pool {name} to {workers} workers?")
        found = api.pool_resize(name, workers)
    else:
        if workers is not None:
            task = replace(task, pool=PoolSize(workers, workers, workers))
        with Progress() as progress:
            if options["dryrun"]:
                plan = api.pool_plan(task, name, accept_unenforced=accept, report=progress)
                progress.pause()
                return jobs_dry_run(plan, [task], options["output"], options["verbose"])
            found = api.pool_apply(
                task,
                name,
                blue_green=options["mode"] == "blue_green",
                accept_unenforced=accept,
                confirm=jobs_confirmation([task], yes, options["verbose"], progress),
                report=progress,
            )
    if options["output"] == "json":
        terminal.print_json(asdict(found))
    terminal.say(f"Pool {name}, version {found.version}, aims at {found.target} workers.")
    rows = [("Send it a job:", f"sky-ext jobs launch --pool {name} FILE")]
    terminal.hints([*rows, ("Delete its workers:", f"sky-ext jobs pool down {name}")])
    return 0


def _resize_plan(name: str, workers: int, output: str) -> int:
    if output == "json":
        return jobs_dry_run(api.JobsPlan(name, (), 0, workers), (), output)
    terminal.result(f"The pool {name} would be resized to {workers} workers of the same kind.")
    return 0


@pool.command()
@_pools
@click.option("-v", "--verbose", "-a", "--all", is_flag=True, hidden=True)  # All is shown anyway.
@terminal.output_option
def status(patterns: tuple[str, ...], output: str, **_: Any) -> None:
    """Show pools and their workers.

    \b
    Example:
      sky-ext jobs pool status
    """
    pools = api.pool_status(*patterns)
    if output == "json":
        terminal.print_json([asdict(each) for each in pools])
        return
    if not pools:
        terminal.result("No pools.")
        return
    headers = ("POOL", "VERSION", "STATUS", "READY", "BOUNDS", "WAITING", "SPENT", "DETAILS")
    terminal.table(headers, map(_pool_row, pools))
    if workers := [_worker_row(each.name, worker) for each in pools for worker in each.workers]:
        terminal.result()
        terminal.table(("POOL", "WORKER", "VERSION", "STATUS", "INFRA", "COST", "JOBS"), workers)


@pool.command()
@click.argument("name", metavar="POOL")
@click.argument("workers", metavar="[WORKER]...", type=int, nargs=-1)
@click.option("--follow/--no-follow", default=True, help="Stream until it is ready (default).")
@click.option("--tail", type=click.IntRange(0), default=0, metavar="N", help="Start N lines back.")
def logs(name: str, workers: tuple[int, ...], follow: bool, tail: int) -> None:
    """Show how workers, or the latest one, were rented and set up.

    \b
    Example:
      sky-ext jobs pool logs gpus 2
    """
    with Progress(quiet_steps=True) as progress:
        for worker in workers or (None,):
            api.pool_logs(name, worker, follow=follow, tail=tail, report=progress)


@pool.command()
@_pools
@click.option("-a", "--all", "everything", is_flag=True, help="All pools.")
@terminal.yes_option
def down(patterns: tuple[str, ...], everything: bool, yes: bool) -> int:
    """Cancel the jobs of these pools, and delete their workers.

    \b
    Example:
      sky-ext jobs pool down gpus
    """
    if bool(patterns) == everything:
        raise UsageError(
            "Give either pool names or --all.", "`sky-ext jobs pool status` lists them."
        )
    if not (pools := api.pool_status(*patterns)):
        terminal.say("No such pools.")
    elif not yes:
        jobs = sum(each.waiting_jobs + sum(len(w.jobs) for w in each.workers) for each in pools)
        ends = f", and cancel {terminal.counted(jobs, 'job')}" if jobs else ""
        terminal.confirm(
            f"Delete {', '.join(each.name for each in pools)}{ends}?", default=not jobs
        )
    for each in pools[1:]:  # Tell the others first, so that all go at once.
        api.pool_down(each.name, timeout=0)
    left = []
    for name in (each.name for each in pools):
        is_gone = name not in [each.name for each in api.pool_status()] or api.pool_down(name)
        if kept := _kept_worker_warnings(name):
            left.append(name)
            for text in kept:
                terminal.warn(text)
            terminal.warn(f"The pool {name} is closed, but not all of its workers are deleted.")
        elif not is_gone:
            left.append(name)
            terminal.warn(f"Workers of {name} may still run. The controller keeps deleting them.")
        else:
            terminal.say(f"Pool {name} is deleted.")
    return int(bool(left))


def _kept_worker_warnings(pool: str) -> list[str]:
    """Return the warnings of the pool's jobs for which a worker is being kept."""
    jobs = (job for job in api.queue() if job.pool == pool and job.kept_on)
    return list(dict.fromkeys(text for job in jobs for text, warning in job.remarks if warning))


def _pool_row(found: api.PoolStatus) -> tuple[object, ...]:
    ready = f"{sum(each.status == 'READY' for each in found.workers)}/{found.target}"
    sizes = (ready, f"{found.min_workers}-{found.max_workers}", found.waiting_jobs)
    return (
        found.name,
        found.version,
        found.status,
        *sizes,
        terminal.money(found.cost),
        found.details,
    )


def _worker_row(name: str, worker: api.Worker) -> tuple[object, ...]:
    jobs = " ".join([*map(str, worker.jobs), worker.details]).strip() or "-"
    cost = f"{terminal.money(worker.hourly_cost)}/h"
    return name, worker.id, worker.version, worker.status, worker.infra or "-", cost, jobs
