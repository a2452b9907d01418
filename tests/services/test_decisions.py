"""Scaling and rollouts, on records alone and with a clock that the test sets."""

import pytest

from sky_ext.offers import Offer, OfferRequest
from sky_ext.planner.model import Choice, Plan
from sky_ext.serve import autoscaler, health, placing, rollout
from sky_ext.state import services
from sky_ext.state.services import Fate, ServiceRecord, Stage, Version
from sky_ext.task.model import Limits, Task
from sky_ext.task.service_spec import Scaling, ServiceSpec
from sky_ext.task.stored import HeldTask, StoredTask


def add_version(service, blue_green=False, **scaling):
    spec, number = ServiceSpec(80, scaling=Scaling(**scaling)), len(service.versions) + 1
    version = Version(number, HeldTask(StoredTask(Task()), ""), spec, str(number), 1.0, 2.0, 2.0)
    version.waits_for_switch = blue_green
    service.versions.append(version)
    rollout.balance(service, (), 0)
    return service


def started(**scaling):
    service = add_version(ServiceRecord("web", "id", None, 1), **scaling)
    return hears(service, "ready", *(each.id for each in service.replicas))


def hears(service, word, *ids):
    for each in ids:
        service.replica(each).stage = Stage.RUNNING
    health.take(service, {str(each): {"health": word, "detail": ""} for each in ids}, {}, 0)
    rollout.balance(service, (), 0)
    return service


def active(service):
    return {each.id: each.version for each in service.replicas if each.is_active}


def serving(service):
    return [each.id for each in service.live if each.ready and service.serves(each)]


def test_the_load_must_last_for_the_delay_except_from_zero():
    service = started(least=0, most=9, rate=2, in_flight=4, spare=1, max_hourly_cost=7.5)
    version = service.current

    for now, rate, in_flight, needed, target in [
        (0, 5, 0, 1, 2),
        (299, 1, 0, 1, 2),
        (300, 5, 0, 1, 2),
        (600, 5, 13, 4, 5),
        (601, 99, 0, 4, 5),
        (901, 99, 0, 9, 7),
        (902, 0, 0, 9, 7),
        (2101, 0, 0, 9, 7),
        (2102, 0, 0, 0, 1),
        (2103, 0.01, 0, 1, 2),
    ]:
        service.rate, service.in_flight = rate, in_flight
        autoscaler.follow(service, version.spec.scaling, now)
        assert (service.needed, autoscaler.target(service, version)) == (needed, target), now


def test_a_rolling_update_runs_one_extra_replica_and_never_serves_with_fewer():
    service = add_version(started(least=3, most=3), least=3, most=3)

    assert active(service) == {1: 1, 2: 1, 3: 1, 4: 2}
    for new, (count, now_serving) in {
        4: (4, [1, 2, 4]),
        5: (4, [1, 4, 5]),
        6: (3, [4, 5, 6]),
    }.items():
        hears(service, "ready", new)
        assert (len(active(service)), serving(service)) == (count, now_serving)


def test_blue_green_switches_at_once_and_is_given_up_if_it_cannot_fill_its_ranks():
    service = add_version(started(least=2, most=2), blue_green=True, least=2, most=2)
    assert serving(hears(service, "ready", 3)) == [1, 2]
    assert serving(hears(service, "ready", 4)) == [3, 4]

    hears(add_version(service, blue_green=True, least=2, most=2), "ready", 5)
    hears(hears(service, "exited", 6), "exited", 7)

    assert (active(service), service.in_force.number) == ({3: 2, 4: 2}, 2)


def test_an_update_to_no_replicas_retires_the_old_ones():
    assert active(add_version(started(), least=0, most=0)) == {}


def test_a_proven_version_is_retried_ever_more_slowly():
    service, pauses = started(), []

    for replica in range(1, 6):
        pauses.append(hears(service, "exited", replica).replica(replica + 1).not_before)

    assert pauses == [0, 2, 4, 8, 16]


def test_a_silent_replica_is_kept_while_its_cloud_cannot_be_asked_either():
    service, silent = started(), {"1": {"health": ""}}

    for now in (1, 9000):
        health.take(service, silent, {1: health.Sight.UNKNOWN}, now)
    assert (active(service), serving(service)) == ({1: 1}, [])
    health.take(service, silent, {1: health.Sight.RUNNING}, 9181)
    assert service.replica(1).fate is Fate.UNHEALTHY


@pytest.mark.parametrize("base", [0, 1])
def test_on_demand_replicas_are_the_base_and_cover_for_refused_spot(base):
    service = started(least=3, most=3, on_demand=base, covers_spot=True)
    hears(service, "restarted", 1).replica(4).refusals = 1

    hears(hears(service, "starting"), "ready", 5)
    assert sum(each.on_demand for each in service.live if each.is_active) == base + 1
    hears(service, "ready", 4)
    assert sum(each.on_demand for each in service.live if each.is_active) == base


def test_spot_replicas_spread_and_share_the_cap(tmp_path, monkeypatch):
    monkeypatch.setenv("SKY_EXT_HOME", str(tmp_path))
    service = started(least=2, most=2, spreads_spot=True, max_hourly_cost=2.5)
    service.replica(1).place = "cloud/a"
    hears(hears(service, "restarted", 1), "restarted", 2)
    services.add(service)
    prices = {"a": 1.0, "b": 1.1, "c": 1.2, "d": 1.9}
    choices = [Choice(Offer("cloud", "t", *each), OfferRequest()) for each in prices.items()]

    plans = [placing.amend(service, each, Plan(tuple(choices), 9, Limits())) for each in (3, 4)]

    assert [(plan.choices[0].offer.region, plan.ceiling) for plan in plans] == [
        ("b", 1.25),
        ("c", 1.25),
    ]
