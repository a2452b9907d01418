"""The verbs that change a cluster's state: `down`, `stop`, `start` and `autostop`."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import click

import sky_ext
from sky_ext import parallel
from sky_ext.cli import arguments, terminal
from sky_ext.cli.arguments import limit_options, read_limits, read_secrets, secret_options
from sky_ext.cli.progress import Progress
from sky_ext.cli.status import limits_text
from sky_ext.errors import SkyExtError
from sky_ext.events import Notice, Report
from sky_ext.task.policies import DEFAULT_IDLE
from sky_ext.task.spec import Limits

_force = click.option("--force", is_flag=True, help="Go ahead even if files cannot be saved.")


@click.command()
@arguments.clusters
@arguments.all_option
@terminal.yes_option
@_force
@click.option("-p", "--purge", is_flag=True, help="Forget the record even if deletion fails.")
def down(patterns: tuple[str, ...], everything: bool, yes: bool, force: bool, purge: bool) -> int:
    """Delete clusters with their disks, or an orphan by its name. --all leaves orphans alone.

    \b
    Example:
      sky-ext down mycluster
    """
    controller = _refresh_rented_controller() if everything and not patterns else ""
    names = arguments.select(patterns, everything)
    if controller and controller not in names:  # Its machine is gone, and its volume may not be.
        names += [each.name for each in sky_ext.list_volumes() if each.name == controller]
    if names and not yes:
        found = parallel.attempt_all(sky_ext.down_effects, names)
        for effects in found:
            if isinstance(effects, SkyExtError) and len(names) == 1:
                raise effects
            if isinstance(effects, str) and effects:
                terminal.say(effects)
        question = f"Delete {', '.join(names)}, with all data on the nodes?"
        terminal.confirm(question, default=not any(found))  # A slip must not cost work.

    def delete(name: str, report: Report) -> str:
        sky_ext.down(name, purge=purge, force=force, report=report)
        return f"{name} is {'no longer recorded' if purge else 'down'}."

    return _controller_last(names, delete, controller or _rented_controller())


def _controller_last(names: list[str], end: Callable[[str, Report], str], controller: str) -> int:
    """End these clusters. A rented controller must outlive its machines, as it ends their jobs."""
    if controller not in names or not names[1:]:
        return _for_each(names, end)
    failed = _for_each([name for name in names if name != controller], end)
    return _for_each([controller], end) or failed


def _rented_controller() -> str:
    """Return the name of the rented controller's cluster, or an empty text if there is none."""
    with suppress(SkyExtError):  # A `down` needs no state file.
        if rented := sky_ext.controller_status().rented:
            return rented.cluster
    return ""


def _refresh_rented_controller() -> str:
    """Learn of the machines that a rented controller has by now, and return its cluster's name.

    A stopped one is started if it may have work, since that work would go on at its next start.
    """
    if name := _rented_controller():
        with suppress(SkyExtError), Progress(quiet_steps=True) as progress:
            if sky_ext.last_status([name])[0].status == "STOPPED":
                with sky_ext.jobs.reporting(progress):
                    sky_ext.jobs.queue(newest=1)
            sky_ext.status([name], refresh=True, report=progress)
    return name


@click.command()
@arguments.clusters
@arguments.all_option
@terminal.yes_option
@_force
def stop(patterns: tuple[str, ...], everything: bool, yes: bool, force: bool) -> int:
    """Stop clusters or orphans: the compute bill ends, and the workdir is kept.

    \b
    Example:
      sky-ext stop mycluster
    """
    names, failed = [], 0
    controller = _refresh_rented_controller() if everything and not patterns else ""
    for name in arguments.select(patterns, everything):
        try:
            terminal.say(sky_ext.stop_effects(name))
            names.append(name)
        except SkyExtError as error:
            terminal.error(error)
            failed = error.exit_code
    if failed and not names:
        return failed
    if names and not yes:
        ends_more = False
        with suppress(SkyExtError):  # A stop needs no state file.
            ends_more = any(each.keeper and each.name in names for each in sky_ext.status())
        terminal.confirm(f"Stop {', '.join(names)}?", default=not ends_more)

    def halt(name: str, report: Report) -> str:
        sky_ext.stop(name, force=force, report=report)
        with suppress(SkyExtError):  # Only a cluster that is recorded here can be started.
            sky_ext.start_needs(name)
            return f"{name} is stopped. `sky-ext start {name}` brings it back."
        return f"{name} is stopped."

    return _controller_last(names, halt, controller or _rented_controller()) or failed


