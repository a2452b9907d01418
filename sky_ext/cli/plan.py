"""Shows the plan of a cluster, a managed job or a pool, for people and for scripts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from datetime import date
from typing import TYPE_CHECKING, Any

from sky_ext.cli import terminal
from sky_ext.cli.progress import Progress
from sky_ext.cli.terminal import counted, duration, money
from sky_ext.errors import LaunchFailed

if TYPE_CHECKING:
    from sky_ext import Choice, Limits, Offer, Plan, Race, RuledOut, Task
    from sky_ext.jobs import JobsPlan

_HEADERS = ("", "INFRA", "INSTANCE", "GPUS", "VCPUS", "MEMORY", "DISK", "$/HOUR", "STOCK", "PRICE")
_FIRST_ROWS = 3  # Each other cloud's best offer follows them.


def show_plan(plan: Plan, task: Task, err: bool = True) -> None:
    """Show a plan.

    A dry run passes `err=False`, which uses stdout and lists all that is ruled out.
    """
    write = terminal.say if err else terminal.result
    if plan.choices:
        write(_heading(plan.choices[0], task), bold=True)
        shown = _shown(plan.choices)
        rows = [_row(choice, choice is shown[0]) for choice in shown]
        terminal.table(_HEADERS, rows, err, optional=("INSTANCE", "STOCK", "MEMORY", "VCPUS"))
        for line in _terms(plan):
            write(line)
        for note in _notes(plan, shown):
            write(f"- {note}")
    for notice in plan.notices:
        write(f"- {notice}")
    everything = not err or not plan.choices
    if ruled_out := [item for item in plan.ruled_out if everything or not item.routine]:
        write("Ruled out:", bold=True)
        for line in _reasons(ruled_out):
            write(f"- {line}")
    for warning in plan.warnings if plan.choices else ():
        terminal.warn(warning)


def plan_json(plan: Plan) -> dict[str, Any]:
    return {
        "choices": [
            {
                **offer_json(choice.offer),
                "num_nodes": choice.request.num_nodes,
                "hourly_cost": round(choice.hourly_cost, 6),
                "image": choice.request.docker_image or choice.request.vm_image,
                "min_cuda": cuda_version(choice.request.min_cuda),
            }
            for choice in plan.choices
        ],
        "ceiling": round(plan.ceiling, 6),
        "limits": asdict(plan.limits),
        "race": plan.race
        and {
            **asdict(plan.race),
            "loser_cost": round(plan.loser_cost, 6),
            "most_cost": round(plan.loser_cost * plan.race.most_rented, 6),
        },
        "ruled_out": [
            {"cloud": item.cloud, "reason": item.reason, "hint": item.hint}
            for item in plan.ruled_out
        ],
        "notices": list(plan.notices),
        "warnings": list(plan.warnings),
    }


def jobs_confirmation(
    tasks: Sequence[Task], yes: bool, progress: Progress
) -> Callable[[JobsPlan], bool]:
    """Return a callback that shows the plan of a job or a pool, and asks for consent."""

    def confirm(plan: JobsPlan) -> bool:
        progress.pause()
        _show_jobs_plan(plan, tasks, err=True)
        if not yes:
            price = f" at {money(plan.hourly_cost)}/h" if plan.hourly_cost else ""
            terminal.confirm(f"Launch {plan.name}{price}?")
        return True

    return confirm


def jobs_dry_run(plan: JobsPlan, tasks: Sequence[Task], output: str) -> int:
    """Print the plan of a job or a pool, and raise if no offer can ever fit it."""
    if output == "json":
        plans = [plan_json(each) for each in plan.plans]
        costs = {"hourly_cost": round(plan.hourly_cost, 6), "ceiling": round(plan.ceiling, 6)}
        terminal.print_json({**vars(plan), "plans": plans, **costs})
    else:
        _show_jobs_plan(plan, tasks, err=False)
    if not all(each.worth_retrying for each in plan.plans):
        raise LaunchFailed("No offer fits the task.", "The plan gives each cloud's reason.")
    return 0


def _show_jobs_plan(plan: JobsPlan, tasks: Sequence[Task], err: bool) -> None:
    write = terminal.say if err else terminal.result
    for each, task in zip(plan.plans, tasks, strict=False):
        show_plan(each, task, err)
    jobs = counted(plan.num_jobs, "job")
    costs = f"{money(plan.hourly_cost)}/h in all, and at most {money(plan.ceiling)}/h"
    if not plan.plans:
        write(f"{jobs} for the pool's workers.")
    elif not plan.num_jobs:
        write(f"Pool: up to {plan.machines} workers, at {costs}.", bold=True)
    elif plan.num_jobs > 1:
        packed = f", {plan.jobs_per_machine} at a time on each" if plan.jobs_per_machine > 1 else ""
        machines = f"up to {counted(plan.machines, 'machine')} (--max-parallel)"
        write(f"Sweep: {jobs} on {machines}{packed}, at {costs}.", bold=True)
    for notice in plan.notices:
        write(f"- {notice}")
    for warning in plan.warnings:
        terminal.warn(warning)


def offer_json(offer: Offer) -> dict[str, Any]:
    """Return an offer as JSON, without the fields that only a cloud and the launcher use."""
    private = ("details", "lacks", "late_driver")
    public = {k: v for k, v in offer.to_json().items() if k not in private}
    live = offer.price_date is None
    return {"infra": offer.infra, **public, "cuda": cuda_version(offer.cuda), "live": live}


def price_age(offer: Offer) -> str:
    if offer.price_date is None:
        return "live"
    try:
        days = (date.today() - date.fromisoformat(offer.price_date)).days
    except ValueError:
        return offer.price_date
    return "from today" if days <= 0 else f"{counted(days, 'day')} old"


def gpu_cell(offer: Offer) -> str:
    return f"{offer.gpu}:{offer.gpu_count:g}" if offer.gpu else "-"


def amount_cell(value: float | None, unit: str = "") -> str:
    return f"{round(value, 1):g}{unit}" if value else "-"


def cuda_version(cuda: tuple[int, int] | None) -> str | None:
    return f"{cuda[0]}.{cuda[1]}" if cuda else None


def _heading(first: Choice, task: Task) -> str:
    request = first.request
    parts = [
        counted(request.num_nodes, "node"),
        request.docker_image or request.vm_image,
        request.min_cuda and f"CUDA {cuda_version(request.min_cuda)} or newer",
    ]
    return f"Plan{f' for {task.name}' if task.name else ''}: {', '.join(filter(None, parts))}"


def _shown(choices: Sequence[Choice]) -> list[Choice]:
    """Return the first few choices, and then each other cloud's best."""
    shown = list(choices[:_FIRST_ROWS])
    for choice in choices[_FIRST_ROWS:]:
        if all(other.offer.cloud != choice.offer.cloud for other in shown):
            shown.append(choice)
    return shown


