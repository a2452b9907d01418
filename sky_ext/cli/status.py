"""The verb `status`: the table of clusters, a summary of other work, and the live view."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

import sky_ext
from sky_ext import home, parallel
from sky_ext.cli import arguments, terminal
from sky_ext.cli.controller import describe_rented
from sky_ext.cli.progress import Progress
from sky_ext.cli.terminal import duration, money
from sky_ext.errors import ClusterError, SkyExtError, UsageError
from sky_ext.events import ignore

if TYPE_CHECKING:
    from rich.console import Group, RenderableType
    from rich.table import Table
    from rich.text import Text

    from sky_ext import Cluster, ClusterUse, GpuSample, Keeper

_NOTABLE_TRAFFIC = 0.01  # This is in dollars.
_WAITS = {"jobs": " (logins do not count)", "none": " (activity does not count)"}

_MAX_JOBS = 10
_MAX_WATCHED_NODES = 8
_MAX_WATCHED_JOBS = 3
_LEVELS = "▁▂▃▄▅▆▇█"
_CELL_SECONDS = (2, 5, 10, 20, 60, 120, 240)  # One cell of a graph spans one of these.
_COLUMNS_BESIDE_GRAPHS = 48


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
        if refresh:
            owners = options["all_owners"]
            clusters = sky_ext.status(patterns, refresh=True, all_owners=owners, report=progress)
        else:
            clusters = sky_ext.last_status(patterns)
        use = _gpu_use(clusters, progress) if refresh and verbose else {}
    if wants_address:
        _show_addresses(clusters, options, output)
    elif options["watch"]:
        with suppress(KeyboardInterrupt):
            _watch(patterns)
    elif output == "json":
        terminal.print_json([_as_json(cluster, use.get(cluster.name, {})) for cluster in clusters])
    else:
        _show_clusters(clusters, verbose, use)
        for line in (*_summary_lines(clusters, patterns), _total_line(clusters, patterns)):
            terminal.result(line)
    return int(refresh and any(cluster.stale for cluster in clusters))


def limits_text(limits: Mapping[str, Any]) -> str:
    """Describe a cluster's limits as what it does, such as "stops after 30m idle"."""
    parts = []
    if limits["idle_seconds"] is not None and limits["idle_seconds"] >= 0:
        idle = duration(limits["idle_seconds"])
        parts.append(f"{idle} idle{_WAITS.get(limits['wait_for'], '')}")
    if limits["max_cost"] is not None:
        parts.append(f"{money(limits['max_cost'])} spent")
    if limits["max_duration"] is not None:
        parts.append(f"{duration(limits['max_duration'])} running")
    action = "goes down" if limits["down"] else "stops"
    clauses = [f"{action} after {' or '.join(parts)}"] if parts else []
    if limits["gpu_idle"] is not None and limits["gpu_idle"] >= 0:
        clauses.append(f"ends a job after {duration(limits['gpu_idle'])} of idle GPUs")
    return ", and ".join(clauses) or "has no limits"


def time_limit_text(cluster: Cluster) -> str:
    """Say when the site's time limit ends a cluster, unless its own max_duration comes first."""
    if not cluster.ends_at:
        return ""
    left, when = cluster.ends_at - time.time(), time.localtime(cluster.ends_at)
    allowed = (cluster.limits or {}).get("max_duration")
    if allowed and allowed - (cluster.running_seconds or 0) < left:
        return ""
    at = time.strftime("%a %H:%M", when)
    return (
        f"its time limit is in {duration(left)}, on {at}"
        if left > 0
        else f"its time limit was on {at}"
    )


def size_cell(cluster: Cluster) -> str:
    """Return a cluster's size for a table, such as "2 x H100:8"."""
    count = str(cluster.num_nodes or "-")
    return f"{count} x {cluster.machine}" if cluster.machine else count


def _gpu_use(clusters: Sequence[Cluster], progress: Progress) -> dict[str, Any]:
    """Ask the clusters that are up for their GPU use, and leave out those that do not answer."""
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


