"""Keeps a rental's nodes in step with what the cloud says about them."""

from __future__ import annotations

from sky_ext.cluster.nodes import container
from sky_ext.errors import BadHost
from sky_ext.provision.instances import ClusterInfo, InstanceInfo
from sky_ext.provision.registry import Cloud
from sky_ext.state import rentals
from sky_ext.state.records import Address, Login, Node, Rental


def update(rental: Rental, cloud: Cloud) -> Rental:
    return record(rental, cloud, ask(rental, cloud))


def ask(rental: Rental, cloud: Cloud) -> ClusterInfo:
    region = rental.offer.region
    return cloud.api.get_cluster_info(region, rental.name_on_cloud, rental.provider_config)


def record(rental: Rental, cloud: Cloud, info: ClusterInfo) -> Rental:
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
