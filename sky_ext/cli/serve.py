"""The verbs `serve up`, `update`, `rollback`, `status`, `logs`, `token` and `down`."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import click
from click.core import ParameterSource

import sky_ext
from sky_ext import parallel
from sky_ext.cli import terminal
from sky_ext.cli.arguments import race_options, read_task, task_options
from sky_ext.cli.plan import View, no_offer, show_plan, verbose_option
from sky_ext.cli.progress import INTERRUPTED, Progress
from sky_ext.cli.terminal import money
from sky_ext.errors import SkyExtError, UsageError

if TYPE_CHECKING:
    from sky_ext import Service, ServicePlan, Task

_file = click.argument("file", type=click.Path(readable=False))
_detach = click.option("-d", "--detach", is_flag=True, help="Do not wait for a ready replica.")
_accept = click.option(
    "--accept-unenforced-limits",
    "accept",
    is_flag=True,
    help="Allow machines that cannot delete themselves when the gateway is gone.",
)
_mode = click.option(
    "--mode",
    type=click.Choice(["rolling", "blue_green"], case_sensitive=False),
    default="rolling",
    help="Replace one replica at a time, or switch once all new ones are ready.",
)
_port = click.option("--port", type=click.IntRange(1, 65535), help="The port on this computer.")
_max_cost = click.option("--max-cost", metavar="DOLLARS", help="The most for all replicas, ever.")
_max_duration = click.option("--max-duration", metavar="TIME", help="The service's life: 12h.")
_RECENT_SECONDS = 300


@click.group()
def serve() -> None:
    """Keep a server's replicas up, behind one address that needs a token.

    \b
    Example:
      sky-ext serve up service.yaml -n chat
      sky-ext serve status chat --endpoint
      sky-ext serve down chat
    """


@serve.command()
@_file
@click.option("-n", "--service-name", "--name", "name", metavar="NAME", help="The service's name.")
@click.option("--gateway", metavar="NAME", help="A rented gateway, in place of this computer.")
@_port
@_max_cost
@_max_duration
@verbose_option
@terminal.yes_option
@_detach
@click.option("--dryrun", is_flag=True, help="Show the plan and rent nothing.")
@_accept
@race_options
@task_options
def up(file: str, name: str | None, gateway: str | None, yes: bool, **options: Any) -> int:
    """Start a service, and return once a replica is ready."""
    task, accept = _read(file, options), options["accept"]
    if options["dryrun"]:
        plan = sky_ext.serve_plan(task, name, gateway=gateway, accept_unenforced=accept)
        for notice in task.notices:
            terminal.say(notice)
        if options["verbose"] or not plan.replica.headline:
            _show_plan(plan, task, View(False, options["verbose"]))
        if not plan.replica.choices:
            raise no_offer(plan.replica)
        return 0
    more = {"gateway": gateway, "port": options["port"]}
    call = partial(sky_ext.serve_up, task, name, accept_unenforced=accept, **more)
    return _deploy(call, task, yes, options["detach"], options["verbose"])


@serve.command()
@click.argument("name")
@click.argument("file", type=click.Path(readable=False), required=False)
@_mode
@_port
@_max_cost
@_max_duration
@verbose_option
@terminal.yes_option
@_detach
@_accept
@race_options
@task_options
def update(name: str, file: str | None, port: int | None, yes: bool, **options: Any) -> int:
    """Move a service to a new task or port. If the task does not stay up, the old one goes on."""
    if file is None:
        context = click.get_current_context()
        for each in context.command.params:
            source = context.get_parameter_source(each.name or "")
            if each.name in options and source is ParameterSource.COMMANDLINE:
                hint = f"Give it, as in `sky-ext serve update {name} service.yaml`."
                raise UsageError(f"{each.opts[-1]} needs the task file.", hint)
        return _say_deployed(sky_ext.serve_update(name, port=port))
    task = _read(file, options)
    more = {"mode": options["mode"], "port": port, "accept_unenforced": options["accept"]}
    call = partial(sky_ext.serve_update, name, task, **more)
    return _deploy(call, task, yes, options["detach"], options["verbose"])


@serve.command()
@click.argument("name")
@_mode
@verbose_option
@terminal.yes_option
@_detach
def rollback(name: str, mode: Any, yes: bool, detach: bool, verbose: bool) -> int:
    """Go back to the task and the files from before the last update."""
    call = partial(sky_ext.serve_rollback, name, mode=mode)
    return _deploy(call, sky_ext.Task(), yes, detach, verbose)


# These verbs name the service, and not the task.
for _command in (up, update):
    _command.params = [each for each in _command.params if each.name != "task_name"]


@serve.command()
@click.argument("patterns", metavar="[NAME]...", nargs=-1)
@click.option("--endpoint", is_flag=True, help="Print only one service's URL.")
@click.option("-v", "--verbose", is_flag=True, help="Show the load too.")
@terminal.output_option
def status(patterns: tuple[str, ...], endpoint: bool, verbose: bool, output: str) -> None:
    """Show services and their replicas."""
    services = sky_ext.serve_status(patterns)
    if endpoint and len(services) != 1:
        raise UsageError("--endpoint is for one service.", "Give its name.")
    if endpoint:
        terminal.result(services[0].endpoint)
    elif output == "json":
        terminal.print_json([asdict(service) for service in services])
    elif services:
        _show_services(services, verbose)
    else:
        terminal.result("No services.")


@serve.command()
@click.argument("name")
@click.argument("replica", metavar="[REPLICA_ID]", type=int, required=False)
@click.option("--controller", is_flag=True, help="What the controller did.")
@click.option("--load-balancer", "--gateway", "gateway", is_flag=True, help="The gateway's log.")
@click.option("--follow/--no-follow", default=True, help="Keep printing; the default.")
@click.option("--tail", type=click.IntRange(0), default=0, metavar="N", help="The last N lines.")
def logs(
    name: str, replica: int | None, controller: bool, gateway: bool, follow: bool, tail: int
) -> None:
    """Show a replica's output, by default the newest one's."""
    if controller + gateway + (replica is not None) > 1:
        raise UsageError("One log is shown at a time.", "Give a replica or one of the two flags.")
    which: int | Literal["controller", "gateway"] | None = replica
    if controller:
        which = "controller"
    elif gateway:
        which = "gateway"
    with Progress(quiet_steps=True) as progress:
        sky_ext.serve_logs(name, which, follow=follow, tail=tail, report=progress)


@serve.command()
@click.argument("name")
@click.option("-n", "--name", "token_name", metavar="WHO", help="A teammate's own, made if new.")
@click.option("--rotate", is_flag=True, help="Make a new token. The old one stops working.")
@click.option("--revoke", is_flag=True, help="End the token that --name gives.")
@click.option("--list", "lists", is_flag=True, help="Print the tokens' names.")
def token(name: str, token_name: str | None, rotate: bool, revoke: bool, lists: bool) -> None:
    """Print a token that a service's requests need."""
    if lists:
        for each in sky_ext.serve_token_names(name):
            terminal.result(each)
    elif not revoke:
        terminal.result(
            sky_ext.serve_token(name, token_name=token_name or "default", rotate=rotate)
        )
    elif token_name:
        sky_ext.serve_revoke(name, token_name)
        terminal.say(f"The token {token_name} is refused from now on.")
    else:
        hint = f"Give one from `sky-ext serve token {name} --list`."
        raise UsageError("--revoke needs --name.", hint)


