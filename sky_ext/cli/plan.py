"""Shows the plan for one task's machines, for people and for scripts."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

from sky_ext.cli import terminal
from sky_ext.cli.terminal import counted, duration, money
from sky_ext.errors import LaunchFailed
from sky_ext.names import first_few
from sky_ext.task.spec import GitSource, Recovery

if TYPE_CHECKING:
    from sky_ext import Choice, Limits, Offer, Plan, Race, RuledOut, Task
    from sky_ext.jobs import JobsPlan

# A host is a gateway or a controller, which runs no task of the user's.
Use = Literal["cluster", "job", "pool", "replica", "host"]

_ALL = ("", "INFRA", "INSTANCE", "GPUS", "VCPUS", "MEMORY", "DISK", "$/HOUR", "STOCK", "PRICE", "")
_FEW = ("", "INFRA", "GPUS", "VCPUS", "MEMORY", "$/HOUR", "")
_FEW_WITHOUT_GPUS = ("", "INFRA", "INSTANCE", "VCPUS", "MEMORY", "$/HOUR", "")
_USUAL_ROWS, _MOST_ROWS = 3, 4  # The last is for a further cloud.
_VERBOSE_ROWS = 12  # Each other cloud's best offer follows them.

verbose_option = click.option(
    "-v", "--verbose", is_flag=True, help="Show the whole plan, with all offers' notes."
)


@dataclass(frozen=True)
class View:
    """How a plan is shown. A dry run passes `err=False`, which uses stdout."""

    err: bool = True
    verbose: bool = False
    with_files: bool = True  # A rerun's plan does not know the files that the job already has.

    def write(self, text: str, **style: Any) -> None:
        (terminal.say if self.err else terminal.result)(text, **style)

    def close(
        self, notices: Sequence[str], remarks: Sequence[str], warnings: Sequence[str]
    ) -> None:
        """Write what ends a plan. The warnings come last, where the eye is before the question."""
        for line in (*notices, *(remarks if self.verbose else ())):
            self.write(f"- {line}")
        for warning in warnings:
            terminal.warn(warning)


def show_plan(plan: Plan, task: Task, view: View, use: Use = "cluster") -> None:
    """Show a plan: by default only what bears on its first choice, which fits a screen."""
    if not plan.choices:
        _show_empty(plan, view)
        return
    first = plan.choices[0]
    view.write(_heading(plan, task, view), bold=True)
    shown = _all_clouds(plan.choices) if view.verbose else distinct(plan.choices)
    _show_table(shown, plan, view)
    for line in (*_costs(plan), *limit_lines(plan, task, use), *file_lines(plan, task, use, view)):
        view.write(line)
    misfit = [first.misfit.warning] if first.misfit else []
    notes = [note for note in first.offer.notes if note not in misfit]
    if fallback := plan.fallback:
        others = (note for note in fallback.offer.notes if note not in first.offer.notes)
        notes += [f"{fallback.offer.cloud}: {note}" for note in others]
    if view.verbose:
        _show_ruled_out(plan.ruled_out, view)
        notes = [note for note in _all_notes(plan) if note.partition(": ")[2] not in misfit]
        if notes or plan.notices or plan.remarks:
            view.write("Notes:", bold=True)
    else:
        notes += _reasons([each for each in plan.ruled_out if each.is_fault], " (left out)")
    view.close((*notes, *plan.notices), plan.remarks, (*misfit, *plan.warnings))


def price_asked(plan: Plan) -> str:
    """Return the end of the question that approves a plan, which names what it may cost."""
    first, fallback = plan.choices[0], plan.fallback
    if first.leads and fallback:
        return f"on {first.offer.infra}, or else at {money(fallback.hourly_cost)}/h"
    if first.is_own and plan.ceiling:
        return f"on {first.offer.infra}, or else at up to {money(plan.ceiling)}/h"
    return f"on {first.offer.infra}" if first.is_own else f"at {money(first.hourly_cost)}/h"


def no_offer(plan: Plan) -> LaunchFailed:
    """Return the error that ends the dry run of an empty plan."""
    if plan.headline:
        return LaunchFailed(plan.headline, plan.hint)
    return LaunchFailed(
        "No offer fits the task.", plan.hint or "The plan gives each cloud's reason."
    )


def notices_json(plan: Plan | JobsPlan) -> list[str]:
    return [*plan.notices, *plan.remarks]


def plan_json(plan: Plan) -> dict[str, Any]:
    return {
        "choices": [
            {
                **offer_json(choice.offer),
                "num_nodes": choice.request.num_nodes,
                "hourly_cost": round(choice.hourly_cost, 6),
                "image": choice.request.docker_image or choice.request.vm_image,
                "min_cuda": cuda_version(choice.request.min_cuda),
                "traffic_cost": round(choice.traffic_cost, 6),
                "misfit": choice.misfit and choice.misfit.label,
                "own": choice.is_own,
            }
            for choice in plan.choices
        ],
        "ceiling": round(plan.ceiling, 6),
        "fallback": plan.fallback
        and {
            "infra": plan.fallback.offer.infra,
            "hourly_cost": round(plan.fallback.hourly_cost, 6),
            "after": plan.own_wait,
        },
        "limits": asdict(plan.limits),
        "race": plan.race
        and {
            **asdict(plan.race),
            "loser_cost": round(plan.loser_cost, 6),
            "most_cost": round(plan.race_cost, 6),
        },
        "ruled_out": [
            {"cloud": item.cloud, "reason": item.reason, "hint": item.hint}
            for item in plan.ruled_out
        ],
        "sent": [asdict(each) for each in plan.sent],
        "notices": notices_json(plan),
        "warnings": list(plan.warnings),
    }


def offer_json(offer: Offer) -> dict[str, Any]:
    """Return an offer as JSON, without the fields that only a cloud and the launcher use."""
    private = ("details", "lacks", "late_driver", "remarks", "is_checked")
    public = {k: v for k, v in offer.to_json().items() if k not in private}
    public |= {"notes": [*offer.notes, *offer.remarks], "warnings": list(offer.notes)}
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


def _show_empty(plan: Plan, view: View) -> None:
    """Show why nothing fits. A headline says it better than each cloud's reason does."""
    if view.verbose or not plan.headline:
        _show_ruled_out(plan.ruled_out, view)
    view.close(plan.notices, plan.remarks, ())


