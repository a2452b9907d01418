"""`serve up`, `update` and `rollback`: plan a version, hand it over, and watch it arrive."""

from __future__ import annotations

import hashlib
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from sky_ext import codec, errors, waiting
from sky_ext.cluster import inventory, prepare
from sky_ext.config import Config, reader
from sky_ext.controller import snapshot
from sky_ext.controller.client import Client, approve
from sky_ext.events import Notice, Report, Step, ignore
from sky_ext.offers import NodeHome
from sky_ext.planner import misfits
from sky_ext.remote import listing
from sky_ext.serve import budget, handlers, planning
from sky_ext.serve.api import serve_status
from sky_ext.serve.store import ServiceRequest
from sky_ext.serve.views import ServicePlan
from sky_ext.state.services import Version
from sky_ext.state.summaries import Replica, Service
from sky_ext.task import secrets, usage
from sky_ext.task.spec import GitSource, Limits, ServiceSpec
from sky_ext.task.task import HeldTask, StoredTask, Task

Confirm = Callable[[ServicePlan], bool]

_LOG_LINES = 20
_DRAINING_SECONDS = 300  # A stream may hold an old replica for an hour, and nobody waits so long.
_SECRETS_SECONDS = 12  # The controller gets this long to try this command's variables.
_LEAVING = ("DRAINING", "SHUTTING_DOWN")


def serve_plan(
    task: Task,
    name: str | None = None,
    *,
    gateway: str | None = None,
    accept_unenforced: bool = False,
) -> ServicePlan:
    """Return what `serve_up` would rent, and create nothing."""
    return _surveyed_plan(task, _new_name(task, name), gateway, None, accept_unenforced)[1]


def _new_name(task: Task, name: str | None) -> str:
    if name is None:
        name = task.name if task.name and task.name[0].isalpha() else None
    name = f"service-{os.urandom(2).hex()}" if name is None else name
    return planning.check_name(name, "service")


def serve_up(
    task: Task,
    name: str | None = None,
    *,
    gateway: str | None = None,
    port: int | None = None,
    detach: bool = False,
    accept_unenforced: bool = False,
    confirm: Confirm | None = None,
    report: Report = ignore,
) -> Service:
    """Start a service, and return once a replica is ready.

    With no `gateway` it listens on this computer's loopback, on `port` if that is given.
    """
    _check_port(gateway, port)
    report(Step("Finding offers"))
    task, plan = _surveyed_plan(task, _new_name(task, name), gateway, None, accept_unenforced)
    request = _request(task, plan, False, accept_unenforced, confirm, report)
    return _deliver(replace(request, gateway=gateway, port=port), detach, report)


def serve_update(
    name: str,
    task: Task | None = None,
    *,
    mode: Literal["rolling", "blue_green"] = "rolling",
    port: int | None = None,
    detach: bool = False,
    accept_unenforced: bool = False,
    confirm: Confirm | None = None,
    report: Report = ignore,
) -> Service:
    """Return once only the new version runs. If it does not stay up, the old one goes on.

    `port` moves a service on this computer, with or without a new task.
    """
    service = _existing(name)
    _check_port(service.gateway, port)
    if not task:
        if not port:
            raise errors.UsageError("There is nothing to update.", "Give a task file, or --port.")
        handlers.move(name, port)
        return _existing(name)
    report(Step("Finding offers"))
    task, plan = _surveyed_plan(task, name, service.gateway, mode, accept_unenforced)
    request = _request(task, plan, True, accept_unenforced, confirm, report)
    return _deliver(replace(request, gateway=service.gateway, port=port), detach, report)


