"""`down` leaves nothing of ours, and all of the user's."""

import pytest

from sky_ext.errors import TeardownIncomplete, Unsupported
from tests.clouds.azure.conftest import H100, Cluster, called, kinds, offers
from tests.fakes import faults

SHARED = {"resource_group_vm": "team"}


@pytest.fixture(params=[{}, SHARED], ids=["own group", "shared group"])
def settings(request, cloud):
    cloud.add_resource("team")
    return request.param


def test_down_returns_only_when_nothing_is_left_and_can_be_repeated(cloud, settings):
    cluster = Cluster(settings, instance_type=H100, num_nodes=2).up()
    cloud.boot_delay = 0.3

    cluster.down()

    assert cloud.holdings() == []
    cluster.down()
    assert cluster.statuses() == []


def test_workers_can_go_alone(cloud, settings):
    cluster = Cluster(settings, num_nodes=2).up()

    cluster.down(worker_only=True)

    assert [status.rank for status in cluster.statuses()] == [0]
    assert not [holding for holding in cloud.holdings() if "-worker-" in holding.split("/")[-1]]


def test_a_locked_vm_is_named_with_its_cost_and_keeps_no_other_alive(cloud, settings):
    cluster = Cluster(settings, num_nodes=2).up()
    stuck = cloud.nodes[0]
    cloud.store.locked.add(stuck.data["id"])

    with pytest.raises(TeardownIncomplete, match=rf"VM {stuck.id}, \$0.56/h\): .*ScopeLocked"):
        cluster.down()

    assert cloud.nodes == [stuck]
    cloud.store.locked.clear()
    cluster.down()
    assert cloud.holdings() == []


def test_a_delete_that_azure_accepts_but_never_does_is_not_taken_as_done(
    cloud, settings, monkeypatch
):
    monkeypatch.setattr("sky_ext.provision.kit.delete.TIMEOUT", 0)
    cluster = Cluster(settings).up()
    cloud.inject(faults.status(202, ""), on="delete", times=None)

    with pytest.raises(TeardownIncomplete, match="still lists it"):
        cluster.down()


def test_disks_and_addresses_go_even_where_they_outlive_their_vm(cloud):
    cloud.add_resource("team")
    cluster = Cluster(SHARED).up()
    cloud.cascades = False
    cloud.delete_node(cloud.nodes[0])

    cluster.down()

    assert cloud.holdings() == []


def test_a_deleted_vm_takes_its_disk_nic_and_address_along(cloud):
    Cluster().up()

    cloud.delete_node(cloud.nodes[0])

    assert not {"disks", "networkInterfaces", "publicIPAddresses"} & set(kinds(cloud))


def test_a_group_that_is_still_being_deleted_is_waited_for(cloud):
    cluster = Cluster()
    cluster.bootstrap()
    (group,) = cloud.store.under("/subscriptions", "resourceGroups")
    group["properties"]["provisioningState"] = "Deleting"
    cloud.inject(faults.before(lambda: cloud.groups.empty(group)), nth=3)

    cluster.up()

    assert len(cloud.nodes) == 1


def test_contributor_on_one_group_is_enough(cloud):
    cloud.role, cloud.role_scope = "Contributor", cloud.add_resource("team")

    cluster = Cluster(SHARED).up()
    cluster.stop()
    cluster.down()

    assert cloud.holdings() == []
    assert not called(cloud, "roleAssignments")


def test_a_misspelt_group_is_not_created(cloud):
    with pytest.raises(Unsupported, match="'team' does not exist"):
        offers(SHARED)