def _show_ruled_out(ruled_out: Sequence[RuledOut], view: View) -> None:
    if ruled_out:
        view.write("Ruled out:", bold=True)
    for line in _reasons(ruled_out):
        view.write(f"- {line}")


def _heading(plan: Plan, task: Task, view: View) -> str:
    request = plan.choices[0].request
    parts = [
        counted(request.num_nodes, "node"),
        request.docker_image or request.vm_image,
        request.min_cuda and f"CUDA {cuda_version(request.min_cuda)} or newer",
    ]
    heading = f"Plan{f' for {task.name}' if task.name else ''}: {', '.join(filter(None, parts))}"
    if view.verbose:
        return heading
    offered = {each.offer.cloud for each in plan.choices}
    news = (each.cloud for each in plan.ruled_out if not (each.routine or each.is_fault))
    if unfit := [cloud for cloud in dict.fromkeys(news) if cloud not in offered]:
        return f"{heading} (-v says why not {', '.join(unfit)})"
    return f"{heading} (-v shows more)"


def distinct(choices: Sequence[Choice]) -> list[Choice]:
    """Return the first choice, each other cloud's best, and then other machines and places."""
    ways_to_differ: list[tuple[int, Callable[[Choice], object]]] = [
        (_MOST_ROWS, lambda each: each.is_own),
        (_MOST_ROWS, lambda each: each.offer.cloud),
        (_USUAL_ROWS, lambda each: (each.offer.cloud, each.offer.machine)),
        (_USUAL_ROWS, lambda each: each.offer.infra),
    ]
    shown = {0}
    for most, kind in ways_to_differ:
        for position, choice in enumerate(choices):
            if len(shown) < most and kind(choice) not in [kind(choices[n]) for n in shown]:
                shown.add(position)
    return [choices[position] for position in sorted(shown)]


def _all_clouds(choices: Sequence[Choice]) -> list[Choice]:
    """Return the first choices, and then each other cloud's best."""
    shown = list(choices[:_VERBOSE_ROWS])
    for choice in choices[_VERBOSE_ROWS:]:
        if all(other.offer.cloud != choice.offer.cloud for other in shown):
            shown.append(choice)
    return shown


