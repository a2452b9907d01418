"""All that can be done to the recorded services, on the computer that runs their controller.

Arguments and results are plain data, which `codec` can carry to another machine. The slow imports
are inside the functions, since `status` comes through here.
"""

from __future__ import annotations

import time
from contextlib import closing

from sky_ext import errors, events, names
from sky_ext.serve import views
from sky_ext.serve.order import Order
from sky_ext.state import controller, gateways, rentals, services
from sky_ext.state.services import Stage


def submit(order: Order) -> int:
    """Returns the number of the version that the service is now to run."""
    from sky_ext.serve import versions

    version = versions.record(order)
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


def replica_log(
    name: str, replica_id: int | None, follow: bool, tail: int, report: events.Report
) -> None:
    """By default of the newest replica that has got as far as its job."""
    from sky_ext.cluster.jobs import queue

    service = services.find(name)
    begun = [
        each.id for each in service.replicas if each.port and each.stage is not Stage.PREPARING
    ]
    chosen = max(begun, default=0) if replica_id is None else replica_id
    if not 0 < chosen <= service.last_replica:
        what = "that has started" if replica_id is None else str(replica_id)
        hint = f"See `sky-ext serve status {name}`, and `sky-ext serve logs {name} --controller`."
        raise errors.ClusterNotFound(f"The service {name!r} has no replica {what}.", hint)
    queue.logs(service.cluster(chosen), 1, follow=follow, tail=tail, report=report)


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
    """One whose machine a plain `down` has deleted is left out."""
    for name in patterns:
        if not names.is_wildcard(name):
            gateways.find(name)
    return [
        views.of_gateway(each, services.every())
        for each in gateways.every()
        if names.selects(patterns, each.name)
        if rentals.named(each.cluster) or not gateways.is_dismissed(each)
    ]


def gateway_down(name: str, purge: bool, report: events.Report) -> None:
    from sky_ext.serve import gateways as rented

    rented.take_down(name, purge, report)
