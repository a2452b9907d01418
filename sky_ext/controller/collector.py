"""Follows one cluster's detached jobs, until each is collected or the cluster is off."""

from __future__ import annotations

import logging
import time

from sky_ext import errors, events
from sky_ext.cluster import collect, reach
from sky_ext.state import controller
from sky_ext.state.records import Rental

log = logging.getLogger(__name__)

_GAP = 1.0
_LONGEST_PAUSE = 60.0
_QUIET_TRIES = 4  # a short outage is not worth a call to the cloud, or the cluster's lock


def watch(rental: Rental) -> None:
    failures = 0
    while now := _if_awaited(rental):
        try:
            asking = failures >= _QUIET_TRIES
            nodes = reach.reach(now, [0], _report) if asking else reach.try_recorded(now, [0])
            if nodes:
                with nodes:
                    while collect.awaited(nodes, _report) and _if_awaited(rental):
                        failures = 0
                        time.sleep(_GAP)
                return
        except errors.SkyExtError as error:
            log.info("%s: %s", rental.name, error.message)
        failures += 1
        resume = time.monotonic() + min(2.0 ** min(failures, 10), _LONGEST_PAUSE)
        seen = _if_awaited(rental)  # a change, as after a `start`, ends the pause
        while seen and time.monotonic() < resume and _if_awaited(rental) == seen:
            time.sleep(_GAP)


def _if_awaited(rental: Rental) -> Rental | None:
    found = (each for each in controller.to_collect() if each.name_on_cloud == rental.name_on_cloud)
    return next(found, None)


def _report(event: events.Event) -> None:
    if isinstance(event, events.Notice):
        log.info("%s", event.text)
