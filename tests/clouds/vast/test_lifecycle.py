"""Listing, stopping, resuming and destroying, with nothing billing unseen."""

import pytest

from sky_ext import names
from sky_ext.errors import CloudError, CloudUnreachable, OfferUnavailable
from sky_ext.provision import retry
from sky_ext.provision import vast as provisioner
from sky_ext.provision.instances import InstanceState as State
from sky_ext.provision.vast import api
from tests.clouds.vast.conftest import LIST, Rental, calls, wanting
from tests.fakes import faults
from tests.fakes.waiting import eventually


def clusters():
    return provisioner.list_clusters(provisioner.Settings())


def stopped(vast, request=None):
    rental = Rental(request).up(vast)
    rental.stop()
    rental.wait(State.STOPPED)
    return rental


def test_sixty_instances_over_three_pages_are_all_seen(quick):
    others = [names.on_cloud(f"job{number}", "ffffffff") for number in range(57)]
    quick.add_other_instances([None, "my notebook", *(names.node(name, 0) for name in others)])
    rental = Rental()
    rental.run()
    quick.calls.clear()

    assert {cluster.name_on_cloud for cluster in clusters()} == {*others, rental.name}
    assert len(quick.calls) == len(calls(quick, LIST)) == 3

    rental.terminate()
    assert quick.nodes == [] and len(quick.other_rows) == 59


@pytest.mark.parametrize(
    "fault",
    [
        faults.status(200, {"success": False, "msg": "try later"}),
        faults.status(200, {"success": True, "instances": None, "next_token": None}),
        faults.status(200, {"success": True, "instances": []}),
        faults.status(200, {"instances": [], "next_token": None, "total_instances": 31}),
        faults.status(200, {"instances": [], "next_token": "again"}),
        faults.status(410, {"error": "deprecated_endpoint"}),
        faults.status(429, "Too Many Requests"),
        faults.garbled(),
    ],
)
def test_a_bad_second_page_is_an_error_and_never_an_empty_cluster(quick, fault):
    quick.add_other_instances([None] * 30)
    rental = Rental()
    rental.run()
    quick.inject(fault, on=lambda call: "after_token" in call.request.query, times=None)

    for call in (rental.statuses, rental.terminate):
        with pytest.raises(CloudError):
            call()


def test_an_instance_that_was_relabelled_in_the_console_is_still_ours(quick):
    rental = Rental()
    rental.run()
    quick.nodes[0].label = "my favourite"

    assert rental.status.rank == 0
    rental.terminate()
    assert quick.holdings() == []


def test_a_listed_cluster_has_its_cost_and_all_that_it_takes_to_delete_it(quick):
    rental = Rental(wanting(num_nodes=2)).up(quick)

    (cluster,) = clusters()

    costs = [status.hourly_cost for status in cluster.instances.values()]
    assert costs == pytest.approx([rental.offer.node_cost] * 2, abs=0.002)
    provisioner.terminate_instances(cluster.name_on_cloud, cluster.provider_config)
    assert quick.holdings() == []


def test_each_of_vasts_states_is_read_for_what_it_bills(quick):
    quick.spoil_next(never_starts=True)
    rental = Rental()
    rental.run()

    for actual, current, intended, state in [
        (None, "running", "running", State.PENDING),
        ("created", "running", "running", State.PENDING),
        ("rebooting", "running", "running", State.PENDING),
        ("running", "running", "running", State.RUNNING),
        ("running", "running", "stopped", State.STOPPING),
        ("exited", "running", "stopped", State.STOPPING),
        ("exited", "stopped", "stopped", State.STOPPED),
        ("stopped", "stopped", "stopped", State.STOPPED),
        ("offline", "stopped", "stopped", State.STOPPED),
        ("exited", "stopped", "running", State.PENDING),
        ("exited", "running", "running", State.HALTED),
        ("frozen", "running", "frozen", State.HALTED),
        ("offline", "running", "running", State.FAILED),
        ("running", "unloaded", "running", State.DELETING),
        ("hibernating", "running", "running", State.UNKNOWN),
    ]:
        node = quick.nodes[0]
        node.actual, node.current, node.intended = actual, current, intended
        assert rental.status.state is state, (actual, current, intended)
    assert "hibernating" in rental.status.reason


