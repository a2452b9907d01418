"""`serve up` and `serve update`: plan, hand the version to the controller, and watch it arrive."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from sky_ext import codec, errors, waiting
from sky_ext.cluster import prepare
from sky_ext.cluster.unattended import holding
from sky_ext.config import Config, reader
from sky_ext.events import Notice, Report, Step, ignore
from sky_ext.managed.rented import handing
from sky_ext.remote import listing
from sky_ext.serve import desk, routing, terms, views
from sky_ext.serve.order import Order
from sky_ext.serve.views import Service, ServicePlan
from sky_ext.state.services import Version
from sky_ext.task import secrets, usage
from sky_ext.task.model import GitSource, Task
from sky_ext.task.service_spec import ServiceSpec
from sky_ext.task.stored import StoredTask

Confirm = Callable[[ServicePlan], bool]

_LOG_LINES = 20
_SETUP_SECONDS = 3 * 3600  # for a replica's machine, files and setup


def serve_plan(
    task: Task,
    name: str | None = None,
    *,
    gateway: str | None = None,
    accept_unenforced: bool = False,
) -> ServicePlan:
    """What `serve_up` would rent. Creates nothing."""
    if name is None:
        name = task.name if task.name and task.name[0].isalpha() else None
    name = terms.check_name(f"service-{os.urandom(2).hex()}" if name is None else name, "service")
    unused = usage.review(task, "service")
    plan = routing.for_service(name, gateway).call(
        desk.propose, name, task, gateway, accept_unenforced
    )
    needs = [holding.needs(sources)] if (sources := holding.sources(task)) else []
    return replace(plan, notices=(*plan.notices, *unused, *needs))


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
    if gateway and port:
        raise errors.UsageError("A rented gateway listens on port 443.", "Leave out --port.")
    report(Step("Finding offers"))
    plan = serve_plan(task, name, gateway=gateway, accept_unenforced=accept_unenforced)
    order = _order(task, plan, False, accept_unenforced, confirm, report)
    return _deliver(replace(order, gateway=gateway, port=port), detach, report)


def serve_update(
    name: str,
    task: Task,
    *,
    mode: Literal["rolling", "blue_green"] = "rolling",
    detach: bool = False,
    accept_unenforced: bool = False,
    confirm: Confirm | None = None,
    report: Report = ignore,
) -> Service:
    """Return once only the new version runs. If it never gets ready, the old one goes on."""
    (service,) = routing.service_status((terms.check_name(name, "service"),), True)
    report(Step("Finding offers"))
    plan = serve_plan(task, name, gateway=service.gateway, accept_unenforced=accept_unenforced)
    extra = "one more replica runs" if mode == "rolling" else "both versions' replicas run"
    plan = replace(plan, notices=(*plan.notices, f"During the update, {extra}."))
    order = _order(task, plan, True, accept_unenforced, confirm, report)
    order.version.waits_for_switch = mode == "blue_green"
    return _deliver(replace(order, gateway=service.gateway), detach, report)


def _order(
    task: Task,
    plan: ServicePlan,
    is_update: bool,
    accept: bool,
    confirm: Confirm | None,
    report: Report,
) -> Order:
    assert task.service
    spec, first, config = task.service, plan.replica, reader.load(report)
    for notice in task.notices:
        report(Notice(notice))
    prepare.check_inputs(task)
    tls = _read_tls(*spec.routing.tls) if spec.routing.tls else None
    for each in filter(None, (first, plan.on_demand)):
        terms.check_has_offers(each)
    if confirm and not confirm(plan):
        raise errors.Cancelled("Not confirmed, so nothing was rented.")
    fingerprint = _fingerprint(task, spec, is_update, config)
    held, values = holding.hold(task, report)
    version = Version(1, held, spec, fingerprint, first.choices[0].hourly_cost, first.ceiling)
    version.on_demand_ceiling = plan.on_demand.ceiling if plan.on_demand else None
    version.accept_unenforced = accept
    needs_ssh = any(each.offer.cloud != "local" for each in first.choices)
    return Order(plan.name, version, is_update, needs_ssh=needs_ssh, secrets=values, tls=tls)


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
    """Of all that a replica is made from. It is slow to compute, since secrets are a part."""
    own = replace(task, service=ServiceSpec(spec.port, spec.probe, silence=spec.silence))
    sources = [task.workdir] if isinstance(task.workdir, Path) else []
    sources += [*task.file_mounts.values(), *(p for each in task.buckets for p in each.uploads)]
    parts = [codec.encode(StoredTask.of(own)), secrets.of(task)]
    parts += [listing.read(path).files for path in sources]
    if is_update and isinstance(task.workdir, GitSource):  # its branch may have moved
        parts.append(os.urandom(8).hex())
    text = json.dumps(parts, sort_keys=True).encode()
    return hashlib.pbkdf2_hmac("sha256", text, config.owner.encode(), 200_000).hex()


def _deliver(order: Order, detach: bool, report: Report) -> Service:
    place, offset = routing.of_gateway(order.gateway), 0
    with suppress(errors.ClusterNotFound):
        offset = place.call(desk.controller_log, order.name, 0, 1)[1]
    number = _submit(place, order, report)
    try:
        return _watch(place, order, number, offset, detach, report)
    finally:
        place.catch_up()


def _submit(place: routing.Place, order: Order, report: Report) -> int:
    held = order.version.held
    with ExitStack() as undo:
        if place.is_rented:
            undo.callback(holding.release, held)
            (order.version.held,) = handing.send_files([held], report)
        try:
            return place.call(desk.submit, order)
        except errors.SkyExtError:
            holding.release(held)
            raise


def _watch(
    place: routing.Place, order: Order, number: int, offset: int, detach: bool, report: Report
) -> Service:
    name = order.name
    report(Notice(f"The controller is bringing up version {number} of {name}."))
    patience = _SETUP_SECONDS + order.version.spec.probe.initial_delay
    most_ready = 0
    while True:
        for _ in waiting.poll(patience, 0.1, 1):
            (service,) = place.call(desk.status, (name,))
            news, offset = place.call(desk.controller_log, name, offset, 0)
            for line in news.splitlines():
                report(Step(line.split(" ", 2)[-1]))
            if detach:
                return service
            if _has_arrived(service, number, order.is_update, report):
                place.call(desk.settle, name)
                return service
            ready = sum(
                (each.version, each.status) == (number, "READY") for each in service.replicas
            )
            if ready > most_ready:
                most_ready = ready
                break
        else:
            hint = f"The controller keeps trying. See `sky-ext serve status {name}`."
            raise errors.LaunchFailed(f"No further replica got ready in {patience:g} s.", hint)


def _has_arrived(service: Service, number: int, is_update: bool, report: Report) -> bool:
    name = service.name
    if service.status == "SHUTTING_DOWN" or (service.version or 0) > number:
        raise errors.Cancelled(f"Another command has changed {name}, or taken it down.")
    if service.problem:
        hint = f"The controller keeps trying. `sky-ext serve down {name}` ends the service."
        raise errors.NodeError(f"The gateway of {name} has a problem. {service.problem}", hint)
    if service.version != number:
        own = [each for each in service.replicas if each.version == number]
        return all(each.ended for each in own) and _explain(service, own, report)
    if is_update:
        return not service.updating and service.ready >= min(service.target, 1)
    return bool(service.ready) or not service.target


def _explain(service: Service, own: list[views.Replica], report: Report) -> bool:
    for replica in own[-1:]:
        with suppress(errors.SkyExtError):  # it may never have had a job
            text = (
                routing.of_service(service.name)
                .call(desk.replica_log, service.name, replica.id, 0, _LOG_LINES)
                .text
            )
            log = text.encode("latin-1").decode(errors="replace").rstrip()
            report(Notice(f"The end of replica {replica.id}'s log:\n{log}"))
    name = service.name
    hint = f"Nothing of it is billing. Mend the task and run `sky-ext serve update {name}`."
    if service.version:
        hint = f"Version {service.version} goes on serving. {hint}"
    raise errors.LaunchFailed(service.failure.rstrip(".") + ".", hint)