def serve_rollback(
    name: str,
    *,
    mode: Literal["rolling", "blue_green"] = "rolling",
    detach: bool = False,
    confirm: Confirm | None = None,
    report: Report = ignore,
) -> Service:
    """Update a service to what it ran before its last update, with the files that it had then."""
    gateway = (service := _existing(name)).gateway
    old = Client(report).of_gateway(gateway).call(handlers.previous, name)
    task = replace(old.held.task, service=old.spec, limits=Limits())
    report(Step("Finding offers"))
    plan = _plan(task, name, gateway, mode, old.accept_unenforced)
    back = f"This goes back to the task and the files of version {old.number}."
    if old.number == service.version:
        back = (
            f"The last update failed, so version {old.number} stays. Roll back again to leave it."
        )
    _approve(plan := replace(plan, notices=(back, *plan.notices)), confirm)
    version = _version(old.held, old.spec, old.fingerprint, plan, old.accept_unenforced)
    version.commit = old.commit
    request = ServiceRequest(
        name, version, True, plan.most_at_once, Limits(), _default_limits(), gateway
    )
    return _deliver(request, detach, report, has_new_files=False)


def _check_port(gateway: str | None, port: int | None) -> None:
    if gateway and port:
        raise errors.UsageError("A rented gateway listens on port 443.", "Leave out --port.")


def _existing(name: str) -> Service:
    (service,) = serve_status([planning.check_name(name, "service")])
    return service


def _default_limits() -> Limits:
    return budget.hard(reader.load().limits)


def _surveyed_plan(
    task: Task, name: str, gateway: str | None, mode: planning.Mode | None, accept: bool
) -> tuple[Task, ServicePlan]:
    """Read the task's files and commands, and return it with their survey, and its plan."""
    found = inventory.take(task, reader.load())
    task = misfits.surveyed(task, found)
    plan = _plan(task, name, gateway, mode, accept)
    replica = replace(plan.replica, sent=found.sent)
    return task, replace(plan, replica=replica, warnings=(*plan.warnings, *found.warnings))


def _plan(
    task: Task, name: str, gateway: str | None, mode: planning.Mode | None, accept: bool
) -> ServicePlan:
    unused = usage.review(task, "service")
    plan = (
        Client()
        .for_service(name, gateway)
        .call(handlers.propose, name, task, gateway, mode, _default_limits(), accept)
    )
    needs = [snapshot.needs(sources)] if (sources := snapshot.sources(task)) else []
    return replace(plan, notices=(*plan.notices, *unused), remarks=(*plan.remarks, *needs))


def _approve(plan: ServicePlan, confirm: Confirm | None) -> None:
    for each in filter(None, (plan.replica, plan.on_demand)):
        planning.check_has_offers(each)
    approve(plan, confirm)


def _version(
    held: HeldTask, spec: ServiceSpec, fingerprint: str, plan: ServicePlan, accept: bool
) -> Version:
    first = plan.replica
    version = Version(1, held, spec, fingerprint, first.choices[0].hourly_cost, first.ceiling)
    version.on_demand_ceiling = plan.on_demand.ceiling if plan.on_demand else None
    version.accept_unenforced, version.blue_green = accept, plan.blue_green
    version.accounts, version.approval = plan.accounts, first.approval
    return version


def _request(
    task: Task,
    plan: ServicePlan,
    is_update: bool,
    accept: bool,
    confirm: Confirm | None,
    report: Report,
) -> ServiceRequest:
    """Check a task's files, have its plan approved, and take its snapshot."""
    assert task.service
    spec, config = task.service, reader.load(report)
    for notice in task.notices:
        report(Notice(notice))
    prepare.check_inputs(task)
    tls = _read_tls(*spec.routing.tls) if spec.routing.tls else None
    _approve(plan, confirm)
    for warning in () if confirm else plan.warnings:  # Nobody has been shown the plan.
        report(Notice(warning, warning=True))
    fingerprint = _fingerprint(task, spec, is_update, config)
    held, values = snapshot.hold(task, report)
    return ServiceRequest(
        plan.name,
        _version(held, spec, fingerprint, plan, accept),
        is_update,
        plan.most_at_once,
        budget.hard(task.limits),
        budget.hard(config.limits),
        needs_ssh=any(each.traits.node_home is not NodeHome.HERE for each in plan.replica.choices),
        secrets=values,
        tls=tls,
    )


