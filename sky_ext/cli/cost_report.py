"""`cost-report`."""

from __future__ import annotations

from dataclasses import asdict

import click

import sky_ext
from sky_ext.cli import terminal
from sky_ext.cli.status import size_text


@click.command("cost-report")
@click.option("--days", type=click.IntRange(0), default=30, help="How far back; default 30.")
@click.option("-a", "--all", "everything", is_flag=True, help="All past clusters.")
@terminal.output_option
def cost_report(days: int, everything: bool, output: str) -> None:
    """Show the estimated spend of present and past clusters, stopped disks included.

    \b
    Example:
      sky-ext cost-report --days 7
    """
    clusters = sky_ext.cost_report(None if everything else days)
    states = ["GONE" if cluster.ended else str(cluster.status) for cluster in clusters]
    pairs = list(zip(clusters, states, strict=True))
    if output == "json":
        terminal.print_json([{**asdict(cluster), "status": state} for cluster, state in pairs])
        return
    rows = [
        (
            cluster.name + " (lost a race)" * _lost(cluster),
            state,
            cluster.infra,
            size_text(cluster),
            terminal.duration(cluster.running_seconds or 0),
            terminal.money(cluster.spent or 0),
        )
        for cluster, state in pairs
    ]
    terminal.table(("NAME", "STATUS", "INFRA", "NODES", "RAN", "SPENT"), rows)
    losers = [cluster for cluster in clusters if _lost(cluster)]
    of_which = f", of which the losers of races are {_spent(losers)}" if losers else ""
    terminal.result(f"Total: {_spent(clusters)}{of_which}")
    terminal.say(
        "Estimated from the rates last seen, without volumes or traffic. The cloud's invoice is "
        "what counts.",
        dim=True,
    )


def _lost(cluster: sky_ext.Cluster) -> bool:
    return cluster.spare and cluster.status != "INIT"


def _spent(clusters: list[sky_ext.Cluster]) -> str:
    return terminal.money(sum(cluster.spent or 0 for cluster in clusters))
