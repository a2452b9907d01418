"""What a replica rents: its task, and the plan for it, cut to the approved price and the cap."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace

from sky_ext import errors
from sky_ext.planner.plans import Plan
from sky_ext.state import rentals, services
from sky_ext.state.services import Fate, ReplicaRecord, ServiceRecord, Stage
from sky_ext.task.spec import Limits, ServiceSpec
from sky_ext.task.task import Task


def replica_task(task: Task, spec: ServiceSpec, on_demand: bool) -> Task:
    """It publishes no port, and only its gateway's heartbeats keep it from deleting itself."""
    candidates = [
        replace(each, ports=(), use_spot=each.use_spot and not on_demand)
        for each in task.candidates
    ]
    limits = Limits(idle_seconds=spec.silence, wait_for="none", down=True)
    return replace(task, candidates=tuple(candidates), limits=limits, service=None)


def reachable(plan: Plan, gateway: str | None) -> Plan:
    """A rented gateway has no way to this computer."""
    choices = [each for each in plan.choices if not (gateway and each.offer.cloud == "local")]
    return replace(plan, choices=tuple(choices))


def reworded(error: errors.SkyExtError) -> errors.LaunchFailed:
    """Return a launch's failure as it holds for one replica, beside which others may bill."""
    message = error.message.replace(", and nothing is billing", "").replace(
        " Nothing is billing.", ""
    )
    waiting = r"(wait|launch) with --retry-until-up"
    return errors.LaunchFailed(
        *(re.sub(waiting, "try again later", each) for each in (message, error.hint))
    )


def amend(service: ServiceRecord, replica_id: int, plan: Plan) -> Plan:
    """Also reserves the replica's part of the cap, since several may be renting at once."""
    plan = reachable(plan, service.gateway)
    costs = {each.name: each.running_cost for each in rentals.present() if each.claimed}
    with services.changing(service) as fresh:
        if not (replica := fresh.replica(replica_id)) or not replica.is_active:
            raise errors.Cancelled("The replica is no longer wanted.")
        version = fresh.version_of(replica)
        ceiling = (replica.on_demand and version.on_demand_ceiling) or version.ceiling
        if version.spec.scaling.spreads_spot and not replica.on_demand:
            plan = _spread(fresh, plan)
        within = [each for each in plan.choices if each.hourly_cost <= ceiling + 1e-9]
        if within and (cap := version.spec.scaling.max_hourly_cost):
            ceiling = min(ceiling, _share(fresh, replica, cap, costs, plan))
            replica.reserved = ceiling
        replica.place = within[0].offer.infra if within else ""
    return replace(plan, ceiling=ceiling)


def _share(
    service: ServiceRecord, replica: ReplicaRecord, cap: float, costs: dict[str, float], plan: Plan
) -> float:
    others = [each for each in service.live if each is not replica]
    room = cap - sum(costs.get(each.cluster, each.reserved) for each in others)
    cheapest = min(each.hourly_cost for each in plan.choices)
    if cheapest > room + 1e-9:
        raise errors.LaunchFailed(
            f"Another replica costs ${cheapest:.2f}/h, and replica_policy.max_hourly_cost leaves "
            f"${max(room, 0):.2f}/h."
        )
    unserved = sum(each.stage is Stage.RENTING and not each.reserved for each in others)
    return max(cheapest, room / (1 + unserved))


def _spread(service: ServiceRecord, plan: Plan) -> Plan:
    """Places that have preempted a replica come last, and those in use before them."""
    lost = {each.place for each in service.replicas if each.fate is Fate.LOST}
    used = Counter(each.place for each in service.live if each.is_active and not each.on_demand)
    ranked = sorted(
        plan.choices,
        key=lambda each: (each.tier, each.offer.infra in lost, used[each.offer.infra]),
    )
    return replace(plan, choices=tuple(ranked))
