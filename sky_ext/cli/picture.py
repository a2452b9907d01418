"""The lines of `status` about all that is not a plain cluster, and the total."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import sky_ext
from sky_ext import Cluster
from sky_ext.cli.terminal import money
from sky_ext.events import ignore

_MOST_JOBS = 10


def size(cluster: Cluster) -> str:
    count = str(cluster.num_nodes or "-")
    return f"{count} x {cluster.machine}" if cluster.machine else count


def work(clusters: Sequence[Cluster], patterns: Sequence[str]) -> Iterator[str]:
    """Their machines are among the clusters. One with none may rent again at any time."""
    controller = sky_ext.controller_status()
    if not patterns:
        if controller.managing or (controller.rented and controller.rented.work):
            with sky_ext.jobs.reporting(ignore, "never"):
                lines = list(_managed(clusters))
            yield from lines
        if controller.serving or (controller.rented and controller.rented.work):
            yield from _services()
    tasks = [f"collecting logs and results from {', '.join(controller.collecting)}"]
    tasks = tasks * bool(controller.collecting) + ["running managed jobs"] * bool(
        controller.managing
    )
    if controller.collecting or controller.pid:
        process = f"process {controller.pid}" if controller.pid else "starting"
        yield f"Controller ({process} on this computer): {'; '.join(tasks) or 'running'}"
    if controller.rented:
        from sky_ext.cli.controller import described

        yield described(controller.rented)


def total(clusters: Sequence[Cluster], patterns: Sequence[str]) -> str:
    storage = 0.0 if patterns else sum(volume.hourly_cost for volume in sky_ext.list_volumes())
    rate = storage + sum(cluster.hourly_cost for cluster in clusters if not cluster.owner)
    return f"Total: {money(rate)}/h" + f", of which volumes are {money(storage)}/h" * bool(storage)


def _managed(clusters: Sequence[Cluster]) -> Iterator[str]:
    live = [job for job in sky_ext.jobs.queue(newest=1) if not job.status.is_final]
    single = [job for job in live if not job.sweep]
    for job in single[:_MOST_JOBS]:
        rate = f"in pool {job.pool}" if job.pool else _rate(clusters, f"managed job {job.id}")
        facts = f"{rate}, {money(job.cost)} spent" + f"; {job.details}" * bool(job.details)
        yield f"Managed job {job.id} ({job.name}, {job.status}): {facts}"
    if single[_MOST_JOBS:]:
        yield f"{len(single) - _MOST_JOBS} more managed jobs are in `sky-ext jobs queue`."
    for sweep in sky_ext.jobs.sweeps(live):
        counts = ", ".join(f"{count} {status}" for status, count in sweep.counts.items())
        rate = _rate(clusters, f"sweep {sweep.name}")
        yield f"Sweep {sweep.name} ({counts}): {rate}, {money(sweep.cost)} spent"
    for pool in sky_ext.jobs.pool_status():
        state = f"{pool.status}, {len(pool.workers)}/{pool.target} workers"
        yield f"Pool {pool.name} ({state}): {_rate(clusters, f'pool {pool.name}')}"


def _services() -> Iterator[str]:
    for gateway in sky_ext.gateway_status(refresh=False):
        yield f"Gateway {gateway.name} ({gateway.status}): {gateway.url or 'no address'}"
    for each in sky_ext.serve_status(refresh=False):
        state = f"{each.status}, {each.ready}/{each.target} replicas"
        state += ", asleep until a request arrives" * each.asleep
        yield f"Service {each.name} ({state}): {each.endpoint}, {money(each.hourly_cost)}/h"
        yield from (f"- {each.name}: {warning}" for warning in each.warnings)


def _rate(clusters: Sequence[Cluster], keeper: str) -> str:
    keepers = (keeper, f"{keeper}, on the rented controller")
    return f"{money(sum(each.hourly_cost for each in clusters if each.keeper in keepers))}/h"
