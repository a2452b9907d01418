"""The controller's work for services: one step for each, over and over, and their replicas' own.

A step holds nothing that a crash could lose. Starting and deleting a replica take minutes, so
each is a piece of work by itself, which follows from the stage that a step has given the replica.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

from sky_ext import errors
from sky_ext.cluster.unattended import holding
from sky_ext.events import ignore
from sky_ext.serve import (
    autoscaler,
    budget,
    files,
    health,
    replicas,
    rollout,
    stations,
    teardown,
    views,
)
from sky_ext.state import gateways, keepers, rentals, services
from sky_ext.state.services import ServiceRecord, Stage, Traffic

_GAP = 0.5
_LONGEST_PAUSE = 15.0
_QUIET_TRIES = 1  # a connection that comes back at once is no problem to tell of


def work(awake: list[ServiceRecord]) -> dict[str, Callable[[], None]]:
    pieces: dict[str, Callable[[], None]] = {}
    for service in awake:
        pieces[f"serve {service.name} {service.id}"] = partial(watch, service)
        may_rent = not (service.problem or service.asleep)
        for replica in service.live:
            if replica.not_before > time.time():
                continue
            if replica.stage is Stage.ENDING:
                pieces[f"end {replica.cluster}"] = partial(
                    replicas.keep_ending, service, replica.id
                )
            elif replica.stage is Stage.PREPARING or (replica.stage is Stage.RENTING and may_rent):
                pieces[f"start {replica.cluster}"] = partial(replicas.start, service, replica.id)
    return pieces


def watch(service: ServiceRecord) -> None:
    failures = 0
    with suppress(services.ServiceNotFound), closing(stations.Station(service)) as station:
        while not (service := services.current(service)).dormant:
            try:
                step(service, station)
                failures = 0
            except services.ServiceNotFound:
                raise
            except errors.SkyExtError as error:
                if (failures := failures + 1) > _QUIET_TRIES:
                    report = error.report if isinstance(error, stations.Troubled) else None
                    with suppress(errors.StateError):
                        _decide(service, report, error.message)
            time.sleep(min(_GAP * 2 ** min(max(failures - _QUIET_TRIES, 0), 10), _LONGEST_PAUSE))


def step(service: ServiceRecord, station: stations.Station) -> None:
    """Raises if the gateway has a problem."""
    if not service.ending and _is_dismissed(service):
        files.say(service, "One of its machines was taken down, so the service ends.")
        service = teardown.begin(service)
    if service.ending:
        if not service.live:
            teardown.finish(service, ignore)
    elif _is_over(service):
        _rest(service, station)
    else:
        _decide(service, station.sync(), "")


def _decide(service: ServiceRecord, report: dict[str, Any] | None, problem: str) -> None:
    """A gateway with a problem gets no new replicas, but losses and limits count as ever."""
    heard = report["replicas"] if report else None
    seen = health.ask_clouds(service, heard or {})
    taken, now = {rental.name for rental in rentals.present()}, time.time()
    with services.changing(service) as fresh:
        if fresh.ending or _is_dismissed(fresh):  # or a `down` could be taken for a loss
            return
        if problem and fresh.port != service.port:  # It has been moved since.
            return
        before, fresh.problem = views.story(fresh), problem
        health.take(fresh, heard, seen, now)
        if report and not problem:
            _follow_load(fresh, report, now)
        fresh.reached = budget.reached(fresh, now)
        for replica in fresh.live if fresh.reached else ():
            rollout.end(replica)
        for replica in fresh.kept:
            if replica.cluster not in taken:
                replicas.close(fresh, replica)
        rollout.balance(fresh, taken, now)
        fresh.slots = stations.slots_for(fresh)
        unneeded = rollout.prune(fresh)
        for subject, sentence in views.story(fresh).items():
            if before.get(subject) != sentence:
                files.say(service, sentence)
    for held in unneeded:
        holding.release(held)


def _follow_load(service: ServiceRecord, report: dict[str, Any], now: float) -> None:
    service.rate, service.in_flight = report["rate"], report["in_flight"]
    service.recent = Traffic(**report["recent"])
    heard = [report["replicas"].get(str(each.id)) for each in service.live if each.is_active]
    autoscaler.wake(service, report["last_load"], sum(bool(one and one["health"]) for one in heard))
    if (version := service.current) and version.proven and not service.asleep:
        autoscaler.follow(service, version.spec.scaling, now)


def _is_over(service: ServiceRecord) -> bool:
    return bool(service.reached or not service.current) and not service.live


def _is_dismissed(service: ServiceRecord) -> bool:
    clusters = {replica.cluster for replica in service.live}
    if service.gateway:
        if not (gateway := gateways.named(service.gateway)):
            return True
        clusters.add(gateway.cluster)
    return any(keeper.dismissed for name, keeper in keepers.every().items() if name in clusters)


def _rest(service: ServiceRecord, station: stations.Station) -> None:
    """The station stays, to tell callers why they get no answer."""
    with suppress(errors.NodeError, errors.CloudError, errors.ClusterError):
        station.sync()
    with services.changing(service) as fresh:
        if _is_over(fresh) and not fresh.ending:
            fresh.dormant, fresh.rate, fresh.in_flight, fresh.recent = True, 0.0, 0.0, Traffic()