def _show_table(shown: Sequence[Choice], plan: Plan, view: View) -> None:
    headers: Sequence[str] = _FEW if any(each.offer.gpu for each in shown) else _FEW_WITHOUT_GPUS
    if view.verbose:
        headers = _ALL
    rows = []
    for choice in shown:
        cells = _cells(choice)
        marker, flags = "*" if choice is shown[0] else "", ", ".join(_flags(choice, plan, view))
        rows.append((marker, *(cells[header] for header in headers[1:-1]), flags))
    if not any(row[-1] for row in rows):
        headers, rows = headers[:-1], [row[:-1] for row in rows]
    terminal.table(headers, rows, view.err, optional=("STOCK", "PRICE", "DISK", "MEMORY", "VCPUS"))


def _cells(choice: Choice) -> dict[str, str]:
    offer = choice.offer
    return {
        "INFRA": offer.infra,
        "INSTANCE": offer.instance_type,
        "GPUS": gpu_cell(offer),
        "VCPUS": amount_cell(offer.cpus),
        "MEMORY": amount_cell(offer.memory_gb, " GB"),
        "DISK": amount_cell(offer.disk_gb, " GB"),
        "$/HOUR": money(choice.hourly_cost) + (" (spot)" if offer.spot else ""),
        "STOCK": offer.stock or "-",
        "PRICE": price_age(offer),
    }


def _flags(choice: Choice, plan: Plan, view: View) -> Iterator[str]:
    """Yield the few words that explain a row's place, or qualify its price."""
    offer = choice.offer
    if choice.misfit:
        yield choice.misfit.label
    if choice.traffic_cost and choice.hourly_cost < plan.choices[0].hourly_cost:
        yield f"+{money(choice.traffic_cost)} traffic"
    if choice.is_own and offer.host:
        yield offer.host
    if choice.is_busy:
        yield "would queue" if choice.traits.queues else "busy"
    elif choice.is_own and offer.free_gpus:
        yield f"{offer.free_gpus} free"
    elif not view.verbose and offer.stock == "none":
        yield "sold out"
    if not view.verbose and offer.price_date:
        yield f"price {price_age(offer)}"


def _costs(plan: Plan) -> Iterator[str]:
    """Yield the lines on cost, failover and racing."""
    if not plan.rented:
        return
    first, *others = plan.choices
    if fallback := plan.fallback:
        first, others = fallback, [each for each in plan.rented if each is not fallback]
        yield _if_busy(plan, fallback)
    if first.hourly_cost:
        stopped = first.offer.stopped_price * first.request.num_nodes
        when_stopped = f"; {money(stopped)}/h while stopped" if stopped else ""
        each = " a node" if first.request.num_nodes > 1 else ""
        disk = f"with {first.offer.disk_gb} GB of disk{each}"
        label = "Cost if rented" if fallback else "Cost"
        yield f"{label}: {money(first.hourly_cost)}/h in all, {disk}{when_stopped}."
    if (traffic := first.offer.traffic) and first.traffic_cost:
        size = (traffic.expected_gb_in + traffic.expected_gb_out) * first.request.num_nodes
        prices = f"${traffic.per_gb_in:.4f}/GB in and ${traffic.per_gb_out:.4f}/GB out"
        yield f"Traffic: about {money(first.traffic_cost)} more for {size:,.0f} GB, at {prices}."
    if others:
        within = sum(choice.is_within(plan.ceiling) for choice in others)
        dearer = len(others) - within
        offers = counted(within, "more offer") if within else "no more offers"
        consent = f" {dearer} dearer would need your consent." if dearer else ""
        yield f"Failover: {offers}, at up to {money(plan.ceiling)}/h.{consent}"
    if plan.race:
        yield from _race(plan, plan.race)


def _if_busy(plan: Plan, fallback: Choice) -> str:
    """Say what is rented in place of the user's own hardware, and when."""
    when = f"after {duration(plan.own_wait)}" if plan.own_wait else "at once"
    when += " in the queue" if plan.may_queue else ""
    what = f"{fallback.offer.infra} {fallback.offer.machine} at {money(fallback.hourly_cost)}/h"
    return f"If your own hardware is busy: rent {what}, {when} (--race-after)."


def _race(plan: Plan, race: Race) -> Iterator[str]:
    pace = f", one more whenever the last is {duration(race.after)} late" if race.after else ""
    together = money(plan.ceiling * race.size)
    yield f"Race: up to {race.size} at once{pace}, at up to {together}/h. The first ready is kept."
    each, whole = money(plan.loser_cost), money(plan.race_cost)
    yield f"Each loser costs at most {each}, and the race at most {whole}."


