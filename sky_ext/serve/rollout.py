"""Which replicas a service should have, of which version and kind. This only changes its record."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from sky_ext.serve import autoscaler
from sky_ext.state.services import Fate, ReplicaRecord, ServiceRecord, Stage, Version

# What ends a version that has never served. One failed server may be its host's fault.
MOST_FAILURES = 2
MOST_LOSSES = 5
MOST_REFUSALS = 3
_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 600.0
_ENDED_KEPT = 10


def balance(service: ServiceRecord, taken: Collection[str], now: float) -> None:
    """Add replicas and retire others. `taken` are the names of clusters that exist."""
    if (version := service.current) and not version.proven:
        _judge(service, version)
    version = service.current
    for replica in [each for each in service.live if each.is_active]:
        if service.version_of(replica).given_up:
            retire(service, replica, now)
    if not version:
        return
    target = autoscaler.target(service, version)
    active = [each for each in service.replicas if each.is_active]
    new = [each for each in active if each.version == version.number]
    old = [each for each in active if each.version != version.number]
    serving = [each for each in old if each.ready and service.serves(each)]
    ready = sum(each.ready for each in new)
    if version.waits_for_switch and (not serving or _can_take_over(version, new, target)):
        version.waits_for_switch, serving = False, []
    if not version.waits_for_switch:
        serving = _best_first(serving)[: max(0, target - ready)]
        target = min(target, max(ready + 1, target - len(serving)))  # one extra at a time
    for replica in old:
        if replica not in serving and (version.proven or not target or not replica.was_ready):
            retire(service, replica, now)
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


def fail(service: ServiceRecord, replica: ReplicaRecord, fate: Fate, why: str) -> None:
    if not replica.is_active:
        return
    replica.stage, replica.fate, replica.note, replica.not_before = Stage.ENDING, fate, why, 0.0
    replica.ready, version = False, service.version_of(replica)
    if not replica.was_ready:
        version.losses += fate is Fate.LOST
        version.failures += fate is not Fate.LOST
    if not version.has_served and (
        version.failures >= MOST_FAILURES or version.losses >= MOST_LOSSES
    ):
        version.given_up = version.given_up or f"replica {replica.id} failed: {why}"


def prune(service: ServiceRecord) -> list[Version]:
    """Drop old records. Returns the versions that nothing can need again."""
    ended = [each for each in service.replicas if each.stage is Stage.ENDED]
    failed = [each for each in ended if each.fate is not Fate.RETIRED][-_ENDED_KEPT:]
    service.replicas = [each for each in service.replicas if each not in ended or each in failed]
    used = {each.version for each in service.live} | {service.in_force.number}
    used |= {each.number for each in (service.current, service.versions[-1]) if each}
    done = [each for each in service.versions if each.number not in used]
    service.versions = [each for each in service.versions if each.number in used]
    return done


def pause(tries: int) -> float:
    return min(_FIRST_PAUSE * 2.0 ** min(tries - 1, 20), _LONGEST_PAUSE) if tries else 0.0


def _judge(service: ServiceRecord, version: Version) -> None:
    own = [each for each in service.live if each.is_active and each.version == version.number]
    if own and all(each.stage is Stage.RENTING and each.refusals >= MOST_REFUSALS for each in own):
        version.given_up = f"no machine could be had: {own[0].note}"


def _can_take_over(version: Version, new: Sequence[ReplicaRecord], target: int) -> bool:
    """Those that find no machine are not waited for, once the least number is ready."""
    ready = sum(each.ready for each in new)
    stalled = sum(each.stage is Stage.RENTING and each.refusals > 0 for each in new)
    enough = ready >= max(1, version.spec.scaling.least) and ready + stalled >= target
    return ready >= target or enough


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


def _add(
    service: ServiceRecord, version: Version, on_demand: bool, taken: Collection[str], now: float
) -> None:
    service.last_replica += 1
    while (cluster := service.cluster(service.last_replica)) in taken:
        service.last_replica += 1
    replica = ReplicaRecord(service.last_replica, cluster, version.number, on_demand, created=now)
    replica.not_before = now + pause(version.failures + version.losses)
    service.replicas.append(replica)
