"""`serve up`, `update` and `rollback`: planning a version, and handing it to the controller."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from sky_ext import codec, errors
from sky_ext.cluster import prepare
from sky_ext.config import Config, reader
from sky_ext.controller import snapshot
from sky_ext.events import Notice, Report, Step, ignore
from sky_ext.managed.rented import handing
from sky_ext.remote import listing
from sky_ext.serve import arrival, budget, desk, planning, routing
from sky_ext.serve.order import Order
from sky_ext.serve.views import Service, ServicePlan
from sky_ext.state.services import Version
from sky_ext.task import secrets, usage
from sky_ext.task.spec import GitSource, Limits, ServiceSpec
from sky_ext.task.task import HeldTask, StoredTask, Task

Confirm = Callable[[ServicePlan], bool]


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
    name = planning.check_name(
        f"service-{os.urandom(2).hex()}" if name is None else name, "service"
    )
    return _plan(task, name, gateway, None, accept_unenforced)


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
    plan = serve_plan(task, name, gateway=gateway, accept_unenforced=accept_unenforced)
    order = _order(task, plan, False, accept_unenforced, confirm, report)
    return _deliver(replace(order, gateway=gateway, port=port), _send, detach, report)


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
        desk.move(name, port)
        return _existing(name)
    report(Step("Finding offers"))
    plan = _plan(task, name, service.gateway, mode, accept_unenforced)
    order = _order(task, plan, True, accept_unenforced, confirm, report)
    return _deliver(replace(order, gateway=service.gateway, port=port), _send, detach, report)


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
    old = routing.of_gateway(gateway).call(desk.previous, name)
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
    order = Order(name, version, True, plan.most_at_once, Limits(), _default_limits(), gateway)
    return _deliver(order, lambda place, order, _: place.call(desk.submit, order), detach, report)


def _check_port(gateway: str | None, port: int | None) -> None:
    if gateway and port:
        raise errors.UsageError("A rented gateway listens on port 443.", "Leave out --port.")


def _existing(name: str) -> Service:
    (service,) = routing.service_status((planning.check_name(name, "service"),), True)
    return service


def _default_limits() -> Limits:
    return budget.hard(reader.load().limits)


def _plan(
    task: Task, name: str, gateway: str | None, mode: planning.Mode | None, accept: bool
) -> ServicePlan:
    unused = usage.review(task, "service")
    plan = routing.for_service(name, gateway).call(
        desk.propose, name, task, gateway, mode, _default_limits(), accept
    )
    needs = [snapshot.needs(sources)] if (sources := snapshot.sources(task)) else []
    return replace(plan, notices=(*plan.notices, *unused, *needs))


def _approve(plan: ServicePlan, confirm: Confirm | None) -> None:
    for each in filter(None, (plan.replica, plan.on_demand)):
        planning.check_has_offers(each)
    if confirm and not confirm(plan):
        raise errors.Cancelled("Not confirmed, so nothing was rented.")


def _version(
    held: HeldTask, spec: ServiceSpec, fingerprint: str, plan: ServicePlan, accept: bool
) -> Version:
    first = plan.replica
    version = Version(1, held, spec, fingerprint, first.choices[0].hourly_cost, first.ceiling)
    version.on_demand_ceiling = plan.on_demand.ceiling if plan.on_demand else None
    version.accept_unenforced, version.blue_green = accept, plan.blue_green
    version.accounts = plan.accounts
    return version


def _order(
    task: Task,
    plan: ServicePlan,
    is_update: bool,
    accept: bool,
    confirm: Confirm | None,
    report: Report,
) -> Order:
    assert task.service
    spec, config = task.service, reader.load(report)
    for notice in task.notices:
        report(Notice(notice))
    prepare.check_inputs(task)
    tls = _read_tls(*spec.routing.tls) if spec.routing.tls else None
    _approve(plan, confirm)
    fingerprint = _fingerprint(task, spec, is_update, config)
    held, values = snapshot.hold(task, report)
    return Order(
        plan.name,
        _version(held, spec, fingerprint, plan, accept),
        is_update,
        plan.most_at_once,
        budget.hard(task.limits),
        budget.hard(config.limits),
        needs_ssh=any(each.offer.cloud != "local" for each in plan.replica.choices),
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
    """Of all that a replica is made from. It is slow to compute, since secrets are a part."""
    service = ServiceSpec(spec.port, spec.probe, silence=spec.silence)
    own = replace(task, service=service, limits=Limits())
    sources = [task.workdir] if isinstance(task.workdir, Path) else []
    sources += [*task.file_mounts.values(), *(p for each in task.buckets for p in each.uploads)]
    parts = [codec.encode(StoredTask.of(own)), secrets.of(task)]
    parts += [listing.read(path).files for path in sources]
    if is_update and isinstance(task.workdir, GitSource):  # its branch may have moved
        parts.append(os.urandom(8).hex())
    text = json.dumps(parts, sort_keys=True).encode()
    return hashlib.pbkdf2_hmac("sha256", text, config.owner.encode(), 200_000).hex()


def _deliver(
    order: Order,
    submit: Callable[[routing.Place, Order, Report], int],
    detach: bool,
    report: Report,
) -> Service:
    place, offset = routing.of_gateway(order.gateway), 0
    with suppress(errors.ClusterNotFound):
        offset = place.call(desk.controller_log, order.name, 0, 1)[1]
    number = submit(place, order, report)
    try:
        return arrival.watch(place, order, number, offset, detach, report)
    finally:
        place.catch_up()


def _send(place: routing.Place, order: Order, report: Report) -> int:
    """Submit a version whose files are new."""
    held = order.version.held
    with ExitStack() as undo:
        if place.is_rented:
            undo.callback(snapshot.release, held)
            (order.version.held,) = handing.send_files([held], report)
        try:
            return place.call(desk.submit, order)
        except errors.SkyExtError:
            snapshot.release(held)
            raise
