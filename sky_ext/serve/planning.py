"""Checks a service's task, and makes the plan that the user approves for it."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from sky_ext import errors, names, on_controller
from sky_ext.cluster import volumes
from sky_ext.cluster.failures import Failures
from sky_ext.config import Config
from sky_ext.controller import accounts
from sky_ext.offers import Feature, NodeHome
from sky_ext.planner import planning
from sky_ext.planner.candidates import runs_anywhere
from sky_ext.planner.plans import Plan, Purpose
from sky_ext.serve import budget, replicas, rollout
from sky_ext.serve.views import ServicePlan
from sky_ext.state import services
from sky_ext.state.services import ServiceRecord
from sky_ext.task.spec import Limits, ServiceSpec
from sky_ext.task.task import Task

Mode = Literal["rolling", "blue_green"]

MAX_NAME = 48  # This leaves room for "-replica-N" in a cluster's name.
_WAKERS = {
    "token": "a request with a token",
    "passthrough": "a request with a key, which the gateway cannot check,",
    "none": "any request",
}


def plan(
    name: str,
    task: Task,
    gateway: str | None,
    mode: Mode | None,
    defaults: Limits,
    config: Config,
    accept: bool,
) -> ServicePlan:
    """Return the plan for a service or, given a `mode`, for its update.

    `defaults` are the limits in the user's own config.yaml.
    """
    spec, old = spec_of(task, gateway), services.named(name)
    scaling, mounted = spec.scaling, volumes.resolve(task, config)

    def of_one(on_demand: bool) -> Plan:
        own = replicas.replica_task(task, spec, on_demand)
        settings = replace(config, use_first=()) if gateway else config
        found = planning.plan(own, settings.without_limits(), mounted, accept, Purpose.REPLICA)
        cloud = found.choices[0].offer.cloud if found.choices else ""
        if found.choices and not (found := replicas.reachable(found, gateway)).choices:
            hint = "Leave out --gateway, or rent the replicas on a cloud."
            raise errors.UsageError(f"A rented gateway cannot reach replicas on `{cloud}`.", hint)
        if (cap := scaling.max_hourly_cost) and found.ceiling:
            found = found.racing_at_most(int(cap / found.ceiling + 1e-9))
        # A notice explains the limit on silence.
        return replace(found.under(found.approval), limits=Limits())

    wants_spot = any(each.use_spot for each in task.candidates)
    falls_back = wants_spot and (scaling.on_demand or scaling.covers_spot)
    replica, on_demand = of_one(False), of_one(True) if falls_back else None
    least, most = scaling.least + scaling.spare, scaling.most + scaling.spare
    price = _price(replica)
    base = min(scaling.on_demand, least) if on_demand else 0
    least_cost = price * (least - base) + _price(on_demand) * base
    dearest = _dearest(replica.ceiling, on_demand.ceiling if on_demand else None, spec)
    dearest *= replica.machines_at_once
    if (cap := scaling.max_hourly_cost) and (needed := max(least_cost, price)) > cap + 1e-9:
        raise errors.TaskError(
            f"The fewest replicas cost ${needed:.2f}/h, and replica_policy.max_hourly_cost is "
            f"${cap:.2f}.",
            "Raise it, or ask for fewer or cheaper replicas.",
        )
    limits = budget.hard(task.limits).over(old.own_limits if old else Limits()).over(defaults)
    if old:
        budget.check_allows(old, limits, time.time())
    whole = ServicePlan(
        name,
        replica,
        on_demand,
        least,
        min(most, rollout.affordable(cap, price)) if cap and price else most,
        least_cost,
        min(dearest * most, cap or dearest * most),
        (*_notices(task, spec, replica, gateway, config), *_about_limits(limits, old, gateway)),
        tuple(_warnings(spec, gateway)),
        most,
        accounts=accounts.of_this_shell(replica, task, config),
        remarks=tuple(_remarks(task, spec, replica)),
    )
    return with_update(whole, old, spec, mode, dearest) if old and mode else whole


def check_name(name: str, kind: str) -> str:
    """Return the name of a service or a gateway, or raise if it cannot be one."""
    if len(names.check(name, kind)) > MAX_NAME:
        raise errors.UsageError(
            f"A {kind}'s name has at most {MAX_NAME} characters.", "Shorten it."
        )
    return name


def spec_of(task: Task, gateway: str | None) -> ServiceSpec:
    """Return the task's `service` section, or raise if the task cannot be a service."""
    if not (spec := task.service):
        raise errors.TaskError(
            "The task has no `service` section.", "Add one, such as `service: {ports: 8000}`."
        )
    if not task.run:
        raise errors.TaskError("The task has no `run`.", "Start the server there.")
    if not spec.port:
        raise errors.TaskError(
            "The service has no one port.",
            "Set service.ports to the port that the server listens on.",
        )
    if task.results:
        raise errors.TaskError(
            "A service has no `results`: its replicas come and go.",
            "Remove them, and write to a bucket under file_mounts.",
        )
    if gateway and spec.routing.tls:
        raise errors.TaskError(
            "A rented gateway gets certificates of its own, so service.tls cannot be used.",
            "Remove it, and give `gateway up` a --domain.",
        )
    return spec


