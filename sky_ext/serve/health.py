"""What a gateway's report, and the clouds' word, mean for each replica."""

from __future__ import annotations

from collections.abc import Mapping

from sky_ext.cluster.unattended import sight
from sky_ext.cluster.unattended.sight import Sight
from sky_ext.serve import rollout, trial
from sky_ext.serve.trial import Said
from sky_ext.state import rentals
from sky_ext.state.services import Fate, ReplicaRecord, ServiceRecord, Stage

Heard = Mapping[str, Said]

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
_JITTER = 1.0  # of a time that has been moved to this computer's clock


def ask_clouds(service: ServiceRecord, heard: Heard) -> dict[int, Sight]:
    """Only about the replicas that the gateway has missed twice."""
    seen = {}
    for replica in service.live:
        unheard = not heard.get(str(replica.id), {}).get("health")
        if replica.is_active and replica.unheard_since and unheard:
            rental = rentals.cluster(replica.cluster)
            seen[replica.id] = sight.look(rental) if rental else Sight.GONE
    return seen


def take(
    service: ServiceRecord, heard: Heard | None, seen: Mapping[int, Sight], now: float
) -> None:
    """`heard` is None if the station did not answer."""
    for replica in service.live:
        said, sighted = (heard or {}).get(str(replica.id)), seen.get(replica.id, Sight.UNKNOWN)
        if said and replica.stage is not Stage.ENDING:
            replica.silent_since = _settled(replica.silent_since, said["silent_since"])
        if replica.stage is Stage.DRAINING:
            if (said and (said["drained"] or said["dismissed"])) or now >= replica.drain_until:
                replica.stage = Stage.ENDING
        elif not replica.is_active:
            continue
        elif said and (said["dismissed"] or said["health"] == "leaving"):
            _end_unattended(service, replica, now)
        elif said and said["health"]:
            _heard(service, replica, said, now)
        elif said or (heard is None and replica.stage is not Stage.RENTING):
            _unheard(service, replica, sighted, heard is not None, now)


def _heard(service: ServiceRecord, replica: ReplicaRecord, said: Said, now: float) -> None:
    health, replica.note = said["health"], said["detail"]
    replica.unheard_since, replica.is_exposed = None, said["exposed"]
    replica.ready = health == "ready" and replica.stage is Stage.RUNNING
    kept = replica.ready_since if said["lapses"] == replica.lapses else None
    replica.ready_since = _settled(kept, said["ready_since"])
    if replica.ready and not replica.was_ready:
        replica.was_ready = service.version_of(replica).was_ready = True
        replica.refusals = 0
    trial.note_progress(service, replica, bool(said["served"]), now)
    if health in _FATES:
        trial.fail(service, replica, _FATES[health], replica.note)
    trial.note_conduct(service, replica, said, now)


def _unheard(
    service: ServiceRecord, replica: ReplicaRecord, seen: Sight, has_report: bool, now: float
) -> None:
    """While its cloud cannot be asked either, it is this computer that may be offline."""
    if has_report:
        replica.ready, replica.ready_since = False, None
        replica.note = "waiting for the gateway's connection"
    if seen is Sight.UNKNOWN or not (has_report and replica.unheard_since):
        replica.unheard_since = now
    spec = service.version_of(replica).spec
    allowed = max(spec.probe.failure_seconds, _SHORTEST_SILENCE)
    was_left = replica.silent_since is not None and now - replica.silent_since >= spec.silence
    if seen in _LOSSES and (was_left or service.problem):
        _end_unattended(service, replica, now)
    elif seen in _LOSSES:
        trial.fail(service, replica, Fate.LOST, _LOSSES[seen])
        replica.leaves_room = seen is not Sight.BROKEN
    elif service.problem and was_left and seen is Sight.RUNNING:
        _end_unattended(service, replica, now)
    elif not service.problem and now - (replica.unheard_since or now) > allowed:
        why = f"the gateway could not reach it for {allowed:g} s"
        trial.fail(service, replica, Fate.UNHEALTHY, why)
    if seen is Sight.RUNNING and not replica.is_active:
        replica.silent_since = None  # It has not ended itself, so it has billed all along.


def _end_unattended(service: ServiceRecord, replica: ReplicaRecord, now: float) -> None:
    """Nobody was there to use it or to tend it, so only a request shows that another is wanted."""
    rollout.end(replica)
    service.asleep = service.asleep or now


def _settled(old: float | None, new: float | None) -> float | None:
    """Keep the old time if it is the same one, so that the record is not written at every step."""
    return old if old is not None and new is not None and abs(new - old) < _JITTER else new
