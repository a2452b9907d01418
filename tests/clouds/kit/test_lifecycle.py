"""The kit's rules, on a cloud that is a list in memory."""

import itertools
import time
from dataclasses import replace

import pytest

from sky_ext import errors
from sky_ext.provision import kit, retry
from sky_ext.provision.instances import Endpoint, InstanceInfo, ProvisionConfig
from sky_ext.provision.instances import InstanceState as State
from sky_ext.provision.retry import Throttled, Transient


class Memory(kit.Primitives):
    cloud = "Memory"
    poll_gap = 0.02

    def __init__(self):
        super().__init__("train", {"num_nodes": 2})
        self.held, self.numbers = [], itertools.count(1)
        self.lifecycle = kit.Lifecycle(lambda name, provider: self)

    def nodes(self):
        return list(self.held)

    def create(self, rank, config=None):
        key = str(next(self.numbers))
        info = InstanceInfo(key, "127.0.0.1", (Endpoint("127.0.0.1", 22),))
        shape = {"state": State.RUNNING, "reason": "on", "hourly_cost": 2, "info": info}
        self.held.append(kit.Node(id=key, cluster=self.name, rank=rank, **shape))
        return key

    def delete(self, node):
        self.held.remove(node)

    def start(self, node, config):
        self.set(node.rank, State.RUNNING)

    def stop(self, node):
        self.set(node.rank, State.STOPPED)

    def set(self, rank, state):
        changes = {"state": state, "reason": state.value}
        self.held = [replace(each, **changes) if each.rank == rank else each for each in self.held]

    def run(self, count=2, **options):
        config = ProvisionConfig(self.provider, {}, count, **options)
        return self.lifecycle.run_instances("", "train", self.name, config)

    def wait(self, state=State.RUNNING, timeout=30, progress=lambda statuses: None):
        self.lifecycle.wait_instances("", self.name, state, self.provider, timeout, progress)

    def down(self):
        self.lifecycle.terminate_instances(self.name, self.provider)


@pytest.fixture
def cloud(monkeypatch):
    monkeypatch.setattr(kit.create, "LAG", 0)
    memory = Memory()
    memory.one_at_a_time = True
    return memory


def failing(function, error, when):
    def call(*arguments):
        if when():
            raise error
        return function(*arguments)

    return call


def test_converging_resumes_creates_the_rest_and_drops_the_younger_twin(cloud):
    head, _twin = cloud.create(0), cloud.create(0)
    cloud.set(0, State.STOPPED)

    record = cloud.run()

    assert (record.resumed_instance_ids, record.created_instance_ids) == ((head,), ("3",))
    assert [(node.id, node.state) for node in cloud.held] == [
        (head, State.RUNNING),
        ("3", State.RUNNING),
    ]


def test_once_setup_has_begun_nothing_is_deleted_or_replaced_nor_started_in_vain(cloud):
    cloud.create(0), cloud.create(0)
    cloud.set(0, State.STOPPED)

    with pytest.raises(errors.BadHost, match="no longer has worker1 of 'train'"):
        cloud.run(create_missing=False)
    assert [node.state for node in cloud.held] == [State.STOPPED] * 2

    cloud.run(count=1, create_missing=False)
    assert len(cloud.held) == 2


@pytest.mark.parametrize(
    ("error", "sent"), [(Transient, 3), (Throttled, 1), (errors.LowBalance, 1)]
)
def test_a_create_is_sent_again_only_when_in_doubt(cloud, error, sent):
    calls = []
    cloud.create = failing(None, error("no"), lambda: not calls.append(1))

    with pytest.raises(error):
        cloud.run()
    assert len(calls) == sent


def test_a_lost_create_is_found_through_an_outage(cloud):
    create, listings = cloud.create, itertools.count()
    cloud.create = failing(None, Transient("502"), lambda: create(0))
    cloud.nodes = failing(cloud.nodes, Transient("502"), lambda: next(listings) in (1, 2))

    assert cloud.run(count=1).head_instance_id == "1"
    assert len(cloud.held) == 1


def test_the_wait_shows_an_outage_and_rides_it_out(cloud):
    cloud.run()
    over, shown = time.monotonic() + 0.2, []
    cloud.nodes = failing(cloud.nodes, Transient("HTTP 502"), lambda: time.monotonic() < over)

    cloud.wait(progress=shown.append)

    assert [status.reason for status in shown[0].values()] == ["HTTP 502"]
    assert set(shown[-1]) == {"1", "2"}


@pytest.mark.parametrize("state", [State.RUNNING, State.STOPPED])
def test_an_outage_that_outlasts_the_deadline_is_never_a_bad_host(cloud, state):
    cloud.nodes = failing(None, Transient("HTTP 502"), lambda: True)

    with pytest.raises(errors.CloudUnreachable, match=f"Not {state.value} .* HTTP 502"):
        cloud.wait(state, timeout=0.1)


def test_addresses_are_read_through_a_short_outage(cloud):
    cloud.run()
    listings = itertools.count()
    cloud.nodes = failing(cloud.nodes, Transient("HTTP 502"), lambda: next(listings) < 2)

    info = cloud.lifecycle.get_cluster_info("", cloud.name, cloud.provider)

    assert [node.instance_id for node in info.instances] == ["1", "2"]


def test_a_rejected_key_is_no_outage(cloud):
    cloud.nodes = failing(None, errors.CredentialsRejected("401"), lambda: True)

    with pytest.raises(errors.CredentialsRejected):
        cloud.wait()


