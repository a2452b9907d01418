"""A running account of what the clusters are doing. It is not activity, so they still idle out."""

from __future__ import annotations

import time
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from sky_ext import errors, names, parallel, waiting
from sky_ext.cluster import reach
from sky_ext.cluster.nodes import fleet
from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.cluster.status.model import Cluster
from sky_ext.cluster.status.report import status
from sky_ext.events import ignore
from sky_ext.state import rentals
from sky_ext.state.jobs import Job

_REFRESH_SECONDS = 30  # between questions to the cloud about a cluster that does not answer
_FIRST_WAIT = 3


@dataclass(frozen=True)
class GpuSample:
    """Over all GPUs of one node."""

    at: float
    percent: float
    used_mib: int
    total_mib: int


@dataclass(frozen=True)
class ClusterUse:
    cluster: Cluster  # its `spent` and `running_seconds` are the head's, where it counts them
    gpus: dict[str, list[GpuSample]] = field(default_factory=dict)  # by node, oldest first
    jobs: tuple[Job, ...] = ()  # those that have not ended
    idle_seconds: float | None = None  # known only where limits are armed
    problem: str = ""  # why a node is missing here


def watch(
    patterns: Sequence[str] = (), interval: float = 2.0
) -> Generator[list[ClusterUse], None, None]:
    """Yield the selected clusters every `interval` seconds. A silent one delays no other."""
    watchers: dict[str, _Watcher] = {}
    every, patience = status(patterns), max(interval, _FIRST_WAIT)
    try:
        while True:
            up = {each.name_on_cloud: each for each in every if each.nodes and not each.spare}
            for name in watchers.keys() - up.keys():
                watchers.pop(name).close()
            for name, cluster in up.items():
                watchers.setdefault(name, _Watcher(interval)).begin(cluster)
            began = time.monotonic()
            for _ in waiting.poll(patience, 0.02, 0.1):
                if all(each.asking.done() for each in watchers.values()):
                    break
            found = {name: each.latest(up[name]) for name, each in watchers.items()}
            yield [found.get(each.name_on_cloud) or ClusterUse(each) for each in every]
            waiting.sleep(began + interval - time.monotonic())
            every = [each for each in status() if names.selects(patterns, each.name)]
            patience = interval
    finally:
        for watcher in watchers.values():
            watcher.close()


class _Watcher:
    asking: parallel.Started[ClusterUse]

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._nodes: Fleet | None = None
        self._refreshed = self._began = 0.0

    def begin(self, cluster: Cluster) -> None:
        if not self._began or self.asking.done():
            self._began = time.monotonic()
            self.asking = parallel.Started(lambda: self._ask(cluster))

    def latest(self, cluster: Cluster) -> ClusterUse:
        if not self.asking.done():
            return ClusterUse(cluster, problem="waiting for its nodes to answer")
        try:
            return self.asking.result()
        except errors.SkyExtError as error:
            self.close()
            return ClusterUse(cluster, problem=error.message.rstrip("."))

    def close(self) -> None:
        if nodes := self._nodes:
            self._nodes = None
            nodes.close()

    def _ask(self, cluster: Cluster) -> ClusterUse:
        if not (rental := rentals.cluster(cluster.name)) or not rental.claimed:
            return ClusterUse(cluster)
        nodes = self._nodes = self._nodes or Fleet(rental)
        if failures := nodes.connect():
            nodes.rental = rental
            if time.monotonic() - self._refreshed > _REFRESH_SECONDS:
                self._refreshed = time.monotonic()
                with suppress(errors.SkyExtError):  # it may have stopped itself, or moved
                    reach.reach(rental, None, ignore).close()
        labels = [agent.label for agent in nodes.agents]
        answers = nodes.call_all("usage", max_age=self._interval / 2)
        use = _combined(cluster, dict(zip(labels, answers, strict=True)))
        return replace(use, problem=fleet.describe(failures) if failures else "")


def _combined(cluster: Cluster, answers: dict[str, Any]) -> ClusterUse:
    now, head = time.time(), answers.get("head", {})
    if ledger := head.get("ledger"):
        cluster = replace(cluster, spent=ledger["spent"], running_seconds=ledger["ran"])
    gpus = {
        node: [GpuSample(now - age, *rest) for age, *rest in said["samples"]]
        for node, said in answers.items()
    }
    jobs = [Job.from_json(job) for job in head.get("jobs", ())]
    skew = now - head.get("now", now)
    jobs = [replace(job, started=job.started and job.started + skew) for job in jobs]
    idle = [said["idle"] for said in answers.values() if said["idle"] is not None]
    return ClusterUse(cluster, gpus, tuple(jobs), min(idle, default=None))
