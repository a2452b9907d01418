"""Connections to a cluster's nodes, and making those nodes one cluster."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sky_ext import names, parallel
from sky_ext.errors import NodeUnreachable
from sky_ext.remote import connection, keys, ssh_config
from sky_ext.remote.connection import Agent
from sky_ext.state.records import Record


@dataclass
class Fleet:
    record: Record
    by_rank: dict[int, Agent] = field(default_factory=dict)

    @property
    def agents(self) -> list[Agent]:
        return [self.by_rank[rank] for rank in sorted(self.by_rank)]

    @property
    def head(self) -> Agent:
        return self.by_rank[0]

    @property
    def restarted(self) -> list[str]:
        """Connected nodes that have booted or moved since the cluster was last joined."""
        nodes = self.record.nodes
        ranks = [
            rank for rank, agent in self.by_rank.items() if agent.boot != nodes[rank].login.boot
        ]
        return [names.label(rank) for rank in sorted(ranks)]

    def connect(
        self, ranks: Sequence[int] | None = None, vms: bool = False
    ) -> dict[int, NodeUnreachable]:
        """Try once each unconnected node of these ranks, or of all. Returns the failures."""
        key_path = keys.private_path(self.record.name_on_cloud)
        failures = {}

        def attempt(rank: int) -> None:
            node = self.record.nodes[rank]
            login = node.vm if vms and node.vm else node.login
            try:
                self.by_rank[rank] = connection.connect(names.label(rank), login, key_path)
            except NodeUnreachable as error:
                failures[rank] = error

        ranks = range(len(self.record.nodes)) if ranks is None else ranks
        parallel.map_all(attempt, [rank for rank in ranks if rank not in self.by_rank])
        return dict(sorted(failures.items()))

    def join(self, guarding: dict[str, Any] | None = None, busy: bool = False) -> None:
        """Tell each node its place. `guarding` arms limits; without it they stay as they are."""
        record = self.record

        def claim(rank: int) -> None:
            agent = self.by_rank[rank]
            agent.call("claim", settings=_settings(record, rank), guarding=guarding, busy=busy)

        parallel.map_all(claim, self.by_rank)
        for rank, agent in self.by_rank.items():
            record.nodes[rank].login.boot = agent.boot
        ssh_config.write(record)

    def close(self) -> None:
        while self.by_rank:
            self.by_rank.popitem()[1].close()

    def __enter__(self) -> Fleet:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def gpus_per_node(record: Record) -> int:
    """Where the cloud counts none, as on the user's own machines, the request's word stands."""
    return math.ceil(record.offer["gpu_count"] or record.request["gpu_count"] or 0)


def describe(failures: dict[int, NodeUnreachable]) -> str:
    rank, first = next(iter(failures.items()))
    more = f", nor do {len(failures) - 1} more" if len(failures) > 1 else ""
    return f"{names.label(rank)} does not answer ({first.message.rstrip('.')}){more}"


def _settings(record: Record, rank: int) -> dict[str, Any]:
    settings = {
        "rank": rank,
        "cluster": record.name,
        "local": bool(record.nodes[rank].login.folder),
        "own": record.own_machines,
        "gpus": gpus_per_node(record),
        "envs": record.envs,
        "default_image": not (record.request["docker_image"] or record.request["vm_image"]),
        "nodes": [
            {
                "ip": node.internal_ip,
                "ssh": node.peer or next(iter(node.login.addresses), None),
                "user": node.login.user,
                "host_key": node.login.host_key,
                "folder": node.login.folder,
            }
            for node in record.nodes
        ],
    }
    if record.num_nodes > 1:
        settings["private_key"] = keys.private_path(record.name_on_cloud).read_text("ascii")
    return settings
