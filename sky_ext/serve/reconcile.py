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
from sky_ext.serve import autoscaler, files, health, replicas, rollout, stations, teardown, views
from sky_ext.state import gateways, keepers, rentals, services
from sky_ext.state.services import ServiceRecord, Stage

_GAP = 0.5
_LONGEST_PAUSE = 15.0
_QUIET_TRIES = 1  # a connection that comes back at once is no problem to tell of


def work(awake: list[ServiceRecord]) -> dict[str, Callable[[], None]]:
    pieces: dict[str, Callable[[], None]] = {}
    for service in awake:
        pieces[f"serve {service.name} {service.id}"] = partial(watch, service)
        for replica in service.live:
            if replica.not_before > time.time():
                continue
            if replica.stage is Stage.ENDING:
                pieces[f"end {replica.cluster}"] = partial(
                    replicas.keep_ending, service, replica.id
                )
            elif replica.stage in (Stage.RENTING, Stage.PREPARING) and not service.problem:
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
                    _note_problem(service, error.message)
            time.sleep(min(_GAP * 2 ** min(max(failures - _QUIET_TRIES, 0), 10), _LONGEST_PAUSE))


def step(service: ServiceRecord, station: stations.Station) -> None:
    """With no word from the gateway it raises, and so rents nothing that could not be reached."""
    if not service.ending and _is_dismissed(service):
        files.say(service, "One of its machines was taken down, so the service ends.")
        service = teardown.begin(service)
    if service.ending:
        if not service.live:
            teardown.finish(service, ignore)
    elif not (service.current or service.live):
        _rest(service)
    else:
        _decide(service, station.sync())


def _decide(service: ServiceRecord, report: dict[str, Any]) -> None:
    seen = health.ask_clouds(service, report["replicas"])
    taken, now = {rental.name for rental in rentals.present()}, time.time()
    with services.changing(service) as fresh:
        if fresh.ending or _is_dismissed(fresh):  # or a `down` could be taken for a loss
            return
        before = views.story(fresh)
        fresh.problem, fresh.rate, fresh.in_flight = "", report["rate"], report["in_flight"]
        health.take(fresh, report["replicas"], seen, now)
        if (version := fresh.current) and version.proven:
            autoscaler.follow(fresh, version.spec.scaling, now)
        rollout.balance(fresh, taken, now)
        fresh.slots = stations.slots_for(fresh)
        done = rollout.prune(fresh)
        for subject, sentence in views.story(fresh).items():
            if before.get(subject) != sentence:
                files.say(service, sentence)
    for version in done:
        holding.release(version.held)


def _is_dismissed(service: ServiceRecord) -> bool:
    clusters = {replica.cluster for replica in service.live}
    if service.gateway:
        if not (gateway := gateways.named(service.gateway)):
            return True
        clusters.add(gateway.cluster)
    return any(keeper.dismissed for name, keeper in keepers.every().items() if name in clusters)


def _rest(service: ServiceRecord) -> None:
    with stations.turn(service):
        teardown.remove_station(service)
        with services.changing(service) as fresh:
            fresh.dormant = not (fresh.current or fresh.live or fresh.ending)


def _note_problem(service: ServiceRecord, problem: str) -> None:
    with suppress(errors.StateError), services.changing(service) as fresh:
        if fresh.problem != problem:
            files.say(service, f"The gateway has a problem. {problem}")
        fresh.problem = problem
