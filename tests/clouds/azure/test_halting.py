"""A VM stops or deletes itself, with its managed identity alone."""

import re

import pytest

from sky_ext.errors import CredentialsRejected, Unsupported
from sky_ext.provision.azure import Settings, node_setup, read_console
from sky_ext.provision.instances import InstanceState
from sky_ext.provision.offers import Feature
from tests.clouds.azure.conftest import Cluster, kinds, offers, request
from tests.fakes.waiting import eventually


@pytest.fixture
def halt(cloud, real_machines):
    """Runs the halt script as the login user, and returns what it printed and its exit code."""

    def run(node, arguments):
        eventually(node.machine.path("/run/sky-ext/ready").exists)
        cloud.boot_delay = 1.5  # the script may end before the power goes
        script = f"su azureuser -c 'sh /run/sky-ext/halt {arguments}' 2>&1; echo exit $?"
        return node.machine.run(script, check=False)

    return run


def test_a_spot_vm_that_stops_itself_says_why_and_is_not_taken_as_evicted(cloud, halt):
    cluster = Cluster(spot=True).up()
    (node,) = cloud.nodes

    halt(node, "stop idle")

    eventually(lambda: cluster.states() == [InstanceState.STOPPED])
    assert re.fullmatch(r"sky-ext: halting: idle at \d+\n", read_console(node.id, cluster.provider))
    assert cloud.secret not in node.machine.user_data + cluster.config.node_config["cloud_init"]


@pytest.mark.usefixtures("real_machines")
def test_the_boot_guard_stops_a_vm_that_nobody_claims(cloud):
    cluster = Cluster(guard=0)
    cloud.boot_delay = 1  # the role is in place by the first boot
    cluster.run()

    eventually(lambda: cloud.nodes[0].power == "deallocated")
    assert "unclaimed" in read_console(cloud.nodes[0].id, cluster.provider)


def test_a_worker_deletes_itself_and_the_head_the_whole_group(cloud, halt):
    Cluster(num_nodes=2).up()
    head, worker = cloud.nodes

    halt(worker, "down idle")
    eventually(lambda: cloud.nodes == [head])
    halt(head, "down idle")

    eventually(lambda: cloud.holdings() == [])


def test_in_a_shared_group_a_vm_has_rights_over_itself_alone(cloud, halt):
    disk = cloud.add_resource("team", "Microsoft.Compute/disks/data")
    Cluster({"resource_group_vm": "team"}).up()
    (node,) = cloud.nodes
    scopes = [each["scope"] for each in cloud.access.assignments.values()]

    halt(node, "down budget")

    assert scopes == [node.data["id"].lower()]
    eventually(lambda: kinds(cloud) == ["networkSecurityGroups", "virtualNetworks"])
    assert cloud.store.find(disk)


def test_a_role_that_does_not_work_yet_fails_the_script_so_that_it_is_run_again(cloud, halt):
    cloud.roles_propagated = False
    Cluster().up()

    said = halt(cloud.nodes[0], "stop idle")

    assert "403" in said
    assert said.endswith("exit 22\n")  # from curl, which is tried second
    assert cloud.is_billing(cloud.nodes[0])


@pytest.mark.parametrize(("role", "settings"), [("Contributor", {}), ("Owner", {"assign_role": 0})])
def test_without_a_role_the_offer_admits_it_and_the_launch_still_works(cloud, role, settings):
    cloud.role = role

    cluster = Cluster(settings).up()

    assert set(cluster.offer.lacks) == {Feature.SELF_STOP, Feature.SELF_DELETE}
    assert "identity" not in cloud.nodes[0].data
    assert node_setup(cluster.name, cluster.offer, request(), cluster.settings).halt_script == ""


def test_a_contributor_can_bring_an_identity_that_has_a_role(cloud, halt):
    cloud.role = "Contributor"
    cloud.add_identity("stopper", role="Virtual Machine Contributor")
    cluster = Cluster({"remote_identity": "stopper"}).up()

    halt(cloud.nodes[0], "down idle")

    assert not cluster.offer.lacks
    eventually(lambda: cloud.nodes == [])  # though that role cannot delete the group


def test_an_identity_is_checked_and_not_trusted(cloud):
    cloud.role = "Contributor"
    reader = cloud.add_identity("reader", role="Reader")

    assert Feature.SELF_STOP in offers({"remote_identity": reader})[0].lacks
    with pytest.raises(Unsupported, match="called 'absent'"):
        offers({"remote_identity": "absent"})


def test_an_owner_lends_the_users_identity_a_role_that_goes_with_the_cluster(cloud):
    cluster = Cluster({"remote_identity": cloud.add_identity("data")}, num_nodes=2).up()

    assert kinds(cloud).count("roleAssignments") == 1
    cluster.down()
    assert cloud.holdings() == []


def test_a_promised_role_that_is_refused_fails_the_launch(cloud):
    cluster = Cluster()
    cloud.role = "Contributor"

    with pytest.raises(CredentialsRejected, match=r"azure\.assign_role"):
        cluster.run()


def test_the_metadata_url_is_a_setting_and_follows_an_overridden_endpoint(cloud):
    def script(**settings):
        return node_setup("sx", offers()[0], request(), Settings(**settings)).halt_script

    assert "'metadata': 'http://127.0.0.1:9'" in script(metadata_url="http://127.0.0.1:9/")
    assert f"'metadata': '{cloud.url}'" in script()