@serve.command()
@click.argument("patterns", metavar="[NAME]...", nargs=-1)
@click.option("-a", "--all", "everything", is_flag=True, help="All services.")
@click.option("-p", "--purge", is_flag=True, help="Forget replicas even if deletion fails.")
@click.option("-f", "--force", is_flag=True, help="Delete replicas although files are unsaved.")
@click.option("--replica-id", type=int, metavar="N", help="Only drain and replace this replica.")
@terminal.yes_option
def down(
    patterns: tuple[str, ...],
    everything: bool,
    purge: bool,
    force: bool,
    replica_id: int | None,
    yes: bool,
) -> int:
    """Delete services with their replicas, which ends their bill."""
    if bool(patterns) == everything:
        raise UsageError("Give either service names or --all.", "See `sky-ext serve status`.")
    found = sky_ext.serve_status(patterns)
    names = [service.name for service in found]
    if not names and not everything:
        raise UsageError(f"No service matches {patterns[0]!r}.", "See `sky-ext serve status`.")
    if replica_id is not None:
        return _replace_replica(names, replica_id, yes)
    if names and not yes:
        if busy := [each.name for each in found if each.requests_in_flight]:
            terminal.say(f"This cuts the requests that are open on {', '.join(busy)}.")
        question = f"Delete {', '.join(names)}, with all data on the replicas?"
        terminal.confirm(question, default=not busy)
    with Progress() as progress:
        outcomes = parallel.attempt_all(
            lambda name: sky_ext.serve_down(name, purge=purge, force=force, report=progress), names
        )
    for name, error in zip(names, outcomes, strict=True):
        if isinstance(error, SkyExtError):
            terminal.error(SkyExtError(f"{name} is not down yet. {error.message}", error.hint))
        elif error:
            raise error
        else:
            terminal.say(f"Service {name} is down.")
    return int(any(outcomes))


def _replace_replica(names: Sequence[str], replica: int, yes: bool) -> int:
    if len(names) != 1:
        raise UsageError("--replica-id is for one service.", "Give its name.")
    if not yes:
        terminal.confirm(f"Replace replica {replica} of {names[0]}?")
    sky_ext.serve_down(names[0], replica=replica)
    terminal.say(
        f"Replica {replica} is deleted once it has finished its requests. Until then, it runs "
        "beside its replacement."
    )
    return 0


