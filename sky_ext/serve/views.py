"""Services and gateways as the API returns them, and the words for their states."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from sky_ext.cluster import messages
from sky_ext.cluster.listing import describe
from sky_ext.errors import ClusterError
from sky_ext.planner.plans import Plan
from sky_ext.serve import budget, health, rollout
from sky_ext.state import gateways, rentals
from sky_ext.state.gateways import GatewayRecord
from sky_ext.state.machines import MachinePhase
from sky_ext.state.services import EndReason, ReplicaRecord, ServiceRecord, Version
from sky_ext.state.summaries import Gateway, Replica, Service


@dataclass(frozen=True)
class ServicePlan:
    name: str
    replica: Plan  # for each one
    on_demand: Plan | None  # for one that stands in for a spot replica
    least: int  # replicas, with the spares
    most: int
    least_cost: float  # dollars an hour for them all, at the planned price
    most_cost: float  # at the highest approved price, under the cap, and with an update's extras
    notices: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    most_at_once: int = 0  # replicas of all versions, those that drain included
    blue_green: bool = False
    accounts: Mapping[str, str] | None = None  # by cloud, those that will pay
    remarks: tuple[str, ...] = ()  # background, which `-v` shows


def of_service(service: ServiceRecord, is_tended: bool) -> Service:
    """`is_tended` is whether its controller runs."""
    version = service.current
    shown = [_replica(each) for each in service.replicas if not _is_history(each)]
    ready = sum(each.ready and service.serves(each) for each in service.live)
    target = rollout.target_size(service, version) if version else 0
    if service.ending or service.reached:
        target = 0
    # A replica that runs on only for its unsaved files holds up no update.
    at_work = (each for each in service.live if not each.machine.is_unsaved)
    behind = any(not version or each.version != version.number for each in at_work)
    is_awaited = not ready or sum(not each.given_up for each in service.versions) > 1
    now = time.time()
    return Service(
        name=service.name,
        status=_status(service, ready),
        endpoint=endpoint(service),
        gateway=service.gateway,
        auth=service.in_force.spec.routing.auth,
        version=version.number if version else None,
        updating=bool(version and (behind or (target and not version.proven and is_awaited))),
        ready=ready,
        target=target,
        hourly_cost=round(sum(each.hourly_cost for each in shown), 6),
        requests_per_second=service.rate,
        requests_in_flight=service.in_flight,
        created=service.created,
        failure=_failure(service, now),
        problem=service.problem,
        replicas=shown,
        proven=bool(version and version.proven),
        asleep=bool(version and service.asleep and not (service.ending or service.reached)),
        spent=round(budget.spent(service, now), 6),
        max_cost=service.limits.max_cost,
        max_duration=service.limits.max_duration,
        recent_requests=service.recent.requests,
        recent_errors=service.recent.errors,
        median_seconds=service.recent.median,
        p95_seconds=service.recent.p95,
        warnings=list(_warnings(service, is_tended)),
    )


def about_unsaved(name: str, replica: ReplicaRecord) -> str:
    """Return what has become of a replica that has unsaved files, and what to do about it."""
    cluster = replica.cluster
    rental = rentals.cluster(cluster)
    is_free = rental and rental.is_free
    if replica.phase is MachinePhase.KEPT and rental and rental.meter.running:
        state = f"was started again. `sky-ext down {cluster}` deletes it once it has saved them"
    elif replica.phase is MachinePhase.KEPT:
        needed = rental.secrets_needed if rental else ()
        start = " ".join([f"sky-ext start {cluster}", *(f"--secret {each}" for each in needed)])
        bills = "" if is_free else ", and its disk bills"
        state = f"is stopped and kept{bills}. `{start}` saves them"
    else:
        state = (
            f"cannot be stopped, so it {'runs' if is_free else 'bills'} until its buckets take them"
        )
    return (
        f"{cluster} has files that its buckets may lack. It {state}, and `sky-ext download` "
        f"fetches them. To go ahead without them, run `sky-ext down {cluster} --force`, or "
        f"`sky-ext serve down {name} --force` for the whole service."
    )


def of_gateway(gateway: GatewayRecord, every: Sequence[ServiceRecord]) -> Gateway:
    rental = rentals.named(gateway.cluster)
    status = str(rental.status) if rental else "GONE"
    if status == "UP" and (not gateway.address or gateways.is_cancelled(gateway)):
        status = "INIT"  # until `gateway up` has run to its end
    elif status == "UP" and not gateway.certified:
        status = "NO_CERTIFICATE"
    return Gateway(
        name=gateway.name,
        status=status,
        url=f"https://{gateway.host}" if gateway.address else "",
        address=gateway.address,
        cluster=gateway.cluster,
        infra=rental.offer.infra if rental else "",
        hourly_cost=describe(rental).hourly_cost if rental else 0.0,
        services=[each.name for each in every if each.gateway == gateway.name],
    )


def check_usable(gateway: GatewayRecord) -> None:
    if (status := of_gateway(gateway, ()).status) not in ("UP", "NO_CERTIFICATE"):
        hint = f"Run `sky-ext gateway up {gateway.name}` again."
        raise ClusterError(f"The gateway {gateway.name!r} is {status}.", hint)


def endpoint(service: ServiceRecord) -> str:
    if service.gateway:
        gateway = gateways.named(service.gateway)
        return f"https://{gateway.host}/{service.name}" if gateway else ""
    if service.in_force.spec.routing.tls:
        return f"https://localhost:{service.port}"
    return f"http://127.0.0.1:{service.port}"


def story(service: ServiceRecord) -> dict[str, str]:
    """A sentence for each thing whose change is worth a line in the log."""
    told = {"needed": f"The number of replicas that the load asks for is {service.needed}."}
    told["problem"] = "The gateway works."
    if service.problem:
        told["problem"] = f"The gateway has a problem. {service.problem}"
    told["sleep"] = (
        "It rents nothing until a request arrives." if service.asleep else "It is awake."
    )
    if service.reached:
        told["limit"] = f"It has reached its {service.reached}, so its replicas are deleted."
    for each in service.replicas:
        why = (
            f": {each.note.rstrip('.')}"
            if each.note and each.phase is not MachinePhase.RENTING
            else ""
        )
        told[f"replica {each.id}"] = f"Replica {each.id} is {_replica_status(each)}{why}."
    for version in service.versions:
        told[f"version {version.number}"] = f"Version {version.number} {_standing(version)}."
    return told


def _standing(version: Version) -> str:
    if version.given_up:
        return "is given up"
    if health.is_halted(version):
        return "gets no more replicas"
    if version.proven:
        return "has stayed up"
    return "waits for its turn" if version.waits_for_switch else "gets requests, on trial"


def _failure(service: ServiceRecord, now: float) -> str:
    latest, current = service.versions[-1], service.current
    if service.reached:
        return budget.told(service, service.reached, now)
    if _is_blocked(service):
        return f"It rents no more replicas while it keeps {len(service.kept)} with unsaved files."
    if current and current.proven and health.is_halted(current):
        why = f"too many failed with nothing served. The last time, {current.failed.last}"
        return f"Version {current.number} gets no more replicas, since {why}"
    return (
        f"Version {latest.number} was given up: {latest.given_up.detail}" if latest.given_up else ""
    )


def _is_history(replica: ReplicaRecord) -> bool:
    if replica.phase is MachinePhase.KEPT:
        return not rentals.all_named(replica.cluster)
    return replica.phase is MachinePhase.GONE and replica.end_reason is EndReason.RETIRED


def _is_blocked(service: ServiceRecord) -> bool:
    """Whether it lacks replicas of its version because it keeps too many."""
    if not (service.keeps_too_many and (version := service.current)):
        return False
    own = sum(each.is_active and each.version == version.number for each in service.live)
    return own < max(rollout.target_size(service, version), 1)


def _warnings(service: ServiceRecord, is_tended: bool) -> Iterator[str]:
    if service.live and not is_tended:
        yield "Its controller was off, so this is as last seen. Ask again in a few seconds."
    for each in service.replicas:
        if each.machine.is_unsaved and rentals.all_named(each.cluster):
            yield about_unsaved(service.name, each)
    unenforced: dict[str, list[str]] = {}
    for each in service.live:
        if (rental := rentals.cluster(each.cluster)) and (text := messages.unenforced(rental)):
            unenforced.setdefault(text, []).append(str(each.id))
    for text, ids in unenforced.items():
        yield f"For {'each of replicas' if ids[1:] else 'replica'} {', '.join(ids)}, {text}."
    if ports := [each.port for each in service.live if each.is_exposed and each.is_active]:
        yield (
            f"The server listens on more than loopback, so other computers can call port "
            f"{ports[0]} without the token. Have it bind 127.0.0.1."
        )


def _status(service: ServiceRecord, ready: int) -> str:
    if service.ending:
        return "SHUTTING_DOWN"
    if service.reached:
        return "LIMIT_REACHED"
    if not service.current or (_is_blocked(service) and not service.live):
        return "FAILED"
    if service.problem:
        return "GATEWAY_FAILED"
    if ready:
        return "READY"
    coming = any(each.is_active for each in service.live)
    is_wanted = rollout.target_size(service, service.current) and not service.asleep
    return "REPLICA_INIT" if coming or is_wanted else "NO_REPLICA"


def _replica_status(replica: ReplicaRecord) -> str:
    if replica.phase is MachinePhase.KEPT:
        return "KEPT"
    if replica.end_reason and replica.end_reason is not EndReason.RETIRED:
        return str(replica.end_reason.value)
    if not replica.is_active:
        return "DRAINING" if replica.is_draining else "SHUTTING_DOWN"
    if replica.phase is MachinePhase.RENTING:
        return "PENDING" if replica.machine.wait else "PROVISIONING"
    return "READY" if replica.ready else "NOT_READY" if replica.was_ready else "STARTING"


def _replica(replica: ReplicaRecord) -> Replica:
    ended, wait = replica.phase is MachinePhase.GONE, replica.machine.wait
    found = [] if ended else [describe(each) for each in rentals.all_named(replica.cluster)]
    return Replica(
        id=replica.id,
        version=replica.version,
        status=_replica_status(replica),
        cluster=replica.cluster,
        created=replica.machine.created,
        reason=_reason(replica),
        infra=found[0].infra if found else replica.place,
        machine=found[0].machine if found else "",
        hourly_cost=sum(each.hourly_cost for each in found),
        ended=ended,
        is_unsaved=replica.machine.is_unsaved,
        lacks_secrets=bool(wait and wait.cause == "secret" and replica.is_active),
    )


def _reason(replica: ReplicaRecord) -> str:
    machine = replica.machine
    if machine.keep and machine.is_unsaved:
        return machine.keep.detail
    if machine.wait and (machine.phase < MachinePhase.READY or not replica.note):
        return machine.wait.detail
    return replica.note
