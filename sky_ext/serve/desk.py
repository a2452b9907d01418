"""All that can be done to the recorded services, on the computer that runs their controller.

Arguments and results are plain data, which `codec` can carry to another machine. The slow imports
are inside the functions, since `status` comes through here.
"""

from __future__ import annotations

import time
from contextlib import closing

from sky_ext import errors, events, hosted, names
from sky_ext.planner.model import Plan
from sky_ext.serve import views
from sky_ext.serve.order import GatewayWish, Order
from sky_ext.state import controller, gateways, services
from sky_ext.task.model import Task


def propose(name: str, task: Task, gateway: str | None, accept: bool) -> views.ServicePlan:
    from sky_ext.config import reader
    from sky_ext.serve import terms

    if gateway is not None:
        views.check_usable(gateways.find(gateway))
    return terms.plan(name, task, gateway, reader.load(), accept)


def submit(order: Order) -> int:
    """Returns the number of the version that the service is now to run."""
    from sky_ext.serve import versions

    version = versions.record(order)
    if hosted.is_here():
        hosted.keep_secrets(version.held.handle, order.secrets)
    controller.entrust({version.held.handle: order.secrets})
    return version.number


def settle(name: str) -> None:
    """Return once the gateway acts on the records as they are now."""
    from sky_ext.serve import stations

    with closing(stations.Station(services.find(name))) as station:
        station.sync()


def status(patterns: tuple[str, ...]) -> list[views.Service]:
    for name in patterns:
        if not names.is_wildcard(name):
            services.find(name)
    found = [each for each in services.every() if names.selects(patterns, each.name)]
    if any(replica.lacks_secrets for each in found for replica in each.live):
        controller.entrust({})  # this command's variables may have them
    return [views.of_service(each) for each in found]


def token(name: str, rotate: bool) -> str:
    """After a rotation, it returns once the gateway refuses the old one."""
    from sky_ext.serve import files

    service = services.find(name)
    if (auth := service.in_force.spec.routing.auth) != "token":
        hint = "Remove service.auth and run `sky-ext serve update` to require one."
        raise errors.UsageError(f"The service {name!r} has no token: its auth is {auth}.", hint)
    if rotate:
        files.rotate_token(service)
    if rotate and not (service.dormant or service.ending):
        try:
            settle(name)
        except errors.SkyExtError as error:
            raise errors.NodeError(
                f"The gateway may still accept the old token. {error.message}",
                "It gets the new one as soon as the controller reaches it.",
            ) from error
    return files.token(service)


def controller_log(name: str, offset: int, tail: int) -> tuple[str, int]:
    """From an offset, or the last lines; and the offset to go on from."""
    from sky_ext.agent.station import read_file
    from sky_ext.serve import files

    controller.revive_controller()
    return read_file(str(files.log_path(services.find(name))), offset, tail)


def gateway_log(name: str, offset: int, tail: int) -> tuple[str, int]:
    from sky_ext.serve import stations

    with closing(stations.Station(services.find(name))) as station:
        return station.log(offset, tail)


def replica_log(name: str, replica_id: int | None, position: int, tail: int) -> views.LogPiece:
    from sky_ext.serve import logs

    controller.revive_controller()
    return logs.of_replica(services.find(name), replica_id, position, tail)


def down(name: str, purge: bool, report: events.Report) -> None:
    from sky_ext.serve import teardown

    teardown.carry_out(services.find(name), purge, report)


def replace_replica(name: str, replica_id: int) -> None:
    from sky_ext.serve import rollout

    with services.changing(services.find(name)) as service:
        if not (replica := service.replica(replica_id)) or not replica.is_active:
            hint = f"See `sky-ext serve status {name}`."
            raise errors.ClusterNotFound(f"{name!r} has no running replica {replica_id}.", hint)
        rollout.retire(service, replica, time.time())
    controller.revive_controller()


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