def test_a_stopped_instance_costs_its_disk_although_vast_shows_the_full_price(quick):
    rental = stopped(quick)

    assert (rental.status.state, rental.status.reason) == (State.STOPPED, "exited")
    assert rental.status.hourly_cost == pytest.approx(rental.offer.stopped_price)
    quick.nodes[0].overrides["instance"] = None
    assert rental.status.hourly_cost == pytest.approx(rental.offer.stopped_price)


def test_a_start_keeps_the_disk_and_has_new_addresses(quick):
    rental = Rental().up(quick)
    rental.ssh("echo kept >~/sky_workdir/file")
    before = rental.head
    rental.stop()
    rental.wait(State.STOPPED)

    assert rental.run(create_missing=False).resumed_instance_ids == (before.instance_id,)
    rental.wait()
    rental.until_booted(quick)

    assert rental.head.ssh[0] != before.ssh[0] and rental.head.started != before.started
    assert rental.ssh("cat ~/sky_workdir/file") == "kept\n"


def test_a_start_that_vast_queues_is_cancelled_and_never_bills_later(quick):
    rental = stopped(quick)
    (node,) = quick.nodes
    node.gpu_taken = True

    with pytest.raises(OfferUnavailable, match=r"Another renter.*cancelled"):
        rental.run(create_missing=False)

    quick.free_gpu(node)
    assert not quick.is_billing(node) and rental.status.state is State.STOPPED


def test_a_queued_start_that_could_not_be_cancelled_is_said_and_shown(quick):
    rental = stopped(quick)
    (node,) = quick.nodes
    node.gpu_taken = True
    quick.inject(faults.status(503), on="stop", times=None)

    with pytest.raises(CloudError, match=r"(?s)still queued.*sky-ext stop"):
        rental.run(create_missing=False)
    assert rental.status.state is State.PENDING and "start queued" in rental.status.reason

    quick.clear_faults()
    rental.stop()
    quick.free_gpu(node)
    assert not quick.is_billing(node)


def test_an_outbid_instance_is_shown_as_such_until_a_stop_keeps_it_from_resuming(quick):
    rental = Rental(wanting(spot=True)).up(quick)
    (node,) = quick.nodes
    quick.outbid(node)

    assert rental.status.state is State.PREEMPTED
    assert "it may resume by itself" in rental.status.reason

    rental.stop()
    quick.free_gpu(node)
    assert rental.status.state is State.STOPPED and not quick.is_billing(node)


def test_a_bid_that_was_stopped_and_started_can_be_seen_outbid_again(quick):
    rental = stopped(quick, wanting(spot=True))
    rental.run(create_missing=False)
    rental.wait()
    quick.outbid(quick.nodes[0])
    assert rental.status.state is State.PREEMPTED

    quick.free_gpu(quick.nodes[0])
    eventually(lambda: rental.status.state is State.RUNNING)


def test_more_destroys_at_once_than_there_are_retries_all_get_their_turn(quick, monkeypatch):
    monkeypatch.setattr(retry, "ATTEMPTS", 5)
    quick.spoil_next(8, never_starts=True)
    rental = Rental(wanting(num_nodes=8))
    rental.run()
    quick.gaps["DELETE /api/v0/instances/{id}/"], api.GAPS["destroy"] = 0.05, 0.1

    rental.terminate()

    assert quick.holdings() == []


def test_destroying_is_safe_to_repeat_even_when_the_reply_is_lost(quick):
    rental = Rental()
    rental.run()
    quick.inject(faults.lost_reply(), on="delete")

    rental.terminate()
    rental.terminate()

    assert quick.holdings() == []


def test_a_call_that_hangs_ends(quick, monkeypatch):
    monkeypatch.setattr("sky_ext.provision.vast.api.TIMEOUT", 0.05)
    quick.inject(faults.hang(), times=None)

    with pytest.raises(CloudUnreachable, match="No answer from Vast"):
        clusters()
