"""What a gateway's report, and the clouds' word, mean for each replica."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sky_ext.cluster.unattended import sight
from sky_ext.cluster.unattended.sight import Sight
from sky_ext.serve import rollout
from sky_ext.state import rentals
from sky_ext.state.services import Fate, ReplicaRecord, ServiceRecord, Stage

Heard = Mapping[str, Mapping[str, Any]]  # by replica, as the station reports it

_FATES = {
    "restarted": Fate.LOST,
    "exited": Fate.EXITED,
    "late": Fate.LATE,
    "failing": Fate.UNHEALTHY,
}
_LOSSES = {
    Sight.GONE: "its machine is gone",
    Sight.OFF: "its machine was preempted or stopped",
    Sight.BROKEN: "one of its nodes is gone",
}
_SHORTEST_SILENCE = 60.0  # a tunnel may take most of this to come back


def ask_clouds(service: ServiceRecord, heard: Heard) -> dict[int, Sight]:
    """Only about the replicas that the gateway has missed twice."""
    seen = {}
    for replica in service.live:
        unheard = not heard.get(str(replica.id), {}).get("health")
        if replica.is_active and replica.unheard_since and unheard:
            rental = rentals.cluster(replica.cluster)
            seen[replica.id] = sight.look(rental) if rental else Sight.GONE
    return seen


def take(service: ServiceRecord, heard: Heard, seen: Mapping[int, Sight], now: float) -> None:
    for replica in service.live:
        if not (said := heard.get(str(replica.id))):
            continue
        if replica.stage is Stage.DRAINING and (said["drained"] or now >= replica.drain_until):
            replica.stage = Stage.ENDING
        elif replica.is_active and said["health"]:
            _heard(service, replica, said["health"], said["detail"])
        elif replica.is_active:
            _unheard(service, replica, seen.get(replica.id, Sight.UNKNOWN), now)


def _heard(service: ServiceRecord, replica: ReplicaRecord, health: str, detail: str) -> None:
    replica.unheard_since, replica.note = None, detail
    replica.ready = health == "ready" and replica.stage is Stage.RUNNING
    if health in _FATES:
        rollout.fail(service, replica, _FATES[health], detail)
    elif replica.ready and not replica.was_ready:
        version = service.version_of(replica)
        replica.was_ready = version.proven = True
        version.failures = version.losses = replica.refusals = 0


def _unheard(service: ServiceRecord, replica: ReplicaRecord, seen: Sight, now: float) -> None:
    """While its cloud cannot be asked either, it is this computer that may be offline."""
    replica.ready, replica.note = False, "waiting for the gateway's connection"
    if seen is Sight.UNKNOWN or not replica.unheard_since:
        replica.unheard_since = now
    allowed = max(service.version_of(replica).spec.probe.failure_seconds, _SHORTEST_SILENCE)
    if seen in _LOSSES:
        rollout.fail(service, replica, Fate.LOST, _LOSSES[seen])
    elif now - replica.unheard_since > allowed:
        why = f"the gateway could not reach it for {allowed:g} s"
        rollout.fail(service, replica, Fate.UNHEALTHY, why)
