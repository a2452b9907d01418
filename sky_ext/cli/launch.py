"""The verbs that take a task: `launch`, `exec` and `validate`."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import click

import sky_ext
from sky_ext.cli import arguments, terminal
from sky_ext.cli.arguments import limit_options, race_options, read_task, task_options
from sky_ext.cli.plan import View, no_offer, plan_json, price_asked, show_plan, verbose_option
from sky_ext.cli.progress import Progress, say_detached, say_ended, say_interrupted
from sky_ext.cli.status import limits_text, time_limit_text
from sky_ext.errors import Cancelled, TaskError, UsageError
from sky_ext.task import top_level

if TYPE_CHECKING:
    from sky_ext import Plan

_entrypoint = click.argument(
    "entrypoint", metavar="FILE|COMMAND", nargs=-1, type=click.Path(readable=False)
)
_detach = click.option(
    "-d",
    "--detach-run",
    "detach",
    is_flag=True,
    help="Once the job is queued, print its id and return.",
)


@click.command()
@_entrypoint
@arguments.cluster_option
@terminal.yes_option
@_detach
@click.option("--dryrun", is_flag=True, help="Show the plan and rent nothing.")
@verbose_option
@terminal.output_option
@click.option(
    "-r", "--retry-until-up", is_flag=True, help="Keep trying while there is no capacity."
)
@race_options
@click.option("--no-setup", is_flag=True, help="Skip setup.")
@click.option("--repeat-setup", is_flag=True, help="Run setup even if it is unchanged.")
@click.option("--fast", is_flag=True, hidden=True)  # `launch` does this anyway.
@limit_options
@click.option(
    "--accept-unenforced-limits",
    is_flag=True,
    help="Allow machines that cannot enforce the limits.",
)
@task_options
def launch(
    entrypoint: tuple[str, ...], name: str | None, yes: bool, detach: bool, **options: Any
) -> int:
    """Rent the cheapest machines that fit, or reuse the cluster's, and run a task on them.

    \b
    Example:
      sky-ext launch cluster.yaml
      sky-ext launch -c dev --gpus L4 -i 30 nvidia-smi
    """
    task = read_task(entrypoint, options)
    sky_ext.begin_logins(task)
    name = sky_ext.cluster_name(task, name)
    accept = options["accept_unenforced_limits"]
    if options["dryrun"]:
        plan = sky_ext.plan(task, name, accept_unenforced=accept, report=Progress())
        return _dry_run(plan, task, options["output"], options["verbose"])
    if options["output"] == "json":
        raise UsageError("-o json is for a plan.", "Add --dryrun, or use `sky-ext status -o json`.")
    setup: Literal["never", "always", "if-changed"] = "if-changed"
    if options["no_setup"]:
        setup = "never"
    elif options["repeat_setup"]:
        setup = "always"
    progress = Progress()
    try:
        with progress:
            result = sky_ext.launch(
                task,
                name,
                detach=detach,
                setup=setup,
                retry_until_up=options["retry_until_up"],
                accept_unenforced=accept,
                confirm=_confirmation(task, name, yes, options["verbose"], progress),
                report=progress,
            )
        return _finish(result, detach)
    except KeyboardInterrupt:
        if not progress.job:
            raise
        return say_interrupted(name, progress.job.job_id)
    finally:
        _say_next_steps(name, bool(task.results))


@click.command()
@arguments.cluster
@_entrypoint
@_detach
@click.option("--isolated", is_flag=True, help="Give the job its own copy of the workdir.")
@task_options
def exec(
    name: str, entrypoint: tuple[str, ...], detach: bool, isolated: bool, **options: Any
) -> int:
    """Run a task on a cluster, without its setup or mounts.

    Files are sent only if the task has a workdir, or --workdir names one. --gpus also takes a
    plain count.

    \b
    Example:
      sky-ext exec mycluster cluster.yaml
      sky-ext exec mycluster --workdir . --gpus 1 -- python train.py --epochs 3
    """
    gpus = None
    if re.fullmatch(r"\s*([0-9]{1,2}|[0-9]?\.[0-9]+)\s*", options["gpus"] or ""):
        gpus, options["gpus"] = float(options["gpus"]), "none"
    task = read_task(entrypoint, options)
    progress = Progress()
    try:
        with progress:
            result = sky_ext.exec(
                name, task, detach=detach, isolated=isolated, gpus=gpus, report=progress
            )
        return _finish(result, detach)
    except KeyboardInterrupt:
        if not progress.job:
            raise
        return say_interrupted(name, progress.job.job_id)


@click.command()
@click.argument("files", nargs=-1, metavar="FILE...")
@click.option("--schema", is_flag=True, help="Print the JSON Schema of task files, for editors.")
def validate(files: tuple[str, ...], schema: bool) -> None:
    """Check task files, and list all their problems.

    It needs no account, no network, no local paths and no values for variables.

    \b
    Example:
      sky-ext validate train.yaml
      sky-ext validate --schema > task.schema.json
    """
    if schema == bool(files):
        raise UsageError("Give either task files or --schema.", "Try: sky-ext validate task.yaml")
    if schema:
        terminal.print_json(top_level.json_schema())
    errors = []
    for file in files:
        try:
            notices = sky_ext.validate(file)
        except TaskError as error:
            errors.append(str(error))
            continue
        for notice in notices:
            terminal.warn(notice)
        terminal.result(f"{file} is valid.")
    if errors:
        raise TaskError("\n\n".join(errors))


def _confirmation(
    task: sky_ext.Task, name: str, yes: bool, verbose: bool, progress: Progress
) -> Callable[[Plan], bool]:
    """Return a callback that shows a plan and asks. -y approves the first, and no dearer one."""

    def confirm(plan: Plan) -> bool:
        dearer = plan.dearer
        if dearer and yes:
            return False
        progress.pause()
        if dearer:
            terminal.say("Every offer within the approved price has failed. These cost more:")
        show_plan(plan, task, View(verbose=verbose))
        try:
            if not yes:
                terminal.confirm(f"Launch {name} {price_asked(plan)}?", default=not dearer)
        except (Cancelled, UsageError):
            if not dearer:
                raise
            return False
        return True

    return confirm


def _dry_run(plan: Plan, task: sky_ext.Task, output: str, verbose: bool) -> int:
    if output == "json":
        terminal.print_json(
            plan_json(replace(plan, notices=(*task.cluster_notices, *plan.notices)))
        )
    else:
        show_plan(plan, task, View(False, verbose))
    if not plan.choices:
        raise no_offer(plan)
    return 0


def _finish(result: sky_ext.Result, detach: bool) -> int:
    if not result.job:
        return 0
    if detach:
        terminal.result(str(result.job.id))
        say_detached(result.cluster, result.job.id)
        return 0
    return say_ended(result.job)


def _say_next_steps(name: str, has_results: bool) -> None:
    """Say what is left running, however the launch ended, and which commands may come next."""
    cluster = next((each for each in sky_ext.status() if each.name == name), None)
    if cluster is None:
        return
    rate = terminal.money(cluster.hourly_cost)
    terminal.say(f"Cluster {name} is {cluster.status} on {cluster.infra}, at {rate}/h.")
    if cluster.queued_since:
        terminal.say(f"It is {cluster.reason}.")
    if limit := time_limit_text(cluster):
        terminal.say(f"{limit[0].upper()}{limit[1:]}.")
    if cluster.limits:
        limits = limits_text(cluster.limits)
        if has_results and cluster.limits["down"]:
            limits += ", unless it holds results that are not saved"
        terminal.say(f"It {limits}.")
    rows = []
    if cluster.status == "UP":
        head = cluster.nodes[0]
        rows += [(f"Port {port}:", at) for port, at in list(head.endpoints.items())[:5]]
        rows.append(("Run more:", f"sky-ext exec {name} COMMAND"))
        rows.append(("Log in:", f"sky-ext ssh {name}"))
        if head.address and (include := sky_ext.ssh_include_line()):
            rows.append(("For plain ssh:", f"put `{include}` atop ~/.ssh/config"))
    rows.append(("End the bill:" if cluster.hourly_cost else "Remove it:", f"sky-ext down {name}"))
    terminal.hints(rows)