def check_has_offers(plan: Plan) -> None:
    """Raise, with each cloud's reason, if the plan has no offer."""
    if not plan.choices:
        raise Failures().failure(plan)


def with_update(
    whole: ServicePlan, old: ServiceRecord, spec: ServiceSpec, mode: Mode, dearest: float
) -> ServicePlan:
    """Add the old replicas, which bill until they have drained."""
    if not (old.current or old.live):
        return whole
    before, notices, warnings = old.in_force.spec, [], list(whole.warnings)
    if mode == "rolling" and before.routing.auth != spec.routing.auth:
        mode = "blue_green"
        notices.append("service.auth changes, so old and new replicas never serve side by side.")
    existing = max(before.scaling.most + before.scaling.spare, len(old.live))
    most = whole.most_at_once
    count = existing + most if mode == "blue_green" else max(existing, most) + 1
    prices = (_dearest(each.ceiling, each.on_demand_ceiling, each.spec) for each in old.versions)
    cost = count * max(dearest, *prices)
    if cap := spec.scaling.max_hourly_cost:
        cost = min(cost, max(cap, present := sum(each.reserved for each in old.live)))
        if present + _price(whole.replica) > cap + 1e-9:
            warnings.append(
                "replica_policy.max_hourly_cost leaves no room for a new replica beside those "
                "that run, so an update that replaces them fails. Raise it for the update."
            )
    how = "switch together" if mode == "blue_green" else "are replaced one at a time"
    notices.append(
        f"The replicas {how}. Meanwhile up to {count} run, those that drain included. Afterwards "
        f"the service costs at most ${whole.most_cost:.2f}/h."
    )
    return replace(
        whole,
        most_cost=cost,
        notices=(*whole.notices, *notices),
        warnings=tuple(warnings),
        most_at_once=count,
        blue_green=mode == "blue_green",
    )


def _dearest(ceiling: float, on_demand: float | None, spec: ServiceSpec) -> float:
    """Return the most for one place. A spot replica starts while its stand-in still serves."""
    if spec.scaling.covers_spot:
        return ceiling + (on_demand or 0.0)
    return max(ceiling, on_demand or 0.0)


def _price(plan: Plan | None) -> float:
    return plan.choices[0].hourly_cost if plan and plan.choices else 0.0