@pytest.mark.parametrize(
    ("state", "error"),
    [
        (State.FAILED, errors.BadHost),
        (State.STOPPED, errors.BadHost),
        (State.PREEMPTED, errors.OfferUnavailable),
        (State.UNKNOWN, errors.WaitTimeout),
    ],
)
def test_a_state_is_either_dead_or_slow(cloud, state, error):
    cloud.run()
    cloud.set(1, state)

    with pytest.raises(errors.CloudError, match=rf"worker1 \(instance 2\).* {state.value}") as got:
        cloud.wait(timeout=0.05)
    assert type(got.value) is error


def test_a_cluster_that_has_lost_a_node_stops_but_one_that_is_gone_is_not_called_stopped(cloud):
    cloud.run(count=1)
    cloud.lifecycle.stop_instances(cloud.name, cloud.provider)
    cloud.wait(State.STOPPED)

    cloud.down()
    with pytest.raises(errors.BadHost, match="vanished from Memory"):
        cloud.wait(State.STOPPED)


def test_a_delete_that_no_listing_confirms_is_not_believed(cloud):
    cloud.run()
    cloud.nodes = failing(cloud.nodes, errors.CloudError("HTTP 400"), lambda: not cloud.held)

    with pytest.raises(errors.TeardownIncomplete, match=r"head \(instance 1, \$2.00/h\): HTTP 400"):
        cloud.down()


def test_a_create_is_sent_again_only_after_a_look_that_worked(cloud, monkeypatch):
    monkeypatch.setattr(retry, "OUTAGE", 0)
    calls = []
    cloud.create = failing(None, Transient("502"), lambda: not calls.append("create"))
    cloud.nodes = failing(
        cloud.nodes, Transient("502"), lambda: calls.append("list") or calls.count("create") == 2
    )

    with pytest.raises(errors.CloudUnreachable):
        cloud.run()
    assert calls == ["list", "create", "list", "create", "list"]


@pytest.mark.parametrize("repeat_is_refused", [False, True])
def test_a_create_that_lands_late_leaves_one_node(cloud, repeat_is_refused):
    create, attempts = cloud.create, itertools.count()

    def late(rank, config):
        if next(attempts) == 0:
            raise Transient("504")
        create(rank)  # The first attempt lands only now.
        if repeat_is_refused:
            raise errors.OfferUnavailable("taken")
        return create(rank)

    cloud.create = late

    record = cloud.run(count=1)

    assert [node.id for node in cloud.held] == [record.head_instance_id]


def test_an_outage_between_the_create_and_equipping_is_ridden_out(cloud):
    equipped, attempts = [], itertools.count()
    cloud.equip = failing(
        lambda ids, config: equipped.extend(ids), Transient("502"), lambda: next(attempts) < 2
    )

    cloud.run()

    assert equipped == ["1", "2"]


def test_a_node_that_vanishes_or_is_never_listed_ends_the_wait(cloud):
    with pytest.raises(errors.BadHost, match="2 of the instances vanished"):
        cloud.wait()

    cloud.run()
    cloud.set(1, State.PENDING)
    with pytest.raises(errors.BadHost, match=r"worker1 \(instance 2\) vanished"):
        cloud.wait(progress=lambda statuses: cloud.held.pop())


def test_workers_are_stopped_and_deleted_without_the_head(cloud):
    cloud.run()

    cloud.lifecycle.stop_instances(cloud.name, cloud.provider, worker_only=True)
    assert [node.state for node in cloud.held] == [State.RUNNING, State.STOPPED]
    cloud.lifecycle.terminate_instances(cloud.name, cloud.provider, worker_only=True)
    assert [node.rank for node in cloud.held] == [0]


def refusing_the_head(function, error):
    return lambda node: failing(function, error, lambda: node.rank == 0)(node)


def test_a_refused_stop_does_not_keep_the_other_node_running(cloud):
    cloud.run()
    cloud.stop = refusing_the_head(cloud.stop, errors.CredentialsRejected("403"))

    with pytest.raises(errors.CredentialsRejected):
        cloud.lifecycle.stop_instances(cloud.name, cloud.provider)
    assert [node.state for node in cloud.held] == [State.RUNNING, State.STOPPED]


def test_a_refused_delete_stops_no_other_and_the_survivor_is_named_with_its_cost(cloud):
    cloud.run()
    delete, cloud.delete = cloud.delete, refusing_the_head(cloud.delete, Transient("HTTP 503"))

    with pytest.raises(errors.TeardownIncomplete, match=r"head \(instance 1, \$2.00/h\): HTTP 503"):
        cloud.down()
    assert [node.rank for node in cloud.held] == [0]

    cloud.delete = delete
    cloud.down()
    assert cloud.held == []


def test_a_delete_that_is_accepted_but_not_carried_out_is_not_believed(cloud, monkeypatch):
    monkeypatch.setattr(kit.delete, "TIMEOUT", 0.05)
    cloud.run()
    cloud.delete = lambda node: None

    with pytest.raises(errors.TeardownIncomplete, match="Memory still lists it"):
        cloud.down()


def test_a_package_keeps_its_own_functions_and_gets_a_stop_only_if_it_can_stop():
    class Unstoppable(Memory):
        stop = kit.Primitives.stop

    package, without_stop = {"run_instances": print}, {}

    kit.Lifecycle(Memory).export(package)
    kit.Lifecycle(Unstoppable).export(without_stop)

    assert package["run_instances"] is print
    assert package.keys() - without_stop.keys() == {"stop_instances"}