def limit_lines(plan: Plan, task: Task, use: Use) -> Iterator[str]:
    """Yield the line on the limits, if there are any."""
    limits = plan.limits
    if use in ("job", "pool"):
        clauses = _managed_limits(limits, task.recovery or Recovery())
    else:
        clauses = [_cluster_limits(limits)] if limits.any else []
    if limits.watches_gpus:
        clauses.append(f"end a job after {duration(limits.gpu_idle or 0)} of idle GPUs")
    if clauses:
        yield f"Limits: {'; '.join(clauses)}."


def _cluster_limits(limits: Limits) -> str:
    idle = limits.idle_seconds
    triggers = [
        idle is not None and idle >= 0 and f"after {duration(idle)} idle",
        limits.max_duration is not None and f"after {duration(limits.max_duration)} of running",
        limits.max_cost is not None and f"at {money(limits.max_cost)} spent",
    ]
    action = "delete the cluster" if limits.down else "stop"
    return f"{action} {' or '.join(each for each in triggers if each)}"


def _managed_limits(limits: Limits, recovery: Recovery) -> list[str]:
    clauses = [
        limits.max_cost is not None and f"{money(limits.max_cost)} in all",
        limits.max_duration is not None and f"{duration(limits.max_duration)} of running",
        limits.idle_seconds is not None and f"stop after {duration(limits.idle_seconds)} idle",
        f"wait up to {duration(recovery.max_wait)} for capacity",
    ]
    return [each for each in clauses if each]


def file_lines(plan: Plan, task: Task, use: Use, view: View) -> Iterator[str]:
    """Yield the lines on what is sent, and on what is brought home."""
    if use == "host" or plan.dearer or not view.with_files:
        return
    sent = [
        f"{_path(each.source)} ({counted(each.files, 'file')}, {terminal.size(each.size)})"
        + (f" to {each.destination}" if view.verbose else "")
        for each in plan.sent
    ]
    if isinstance(task.workdir, GitSource):
        sent.insert(0, "the workdir from git")
    if use == "replica" and not sent:
        return
    secrets = f", and {counted(len(task.secrets), 'secret')}" if task.secrets else ""
    yield f"Sends: {_listed(sent, view) or 'no files'}{secrets}."
    if use != "replica":
        yield brought_home(task, use, view)


def brought_home(task: Task, use: Use, view: View) -> str:
    results = [
        f"{path} to {_path(place) if isinstance(place, Path) else f'the bucket {place.name}'}"
        for path, place in task.results.items()
    ]
    if use == "pool":
        return "Brings home: each job's log and results. The disks are disposable."
    if not results:
        rest = "The disk is disposable; `results` keeps files."
        if use == "cluster":
            rest = "`results` or `download` fetch files."
        return f"Brings home: only the log. {rest}"
    rest = " The rest of the disk is disposable." if use == "job" else ""
    return f"Brings home: {_listed(results, view)}.{rest}"


def _listed(items: Sequence[str], view: View) -> str:
    return ", ".join(items) if view.verbose else first_few(items)


def _path(path: str | Path) -> str:
    """Return a path as it is typed from here, if it is below this folder."""
    relative = os.path.relpath(path)
    if relative == ".":
        return "this folder"
    return str(path) if relative.startswith("..") else f"./{relative}"


def _all_notes(plan: Plan) -> Iterator[str]:
    """Yield all about the best offer of each cloud and kind that failover may reach."""
    best: dict[tuple[str, object], Offer] = {}
    for choice in plan.within_ceiling:
        best.setdefault((choice.offer.cloud, choice.misfit), choice.offer)
    said = (
        f"{offer.cloud}: {text}"
        for offer in best.values()
        for text in (*offer.notes, *offer.remarks)
    )
    yield from dict.fromkeys(said)


def _reasons(ruled_out: Sequence[RuledOut], verdict: str = "") -> Iterator[str]:
    """Yield a line for each reason, with all the clouds that it rules out."""
    clouds: dict[str, list[str]] = {}
    for item in ruled_out:
        clouds.setdefault(" ".join(f"{item.reason} {item.hint}".split()), []).append(item.cloud)
    for reason, names in clouds.items():
        yield f"{', '.join(dict.fromkeys(names))}{verdict}: {reason}"
