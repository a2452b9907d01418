"""Connects to a rental's nodes, makes them one cluster, and keeps their addresses current."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from sky_ext import names, network, parallel
from sky_ext.cluster import container
from sky_ext.config import reader
from sky_ext.errors import BadHost, NodeUnreachable
from sky_ext.provision.instances import ClusterInfo, InstanceInfo
from sky_ext.provision.registry import Cloud
from sky_ext.remote import connection, ssh_files
from sky_ext.remote.connection import Agent
from sky_ext.state import rentals
from sky_ext.state.records import Address, Login, Node, Rental

R = TypeVar("R")


@dataclass
class Fleet:
    """A rental and the open connections to its nodes."""

    rental: Rental  # It is replaced after each transition.
    by_rank: dict[int, Agent] = field(default_factory=dict)
    # These are the VMs around containers, until the claim.
    vms: dict[int, Agent] = field(default_factory=dict)

    @property
    def agents(self) -> list[Agent]:
        return [self.by_rank[rank] for rank in sorted(self.by_rank)]

    @property
    def head(self) -> Agent:
        return self.by_rank[0]

    @property
    def restarted(self) -> list[str]:
        """Return the connected nodes that have booted or moved since they were last joined."""
        nodes = self.rental.nodes
        ranks = [
            rank for rank, agent in self.by_rank.items() if agent.boot != nodes[rank].login.boot
        ]
        return [names.label(rank) for rank in sorted(ranks)]

    def connect(
        self, ranks: Sequence[int] | None = None, vms: bool = False
    ) -> dict[int, NodeUnreachable]:
        """Try once each unconnected node of these ranks, or of all, and return the failures.

        Of a rental that is offline, the agents run beside the nodes' files.
        """
        key_path = ssh_files.key_path(self.rental.name_on_cloud)
        through = proxy(self.rental)
        agents, failures = self.vms if vms else self.by_rank, {}
        connect = partial(connection.connect, offline=self.rental.is_offline)

        def attempt(rank: int) -> None:
            node = self.rental.nodes[rank]
            login = node.vm if vms and node.vm else node.login
            try:
                agents[rank] = connect(names.label(rank), login, key_path, through)
            except NodeUnreachable as error:
                failures[rank] = error

        ranks = range(len(self.rental.nodes)) if ranks is None else ranks
        parallel.map_all(attempt, [rank for rank in ranks if rank not in agents])
        return dict(sorted(failures.items()))

    def connect_or_raise(self, ranks: Sequence[int] | None = None) -> None:
        """Connect to the nodes of these ranks, or to all, and raise the first failure."""
        for failure in self.connect(ranks).values():
            raise failure

    def call_all(self, op: str, **arguments: Any) -> list[Any]:
        """Make one call on every connected node, and return the answers by rank."""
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

    def replace_with(self, connect: Callable[[], Fleet]) -> None:
        """Close the connections, and take over those that `connect` then makes."""
        self.close()
        fresh = connect()
        self.rental, self.by_rank = fresh.rental, fresh.by_rank

    def close_workers(self) -> None:
        """Close the workers' connections, since an open one counts as busy."""
        for rank in [rank for rank in self.by_rank if rank]:
            self.by_rank.pop(rank).close()

    def close(self) -> None:
        for agents in (self.by_rank, self.vms):
            while agents:
                agents.popitem()[1].close()

    @contextmanager
    def closed_on_failure(self) -> Iterator[Fleet]:
        """Close the connections if the block raises, and else leave them open."""
        try:
            yield self
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Fleet:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def ask_head(rental: Rental, seconds: float, question: Callable[[Agent], R]) -> R | Exception:
    """Return the head's answer, or why it gave none in that time. The question must only read."""

    def ask() -> R:
        with Fleet(rental) as nodes:
            nodes.connect_or_raise([0])
            return question(nodes.head)

    return parallel.within(seconds, ask)


