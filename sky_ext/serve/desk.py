"""All that can be done to the recorded services, on the computer that runs their controller.

Arguments and results are plain data, which `codec` can carry to another machine. The slow imports
are inside the functions, since `status` comes through here.
"""

from __future__ import annotations

import time
from contextlib import closing, suppress
from typing import Literal

from sky_ext import errors, events, names, on_controller
from sky_ext.planner.plans import Plan
from sky_ext.serve import views
from sky_ext.serve.order import GatewayWish, Order
from sky_ext.state import controller, gateways, services
from sky_ext.state.services import Version
from sky_ext.task.spec import Limits
from sky_ext.task.task import Task


def propose(
    name: str,
    task: Task,
    gateway: str | None,
    mode: Literal["rolling", "blue_green"] | None,
    defaults: Limits,
    accept: bool,
) -> views.ServicePlan:
    from sky_ext.config import reader
    from sky_ext.serve import planning

    if gateway is not None:
        views.check_usable(gateways.find(gateway))
    return planning.plan(name, task, gateway, mode, defaults, reader.load(), accept)


def submit(order: Order) -> int:
    """Returns the number of the version that the service is now to run."""
    from sky_ext.serve import proxy, store

    version = store.add_version(order)
    secrets = {version.held.handle: order.secrets} if order.secrets else {}
    if secrets and on_controller.is_here():
        on_controller.keep_secrets(version.held.handle, order.secrets)
    controller.send_secrets(secrets)
    wake(order.name)
    if (service := services.find(order.name)).limits.any and service.live:
        with suppress(errors.SkyExtError):  # The command tells of the gateway's problem next.
            proxy.pass_limits_on(service)
    return version.number


def wake(name: str) -> None:
    """For a command by which the user asks for replicas."""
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
    """Return once the gateway listens there."""
    from sky_ext.serve import store

    store.move(services.find(name), port)
    settle(name)
    controller.revive_controller()


def settle(name: str) -> None:
    """Return once the gateway acts on the records as they are now."""
    from sky_ext.serve import proxy

    proxy.settle(services.find(name))


def status(patterns: tuple[str, ...]) -> list[views.Service]:
    for name in patterns:
        if not names.is_wildcard(name):
            services.find(name)
    found = [each for each in services.every() if names.selects(patterns, each.name)]
    is_tended = controller.is_running()
    return [views.of_service(each, is_tended) for each in found]


def token(name: str, token_name: str, rotate: bool) -> str:
    from sky_ext.serve import tokens

    return tokens.get(name, token_name, rotate)


def token_names(name: str) -> list[str]:
    from sky_ext.serve import tokens

    return tokens.names(name)


def revoke(name: str, token_name: str) -> None:
    from sky_ext.serve import tokens

    tokens.revoke(name, token_name)


def controller_log(name: str, offset: int, tail: int) -> tuple[str, int]:
    """From an offset, or the last lines; and the offset to go on from."""
    from sky_ext.agent.serve.service_proxy import read_file
    from sky_ext.serve import files

    controller.revive_controller()
    return read_file(str(files.log_path(services.find(name))), offset, tail)


def gateway_log(name: str, offset: int, tail: int) -> tuple[str, int]:
    from sky_ext.serve import proxy

    with closing(proxy.Proxy(services.find(name))) as station:
        return station.log(offset, tail)


def replica_log(name: str, replica_id: int | None, position: int, tail: int) -> views.LogPiece:
    from sky_ext.serve import logs

    controller.revive_controller()
    return logs.of_replica(services.find(name), replica_id, position, tail)


def down(name: str, purge: bool, force: bool, report: events.Report) -> None:
    from sky_ext.serve import reconcile

    reconcile.take_down(services.find(name), purge, force, report)


def replace_replica(name: str, replica_id: int) -> None:
    from sky_ext.serve import rollout

    with services.changing(services.find(name)) as service:
        if not (replica := service.replica(replica_id)) or not replica.is_active:
            hint = f"See `sky-ext serve status {name}`."
            raise errors.ClusterNotFound(f"{name!r} has no running replica {replica_id}.", hint)
        rollout.retire(service, replica, time.time())
        replica.leaves_room = True
    controller.revive_controller()
    wake(name)


def gateway_status(patterns: tuple[str, ...]) -> list[views.Gateway]:
    for name in patterns:
        if not names.is_wildcard(name):
            gateways.find(name)
    return [
        views.of_gateway(each, services.every())
        for each in gateways.present()
        if names.selects(patterns, each.name)
    ]


def gateway_plan(wish: GatewayWish) -> Plan | None:
    from sky_ext.serve import gateways as renting

    return renting.plan(wish)


def gateway_up(wish: GatewayWish, ceiling: float, report: events.Report) -> views.Gateway:
    from sky_ext.serve import gateways as renting

    return renting.bring_up(wish, ceiling, report)


def gateway_down(name: str, purge: bool, report: events.Report) -> None:
    from sky_ext.serve import gateways as renting

    renting.take_down(name, purge, report)
