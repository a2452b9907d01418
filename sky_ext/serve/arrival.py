"""Watching a version arrive, and saying what became of it."""

from __future__ import annotations

import time
from contextlib import suppress

from sky_ext import errors, waiting
from sky_ext.events import Notice, Report, Step
from sky_ext.serve import desk, routing
from sky_ext.serve.order import Order
from sky_ext.serve.views import Replica, Service

_LOG_LINES = 20
_DRAINING_SECONDS = 300  # A stream may hold an old replica for an hour, and nobody waits so long.
_SECRETS_SECONDS = 12  # for the controller to try this command's variables
_LEAVING = ("DRAINING", "SHUTTING_DOWN")


def watch(
    place: routing.Place, order: Order, number: int, offset: int, detach: bool, report: Report
) -> Service:
    """`offset` is the place in the controller's log from which it tells of this version."""
    name, spec = order.name, order.version.spec
    report(Notice(f"The controller is bringing up version {number} of {name}."))
    patience = spec.start_seconds + spec.trial_seconds
    most_ready, moved, had_secrets = 0, time.monotonic(), time.monotonic()
    while True:
        for _ in waiting.poll(patience, 0.1, 1):
            (service,) = place.call(desk.status, (name,))
            news, offset = place.call(desk.controller_log, name, offset, 0)
            for line in news.splitlines():
                report(Step(line.split(" ", 2)[-1]))
            if detach:
                return service
            if service.asleep:
                place.call(desk.wake, name)
            has_arrived = _has_arrived(service, number, order, report)
            lacking = [each.reason for each in service.replicas if each.lacks_secrets]
            had_secrets = had_secrets if lacking else time.monotonic()
            if time.monotonic() - had_secrets > _SECRETS_SECONDS:
                raise errors.LaunchFailed(f"Version {number} waits in the background.", lacking[0])
            moved = moved if _only_drains(service, number) else time.monotonic()
            if has_arrived or time.monotonic() - moved > _DRAINING_SECONDS:
                place.call(desk.settle, name)
                return _parting_words(service, has_arrived, report)
            ready = sum(
                (each.version, each.status) == (number, "READY") for each in service.replicas
            )
            if ready > most_ready:
                most_ready = ready
                break
        else:
            hint = f"The controller keeps trying. See `sky-ext serve status {name}`."
            raise errors.LaunchFailed(f"No further replica got ready in {patience:g} s.", hint)


def _has_arrived(service: Service, number: int, order: Order, report: Report) -> bool:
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
            raise _failure(service, number, own, order, report)
        return False
    if order.is_update:
        return service.proven and not service.updating and service.ready >= min(service.target, 1)
    return bool(service.ready) or not service.target


def _only_drains(service: Service, number: int) -> bool:
    """Whether the new version is at work, and all that is awaited is the end of old replicas."""
    statuses = {
        each.status for each in service.replicas if not (each.ended or each.status == "KEPT")
    }
    is_at_work = service.version == number and service.proven and "READY" in statuses
    return is_at_work and statuses <= {"READY", *_LEAVING} and len(statuses) > 1


def _parting_words(service: Service, has_arrived: bool, report: Report) -> Service:
    if not has_arrived:
        ids = ", ".join(str(each.id) for each in service.replicas if each.status in _LEAVING)
        text = (
            f"Version {service.version} serves. The update goes on in the background once replica "
            f"{ids} has ended, which bills until then."
        )
        report(Notice(text, warning=True))
    for warning in service.warnings:
        report(Notice(warning, warning=True))
    return service


def _failure(
    service: Service, number: int, own: list[Replica], order: Order, report: Report
) -> errors.LaunchFailed:
    name, place = service.name, routing.of_service(service.name)
    for replica in [each for each in own if each.status != "READY"][-1:]:
        with suppress(errors.SkyExtError):  # it may never have had a job
            text = place.call(desk.replica_log, name, replica.id, 0, _LOG_LINES).text
            log = text.encode("latin-1").decode(errors="replace").rstrip()
            report(Notice(f"The end of replica {replica.id}'s log:\n{log}"))
    _parting_words(service, True, report)
    bill = f"the service bills ${service.hourly_cost:.2f}/h"
    ready = sorted({each.version for each in service.replicas if each.status == "READY"})
    if not service.version:
        said = ["No replica of the service runs any more."]
    elif service.version != number:
        said = [f"No replica of version {number} runs any more."]
        said += [f"Version {service.version} goes on serving, and {bill}."]
    elif len(ready) > 1:
        said = [f"Versions {' and '.join(map(str, ready))} serve side by side, and {bill}."]
        said += [f"`sky-ext serve rollback {name}` goes back to the older one."]
    else:
        said = [f"Its replicas that are ready go on serving, and {bill}."]
    if order.version.spec.routing.auth != service.auth:
        said.append(f"Its auth is still {service.auth}.")
    if order.is_update and order.port:
        said.append(f"It has moved to {service.endpoint}.")
    if order.is_update and order.own_limits.any:
        said.append("The limits that this update gave are in force.")
    said.append(f"`sky-ext serve update {name} FILE` tries again.")
    return errors.LaunchFailed(service.failure.rstrip(".") + ".", " ".join(said))