def _row(choice: Choice, first: bool) -> tuple[str, ...]:
    offer = choice.offer
    return (
        "*" if first else "",
        offer.infra,
        offer.instance_type,
        gpu_cell(offer),
        amount_cell(offer.cpus),
        amount_cell(offer.memory_gb, " GB"),
        amount_cell(offer.disk_gb, " GB"),
        money(choice.hourly_cost) + (" (spot)" if offer.spot else ""),
        offer.stock or "-",
        price_age(offer),
    )


def _terms(plan: Plan) -> Iterator[str]:
    """Yield the lines on cost, failover, racing and limits."""
    first, *others = plan.choices
    if first.hourly_cost:
        stopped = first.offer.stopped_price * first.request.num_nodes
        when_stopped = f"; {money(stopped)}/h while stopped" if stopped else ""
        yield f"Cost: {money(first.hourly_cost)}/h in all, disk included{when_stopped}."
    if others:
        within = sum(choice.is_within(plan.ceiling) for choice in others)
        dearer = len(others) - within
        offers = counted(within, "more offer") if within else "no more offers"
        consent = f" {dearer} dearer would need your consent." if dearer else ""
        yield f"Failover: {offers}, at up to {money(plan.ceiling)}/h.{consent}"
    if plan.race:
        yield from _race(plan, plan.race)
    if plan.limits.any or plan.limits.watches_gpus:
        yield f"Limits: {_limits(plan.limits)}."


def _race(plan: Plan, race: Race) -> Iterator[str]:
    pace = f", one more whenever the last is {duration(race.after)} late" if race.after else ""
    yield (
        f"Race: up to {race.size} at once{pace}, at up to {money(plan.ceiling * race.size)}/h "
        "together. The first that is ready is kept, even if it is not the cheapest."
    )
    yield (
        f"Each loser costs at most {money(plan.loser_cost)}, and the race at most "
        f"{money(plan.loser_cost * race.most_rented)} if all of {race.most_rented} machines fail. "
        "Traffic and the time to delete them are extra."
    )


def _limits(limits: Limits) -> str:
    idle = limits.idle_seconds
    triggers = [
        idle is not None and idle >= 0 and f"after {duration(idle)} idle",
        limits.max_duration is not None and f"after {duration(limits.max_duration)} of running",
        limits.max_cost is not None and f"at {money(limits.max_cost)} spent",
    ]
    action = "delete the cluster" if limits.down else "stop"
    clauses = [f"{action} {' or '.join(each for each in triggers if each)}"] if limits.any else []
    if limits.watches_gpus:
        clauses.append(f"end a job after {duration(limits.gpu_idle or 0)} of idle GPUs")
    return "; ".join(clauses)


def _notes(plan: Plan, shown: Sequence[Choice]) -> Iterator[str]:
    """Yield the notes of each cloud that failover may reach, since the plan approves those too."""
    best: dict[str, Offer] = {}
    for choice in shown:
        if choice.is_within(plan.ceiling):
            best.setdefault(choice.offer.cloud, choice.offer)
    for cloud, offer in best.items():
        yield from (f"{cloud}: {note}" for note in offer.notes)


def _reasons(ruled_out: Sequence[RuledOut]) -> Iterator[str]:
    """Yield a line for each reason, with all the clouds that it rules out."""
    clouds: dict[str, list[str]] = {}
    for item in ruled_out:
        clouds.setdefault(" ".join(f"{item.reason} {item.hint}".split()), []).append(item.cloud)
    return (f"{', '.join(dict.fromkeys(names))}: {reason}" for reason, names in clouds.items())
