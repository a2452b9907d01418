"""Several nodes, as an Instant Cluster."""

import pytest

from sky_ext.errors import BadHost, OfferUnavailable, TeardownIncomplete, Unsupported, WaitTimeout
from sky_ext.provision import runpod as provisioner
from sky_ext.provision.instances import InstanceState
from sky_ext.provision.offers import Feature
from tests.clouds.runpod.conftest import offers, prepare, prepare_cluster
from tests.fakes import faults
from tests.fakes.waiting import eventually

pytestmark = pytest.mark.slow


def test_members_come_by_rank_and_reach_each_other_over_the_fabric(cloud):
    cloud.boot_delay = 0.3
    launch = prepare_cluster().up()
    head, worker = cloud.pods

    info = launch.info()

    assert [node.instance_id for node in info.instances] == [head.id, worker.id]
    assert [node.internal_ip for node in info.instances] == ["10.65.0.2", "10.65.0.3"]
    assert info.envs["NCCL_SOCKET_IFNAME"] == "ens1"
    assert launch.run().head_instance_id == head.id
    eventually(lambda: "sky-ext: ready" in worker.machine.console())
    peer = tuple(info.instances[1].peer_ssh)
    banner = f"import socket; print(socket.create_connection({peer}).recv(4))"
    assert "SSH-" in head.machine.run(f'python3 -c "{banner}"')

    launch.down()
    assert cloud.holdings() == []


def test_a_cluster_is_quoted_at_the_cluster_price_with_its_date(idle_cloud):
    launch = prepare_cluster()
    launch.run()

    assert (launch.offer.price, launch.offer.price_date) == (8 * 4.79, "2026-11-09")
    rates = [status.hourly_cost for status in launch.query().values()]
    assert rates == pytest.approx([launch.offer.node_cost] * 2)


def test_the_cluster_price_follows_a_dearer_pod_price_or_the_users_word(cloud):
    cloud.gpus["NVIDIA H100 80GB HBM3"].secure = 5.0

    assert offers("H100", 8, num_nodes=2)[0].price == 40
    assert offers("H100", 8, {"cluster_gpu_price": 5.5}, num_nodes=2)[0].price == 44


def test_a_cluster_says_that_it_can_neither_stop_nor_guard_itself(idle_cloud):
    launch = prepare_cluster()
    launch.run()

    assert set(launch.offer.lacks) == {Feature.STOP, Feature.SELF_STOP, Feature.SELF_DELETE}
    with pytest.raises(Unsupported, match="cannot stop an Instant Cluster"):
        launch.stop()
    with pytest.raises(Unsupported, match="only as a whole"):
        provisioner.terminate_instances(launch.name, launch.provider, worker_only=True)
    assert len(idle_cloud.pods) == 2


def test_members_without_a_rank_are_not_ready(cloud):
    launch = prepare_cluster()
    launch.run()
    cloud.pods[1].placed = False

    with pytest.raises(WaitTimeout, match="no rank or cluster address yet"):
        launch.wait(timeout=0.1)


@pytest.mark.parametrize("room", [0, 1])
def test_a_half_placed_cluster_is_visible_and_deleted_as_a_group(cloud, room):
    cloud.cluster_room = room
    launch = prepare_cluster()
    launch.run()

    with pytest.raises(WaitTimeout, match=f"{room} of 2 pods exist"):
        launch.wait(timeout=0.2)
    assert len(launch.query()) == 1
    launch.down()

    assert cloud.holdings() == []
    assert {call.name for call in cloud.calls if call.kind == "delete"} == {
        "DELETE /v2/clusters/{id}"
    }


def test_a_member_that_vanishes_ends_the_wait(idle_cloud):
    launch = prepare_cluster()
    launch.run()
    worker = idle_cloud.pods[1]

    with pytest.raises(BadHost, match=worker.id):
        launch.wait(progress=lambda _: idle_cloud.delete_node(worker))


def test_down_waits_for_members_that_outlast_their_cluster(idle_cloud):
    launch = prepare_cluster()
    launch.run()
    idle_cloud.delete_delay = 0.4

    launch.down()

    assert idle_cloud.holdings() == []


def test_a_refused_delete_names_every_member_that_still_bills(idle_cloud):
    launch = prepare_cluster()
    launch.run()
    idle_cloud.inject(faults.status(500), on="delete", times=None)

    with pytest.raises(TeardownIncomplete, match="HTTP 500") as raised:
        launch.down()

    assert all(f"pod {pod.id}, $38.33/h" in raised.value.message for pod in idle_cloud.pods)


def test_a_lost_reply_gives_one_cluster(idle_cloud):
    idle_cloud.inject(faults.lost_reply(), on="create")

    prepare_cluster().run()

    assert len(idle_cloud.account.clusters) == 1


def test_the_accounts_spend_cap_is_reported_in_runpods_words(cloud):
    with pytest.raises(OfferUnavailable, match="spend limit"):
        prepare("H100-SXM", 8, num_nodes=3).run()


def test_a_poll_costs_no_more_calls_for_more_members(idle_cloud):
    launch, polls = prepare("A100-80GB-SXM", 8, num_nodes=4), []
    launch.run()
    idle_cloud.calls.clear()

    with pytest.raises(WaitTimeout):
        launch.wait(timeout=0.2, progress=polls.append)

    assert len(idle_cloud.calls) == 3 * len(polls) + 1  # and the log, for the reason
    assert {status.state for status in polls[0].values()} == {InstanceState.RUNNING}