def _show_clusters(clusters: Sequence[Cluster], verbose: bool, use: Mapping[str, Any]) -> None:
    if not clusters:
        terminal.result("No clusters.")
        return
    rows = [
        (
            cluster.name,
            f"{cluster.status}{' (stale)' if cluster.stale else ''}",
            cluster.infra,
            size_cell(cluster),
            f"{money(cluster.hourly_cost)}/h",
            duration(time.time() - cluster.created) if cluster.created else "-",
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
    """Return the lines that go under a cluster's row."""
    if cluster.owner:
        return [f"{cluster.reason}. It is another owner's ({cluster.owner}), and is left alone."]
    if cluster.status == "ORPHAN":
        return [f"{cluster.reason}. It has no record; `sky-ext down {cluster.name}` deletes it."]
    remarks = [cluster.reason, cluster.unenforced]
    if cluster.queued_since:
        remarks[0] += f" (for {duration(time.time() - cluster.queued_since)})"
    remarks.append(time_limit_text(cluster))
    if cluster.keeper and verbose:
        remarks.append(f"belongs to {cluster.keeper}")
    if cluster.limits and (verbose or not cluster.keeper):
        spent = f"; {money(cluster.spent or 0)} spent so far"
        remarks.append(limits_text(cluster.limits) + (spent if cluster.limits["max_cost"] else ""))
    if (cluster.traffic_cost or 0) >= _NOTABLE_TRAFFIC:
        remarks.append(f"its traffic has cost {money(cluster.traffic_cost or 0)} so far")
    if cluster.stale:
        remarks.append(f"shown as last seen, since its cloud could not be asked. {cluster.stale}")
    return [remark for remark in remarks if remark]


def _show_addresses(clusters: Sequence[Cluster], options: Mapping[str, Any], output: str) -> None:
    """Print what --ip, --endpoint or --endpoints asks for."""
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


def _summary_lines(clusters: Sequence[Cluster], patterns: Sequence[str]) -> Iterator[str]:
    """Yield a line for each managed job, sweep, pool, gateway, service and controller.

    Their machines are among the clusters, but one that has none may rent again at any time.
    """
    controller = sky_ext.controller_status()
    if not patterns:
        if controller.managing or (controller.rented and controller.rented.work):
            with sky_ext.jobs.reporting(ignore, "never"):
                lines = list(_managed_lines(clusters))
            yield from lines
        # Loading the jobs' code would slow down a `status` that has no use for it.
        if controller.rented or (home.path() / "checkpoints").exists():
            yield from _checkpoint_lines()
        if controller.serving or (controller.rented and controller.rented.work):
            yield from _service_lines()
    tasks = []
    if controller.collecting:
        tasks.append(f"collecting logs and results from {', '.join(controller.collecting)}")
    if controller.managing:
        tasks.append("running managed jobs")
    if controller.collecting or controller.pid:
        process = f"process {controller.pid}" if controller.pid else "starting"
        yield f"Controller ({process} on this computer): {'; '.join(tasks) or 'running'}"
    if controller.rented:
        yield describe_rented(controller.rented)


def _total_line(clusters: Sequence[Cluster], patterns: Sequence[str]) -> str:
    storage = 0.0 if patterns else sum(volume.hourly_cost for volume in sky_ext.list_volumes())
    rate = storage + sum(cluster.hourly_cost for cluster in clusters if not cluster.owner)
    volumes = f", of which volumes are {money(storage)}/h" if storage else ""
    return f"Total: {money(rate)}/h{volumes}"


def _managed_lines(clusters: Sequence[Cluster]) -> Iterator[str]:
    live = [job for job in sky_ext.jobs.queue(newest=1) if not job.status.is_final]
    single = [job for job in live if not job.sweep]
    for job in single[:_MAX_JOBS]:
        rate = f"in pool {job.pool}" if job.pool else _rate(clusters, job.keeper)
        facts = f"{rate}, {terminal.money_range(job.cost, job.cost_at_most)} spent"
        if job.details:
            facts += f"; {job.details}"
        yield f"Managed job {job.id} ({job.name}, {job.status}): {facts}"
    if single[_MAX_JOBS:]:
        yield f"{len(single) - _MAX_JOBS} more managed jobs are in `sky-ext jobs queue`."
    for sweep in sky_ext.jobs.sweeps(live):
        counts = ", ".join(f"{count} {status}" for status, count in sweep.counts.items())
        rate = _rate(clusters, sky_ext.Keeper("sweep", str(sweep.id)))
        yield f"Sweep {sweep.name} ({counts}): {rate}, {money(sweep.cost)} spent"
    for pool in sky_ext.jobs.pool_status():
        ready = sum(each.status == "READY" for each in pool.workers)
        state = f"{pool.status}, {ready}/{pool.target} workers"
        rate = _rate(clusters, sky_ext.Keeper("pool", pool.name))
        yield f"Pool {pool.name} ({state}): {rate}"


def _checkpoint_lines() -> Iterator[str]:
    """Yield a line on the checkpoints of unfinished jobs, and one on those of ended jobs."""
    found = sky_ext.jobs.with_checkpoints()
    for has_ended in (False, True):
        kept = {j.id: j.checkpoint for j in found if j.checkpoint and bool(j.ended) == has_ended}
        if not kept:
            continue
        whose = f"job {min(kept)}" if len(kept) == 1 else f"{len(kept)} jobs"
        size = terminal.size(sum(each.size for each in kept.values()))
        in_buckets = sum(each.size for each in kept.values() if each.bucket)
        size += f" ({terminal.size(in_buckets)} in buckets)" if in_buckets else ""
        until = ", kept until `sky-ext jobs clean`" if has_ended else ""
        yield f"Checkpoints of {whose}: {size}{until}"


def _service_lines() -> Iterator[str]:
    for gateway in sky_ext.gateway_status(refresh=False):
        yield f"Gateway {gateway.name} ({gateway.status}): {gateway.url or 'no address'}"
    for each in sky_ext.serve_status(refresh=False):
        state = f"{each.status}, {each.ready}/{each.target} replicas"
        if each.asleep:
            state += ", asleep until a request arrives"
        yield f"Service {each.name} ({state}): {each.endpoint}, {money(each.hourly_cost)}/h"
        yield from (f"- {each.name}: {warning}" for warning in each.warnings)


def _rate(clusters: Sequence[Cluster], keeper: Keeper) -> str:
    """Return the hourly cost of the machines that a job, a sweep or a pool holds."""
    return f"{money(sum(each.hourly_cost for each in clusters if each.held_for == keeper))}/h"


def _watch(patterns: Sequence[str]) -> None:
    """Draw the live view until Ctrl-C. A pipe gets one plain frame after another."""
    from rich.live import Live

    console = terminal.console(sys.stdout)
    with closing(sky_ext.watch(patterns)) as rounds:
        frames = (_frame(each, patterns, console.width) for each in rounds)
        if not console.is_terminal or console.is_dumb_terminal:
            for frame in frames:
                console.print(frame, "")
        with Live(next(frames), console=console, auto_refresh=False) as live:
            for frame in frames:
                live.update(frame, refresh=True)


def _frame(uses: Sequence[ClusterUse], patterns: Sequence[str], width: int) -> Group:
    from rich.console import Group
    from rich.padding import Padding

    clusters = [use.cluster for use in uses]
    top = f"{_total_line(clusters, patterns)}  ({time.strftime('%H:%M:%S')}; Ctrl-C leaves)"
    parts: list[RenderableType] = [_text(top, "bold")]
    parts += map(_text, _summary_lines(clusters, patterns))
    for use in uses:
        cluster = use.cluster
        facts = [cluster.name, cluster.status, cluster.infra, size_cell(cluster)]
        parts += ["", _text("  ".join([*facts, f"{money(cluster.hourly_cost)}/h"]), "bold")]
        lines: list[RenderableType] = [*map(_text, _watched_lines(use))]
        if any(use.gpus.values()):
            lines.append(_graphs(use, max(4, min(40, (width - _COLUMNS_BESIDE_GRAPHS) // 2))))
        parts.append(Padding(Group(*lines), (0, 0, 0, 2), expand=False))
    return Group(*parts, *([] if uses else ["No clusters."]))


def _watched_lines(use: ClusterUse) -> Iterator[str]:
    """Yield the lines on a cluster's jobs, spend and limits."""
    cluster, limits = use.cluster, use.cluster.limits or {}
    yield from filter(None, (cluster.reason, time_limit_text(cluster), use.problem))
    running = [job for job in use.jobs if job.started]
    for job in running[:_MAX_WATCHED_JOBS]:
        name = f" ({job.name})" if job.name else ""
        yield f"Job {job.id}{name}: {job.status} for {duration(time.time() - (job.started or 0))}"
    if more := len(use.jobs) - len(running[:_MAX_WATCHED_JOBS]):
        yield f"{terminal.counted(more, 'more job')} in the queue"
    budget, allowed = limits.get("max_cost"), limits.get("max_duration")
    facts = [f"Spent {money(cluster.spent or 0)}{f' of {money(budget)}' if budget else ''}"]
    if allowed:
        facts.append(f"ran {duration(cluster.running_seconds or 0)} of {duration(allowed)}")
    idle, action = limits.get("idle_seconds"), "goes down" if limits.get("down") else "stops"
    if idle and use.idle_seconds is not None:
        busy = use.jobs and limits["wait_for"] != "none"
        left = f"in {duration(idle - use.idle_seconds)} if it stays idle"
        facts.append(f"{action} {f'after {duration(idle)} idle' if busy else left}")
    elif cluster.status == "UP" and not limits:
        facts.append("no limit is set")
    yield "; ".join(facts)


def _graphs(use: ClusterUse, cells: int) -> Table:
    from rich.table import Table

    now = time.time()
    span = now - min(samples[0].at for samples in use.gpus.values() if samples)
    step = next((each for each in _CELL_SECONDS if each * cells >= span), _CELL_SECONDS[-1])
    table = Table.grid(padding=(0, 1))
    for node, samples in list(use.gpus.items())[:_MAX_WATCHED_NODES]:
        if samples:
            last = samples[-1]
            load = _graph(samples, lambda s: s.percent / 100, now, step, cells)
            full = _graph(samples, lambda s: s.used_mib / (s.total_mib or 1), now, step, cells)
            memory = f"{last.used_mib / 1024:.1f}/{last.total_mib / 1024:.0f} GB"
            table.add_row(node, "GPU", load, f"{last.percent:3.0f}%", " memory", full, memory)
    more = f"+{len(use.gpus) - _MAX_WATCHED_NODES}" if len(use.gpus) > _MAX_WATCHED_NODES else ""
    table.add_row(more, "", _text(f"last {duration(step * cells)}", "dim"))
    return table


def _graph(
    samples: Sequence[GpuSample],
    level: Callable[[GpuSample], float],
    now: float,
    step: int,
    cells: int,
) -> Text:
    """Draw one graph. A sample covers the time since the one before, unless that was long ago."""
    from rich.text import Text

    drawn = []
    for cell in range(cells, 0, -1):
        start, end = now - cell * step, now - (cell - 1) * step
        inside = [each for each in samples if start < each.at <= end]
        near = [each for each in samples if samples[0].at <= end and abs(each.at - end) < 15]
        levels = [level(each) for each in inside or near[-1:]]
        mean = sum(levels) / len(levels) if levels else None
        drawn.append(" " if mean is None else _LEVELS[max(0, min(7, int(mean * 8)))])
    return Text("".join(drawn), "green", no_wrap=True)


def _text(text: str, style: str = "") -> Text:
    from rich.text import Text

    return Text(terminal.clean(text), style)
