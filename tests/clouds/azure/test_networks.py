"""Addresses, ports, and the user's own networks."""

import socket

import pytest

from sky_ext.errors import Unsupported
from sky_ext.provision.azure import open_ports
from tests.clouds.azure.conftest import H100, Cluster, kinds, offers
from tests.fakes.waiting import eventually

PRIVATE = {"vpc_name": "corp", "use_internal_ips": True}


def answers_ssh(endpoint):
    try:
        with socket.create_connection(endpoint, timeout=10) as connection:
            return connection.recv(4) == b"SSH-"
    except OSError:
        return False


def default_route(hop):
    return [{"addressPrefix": "0.0.0.0/0", "nextHopType": hop}]


@pytest.mark.usefixtures("real_machines")
def test_the_laptop_uses_public_addresses_and_the_nodes_private_ones(cloud):
    head, worker = Cluster(num_nodes=2).up().info()

    assert [head.instance_id, worker.instance_id] == [node.id for node in cloud.nodes]
    assert {head.internal_ip, worker.internal_ip} == {"10.8.0.4", "10.8.0.5"}
    eventually(lambda: answers_ssh(head.ssh[0]) and answers_ssh(worker.ssh[0]))
    connect = f"import socket; print(socket.create_connection({tuple(worker.peer_ssh)}).recv(4))"
    assert "SSH-" in cloud.nodes[0].machine.run(f'python3 -c "{connect}"')


def test_ports_open_at_launch_and_later_and_the_users_rules_stay(cloud):
    cluster = Cluster(ports=(8000, 8001, 8002)).up()
    (firewall,) = cloud.store.under("/subscriptions", "networkSecurityGroups")
    (ours,) = rules = firewall["properties"]["securityRules"]
    theirs = {"name": "no-mail", "properties": {**ours["properties"], "direction": "Outbound"}}
    rules.append(theirs)
    ours["properties"]["sourceAddressPrefix"] = "198.18.0.0/15"

    open_ports(cluster.name, [6006], cluster.provider)

    assert set(cloud.nodes[0].machine.published) == {22, 6006, 8000, 8001, 8002}
    assert list(cluster.info()[0].ports) == [6006, 8000, 8001, 8002]
    kept, changed = firewall["properties"]["securityRules"]
    assert kept == theirs
    assert changed["properties"]["destinationPortRanges"] == ["22", "6006", "8000-8002"]
    assert changed["properties"]["sourceAddressPrefix"] == "198.18.0.0/15"


@pytest.mark.usefixtures("real_machines")
def test_a_private_cluster_has_no_public_address_and_leaves_the_network_alone(cloud):
    network = cloud.add_network("corp", "eastus", natGateway={"id": "nat"})
    cluster = Cluster(PRIVATE).up()

    (node,) = cluster.info()

    assert node.ssh[0].host == node.internal_ip
    eventually(lambda: answers_ssh(node.ssh[0]))
    assert not {"publicIPAddresses", "virtualNetworks"} & set(kinds(cloud))
    cluster.down()
    assert cloud.holdings() == []
    assert cloud.store.find(network)


@pytest.mark.parametrize(
    ("subnet", "usable"),
    [
        ({}, True),
        ({"defaultOutboundAccess": False}, False),
        ({"defaultOutboundAccess": False, "natGateway": {"id": "nat"}}, True),
        ({"defaultOutboundAccess": False, "routes": default_route("VirtualAppliance")}, True),
        ({"defaultOutboundAccess": False, "routes": default_route("Internet")}, False),
        ({"routes": default_route("None")}, False),
    ],
)
def test_a_private_clusters_subnet_must_have_a_way_out(cloud, subnet, usable):
    cloud.add_network("corp", "eastus", **subnet)

    if usable:
        assert offers(PRIVATE)
    else:
        with pytest.raises(Unsupported, match="no outbound access"):
            offers(PRIVATE)
        assert offers({**PRIVATE, "check_outbound": False})


def test_private_addresses_need_a_network_of_the_users(cloud):
    with pytest.raises(Unsupported, match=r"azure\.vpc_name"):
        offers({"use_internal_ips": True})


def test_networks_by_region_decide_where_to_look(cloud):
    east = cloud.add_network("east", "eastus")
    west = cloud.add_network("west", "WestUS3", subnets=("web", "gpu"))

    found = offers({"vpc_name": {"eastus": east, "West US 3": "West/gpu"}}, region=None)

    assert {offer.region: offer.details["subnet"] for offer in found} == {
        "eastus": f"{east}/subnets/default",
        "westus3": f"{west}/subnets/gpu",
    }


@pytest.mark.parametrize(
    ("name", "said"),
    [("corp", "several subnets"), ("crop", "no network or subnet 'crop'"), ({"x": "y"}, "eastus")],
)
def test_a_subnet_is_never_guessed(cloud, name, said):
    cloud.add_network("corp", "eastus", subnets=("web", "gpu"))

    with pytest.raises(Unsupported, match=said):
        offers({"vpc_name": name})


def test_a_network_in_infinibands_range_is_refused_for_a_cluster_that_uses_it(cloud):
    cloud.add_network("corp", "eastus", block="172.16.8.0/22")

    assert offers({"vpc_name": "corp"}, instance_type=H100)
    with pytest.raises(Unsupported, match="InfiniBand"):
        offers({"vpc_name": "corp"}, instance_type=H100, num_nodes=2)