def _about_limits(limits: Limits, old: ServiceRecord | None, gateway: str | None) -> Iterator[str]:
    """Yield the notice on when max_cost or max_duration ends the service, if either is set."""
    ends = []
    if limits.max_cost is not None:
        ends.append(f"once they have cost ${limits.max_cost:.2f} together (max_cost)")
    if limits.max_duration is not None:
        ends.append(f"{budget.span(limits.max_duration)} after `serve up` (max_duration)")
    if not ends:
        return
    text = f"The replicas are deleted {' or '.join(ends)}, even if this computer is off."
    if old:
        spent, age = budget.spent(old, now := time.time()), budget.span(now - old.created)
        text += f" So far the service has spent ${spent:.2f} in {age}."
    if gateway:
        text += " The gateway's own cost is not counted."
    yield text


def _notices(
    task: Task, spec: ServiceSpec, replica: Plan, gateway: str | None, config: Config
) -> Iterator[str]:
    """Yield what the user must know about the replicas' lives and their gateway."""
    yield f"Replicas are disposable. Each deletes itself after {spec.silence:g} s with no gateway."
    if not gateway:
        yield "The gateway runs on this computer, so the service stops when that does."
    elif on_controller.is_here():
        yield "The rented controller looks after this, so this computer may sleep."
    else:
        yield (
            f"While this computer sleeps, replicas serve and bill, and idle ones above "
            f"{spec.scaling.least + spec.scaling.spare} are deleted. None is rented until it is "
            "back, so a request cannot wake the service then. With `sky-ext controller up`, it can."
        )
    if not spec.scaling.least and spec.scaling.most:
        yield f"At zero, {_WAKERS[spec.routing.auth]} rents a replica, and waits for it."
    if homes := {each.traits.node_home for each in replica.choices} - {NodeHome.MACHINE}:
        which = "Local replicas" if homes == {NodeHome.HERE} else "Replicas on one host"
        yield (
            f"{which} share port {spec.port}. For several, or for an update, have the "
            "server listen on $SKY_EXT_SERVE_PORT."
        )
    if NodeHome.FOLDER in homes:
        yield "A host's other users can call a replica's port there, without the service's token."
    if gateway and config.use_first and any(map(runs_anywhere, task.candidates)):
        yield "use_first does not apply, since a rented gateway cannot reach your own hardware."
    if task.limits.idle_seconds or config.limits.idle_seconds or config.limits.watches_gpus:
        yield "autostop and gpu_idle do not apply. With min_replicas: 0, idle replicas are deleted."
    if task.recovery and "resources.job_recovery" in task.recovery.keys:
        yield "resources.job_recovery is ignored: a replica that is lost or fails is replaced."


def _remarks(task: Task, spec: ServiceSpec, replica: Plan) -> Iterator[str]:
    """Yield the background on the replicas."""
    yield "A replica that is replaced is deleted with its disk."
    if replica.rented:
        yield "Replicas publish no port. Their hosts can still read the requests that they serve."
    if any(bucket.mode != "COPY" for bucket in task.buckets):
        bills = ", and its disk bills on top" if replica.rented else ""
        fate = f"is stopped and kept{bills}"
        if any(Feature.STOP in each.offer.lacks for each in replica.choices[:1]):
            fate = "cannot be stopped, so it runs until the bucket takes them"
        yield (
            f"A replica whose files its bucket refuses {fate}. With "
            f"{spec.scaling.most + spec.scaling.spare + services.MORE_KEPT} of those, no more "
            "replicas are rented."
        )


def _warnings(spec: ServiceSpec, gateway: str | None) -> Iterator[str]:
    """Yield the warnings about who can use the service."""
    anyone = "anyone on the internet" if gateway else "any program on this computer"
    auth = spec.routing.auth
    if auth != "token":
        but = ", unless the server checks a key" if auth == "passthrough" else ""
        yield f"With auth: {auth}, {anyone} can use the service{but}."
    if auth != "passthrough" and "authorization" in map(str.lower, spec.probe.headers):
        yield (
            "The probe sends an Authorization header, and the gateway removes that from requests. "
            "If the server checks a key of its own, set service.auth to passthrough."
        )
