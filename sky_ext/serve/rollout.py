"""Which replicas a service should have, of which version and kind. This only changes its record."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from sky_ext.serve import autoscaler, trial
from sky_ext.state.services import Fate, ReplicaRecord, ServiceRecord, Stage, Version
from sky_ext.task.task import HeldTask

_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 600.0
_ENDED_KEPT = 10
_WAKING_SECONDS = 5  # for a command that waits for the service to say that it is still wanted


def balance(service: ServiceRecord, taken: Collection[str], now: float) -> None:
    """Add replicas and retire others. `taken` are the names of clusters that exist."""
    trial.judge(service)
    is_sleeping = service.asleep is not None and now - service.asleep > _WAKING_SECONDS
    for replica in [each for each in service.live if each.is_active]:
        if service.version_of(replica).given_up or (is_sleeping and replica.stage is Stage.RENTING):
            retire(service, replica, now)
    if not (version := service.current) or service.reached:
        return
    target = autoscaler.target(service, version)
    active = [each for each in service.replicas if each.is_active]
    new = [each for each in active if each.version == version.number]
    old = [each for each in active if each.version != version.number]
    ready = sum(each.ready for each in new)
    if not version.proven:
        trial.advance(version, new, any(each.ready for each in old), target, now)
    if version.proven:
        serving = [each for each in old if each.ready and service.serves(each)]
        staying = _best_first(serving)[: max(0, target - ready)]
    else:
        staying = [each for each in old if each.was_ready]
    for replica in old:
        if replica not in staying:
            retire(service, replica, now)
    if not version.blue_green:  # It has one extra at a time.
        target = min(target, max(1 + ready * version.proven, target - len(staying)))
    for on_demand, count in _by_kind(version, new, target).items():
        present = _best_first([each for each in new if each.on_demand == on_demand])
        for _ in range(count - len(present)):
            _add(service, version, on_demand, taken, now)
        for replica in present[count:]:
            if not replica.ready or ready > target:  # else it covers for one that is still coming
                ready -= replica.ready
                retire(service, replica, now)


def retire(service: ServiceRecord, replica: ReplicaRecord, now: float) -> None:
    """One that has had requests finishes them first."""
    replica.fate, replica.note, replica.not_before = Fate.RETIRED, "", 0.0
    replica.stage = Stage.DRAINING if replica.was_ready else Stage.ENDING
    replica.drain_until = now + service.in_force.spec.routing.drain


def end(replica: ReplicaRecord) -> None:
    """Have it deleted at once, whatever it is doing."""
    if replica.stage is not Stage.ENDING:
        replica.stage, replica.fate = Stage.ENDING, replica.fate or Fate.RETIRED
        replica.ready, replica.note, replica.not_before = False, "", 0.0


def prune(service: ServiceRecord) -> list[HeldTask]:
    """Drop old records. Return the tasks that nothing can need again."""
    ended = [each for each in service.replicas if each.stage is Stage.ENDED]
    failed = [each for each in ended if each.fate is not Fate.RETIRED][-_ENDED_KEPT:]
    service.replicas = [each for each in service.replicas if each not in ended or each in failed]
    usable = [each for each in service.versions if not each.given_up]
    proven = [each for each in usable if each.proven]
    used = {each.version for each in service.live} | {service.in_force.number}
    used |= {each.number for each in (*usable[-1:], *proven[-1:], service.versions[-1])}
    before = service.held
    for version in usable:
        is_newer = not service.previous or version.number > service.previous.number
        if version.number not in used and is_newer:
            service.previous = version
    service.versions = [each for each in service.versions if each.number in used]
    return unneeded(service, before)


def unneeded(service: ServiceRecord, tasks: Sequence[HeldTask]) -> list[HeldTask]:
    needed = {each.handle for each in service.held}
    return [each for each in tasks if each.handle not in needed]


def pause(tries: int) -> float:
    return min(_FIRST_PAUSE * 2.0 ** min(tries - 1, 20), _LONGEST_PAUSE) if tries else 0.0


def _by_kind(version: Version, new: Sequence[ReplicaRecord], target: int) -> dict[bool, int]:
    """How many to have, by whether they must be on-demand."""
    scaling = version.spec.scaling
    if version.on_demand_ceiling is None:
        return {False: target, True: 0}
    base = min(scaling.on_demand, target)
    missing = sum(each.refusals > 0 and not (each.ready or each.on_demand) for each in new)
    return {False: target - base, True: min(target, base + missing * scaling.covers_spot)}


def _best_first(replicas: Sequence[ReplicaRecord]) -> list[ReplicaRecord]:
    return sorted(replicas, key=lambda each: (not each.ready, -each.stage.value, each.id))


def _has_room(service: ServiceRecord, version: Version, on_demand: bool) -> bool:
    """Whether the plan allows one more. A replica bills until it is deleted, so all count."""
    scaling = version.spec.scaling
    counted = [each for each in service.live if not each.leaves_room]
    most = scaling.most + scaling.spare
    if any(each.version != version.number for each in counted):
        most = max(most + 1, service.most_at_once)
    if scaling.covers_spot:  # The plan has the price of both kinds for each place.
        counted = [each for each in counted if each.on_demand == on_demand]
    return len(counted) < most


def _add(
    service: ServiceRecord, version: Version, on_demand: bool, taken: Collection[str], now: float
) -> None:
    for replica in service.live:
        is_alike = (replica.version, replica.on_demand) == (version.number, on_demand)
        if is_alike and replica.stage is Stage.DRAINING and not replica.leaves_room:
            replica.stage, replica.fate = Stage.RUNNING, None
            return
    if service.asleep or service.problem or service.keeps_too_many or trial.is_halted(version):
        return
    if not _has_room(service, version, on_demand):
        return
    is_open_to_all = version.spec.routing.auth == "passthrough" and not version.spec.scaling.least
    if is_open_to_all and version.proven and not any(each.is_active for each in service.live):
        service.vain_wakes += 1
    service.last_replica += 1
    while (cluster := service.cluster(service.last_replica)) in taken:
        service.last_replica += 1
    replica = ReplicaRecord(service.last_replica, cluster, version.number, on_demand, created=now)
    replica.not_before = now + pause(version.failures + version.losses)
    service.replicas.append(replica)
