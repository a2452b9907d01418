"""What a user approves for a service: checking its task, the plan, and what the plan must say."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from sky_ext import errors, hosted, names
from sky_ext.cluster import volumes
from sky_ext.cluster.rent.tally import Tally
from sky_ext.config import Config
from sky_ext.planner import notes, planning
from sky_ext.planner.model import Choice, Plan
from sky_ext.serve import autoscaler, placing
from sky_ext.serve.views import ServicePlan
from sky_ext.task.model import Limits, Task
from sky_ext.task.service_spec import ServiceSpec

MAX_NAME = 48  # leaves room for "-replica-N" in a cluster's name


def check_name(name: str, kind: str) -> str:
    if len(names.check(name, kind)) > MAX_NAME:
        raise errors.UsageError(
            f"A {kind}'s name has at most {MAX_NAME} characters.", "Shorten it."
        )
    return name


def spec_of(task: Task, gateway: str | None) -> ServiceSpec:
    """Raises for a task that cannot be a service."""
    if not (spec := task.service):
        raise errors.TaskError(
            "The task has no `service` section.", "Add one, such as `service: {ports: 8000}`."
        )
    hard_limit = task.limits.max_cost is not None or task.limits.max_duration is not None
    faults = {
        ("The task has no `run`.", "Start the server there."): not task.run,
        (
            "The service has no one port.",
            "Set service.ports to the port that the server listens on.",
        ): not spec.port,
        (
            "A service has no `results`: its replicas come and go.",
            "Remove them, and write to a bucket under file_mounts.",
        ): bool(task.results),
        (
            "max_cost and max_duration would only have each replica replaced.",
            "Remove them. service.replica_policy.max_hourly_cost caps the whole service.",
        ): hard_limit,
        (
            "A rented gateway gets certificates of its own, so service.tls cannot be used.",
            "Remove it, and give `gateway up` a --domain.",
        ): bool(gateway and spec.routing.tls),
    }
    for (cause, fix), found in faults.items():
        if found:
            raise errors.TaskError(cause, fix)
    return spec


def plan(name: str, task: Task, gateway: str | None, config: Config, accept: bool) -> ServicePlan:
    spec = spec_of(task, gateway)
    scaling, mounted = spec.scaling, volumes.resolve(task, config)

    def of_one(on_demand: bool) -> Plan:
        own = placing.replica_task(task, spec, on_demand)
        found = planning.plan(own, config.without_limits(), mounted, accept)
        if found.choices and not (found := placing.reachable(found, gateway)).choices:
            hint = "Leave out --gateway, or rent the replicas on a cloud."
            raise errors.UsageError("A rented gateway cannot reach replicas on `local`.", hint)
        choices = tuple(map(_as_replica, found.choices))
        return replace(found, choices=choices, limits=Limits(), warnings=())  # see the notices

    wants_spot = any(each.use_spot for each in task.candidates)
    falls_back = wants_spot and (scaling.on_demand or scaling.covers_spot)
    replica, on_demand = of_one(False), of_one(True) if falls_back else None
    least, most = scaling.least + scaling.spare, scaling.most + scaling.spare
    price = _price(replica)
    base = min(scaling.on_demand, least) if on_demand else 0
    least_cost = price * (least - base) + _price(on_demand) * base
    most_cost = max(replica.ceiling, on_demand.ceiling if on_demand else 0) * most
    if (cap := scaling.max_hourly_cost) and (needed := max(least_cost, price)) > cap + 1e-9:
        raise errors.TaskError(
            f"The fewest replicas cost ${needed:.2f}/h, and replica_policy.max_hourly_cost is "
            f"${cap:.2f}.",
            "Raise it, or ask for fewer or cheaper replicas.",
        )
    return ServicePlan(
        name,
        replica,
        on_demand,
        least,
        min(most, autoscaler.affordable(cap, price)) if cap and price else most,
        least_cost,
        min(most_cost, cap or most_cost),
        tuple(_notices(task, spec, replica, gateway, config)),
        tuple(_warnings(spec, gateway)),
    )


def check_has_offers(plan: Plan) -> None:
    if not plan.choices:
        failure = Tally().failure(plan, None)
        hint = failure.hint.replace("wait with --retry-until-up", "try again later")
        raise errors.LaunchFailed(failure.message, hint)


def _as_replica(choice: Choice) -> Choice:
    true = tuple(each for each in choice.offer.notes if each != notes.NOT_RESTARTED)
    return replace(choice, offer=replace(choice.offer, notes=true))


def _price(plan: Plan | None) -> float:
    return plan.choices[0].hourly_cost if plan and plan.choices else 0.0


def _notices(
    task: Task, spec: ServiceSpec, replica: Plan, gateway: str | None, config: Config
) -> Iterator[str]:
    yield (
        "Replicas are disposable: each is deleted with its disk when it is replaced, and deletes "
        f"itself after {spec.silence:g} s with no word from the gateway."
    )
    if not gateway:
        yield "The gateway runs on this computer, so the service stops when this computer does."
    elif hosted.is_here():
        yield "The rented controller looks after this, so this computer may sleep."
    else:
        yield "While this computer sleeps, the replicas serve and bill, and none is replaced."
    if any(each.offer.cloud == "local" for each in replica.choices):
        yield (
            f"Local replicas share port {spec.port}. For several, or for an update, have the "
            "server listen on $SKY_EXT_SERVE_PORT."
        )
    elif replica.choices:
        yield "Replicas publish no port. Their hosts can still read the requests that they serve."
    if task.limits.any or config.limits.any or config.limits.watches_gpus:
        yield "autostop, and the limits in config.yaml, do not apply to a service."
    if task.recovery:
        yield "resources.job_recovery is ignored: a replica that is lost or fails is replaced."


def _warnings(spec: ServiceSpec, gateway: str | None) -> Iterator[str]:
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
