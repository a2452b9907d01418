"""What a proxy's report means for each replica. This only changes the service's record.

A replica that the proxy misses is left to controller/machine.py, which asks its cloud.
"""

from __future__ import annotations

from collections.abc import Mapping

from sky_ext.serve import rollout, trial
from sky_ext.serve.trial import Said
from sky_ext.state.machines import Loss, LossCause, MachinePhase
from sky_ext.state.services import EndReason, ReplicaRecord, ServiceRecord

Heard = Mapping[str, Said]

_END_REASONS = {
    "restarted": EndReason.LOST,
    "exited": EndReason.EXITED,
    "late": EndReason.LATE,
    "failing": EndReason.UNHEALTHY,
}
_SHORTEST_SILENCE = 60.0  # a tunnel may take most of this to come back
_MOST_MISSES = 2  # One may be a tunnel that is just opening.
_JITTER = 1.0  # of a time that has been moved to this computer's clock


def take(service: ServiceRecord, heard: Heard | None, now: float) -> None:
    """Act on what the proxy has heard from the replicas, which is None if it gave no report."""
    service.is_proxy_silent = heard is None
    for replica in service.live:
        said = (heard or {}).get(str(replica.id))
        if said and replica.phase is not MachinePhase.LEAVING:
            replica.silent_since = _settled(replica.silent_since, said["silent_since"])
        if replica.is_draining:
            if (said and (said["drained"] or said["dismissed"])) or now >= replica.drain_until:
                replica.machine.leave()
        elif not replica.is_active:
            continue
        elif said and (said["dismissed"] or said["health"] == "leaving"):
            _end_unattended(service, replica, now)
        elif said and said["health"]:
            _heard(service, replica, said, now)
        elif said or heard is None:
            replica.misses = min(replica.misses + 1, _MOST_MISSES)
            if said:
                replica.ready, replica.ready_since = False, None
                replica.note = "waiting for the gateway's connection"


def is_missing(replica: ReplicaRecord) -> bool:
    """Return whether a replica should be running, and the proxy has missed it repeatedly."""
    return replica.is_running and replica.misses >= _MOST_MISSES


def patience(service: ServiceRecord, replica: ReplicaRecord, now: float) -> float | None:
    """Return how long a running replica may be missing, or None if the proxy may be at fault."""
    if service.problem and _was_left(service, replica, now):
        return 0.0
    if service.problem or service.is_proxy_silent:
        return None
    return max(service.version_of(replica).spec.probe.failure_seconds, _SHORTEST_SILENCE)


def lose(service: ServiceRecord, replica: ReplicaRecord, loss: Loss, now: float) -> None:
    """End a replica whose machine is lost, and count that unless nobody was there to tend it."""
    is_off = loss.cause not in (LossCause.SILENT, LossCause.UNPREPARED)
    if loss.cause is LossCause.UNPREPARED:
        trial.fail(service, replica, EndReason.EXITED, loss.detail)
    elif service.problem or (is_off and _was_left(service, replica, now)):
        _end_unattended(service, replica, now)
    elif is_off:
        trial.fail(service, replica, EndReason.LOST, loss.detail)
        placement = replica.machine.placement
        replica.leaves_room = not placement or placement.request.num_nodes == 1
    else:
        trial.fail(
            service, replica, EndReason.UNHEALTHY, f"the gateway could not reach it: {loss.detail}"
        )
    if not is_off:
        replica.silent_since = None  # It has not ended itself, so it has billed all along.


def _was_left(service: ServiceRecord, replica: ReplicaRecord, now: float) -> bool:
    """Return whether it has had no heartbeat for so long that it was to delete itself."""
    allowed = service.version_of(replica).spec.silence
    return replica.silent_since is not None and now - replica.silent_since >= allowed


def _heard(service: ServiceRecord, replica: ReplicaRecord, said: Said, now: float) -> None:
    health, replica.note = said["health"], said["detail"]
    replica.misses, replica.is_exposed = 0, said["exposed"]
    if replica.is_running:
        replica.machine.resume()
    replica.ready = health == "ready" and replica.is_running
    kept = replica.ready_since if said["lapses"] == replica.lapses else None
    replica.ready_since = _settled(kept, said["ready_since"])
    if replica.ready and not replica.was_ready:
        replica.was_ready = service.version_of(replica).was_ready = True
    trial.note_progress(service, replica, bool(said["served"]), now)
    if health in _END_REASONS:
        trial.fail(service, replica, _END_REASONS[health], replica.note)
    trial.note_conduct(service, replica, said, now)


def _end_unattended(service: ServiceRecord, replica: ReplicaRecord, now: float) -> None:
    """End a replica that nobody used or tended. Only a request shows that another is wanted."""
    rollout.end(replica)
    service.asleep = service.asleep or now


def _settled(old: float | None, new: float | None) -> float | None:
    """Keep the old time if it is the same one, so that the record is not written at every step."""
    return old if old is not None and new is not None and abs(new - old) < _JITTER else new
