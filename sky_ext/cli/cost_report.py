"""The verb `cost-report`: spend by cluster, day, cloud, job or label."""

from __future__ import annotations

import csv
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from datetime import date, timedelta

import click

import sky_ext
from sky_ext import Cluster, Spend
from sky_ext.cli import terminal
from sky_ext.cli.status import size_cell
from sky_ext.errors import UsageError

_BAR_WIDTH = 30
_MAX_DAYS = 31


@click.command("cost-report")
@click.option("--days", type=click.IntRange(0), default=30, help="How far back; default 30.")
@click.option("-a", "--all", "everything", is_flag=True, help="All past clusters.")
@click.option(
    "--by", "--group-by", metavar="WHAT", help="Sum by day, cloud, job, label or label:KEY."
)
@terminal.output_or_csv_option
def cost_report(days: int, everything: bool, by: str | None, output: str) -> None:
    """Show the estimated spend of present and past clusters, stopped disks included.

    \b
    Example:
      sky-ext cost-report --days 7
      sky-ext cost-report --by label:team -o csv
    """
    within = None if everything else days
    if by:
        _show_sums(by, sky_ext.spending(within), output)
    else:
        _show_clusters(sky_ext.cost_report(within), within, output)
    if output == "table":
        terminal.say(
            "Estimated from the rates last seen, without volumes, and with traffic only where the "
            "plan gave its price. The cloud's invoice is what counts.",
            dim=True,
        )


def _show_clusters(clusters: Sequence[Cluster], days: int | None, output: str) -> None:
    pairs = [(each, "GONE" if each.ended else str(each.status)) for each in clusters]
    if output == "json":
        terminal.print_json([{**asdict(cluster), "status": state} for cluster, state in pairs])
        return
    if output == "csv":
        keys = ("infra", "num_nodes", "machine", "running_seconds", "spent")
        rows = (
            (
                each.name,
                state,
                _day(each.created),
                _day(each.ended),
                *(getattr(each, k) for k in keys),
            )
            for each, state in pairs
        )
        _write_csv(("name", "status", "created", "ended", *keys), rows)
        return
    terminal.table(
        ("NAME", "STATUS", "INFRA", "NODES", "RAN", "SPENT"),
        [_row(*p) for p in pairs],
        optional=("NODES",),
    )
    if daily := _sums("day", "", sky_ext.spending(days)):
        terminal.result()
        _show_bars("DAY", _recent(daily))
    losers = [cluster for cluster in clusters if _lost_race(cluster)]
    of_which = f", of which the losers of races are {_spent(losers)}" if losers else ""
    terminal.result(f"Total: {_spent(clusters)}{of_which}")
    if traffic := sum(cluster.traffic_cost or 0 for cluster in clusters):
        terminal.result(f"That includes {terminal.money(traffic)} for traffic.")


def _show_sums(by: str, spends: Sequence[Spend], output: str) -> None:
    if not (asked := re.fullmatch(r"(?is)(day|cloud|job)s?|labels?(?:[:=](.+))?", by)):
        raise UsageError(f"Cannot sum by {by!r}.", "Use day, cloud, job, label or label:KEY.")
    what = (asked[1] or "label").lower()
    sums = _sums(what, asked[2] or "", spends)
    if output == "json":
        terminal.print_json([{what: name, "spent": cost} for name, cost in sums.items()])
    elif output == "csv":
        _write_csv((what, "spent"), sums.items())
    else:
        _show_bars(what.upper(), sums)
        terminal.result(f"Total: {terminal.money(sum(sums.values()))}")


def _sums(what: str, label: str, spends: Sequence[Spend]) -> dict[str, float]:
    """Sum the spend by day, cloud, job or label. Days come in order, and others dearest first."""
    sums: dict[str, float] = defaultdict(float)
    for spend in spends:
        if what != "label":
            name = getattr(spend, what)
        elif label:
            name = spend.labels.get(label)
        else:
            name = ", ".join(f"{key}={value}" for key, value in sorted(spend.labels.items()))
        sums[name or "(none)"] += spend.cost
    order = sums if what == "day" else sorted(sums, key=lambda name: -sums[name])
    return {name: round(sums[name], 6) for name in order}


def _recent(daily: Mapping[str, float]) -> dict[str, float]:
    """Return the last days, with those that cost nothing, and one row for all that is older."""
    last = date.fromisoformat(max(daily))
    days = [(last - timedelta(back)).isoformat() for back in reversed(range(_MAX_DAYS))]
    earlier = sum(cost for day, cost in daily.items() if day < days[0])
    shown = {day: daily.get(day, 0.0) for day in days if day >= min(daily)}
    return {"earlier": earlier, **shown} if earlier else shown


def _show_bars(header: str, sums: Mapping[str, float]) -> None:
    most, block = max(sums.values(), default=0) or 1, "█" if terminal.width() else "#"
    rows = [
        (name, terminal.money(cost), block * max(cost > 0, round(_BAR_WIDTH * cost / most)))
        for name, cost in sums.items()
    ]
    terminal.table((header, "SPENT", ""), rows)


def _write_csv(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([map(_inert_cell, row) for row in (headers, *rows)])
    sys.stdout.flush()


def _inert_cell(cell: object) -> object:
    """Escape a text that a spreadsheet would run as a formula, or change, such as 007 or 1e3."""
    if not isinstance(cell, str):
        return cell
    cell = terminal.clean(cell)
    return f"'{cell}" if re.match(r"\s*[-=+@]|\s*[\d.,]+([eE][-+]?\d+)?\s*$", cell) else cell


def _row(cluster: Cluster, state: str) -> tuple[str, ...]:
    name = f"{cluster.name} (lost a race)" if _lost_race(cluster) else cluster.name
    ran, spent = terminal.duration(cluster.running_seconds or 0), _spent([cluster])
    return name, state, cluster.infra, size_cell(cluster), ran, spent


def _day(moment: float | None) -> str:
    return date.fromtimestamp(moment).isoformat() if moment else ""


def _lost_race(cluster: Cluster) -> bool:
    return cluster.spare and cluster.status != "INIT"


def _spent(clusters: Sequence[Cluster]) -> str:
    most = sum(each.spent_at_most or each.spent or 0 for each in clusters)
    return terminal.money_range(sum(each.spent or 0 for each in clusters), most)