def _read_tls(certificate: Path, key: Path) -> tuple[str, str]:
    import ssl

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
        return certificate.read_text("ascii"), key.read_text("ascii")
    except (OSError, ValueError) as error:
        raise errors.TaskError(
            f"service.tls: {certificate} and {key} cannot be used: {error}.",
            "Give a certificate and its key, both in PEM and with no password.",
        ) from error


def _fingerprint(task: Task, spec: ServiceSpec, is_update: bool, config: Config) -> str:
    """Return a hash of all that a replica is made from. It is slow, since secrets are a part."""
    service = ServiceSpec(spec.port, spec.probe, silence=spec.silence)
    own = replace(task, service=service, limits=Limits())
    sources = [task.workdir] if isinstance(task.workdir, Path) else []
    sources += [*task.file_mounts.values(), *(p for each in task.buckets for p in each.uploads)]
    stored = codec.encode(StoredTask.of(own))
    del stored["task"]["survey"]  # It follows from the other parts.
    parts = [stored, secrets.of(task)]
    parts += [listing.read(path).files for path in sources]
    if is_update and isinstance(task.workdir, GitSource):  # Its branch may have moved.
        parts.append(os.urandom(8).hex())
    text = json.dumps(parts, sort_keys=True).encode()
    return hashlib.pbkdf2_hmac("sha256", text, config.owner.encode(), 200_000).hex()


def _deliver(
    request: ServiceRequest, detach: bool, report: Report, has_new_files: bool = True
) -> Service:
    """Hand a version to its gateway's controller, and watch it arrive."""
    client, position = Client(report).of_gateway(request.gateway), 0
    with client.handing_over([request.version.held] if has_new_files else []) as tasks:
        with suppress(errors.ClusterNotFound):
            _, position = client.call(handlers.log_entries, request.name, 0, 1)
        if tasks:
            (request.version.held,) = tasks
        number = client.call(handlers.submit, request)
    with client.changing(is_brief=False):
        return _watch(client, request, number, position, detach, report)


def _watch(
    client: Client,
    request: ServiceRequest,
    number: int,
    position: int,
    detach: bool,
    report: Report,
) -> Service:
    """Report the service's log from `position` on, until this version has arrived or failed."""
    name, spec = request.name, request.version.spec
    report(Notice(f"The controller is bringing up version {number} of {name}."))
    patience = spec.start_seconds + spec.trial_seconds
    most_ready, moved, had_secrets = 0, time.monotonic(), time.monotonic()
    while True:
        for _ in waiting.poll(patience, 0.1, 1):
            (service,) = client.call(handlers.service_status, (name,))
            entries, position = client.call(handlers.log_entries, name, position, 0)
            for entry in entries:
                report(Step(entry.text))
            if detach:
                return service
            if service.asleep:
                client.call(handlers.wake, name)
            has_arrived = _has_arrived(service, number, request, report)
            lacking = [each.reason for each in service.replicas if each.lacks_secrets]
            had_secrets = had_secrets if lacking else time.monotonic()
            if time.monotonic() - had_secrets > _SECRETS_SECONDS:
                raise errors.LaunchFailed(f"Version {number} waits in the background.", lacking[0])
            moved = moved if _only_drains(service, number) else time.monotonic()
            if has_arrived or time.monotonic() - moved > _DRAINING_SECONDS:
                client.call(handlers.settle, name)
                return _report_warnings(service, has_arrived, report)
            ready = sum(
                (each.version, each.status) == (number, "READY") for each in service.replicas
            )
            if ready > most_ready:
                most_ready = ready
                break
        else:
            hint = f"The controller keeps trying. See `sky-ext serve status {name}`."
            raise errors.LaunchFailed(f"No further replica got ready in {patience:g} s.", hint)


