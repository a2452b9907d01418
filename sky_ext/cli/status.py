"""`status`."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import click

import sky_ext
from sky_ext import Cluster
from sky_ext.cli import arguments, picture, terminal
from sky_ext.cli.progress import Progress
from sky_ext.errors import ClusterError, SkyExtError, UsageError

_WAITS = {"jobs": " (logins do not count)", "none": " (activity does not count)"}


@click.command()
@arguments.clusters
@click.option("-r", "--refresh", is_flag=True, help="Ask the clouds and nodes, and list orphans.")
@click.option("-v", "--verbose", is_flag=True, help="Show nodes; with --refresh, their GPU use.")
@click.option(
    "-w", "--watch", is_flag=True, help="Stay, with GPU use, jobs and spend as they change."
)
@click.option("--ip", is_flag=True, help="Print one cluster's head address.")
@click.option("--endpoints", is_flag=True, help="Print where one cluster's ports are published.")
@click.option("--endpoint", type=int, metavar="PORT", help="Print where this port is published.")
@click.option(
    "-u", "--all-owners", "--all-users", is_flag=True, help="Also list other owners' machines."
)
@terminal.output_option
def status(
    patterns: tuple[str, ...], refresh: bool, verbose: bool, output: str, **options: Any
) -> int:
    """Show clusters and what they cost, as last seen or, with --refresh, as they are.

    Exits with 1 if a cluster's cloud could not be asked.

    \b
    Example:
      sky-ext status --refresh
      sky-ext status --watch
      sky-ext status mycluster --endpoints
    """
    refresh = refresh or options["all_owners"]
    wants_address = options["ip"] or options["endpoints"] or options["endpoint"] is not None
    if options["watch"] and (wants_address or output == "json"):
        raise UsageError("--watch only draws.", "Leave it out, or use `sky_ext.watch` in Python.")
    with Progress(quiet_steps=True) as progress:
        clusters = sky_ext.status(
            patterns, refresh=refresh, all_owners=options["all_owners"], report=progress
        )
        use = _gpu_use(clusters, progress) if refresh and verbose else {}
    if wants_address:
        _addresses(clusters, options, output)
    elif options["watch"]:
        from sky_ext.cli import watch

        with suppress(KeyboardInterrupt):
            watch.show(patterns)
    elif output == "json":
        terminal.print_json([_as_json(cluster, use.get(cluster.name, {})) for cluster in clusters])
    else:
        _show(clusters, verbose, use)
        for line in (*picture.work(clusters, patterns), picture.total(clusters, patterns)):
            terminal.result(line)
    return int(refresh and any(cluster.stale for cluster in clusters))


def limits_text(limits: Mapping[str, Any]) -> str:
    parts = []
    if limits["idle_seconds"] is not None and limits["idle_seconds"] >= 0:
        idle = terminal.duration(limits["idle_seconds"])
        parts.append(f"{idle} idle{_WAITS.get(limits['wait_for'], '')}")
    if limits["max_cost"] is not None:
        parts.append(f"{terminal.money(limits['max_cost'])} spent")
    if limits["max_duration"] is not None:
        parts.append(f"{terminal.duration(limits['max_duration'])} running")
    action = "goes down" if limits["down"] else "stops"
    clauses = [f"{action} after {' or '.join(parts)}"] if parts else []
    if limits["gpu_idle"] is not None and limits["gpu_idle"] >= 0:
        clauses.append(f"ends a job after {terminal.duration(limits['gpu_idle'])} of idle GPUs")
    return ", and ".join(clauses) or "has no limits"


def _gpu_use(clusters: Sequence[Cluster], progress: Progress) -> dict[str, Any]:
    from sky_ext import parallel

    up = [cluster.name for cluster in clusters if cluster.status == "UP" and not cluster.stale]
    answers = parallel.attempt_all(lambda name: sky_ext.gpu_use(name, report=progress), up)
    return {name: use for name, use in zip(up, answers, strict=True) if isinstance(use, dict)}


def _as_json(cluster: Cluster, use: Mapping[str, list[list[str]]]) -> dict[str, Any]:
    data = asdict(cluster)
    keys = ("name", "percent_busy", "memory_used_mib", "memory_mib")
    for node in data["nodes"]:
        if node["name"] in use:
            node["gpus"] = [dict(zip(keys, row, strict=True)) for row in use[node["name"]]]
    return data


def _show(clusters: Sequence[Cluster], verbose: bool, use: Mapping[str, Any]) -> None:
    if not clusters:
        terminal.result("No clusters.")
        return
    rows = [
        (
            cluster.name,
            f"{cluster.status}{' (stale)' if cluster.stale else ''}",
            cluster.infra,
            picture.size(cluster),
            f"{terminal.money(cluster.hourly_cost)}/h",
            terminal.duration(time.time() - cluster.created) if cluster.created else "-",
        )
        for cluster in clusters
    ]
    terminal.table(("NAME", "STATUS", "INFRA", "NODES", "COST", "AGE"), rows, optional=("AGE",))
    for cluster in clusters:
        for remark in _remarks(cluster, verbose):
            terminal.result(f"- {cluster.name}: {remark}")
    if nodes := [(cluster, node) for cluster in clusters for node in cluster.nodes if verbose]:
        terminal.result()
        table = []
        for cluster, node in nodes:
            gpus = use.get(cluster.name, {}).get(node.name, ())
            load = "; ".join(f"{busy}% {used}/{total} MiB" for _, busy, used, total in gpus)
            table.append(
                (cluster.name, node.name, node.instance_id, node.address or "-", load or "-")
            )
        terminal.table(("CLUSTER", "NODE", "INSTANCE", "SSH", "GPU USE"), table)


def _remarks(cluster: Cluster, verbose: bool) -> list[str]:
    if cluster.owner:
        return [f"{cluster.reason}. It is another owner's ({cluster.owner}), and is left alone."]
    if cluster.status == "ORPHAN":
        return [f"{cluster.reason}. It has no record; `sky-ext down {cluster.name}` deletes it."]
    remarks = [cluster.reason]
    if cluster.keeper and verbose:
        remarks.append(f"belongs to {cluster.keeper}")
    if cluster.limits and (verbose or not cluster.keeper):
        spent = f"; {terminal.money(cluster.spent or 0)} spent so far"
        remarks.append(limits_text(cluster.limits) + (spent if cluster.limits["max_cost"] else ""))
    if cluster.stale:
        remarks.append(f"shown as last seen, since its cloud could not be asked. {cluster.stale}")
    return [remark for remark in remarks if remark]


def _addresses(clusters: Sequence[Cluster], options: Mapping[str, Any], output: str) -> None:
    clusters = [each for each in clusters if not each.spare] or clusters[:1]
    if len(clusters) != 1:
        raise UsageError("Addresses are shown for one cluster.", "Give its name.")
    cluster = clusters[0]
    if not cluster.nodes:
        hint = f"Run `sky-ext status --refresh {cluster.name}`, or start it."
        raise ClusterError(f"Cluster {cluster.name!r} is {cluster.status}, with no address.", hint)
    head, port = cluster.nodes[0], options["endpoint"]
    if options["ip"]:
        terminal.result(head.address.rpartition(":")[0] if head.address else head.internal_ip)
    elif port in head.endpoints:
        terminal.result(head.endpoints[port])
    elif port is not None or not head.endpoints:
        what = "no port" if port is None else f"no port {port}"
        hint = "List it under resources.ports, or forward it with `sky-ext ssh NAME -L`."
        raise SkyExtError(f"Cluster {cluster.name!r} publishes {what}.", hint)
    elif output == "json":
        terminal.print_json(head.endpoints)
    else:
        for inner, outer in head.endpoints.items():
            terminal.result(f"{inner}: {outer}")
