"""Why and when a cluster stopped while we were not looking."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace

from sky_ext.agent.wire import SAVED_MARK
from sky_ext.errors import CloudError
from sky_ext.provision.boot import HALTED_MARK, READY_MARK
from sky_ext.provision.registry import Cloud
from sky_ext.state import rentals
from sky_ext.state.records import BY_USER, Cause, Rental, Stop

_CLOCK_SKEW = 120
_CAUSES = "|".join(cause.value for cause in Cause)
_LOGGED = rf"(?m){re.escape(HALTED_MARK)}({_CAUSES})(.*?)(?: at (\d+))?\s*$"


def notice_stop(rental: Rental, cloud: Cloud, head_id: str) -> Rental:
    """Record a stop that we have just seen, by what the head logged or else by its limits."""
    if rental.stop == BY_USER:
        return rentals.stopped(rental, BY_USER)
    armed = rental.armed
    if (armed or not rental.claimed) and (logged := _logged(rental, cloud, head_id)):
        cause, saved, when = logged
        meter = rental.meter.changed(rental.stopped_cost, False, when)
        if armed and cause is Cause.BUDGET:  # the node's word beats our estimate
            meter = replace(meter, spent=max(meter.spent, armed.max_cost or 0))
        if armed and cause is Cause.DURATION:
            meter = replace(meter, ran=max(meter.ran, armed.max_duration or 0))
        rental, stop = rentals.flushed(rental, saved), Stop((cause,))
    else:
        hard, when = limit_reached(rental)
        idle = Cause.IDLE if armed and armed.idle_seconds is not None else None
        meter = rental.meter.changed(rental.stopped_cost, False, when)
        stop = Stop(tuple(filter(None, (hard, idle))), certain=False)
    return rentals.stopped(rentals.metered(rental, meter), stop)


def halted_itself(rental: Rental, cloud: Cloud, instance_id: str) -> bool:
    """Whether the node logged a halt of its own in its latest boot."""
    if rental.claimed and not rental.armed:
        return False
    latest = _console(rental, cloud, instance_id).rpartition(READY_MARK)[2]
    return bool(re.search(_LOGGED, latest))


def limit_reached(rental: Rental) -> tuple[Cause | None, float | None]:
    """The hard limit that the estimate says was reached first, and when the node then halted."""
    armed, meter, ends = rental.armed, rental.meter, {}
    if armed and armed.max_cost is not None and meter.rate:
        ends[Cause.BUDGET] = meter.at + (armed.max_cost - meter.spent) / meter.rate * 3600
    if armed and armed.max_duration is not None:
        ends[Cause.DURATION] = meter.at + armed.max_duration - meter.ran
    first = min(ends, key=ends.__getitem__, default=None)
    if first is None or ends[first] > meter.now():
        return None, None
    return first, ends[first] + rental.grace


def _console(rental: Rental, cloud: Cloud, instance_id: str) -> str:
    if cloud.has("read_console"):
        with suppress(CloudError):  # the reason is a courtesy, and the stop is known without it
            return cloud.optional.read_console(instance_id, rental.provider_config)
    return ""


def _logged(rental: Rental, cloud: Cloud, head_id: str) -> tuple[Cause, bool, float | None] | None:
    """The cause, whether the buckets were saved, and the time."""
    if not (marks := re.findall(_LOGGED, _console(rental, cloud, head_id))):
        return None
    cause, detail, when = marks[-1]
    current = float(when) > rental.up_since - _CLOCK_SKEW if when else not rental.claimed
    return (Cause(cause), detail == SAVED_MARK, float(when) if when else None) if current else None