def _settings(rental: Rental) -> dict[str, Any]:
    """Return what every node is told about its cluster."""
    prices = rental.offer.traffic
    settings = {
        "cluster": rental.name,
        "local": bool(rental.nodes[0].login.folder),
        "client": network.agent_client() if rental.nodes[0].login.folder else None,
        "own": not rental.may_install,
        "may_power_off": rental.may_power_off,
        "gpus": rental.gpus_per_node,
        "envs": rental.envs,
        "traffic": prices and [prices.per_gb_in, prices.per_gb_out],
        "default_image": not (rental.request.docker_image or rental.request.vm_image),
        "nodes": [
            {
                "ip": node.internal_ip,
                "ssh": node.peer or next(iter(node.login.addresses), None),
                "user": node.login.user,
                "host_key": node.login.host_key,
                "folder": node.login.folder,
                "route": node.login.route and node.login.route.from_head,
                "devices": node.devices,
            }
            for node in rental.nodes
        ],
    }
    if rental.num_nodes > 1 and not rental.nodes[0].login.route:
        settings["private_key"] = ssh_files.key_path(rental.name_on_cloud).read_text("ascii")
    return settings


def proxy(rental: Rental) -> str | None:
    """Return the present `ssh_proxy_command`, not the launch's, since a laptop changes networks."""
    return reader.load(lenient=True).proxy(rental.offer.cloud, rental.offer.region)


def describe(failures: dict[int, NodeUnreachable]) -> str:
    """Say which nodes do not answer, and why the first does not."""
    rank, first = next(iter(failures.items()))
    more = f", nor do {len(failures) - 1} more" if len(failures) > 1 else ""
    return f"{names.label(rank)} does not answer ({first.message.rstrip('.')}){more}"


def update_addresses(rental: Rental, cloud: Cloud) -> Rental:
    """Ask the cloud where the nodes are, and record that."""
    return record_addresses(rental, cloud, ask_addresses(rental, cloud))


def ask_addresses(rental: Rental, cloud: Cloud) -> ClusterInfo:
    """Ask the cloud where the nodes are."""
    region = rental.offer.region
    return cloud.api.get_cluster_info(region, rental.name_on_cloud, rental.provider_config)


def record_addresses(rental: Rental, cloud: Cloud, info: ClusterInfo) -> Rental:
    """Record the nodes as the cloud lists them. Pinned host keys stay with their instances."""
    if (count := len(info.instances)) != rental.num_nodes:
        raise BadHost(
            f"{cloud.title} lists {count} of the cluster's {rental.num_nodes} nodes.",
            "`sky-ext status --refresh` shows what is left.",
        )
    known = {node.instance_id: node for node in rental.nodes}
    wrapped = container.is_needed(rental.request, cloud)
    nodes = [_node(each, known.get(each.instance_id), wrapped) for each in info.instances]
    for node, each in zip(nodes, info.instances, strict=True):
        if each.has_open_ports:
            node.ports = {port: (each.internal_ip, port) for port in rental.request.ports}
    return rentals.located(rental, nodes, info.envs)


def locate_survivors(rental: Rental, cloud: Cloud) -> Rental:
    """Record where those of the nodes are that still exist. The others keep their records."""
    listed = {each.instance_id: each for each in ask_addresses(rental, cloud).instances}
    wrapped = container.is_needed(rental.request, cloud)
    nodes = [
        _node(listed[node.instance_id], node, wrapped) if node.instance_id in listed else node
        for node in rental.nodes
    ]
    return rentals.located(rental, nodes, rental.envs)


def expect_restart(node: Node) -> None:
    """Allow a new host key, since the cloud has confirmed that the node restarted."""
    for login in filter(None, (node.login, node.vm)):
        login.key_may_change = True


def _node(info: InstanceInfo, old: Node | None, wrapped: bool) -> Node:
    """Build a node's record. If it is `wrapped`, its login is that of the container on its VM."""
    addresses: list[Address] = [(host, port) for host, port in info.ssh]
    login = Login(addresses, info.ssh_user, info.route)
    ports: dict[int, Address] = {port: (at.host, at.port) for port, at in info.ports.items()}
    peer = (info.peer_ssh.host, info.peer_ssh.port) if info.peer_ssh else None
    node = Node(info.instance_id, info.internal_ip, login, None, peer, ports, info.started)
    node.hourly_cost, node.devices = info.hourly_cost, info.devices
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
    """Keep a login's pinned key, and keep its preferred address first."""
    new.addresses.sort(key=lambda address: address not in old.addresses[:1])
    new.host_key, new.key_may_change = old.host_key, old.key_may_change
    if new.addresses[:1] == old.addresses[:1]:  # After a move, the head must be told again.
        new.boot = old.boot
