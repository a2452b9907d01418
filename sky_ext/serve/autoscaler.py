"""How many replicas a service's load asks for."""

from __future__ import annotations

import math

from sky_ext.agent.serve.request_log import replicas_for
from sky_ext.controller import group
from sky_ext.state.services import ServiceRecord, Version
from sky_ext.task.spec import Scaling


def follow(service: ServiceRecord, scaling: Scaling, now: float) -> None:
    """Move the number of replicas that are needed towards what the load asks for."""
    load = {"rate": service.rate, "in_flight": service.in_flight}
    asked = _bounded(replicas_for(load, scaling.rate, scaling.in_flight), scaling)
    size, delays = (
        _bounded(service.needed, scaling),
        (scaling.upscale_delay, scaling.downscale_delay),
    )
    service.needed, service.trend = group.autoscale(size, asked, service.trend, delays, now)


def wake(service: ServiceRecord, last_load: float, heard: int) -> None:
    """A service that is asleep wakes for a request, or if all its replicas turn out to be there."""
    if not (service.asleep and service.current):
        return
    if last_load > service.asleep or heard >= max(target(service, service.current), 1):
        service.asleep = None
    service.needed = min(service.needed, sum(each.is_active for each in service.live))


def target(service: ServiceRecord, version: Version) -> int:
    """With the spares, and under the cap. A new version gets a replica to show that it works."""
    scaling = version.spec.scaling
    count = _bounded(service.needed, scaling) + scaling.spare
    if scaling.max_hourly_cost and version.price:
        count = min(count, affordable(scaling.max_hourly_cost, version.price))
    return count if version.proven or not scaling.most else max(count, 1)


def affordable(cap: float, price: float) -> int:
    return math.floor(cap / price + 1e-9)


def _bounded(count: int, scaling: Scaling) -> int:
    return max(scaling.least, min(count, scaling.most))