def _read(file: str, options: dict[str, Any]) -> Task:
    return read_task([file], options, is_file=True)


def _deploy(
    call: Callable[..., Service], task: Task, yes: bool, detach: bool, verbose: bool
) -> int:
    """Run `up`, `update` or `rollback` with a confirmation. After it, Ctrl-C only detaches."""
    progress, approved = Progress(), []

    def confirm(plan: ServicePlan) -> bool:
        progress.pause()
        _show_plan(plan, task, View(verbose=verbose))
        if not yes:
            terminal.confirm(f"Serve {plan.name} at up to {money(plan.most_cost)}/h?")
        approved.append(plan.name)
        return True

    try:
        with progress:
            service = call(detach=detach, confirm=confirm, report=progress)
    except KeyboardInterrupt:
        found = [each for each in sky_ext.serve_status() if each.name in approved]
        if not found:
            raise
        terminal.say(f"\nDetached. {found[0].name} goes on coming up.")
        _say_next_steps(found[0])
        return INTERRUPTED
    return _say_deployed(service)


def _say_deployed(service: Service) -> int:
    terminal.say(f"Service {service.name} is {service.status}, at {money(service.hourly_cost)}/h.")
    terminal.result(service.endpoint)
    _say_next_steps(service)
    return 0


def _say_next_steps(service: Service) -> None:
    name = service.name
    header = f' -H "Authorization: Bearer $(sky-ext serve token {name})"'
    terminal.hints(
        [
            ("Call it:", f"curl{header if service.auth == 'token' else ''} {service.endpoint}"),
            ("Watch it:", f"sky-ext serve status {name}"),
            (
                "End the bill:" if service.hourly_cost else "Remove it:",
                f"sky-ext serve down {name}",
            ),
        ]
    )


def _show_plan(plan: ServicePlan, task: Task, view: View) -> None:
    show_plan(plan.replica, replace(task, name="each replica"), view, "replica")
    if plan.on_demand:
        show_plan(plan.on_demand, sky_ext.Task(name="each on-demand replica"), view, "replica")
    count = str(plan.least) if plan.least == plan.most else f"{plan.least} to {plan.most}"
    cost = f"from {money(plan.least_cost)}/h to at most {money(plan.most_cost)}/h"
    replicas = "1 replica" if count == "1" else f"{count} replicas"
    view.write(f"Service {plan.name}: {replicas}, {cost}.", bold=True)
    view.close(plan.notices, plan.remarks, plan.warnings)


def _remarks(service: Service, verbose: bool) -> Iterator[str]:
    """Yield the lines that go under a service's row. Some may be empty."""
    yield from (service.failure, service.problem, *service.warnings)
    if service.asleep:
        yield "It was unattended, so it rents no replica until a request arrives."
    if service.max_cost is not None and service.status != "LIMIT_REACHED":
        yield f"It has spent {money(service.spent)} of its max_cost of {money(service.max_cost)}."
    if service.max_duration is not None and service.status != "LIMIT_REACHED":
        left = max(0.0, service.created + service.max_duration - time.time())
        yield f"Its max_duration ends it in {terminal.duration(left)}."
    if count := service.recent_requests:
        span = min(_RECENT_SECONDS, max(time.time() - service.created, 1))
        text = f"Requests in the last 5 minutes: {count} ({count / span:.2g} a second)"
        text += f", with {service.recent_errors} failed."
        if service.median_seconds is not None:
            text += f" Latency: median {service.median_seconds:g} s, p95 {service.p95_seconds:g} s."
        yield text
    if verbose:
        rate, at_once = service.requests_per_second, service.requests_in_flight
        yield f"The autoscaler counts {rate:g} requests a second, {at_once:g} at once."


def _show_services(services: Sequence[Service], verbose: bool) -> None:
    rows = [
        (
            each.name,
            each.status,
            f"{each.version or '-'}{' (updating)' if each.updating and each.version != 1 else ''}",
            f"{each.ready}/{each.target}",
            f"{money(each.hourly_cost)}/h",
            each.endpoint,
        )
        for each in services
    ]
    terminal.table(("NAME", "STATUS", "VERSION", "READY", "COST", "ENDPOINT"), rows)
    for each in services:
        for remark in filter(None, _remarks(each, verbose)):
            terminal.result(f"- {each.name}: {remark}")
    replicas = [
        (
            each.name,
            replica.id,
            replica.version,
            replica.status,
            " ".join(filter(None, (replica.infra, replica.machine))) or "-",
            terminal.duration(time.time() - replica.created),
            replica.reason,
        )
        for each in services
        for replica in each.replicas
    ]
    if replicas:
        terminal.result()
        terminal.table(("SERVICE", "ID", "VERSION", "STATUS", "MACHINE", "AGE", "NOTE"), replicas)