@click.command()
@arguments.clusters
@arguments.all_option
@terminal.yes_option
@click.option(
    "-r", "--retry-until-up", is_flag=True, help="Keep trying while there is no capacity."
)
@click.option("--no-setup", is_flag=True, help="Do not run setup or send mounts again.")
@click.option("-f", "--force", is_flag=True, hidden=True)  # `start` always converges.
@limit_options
@secret_options
def start(patterns: tuple[str, ...], everything: bool, yes: bool, **options: Any) -> int:
    """Start stopped clusters, and run their setup again.

    \b
    Example:
      sky-ext start mycluster --secret HF_TOKEN
    """
    needs = {name: sky_ext.start_needs(name) for name in arguments.select(patterns, everything)}
    limits, secrets, setup = read_limits(options), read_secrets(options), not options["no_setup"]
    if needs and not yes:
        rate = terminal.money(sum(cost for cost, _ in needs.values()))
        terminal.confirm(f"Start {', '.join(needs)} at {rate}/h?")
    for name in [name for _, needed in needs.values() for name in needed]:
        if setup and name not in secrets and sys.stdin.isatty():
            secrets[name] = click.prompt(f"Secret {name}", hide_input=True, err=True)

    def resume(name: str, report: Report) -> str:
        retry = options["retry_until_up"]
        result = sky_ext.start(
            name, secrets=secrets, limits=limits, setup=setup, retry_until_up=retry, report=report
        )
        if result.job and result.job.exit_code:
            state = "is billing" if sky_ext.status([name])[0].hourly_cost else "keeps running"
            hint = f"It {state}. See `sky-ext logs {name} {result.job.id}`."
            raise SkyExtError(f"{name} is up, but {result.job.reason}.", hint)
        if (cluster := sky_ext.status([name])[0]).queued_since:
            return f"{name} is {cluster.reason}."
        armed = cluster.limits
        return f"{name} is up{f', and {limits_text(armed)}' if armed else ''}."

    return _for_each(list(needs), resume)


@click.command()
@arguments.clusters
@arguments.all_option
@terminal.yes_option
@click.option("--cancel", is_flag=True, help="Remove all limits.")
@limit_options
def autostop(
    patterns: tuple[str, ...], everything: bool, yes: bool, cancel: bool, **options: Any
) -> int:
    """Set the limits that a cluster's nodes enforce. With none given: stop after 5 idle minutes.

    \b
    Example:
      sky-ext autostop mycluster -i 30 --max-cost 20
    """
    names, limits = arguments.select(patterns, everything), read_limits(options)
    only_gpus = limits.gpu_idle is not None and replace(limits, gpu_idle=None) == Limits()
    if not (limits.any or only_gpus) and limits.idle_seconds is None:
        limits = replace(limits, idle_seconds=DEFAULT_IDLE)
    # As with `sky`, this verb deletes only if it is given --down itself.
    limits = limits if only_gpus else replace(limits, down=bool(limits.down))
    if everything and names and not yes:
        terminal.confirm(f"Change the limits of {', '.join(names)}?")

    def arm(name: str, report: Report) -> str:
        armed = sky_ext.autostop(name, None if cancel else limits, report=report)
        return f"{name} {limits_text(asdict(armed))}."

    return _for_each(names, arm)


def _for_each(names: Sequence[str], action: Callable[[str, Report], str]) -> int:
    """Act on all clusters at once, so that one failure stops no other. Return the exit code."""
    if not names:
        terminal.say("There are no recorded clusters.")
        return 0
    with Progress() as progress:

        def act(name: str) -> None:
            progress(Notice(action(name, progress)))

        if len(names) == 1:
            act(names[0])
            return 0
        outcomes = parallel.attempt_all(act, names)
    failures = [pair for pair in zip(names, outcomes, strict=True) if pair[1] is not None]
    for name, error in failures:
        logging.getLogger(__name__).error("%s failed.", name, exc_info=error)
        problem = error if isinstance(error, SkyExtError) else SkyExtError(repr(error))
        terminal.error(SkyExtError(f"{name}: {problem.message}", problem.hint))
    return int(bool(failures))
