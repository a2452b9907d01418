"""Finding what the subscription holds. "Could not ask" never means "gone"."""

import pytest

from sky_ext.errors import CloudError, CloudUnreachable
from sky_ext.provision.azure import Settings, list_clusters
from sky_ext.provision.instances import InstanceState as State
from tests.clouds.azure.conftest import Cluster
from tests.fakes import faults


def test_the_listing_has_every_cluster_with_its_cost_and_leftovers_in_four_calls(cloud):
    cloud.add_resource("sx-notes", "Microsoft.Compute/disks/sx-old-0123abcd-456789-head-disk-copy")
    shared = Cluster({"resource_group_vm": "SX-Notes"}).up()
    own, empty = Cluster(num_nodes=2).up(), Cluster()
    empty.bootstrap()
    cloud.calls.clear()

    found = {each.name_on_cloud: each for each in list_clusters(Settings())}

    assert len(cloud.calls) == 4
    assert found.keys() == {shared.name, own.name, empty.name}
    assert list(found[own.name].instances.values()) == own.statuses()
    assert own.statuses()[1].hourly_cost == pytest.approx(own.offer.node_cost, abs=1e-5)
    assert f"resource group {empty.name}" in found[empty.name].leftovers
    assert f"disk {shared.name}-head-disk" in found[shared.name].leftovers
    for each in (shared, own, empty):
        each.provider = found[each.name].provider_config
        each.down()
    assert cloud.holdings() == []


def test_the_listing_follows_pages_and_asks_for_power_states_that_it_lacks(cloud):
    cluster = Cluster(num_nodes=2).up()
    cloud.page_size, cloud.lists_power = 1, False

    (found,) = list_clusters(Settings())

    assert [each.state for each in found.instances.values()] == [State.RUNNING] * 2
    assert len(cluster.info()) == 2


@pytest.mark.parametrize(
    "fault",
    [
        faults.status(200, {}),
        faults.status(200, {"value": None}),
        faults.status(404, "<html>"),
        faults.status(404, {"error": {"code": "SubscriptionNotFound"}}),
        faults.status(400, {"error": {"code": "BadRequest"}}),
        faults.garbled(),
        faults.html_502(),
    ],
)
def test_a_listing_that_fails_is_never_an_empty_one(cloud, fault):
    cluster = Cluster()
    cloud.inject(fault, times=None)

    for ask in (cluster.statuses, cluster.down, lambda: list_clusters(Settings())):
        with pytest.raises(CloudError):
            ask()


def test_a_listing_that_fails_on_a_later_page_is_an_error(cloud):
    cluster = Cluster(num_nodes=2).up()
    cloud.page_size = 1
    cloud.inject(faults.status(500), lambda call: "$skiptoken" in call.request.query, times=None)

    with pytest.raises(CloudUnreachable):
        cluster.statuses()
