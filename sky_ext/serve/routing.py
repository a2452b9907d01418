"""Which desk a service or a gateway is at: this computer's, or the rented controller's.

A gateway that is rented while there is such a controller is that one's, and so is every service on
it. Their last seen state is in the mirror.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import ParamSpec, TypeVar

from sky_ext import errors, names
from sky_ext.events import ignore
from sky_ext.serve import desk
from sky_ext.serve.views import Gateway, Service
from sky_ext.state import database, gateways, rentals, rented, services

P = ParamSpec("P")
T = TypeVar("T")
Named = TypeVar("Named", Service, Gateway)


@dataclass(frozen=True)
class Place:
    is_rented: bool

    def call(self, function: Callable[P, T], *given: P.args, **named: P.kwargs) -> T:
        if not self.is_rented:
            return function(*given, **named)
        from sky_ext.controller.remote import rpc_client

        return rpc_client.call(function, *given, **named)

    def catch_up(self) -> None:
        """After a change there, which holds even if its news cannot be had now."""
        if self.is_rented:
            with suppress(errors.SkyExtError):
                _catch_up()


def of_service(name: str) -> Place:
    return Place(not services.named(name) and bool(_theirs()))


def of_gateway(name: str | None) -> Place:
    return Place(any(each.name == name for each in _theirs()))


def for_gateway(name: str, cloud: str | None) -> Place:
    """For `gateway up`. The rented controller takes a new one if it has a key for that cloud."""
    record = _controller()
    takes = bool(record and cloud in record.clouds and not gateways.named(name))
    return Place(takes or of_gateway(name).is_rented)


def for_service(name: str, gateway: str | None) -> Place:
    """For `serve up`. No name is at both desks."""
    place = of_gateway(gateway)
    if services.named(name) if place.is_rented else name in [each.name for each in _served()]:
        hint = f"Run `sky-ext serve down {name}` first, or choose another name with -n."
        raise errors.ClusterError(f"The service {name!r} exists at another address.", hint)
    return place


def expect_gateway(name: str) -> None:
    """The intent, before the rented controller is asked for anything that bills."""
    with rented.turn():
        rented.change(pending=True)
        if not of_gateway(name).is_rented:
            with database.transaction() as state:
                rented.put(state, "gateway", {name: Gateway(name, "INIT", "", "", "", "", 0.0, [])})


def service_status(patterns: tuple[str, ...], refresh: bool) -> list[Service]:
    here = bool(patterns) and all(map(services.named, patterns))
    problem = _look() if refresh and not here else ""
    theirs = [replace(each, problem=problem or each.problem) for each in _served()]
    return _merged(desk.status, theirs, patterns)


def gateway_status(patterns: tuple[str, ...], refresh: bool) -> list[Gateway]:
    unsure = _look() if refresh else ""
    theirs = [replace(each, status="UNKNOWN") if unsure else each for each in _theirs()]
    return _merged(desk.gateway_status, theirs, patterns)


def _merged(
    own: Callable[[tuple[str, ...]], list[Named]], theirs: list[Named], patterns: tuple[str, ...]
) -> list[Named]:
    rest = tuple(each for each in patterns if each not in [one.name for one in theirs])
    found = own(rest) if rest or not patterns else []
    found += [each for each in theirs if names.selects(patterns, each.name)]
    return sorted(found, key=lambda each: each.name)


def _look() -> str:
    """Returns why the rented controller's services are only as last seen, if they are."""
    from sky_ext.controller.remote import manner

    try:
        with manner.reporting(ignore, "running"):
            if _theirs():
                _catch_up()
    except errors.Cancelled:
        raise
    except errors.SkyExtError as error:
        return f"It is shown as last seen. {error.message}"
    return ""


def _catch_up() -> None:
    from sky_ext.controller.remote import rpc_client
    from sky_ext.managed.rented import mirror

    with rented.turn():
        listed, served = rpc_client.call(desk.gateway_status, ()), rpc_client.call(desk.status, ())
        with database.transaction() as state:
            rented.remove(state, "gateway")
            rented.remove(state, "service")
            rented.put(state, "gateway", {each.name: each for each in listed})
            rented.put(state, "service", {each.name: each for each in served})
        mirror.catch_up()  # its machines for `status`, and the secrets that a reboot has wiped


def _controller() -> rented.Record | None:
    record = rented.record()
    rental = rentals.cluster(rented.NAME) if record else None
    return record if record and rental and rental.name_on_cloud == record.name_on_cloud else None


def _theirs() -> list[Gateway]:
    return rented.read("gateway", Gateway) if _controller() else []


def _served() -> list[Service]:
    return rented.read("service", Service) if _controller() else []
