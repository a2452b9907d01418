"""Connections to a rental's nodes, and making those nodes one cluster.

Keeps a rental's nodes in step with what the cloud says about them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from sky_ext import names, parallel
from sky_ext.cluster import container
from sky_ext.config import reader
from sky_ext.errors import BadHost, NodeUnreachable
from sky_ext.provision.instances import ClusterInfo, InstanceInfo
from sky_ext.provision.registry import Cloud
from sky_ext.remote import connection, ssh_files
from sky_ext.remote.connection import Agent
from sky_ext.state import rentals
from sky_ext.state.records import Address, Login, Node, Rental


@dataclass
class Fleet:
    rental: Rental  # replaced after each transition
    by_rank: dict[int, Agent] = field(default_factory=dict)
    vms: dict[int, Agent] = field(default_factory=dict)  # around containers, until the claim

    @property
    def agents(self) -> list[Agent]:
        return [self.by_rank[rank] for rank in sorted(self.by_rank)]

    @property
    def head(self) -> Agent:
        return self.by_rank[0]

    @property
    def restarted(self) -> list[str]:
        """Connected nodes that have booted or moved since the cluster was last joined."""
        nodes = self.rental.nodes
        ranks = [
            rank for rank, agent in self.by_rank.items() if agent.boot != nodes[rank].login.boot
        ]
        return [names.label(rank) for rank in sorted(ranks)]

    def connect(
        self, ranks: Sequence[int] | None = None, vms: bool = False
    ) -> dict[int, NodeUnreachable]:
        """Try once each unconnected node of these ranks, or of all. Returns the failures."""
        key_path = ssh_files.key_path(self.rental.name_on_cloud)
        through = proxy(self.rental)
        agents, failures = self.vms if vms else self.by_rank, {}

        def attempt(rank: int) -> None:
            node = self.rental.nodes[rank]
            login = node.vm if vms and node.vm else node.login
            try:
                agents[rank] = connection.connect(names.label(rank), login, key_path, through)
            except NodeUnreachable as error:
                failures[rank] = error

        ranks = range(len(self.rental.nodes)) if ranks is None else ranks
        parallel.map_all(attempt, [rank for rank in ranks if rank not in agents])
        return dict(sorted(failures.items()))

    def call_all(self, op: str, **arguments: Any) -> list[Any]:
        return parallel.map_all(lambda agent: agent.call(op, **arguments), self.agents)

    def join(self, guarding: dict[str, Any] | None = None, busy: bool = False) -> None:
        """Tell each node its place. `guarding` arms limits; without it they stay as they are."""
        settings = _settings(self.rental)

        def claim(rank: int) -> None:
            own = {**settings, "rank": rank}
            self.by_rank[rank].call("claim", settings=own, guarding=guarding, busy=busy)

        parallel.map_all(claim, self.by_rank)
        for rank, agent in self.by_rank.items():
            self.rental.nodes[rank].login.boot = agent.boot
        ssh_files.write_config(self.rental, proxy(self.rental))

    def close_workers(self) -> None:
        """An open connection counts as busy."""
        for rank in [rank for rank in self.by_rank if rank]:
            self.by_rank.pop(rank).close()

    def close(self) -> None:
        for agents in (self.by_rank, self.vms):
            while agents:
                agents.popitem()[1].close()

    @contextmanager
    def closed_on_failure(self) -> Iterator[Fleet]:
        try:
            yield self
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Fleet:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def proxy(rental: Rental) -> str | None:
    """Today's `ssh_proxy_command`, and not the launch's, since a laptop changes networks."""
    return reader.load(lenient=True).proxy(rental.offer.cloud, rental.offer.region)


def describe(failures: dict[int, NodeUnreachable]) -> str:
    rank, first = next(iter(failures.items()))
    more = f", nor do {len(failures) - 1} more" if len(failures) > 1 else ""
    return f"{names.label(rank)} does not answer ({first.message.rstrip('.')}){more}"


def _settings(rental: Rental) -> dict[str, Any]:
    settings = {
        "cluster": rental.name,
        "local": bool(rental.nodes[0].login.folder),
        "own": rental.own_machines,
        "gpus": rental.gpus_per_node,
        "envs": rental.envs,
        "default_image": not (rental.request.docker_image or rental.request.vm_image),
        "nodes": [
            {
                "ip": node.internal_ip,
                "ssh": node.peer or next(iter(node.login.addresses), None),
                "user": node.login.user,
                "host_key": node.login.host_key,
                "folder": node.login.folder,
            }
            for node in rental.nodes
        ],
    }
    if rental.num_nodes > 1:
        settings["private_key"] = ssh_files.key_path(rental.name_on_cloud).read_text("ascii")
    return settings


def update_addresses(rental: Rental, cloud: Cloud) -> Rental:
    return record_addresses(rental, cloud, ask_addresses(rental, cloud))


def ask_addresses(rental: Rental, cloud: Cloud) -> ClusterInfo:
    region = rental.offer.region
    return cloud.api.get_cluster_info(region, rental.name_on_cloud, rental.provider_config)


def record_addresses(rental: Rental, cloud: Cloud, info: ClusterInfo) -> Rental:
    """Pinned host keys stay with their instances."""
    if (count := len(info.instances)) != rental.num_nodes:
        raise BadHost(
            f"{cloud.title} lists {count} of the cluster's {rental.num_nodes} nodes.",
            "`sky-ext status --refresh` shows what is left.",
        )
    known = {node.instance_id: node for node in rental.nodes}
    wrapped = container.is_needed(rental.request, cloud)
    nodes = [_node(each, known.get(each.instance_id), wrapped) for each in info.instances]
    return rentals.located(rental, nodes, info.envs)


def expect_restart(node: Node) -> None:
    """The cloud has confirmed a restart, after which a node may have a new host key."""
    for login in filter(None, (node.login, node.vm)):
        login.key_may_change = True


def _node(info: InstanceInfo, old: Node | None, wrapped: bool) -> Node:
    addresses: list[Address] = [(host, port) for host, port in info.ssh]
    login = Login(addresses, info.ssh_user, info.folder)
    ports: dict[int, Address] = {port: (at.host, at.port) for port, at in info.ports.items()}
    peer = (info.peer_ssh.host, info.peer_ssh.port) if info.peer_ssh else None
    node = Node(info.instance_id, info.internal_ip, login, None, peer, ports, info.started)
    node.hourly_cost = info.hourly_cost
    if wrapped:
        published = ports.pop(container.SSH_PORT, None)
        inner = [published] if published else [(host, container.SSH_PORT) for host, _ in addresses]
        node.vm, node.login = login, Login(inner, "root")
        node.peer = (peer[0], container.SSH_PORT) if peer else None
    if old:
        _carry_over(node.login, old.login)
        if node.vm and old.vm:
            _carry_over(node.vm, old.vm)
        if node.started and old.started and node.started != old.started:
            expect_restart(node)
    return node


def _carry_over(new: Login, old: Login) -> None:
    new.addresses.sort(key=lambda address: address not in old.addresses[:1])
    new.host_key, new.key_may_change = old.host_key, old.key_may_change
    if new.addresses[:1] == old.addresses[:1]:  # else the head must be told again
        new.boot = old.boot