def _has_arrived(service: Service, number: int, request: ServiceRequest, report: Report) -> bool:
    """Return whether the version is at work. Raise if it never will be."""
    name = service.name
    if service.status == "SHUTTING_DOWN" or (service.version or 0) > number:
        raise errors.Cancelled(f"Another command has changed {name}, or taken it down.")
    if service.problem:
        hint = f"The controller keeps trying. `sky-ext serve down {name}` ends the service."
        raise errors.NodeError(f"The gateway of {name} has a problem. {service.problem}", hint)
    if service.status == "LIMIT_REACHED":
        hint = f"Its replicas are being deleted. `sky-ext serve update {name}` can raise the limit."
        raise errors.LaunchFailed(service.failure, hint)
    if service.version != number or service.failure:
        own = [each for each in service.replicas if each.version == number]
        if service.version == number or all(each.ended or each.is_unsaved for each in own):
            raise _failure(service, number, own, request, report)
        return False
    if request.is_update:
        return service.proven and not service.updating and service.ready >= min(service.target, 1)
    return bool(service.ready) or not service.target


def _only_drains(service: Service, number: int) -> bool:
    """Return whether the new version is at work, and only the end of old replicas is awaited."""
    statuses = {
        each.status for each in service.replicas if not (each.ended or each.status == "KEPT")
    }
    is_at_work = service.version == number and service.proven and "READY" in statuses
    return is_at_work and statuses <= {"READY", *_LEAVING} and len(statuses) > 1


def _report_warnings(service: Service, has_arrived: bool, report: Report) -> Service:
    if not has_arrived:
        leaving = [each for each in service.replicas if each.status in _LEAVING]
        ids = ", ".join(str(each.id) for each in leaving)
        bills = ", which bills until then" if any(each.hourly_cost for each in leaving) else ""
        text = (
            f"Version {service.version} serves. The update goes on in the background once replica "
            f"{ids} has ended{bills}."
        )
        report(Notice(text, warning=True))
    for warning in service.warnings:
        report(Notice(warning, warning=True))
    return service


def _failure(
    service: Service, number: int, own: list[Replica], request: ServiceRequest, report: Report
) -> errors.LaunchFailed:
    """Report the last replica's log, and return the error that says how the service stands."""
    name, client = service.name, Client().of_service(service.name)
    for replica in [each for each in own if each.status != "READY"][-1:]:
        with suppress(errors.SkyExtError):  # It may never have had a job.
            data = client.call(handlers.replica_log, name, replica.id, 0, _LOG_LINES).data
            log = data.decode(errors="replace").rstrip()
            report(Notice(f"The end of replica {replica.id}'s log:\n{log}"))
    _report_warnings(service, True, report)
    bill = f", and the service bills ${service.hourly_cost:.2f}/h" if service.hourly_cost else ""
    ready = sorted({each.version for each in service.replicas if each.status == "READY"})
    if not service.version:
        said = ["No replica of the service runs any more."]
    elif service.version != number:
        said = [f"No replica of version {number} runs any more."]
        said += [f"Version {service.version} goes on serving{bill}."]
    elif len(ready) > 1:
        said = [f"Versions {' and '.join(map(str, ready))} serve side by side{bill}."]
        said += [f"`sky-ext serve rollback {name}` goes back to the older one."]
    else:
        said = [f"Its replicas that are ready go on serving{bill}."]
    if request.version.spec.routing.auth != service.auth:
        said.append(f"Its auth is still {service.auth}.")
    if request.is_update and request.port:
        said.append(f"It has moved to {service.endpoint}.")
    if request.is_update and request.own_limits.any:
        said.append("The limits that this update gave are in force.")
    said.append(f"`sky-ext serve update {name} FILE` tries again.")
    return errors.LaunchFailed(service.failure.rstrip(".") + ".", " ".join(said))
