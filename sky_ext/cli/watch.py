"""Draws `status --watch`."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

from rich.console import Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

import sky_ext
from sky_ext import ClusterUse, GpuSample
from sky_ext.cli import drawing, picture, terminal
from sky_ext.cli.terminal import duration, money

_LEVELS = "▁▂▃▄▅▆▇█"
_STEPS = (2, 5, 10, 20, 60, 120, 240)  # seconds that one cell of a graph may stand for
_AROUND_GRAPHS = 48  # columns
_MOST_NODES, _MOST_JOBS = 8, 3


def show(patterns: Sequence[str]) -> None:
    """Until Ctrl-C. A pipe gets one plain picture after another."""
    console = drawing.console(sys.stdout)
    with closing(sky_ext.watch(patterns)) as rounds:
        frames = (_frame(each, patterns, console.width) for each in rounds)
        if not console.is_terminal or console.is_dumb_terminal:
            for frame in frames:
                console.print(frame, "")
        with Live(next(frames), console=console, auto_refresh=False) as live:
            for frame in frames:
                live.update(frame, refresh=True)


def _frame(uses: Sequence[ClusterUse], patterns: Sequence[str], width: int) -> Group:
    clusters = [use.cluster for use in uses]
    top = f"{picture.total(clusters, patterns)}  ({time.strftime('%H:%M:%S')}; Ctrl-C leaves)"
    parts: list[RenderableType] = [_text(top, "bold")]
    parts += map(_text, picture.work(clusters, patterns))
    for use in uses:
        cluster = use.cluster
        facts = [cluster.name, cluster.status, cluster.infra, picture.size(cluster)]
        parts += ["", _text("  ".join([*facts, f"{money(cluster.hourly_cost)}/h"]), "bold")]
        lines: list[RenderableType] = [*map(_text, _about(use))]
        if any(use.gpus.values()):
            lines.append(_graphs(use, max(4, min(40, (width - _AROUND_GRAPHS) // 2))))
        parts.append(Padding(Group(*lines), (0, 0, 0, 2), expand=False))
    return Group(*parts, *([] if uses else ["No clusters."]))


def _about(use: ClusterUse) -> Iterator[str]:
    cluster, limits = use.cluster, use.cluster.limits or {}
    yield from filter(None, (cluster.reason, use.problem))
    running = [job for job in use.jobs if job.started]
    for job in running[:_MOST_JOBS]:
        name = f" ({job.name})" if job.name else ""
        yield f"Job {job.id}{name}: {job.status} for {duration(time.time() - (job.started or 0))}"
    if more := len(use.jobs) - len(running[:_MOST_JOBS]):
        yield f"{more} more job{'s' * (more > 1)} in the queue"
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
    now = time.time()
    span = now - min(samples[0].at for samples in use.gpus.values() if samples)
    step = next((each for each in _STEPS if each * cells >= span), _STEPS[-1])
    table = Table.grid(padding=(0, 1))
    for node, samples in list(use.gpus.items())[:_MOST_NODES]:
        if samples:
            last = samples[-1]
            load = _graph(samples, lambda s: s.percent / 100, now, step, cells)
            full = _graph(samples, lambda s: s.used_mib / (s.total_mib or 1), now, step, cells)
            memory = f"{last.used_mib / 1024:.1f}/{last.total_mib / 1024:.0f} GB"
            table.add_row(node, "GPU", load, f"{last.percent:3.0f}%", " memory", full, memory)
    more = f"+{len(use.gpus) - _MOST_NODES}" * (len(use.gpus) > _MOST_NODES)
    table.add_row(more, "", _text(f"last {duration(step * cells)}", "dim"))
    return table


def _graph(
    samples: Sequence[GpuSample],
    level: Callable[[GpuSample], float],
    now: float,
    step: int,
    cells: int,
) -> Text:
    """A sample stands for the time since the one before, unless that was long ago."""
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
    return Text(terminal.clean(text), style)
