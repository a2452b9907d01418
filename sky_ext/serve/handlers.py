"""What the API does to services and gateways, as handlers that run where their controller is.

The handlers for tokens are in tokens.py, and those that rent a gateway in gateways.py.
"""

from __future__ import annotations

import time
from contextlib import closing, suppress
from typing import Literal

from sky_ext import errors, events, names, on_controller
from sky_ext.cluster import collect, logcopy, reach
from sky_ext.cluster.follow import LogPiece, read_copy
from sky_ext.config import reader
from sky_ext.serve import files, planning, proxy, reconcile, rollout, store, views
from sky_ext.serve.files import LogEntry
from sky_ext.serve.store import ServiceRequest
from sky_ext.state import controller, gateways, rentals, services
from sky_ext.state.machines import MachinePhase
from sky_ext.state.services import Version
from sky_ext.state.summaries import Gateway, Service
from sky_ext.task.spec import Limits
from sky_ext.task.task import Task

_SERVER_JOB = 1  # A replica's server is the first job on its machine.


def propose(
    name: str,
    task: Task,
    gateway: str | None,
    mode: Literal["rolling", "blue_green"] | None,
    defaults: Limits,
    accept: bool,
) -> views.ServicePlan:
    """Plan a version of a service with this controller's keys."""
    if gateway is not None:
        views.check_usable(gateways.find(gateway))
    return planning.plan(name, task, gateway, mode, defaults, reader.load(), accept)


def submit(request: ServiceRequest) -> int:
    """Store an approved version, and return the number of the one that is now to run."""
    version = store.add_version(request)
    secrets = {version.held.handle: request.secrets} if request.secrets else {}
    on_controller.keep_secrets(secrets)
    controller.send_secrets(secrets)
    wake(request.name)
    if (service := services.find(request.name)).limits.any and service.live:
        with suppress(errors.SkyExtError):  # The command tells of the gateway's problem next.
            proxy.pass_limits_on(service)
    return version.number


def wake(name: str) -> None:
    """Let a service rent again, since the user has asked for replicas."""
    with services.changing(services.find(name)) as service:
        service.asleep = None


def previous(name: str) -> Version:
    """Return the version that a rollback leads to."""
    if not (version := services.find(name).before_last_update):
        raise errors.ClusterError(
            f"The service {name!r} has no earlier version that has served.",
            f"Give it a task with `sky-ext serve update {name} FILE`.",
        )
    return version


def move(name: str, port: int) -> None:
    """Move a service to another port, and return once its proxy listens there."""
    store.move(services.find(name), port)
    settle(name)
    controller.revive_controller()


def settle(name: str) -> None:
    """Return once the gateway acts on the records as they are now."""
    proxy.settle(services.find(name))


def service_status(patterns: tuple[str, ...]) -> list[Service]:
    """Return the services that these names or wildcards select, or all."""
    for name in patterns:
        if not names.is_wildcard(name):
            services.find(name)
    found = [each for each in services.every() if names.selects(patterns, each.name)]
    is_tended = controller.is_running()
    return [views.of_service(each, is_tended) for each in found]


def log_entries(name: str, position: int, tail: int) -> tuple[list[LogEntry], int]:
    """Return what the controller did for a service, and the position to go on from."""
    controller.revive_controller()
    return files.read_log(services.find(name), position, tail)


def controller_log(name: str, _: int | None, position: int, tail: int) -> LogPiece:
    """Return the next entries of the service's log, as text."""
    entries, position = log_entries(name, position, tail)
    text = ""
    for each in entries:
        when = time.strftime("%Y/%m/%d %H:%M:%S ", time.localtime(each.at)) if each.at else ""
        text += f"{when}{each.text}\n"
    return LogPiece(0, text.encode(errors="replace"), position, has_more=False, may_grow=True)


def gateway_log(name: str, _: int | None, position: int, tail: int) -> LogPiece:
    """Return the next piece of the log that the service's proxy keeps of its requests."""
    with closing(proxy.Proxy(services.find(name))) as its_proxy:
        text, position = its_proxy.log(position, tail)
    return LogPiece(0, text.encode(), position, has_more=False, may_grow=True)


def replica_log(name: str, replica_id: int | None, position: int, tail: int) -> LogPiece:
    """Return the next piece of a replica's output, by default of the newest that has its job."""
    controller.revive_controller()
    service = services.find(name)
    begun = [
        each.id
        for each in service.replicas
        if each.port and each.phase is not MachinePhase.PREPARING
    ]
    chosen = max(begun, default=0) if replica_id is None else replica_id
    rental = rentals.cluster(cluster := service.cluster(chosen)) or rentals.last_closed(cluster)
    if not rental or not 0 < chosen <= service.last_replica:
        which = "no replica" if replica_id is None else f"no replica {replica_id}"
        raise errors.ClusterNotFound(
            f"The service {service.name!r} has {which} that has started.",
            f"See `sky-ext serve logs {service.name} --controller`.",
        )
    # The controller's copy may be a moment behind, and it keeps none for a machine with no limits.
    if not rental.ended and not (position and rental.armed):
        with suppress(errors.NodeError):
            if nodes := reach.try_recorded(rental, [0]):
                with nodes:
                    collect.awaited(nodes, events.ignore)
    return read_copy(chosen, logcopy.path(rental, _SERVER_JOB), position, tail, not rental.ended)


def down(name: str, purge: bool, force: bool, report: events.Report) -> None:
    """Delete a service, and return once its replicas are confirmed gone."""
    reconcile.take_down(services.find(name), purge, force, report)


def replace_replica(name: str, replica_id: int) -> None:
    """Have the controller drain a replica, and rent another in its place."""
    with services.changing(services.find(name)) as service:
        if not (replica := service.replica(replica_id)) or not replica.is_active:
            hint = f"See `sky-ext serve status {name}`."
            raise errors.ClusterNotFound(f"{name!r} has no running replica {replica_id}.", hint)
        rollout.retire(service, replica, time.time())
        replica.leaves_room = True
    controller.revive_controller()
    wake(name)


def gateway_status(patterns: tuple[str, ...]) -> list[Gateway]:
    """Return the gateways that these names or wildcards select, or all."""
    for name in patterns:
        if not names.is_wildcard(name):
            gateways.find(name)
    return [
        views.of_gateway(each, services.every())
        for each in gateways.present()
        if names.selects(patterns, each.name)
    ]
