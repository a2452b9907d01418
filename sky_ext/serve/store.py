"""Stores a service's first version, or its next one, and gives the service its port."""

from __future__ import annotations

import os
import time
import zlib
from dataclasses import replace

from sky_ext import errors
from sky_ext.agent.serve.service_proxy import is_free
from sky_ext.config import reader
from sky_ext.controller import snapshot
from sky_ext.serve import budget, files, proxy, rollout, views
from sky_ext.serve.order import Order
from sky_ext.state import gateways, services
from sky_ext.state.machines import FailedRentals, Halt, HaltCause
from sky_ext.state.services import ServiceRecord, Version

_PORTS = range(30001, 32001)  # Linux and macOS give higher ones to connections.


def add_version(order: Order) -> Version:
    """Store the requested version, and return the one that counts now.

    That is an earlier one if its replicas can be kept.
    """
    with gateways.lock():
        if not (service := services.named(order.name)) and not order.is_update:
            return _create(order)
        service = service or services.find(order.name)
        if order.tls:
            files.save_tls(service, *order.tls)
        with services.changing(service) as fresh:
            _check_may_change(fresh, order)
            before = [*fresh.held, order.version.held]
            _take_terms(fresh, order)
            budget.check_allows(fresh, fresh.limits, time.time())
            if order.port not in (None, fresh.port):
                fresh.port = _port(fresh.name, order.port)
            version = advance(fresh, order.version)
            fresh.slots, fresh.dormant, fresh.problem = proxy.slots_for(fresh), False, ""
            fresh.reached, fresh.vain_wakes = None, 0
    for held in rollout.unneeded(fresh, before):
        snapshot.release(held)
    return version


def _create(order: Order) -> Version:
    """Store a new service with its keys, and return its first version."""
    if order.gateway:
        views.check_usable(gateways.find(order.gateway))
    else:
        proxy.check_programs(reader.load(), order.needs_ssh)
    port = None if order.gateway else _port(order.name, order.port)
    service = ServiceRecord(order.name, os.urandom(6).hex(), order.gateway, port, [order.version])
    service.slots = proxy.slots_for(service)
    _take_terms(service, order)
    files.make(service)
    if order.tls:
        files.save_tls(service, *order.tls)
    services.add(service)
    return order.version


def advance(service: ServiceRecord, new: Version) -> Version:
    """Make this version the latest, or in its place an earlier one with the same replicas."""
    number = service.versions[-1].number + 1
    alike = (v for v in service.versions if v.fingerprint == new.fingerprint and not v.given_up)
    version = next(alike, new)
    if version is service.versions[-1] and version.spec == new.spec:
        number = version.number
    for other in service.versions:
        own = [each for each in service.live if each.version == other.number]
        has_served = other.proven or any(each.was_ready and service.serves(each) for each in own)
        if other is not version and not (has_served or other.given_up):
            other.given_up = Halt(HaltCause.REPLACED, f"version {number} took its place")
    if version is new:
        version.waits_for_switch = service.current is not None
    elif version is not service.current:  # It is back, and the one in force is now the old one.
        version.proven, version.waits_for_switch = False, True
        version.blue_green = new.blue_green
    elif version.spec != new.spec:
        service.previous = replace(version)
    version.failed = FailedRentals()
    for replica in service.replicas if version is not new else ():
        replica.version = number if replica.version == version.number else replica.version
    version.number, version.spec, version.price = number, new.spec, new.price
    version.ceiling, version.on_demand_ceiling = new.ceiling, new.on_demand_ceiling
    version.accept_unenforced, version.accounts = new.accept_unenforced, new.accounts
    service.versions = [*(each for each in service.versions if each is not version), version]
    return version


def move(service: ServiceRecord, port: int) -> None:
    """Give a service on this computer another port."""
    with gateways.lock(), services.changing(service) as fresh:
        _check_is_staying(fresh)
        if port != fresh.port:
            fresh.port, fresh.problem, fresh.dormant = _port(fresh.name, port), "", False


def _take_terms(service: ServiceRecord, order: Order) -> None:
    """Store the approved limits.

    A limit outlasts an update that does not mention it, as a cluster's outlasts a launch.
    """
    service.own_limits = order.own_limits.over(service.own_limits)
    service.limits = service.own_limits.over(order.default_limits)
    service.most_at_once = order.most_at_once


def _port(name: str, wanted: int | None) -> int:
    """Return the wanted port or a free one, and raise if there is none.

    The search starts at a port of the name's own, so a service gets it again after a `down`.
    """
    taken = {each.port for each in services.every()}
    first = zlib.crc32(name.encode()) % len(_PORTS)
    for port in [wanted] if wanted else [*_PORTS[first:], *_PORTS[:first]]:
        if port not in taken and is_free(port):
            return port
    which = f"Port {wanted} is" if wanted else "Every port for services is"
    raise errors.UsageError(f"{which} in use, or not allowed.", "Choose another with --port.")


def _check_is_staying(service: ServiceRecord) -> None:
    if service.ending:
        hint = f"Run `sky-ext serve down {service.name}` to finish that."
        raise errors.ClusterError(f"The service {service.name!r} is being taken down.", hint)


def _check_may_change(service: ServiceRecord, order: Order) -> None:
    """Raise if a repeated `serve up` differs from the service that exists."""
    name, new, old = service.name, order.version, service.current
    _check_is_staying(service)
    if order.is_update:
        return
    if order.gateway != service.gateway or order.port not in (None, service.port):
        hint = f"Run `sky-ext serve down {name}` first, or choose another name with -n."
        if order.gateway == service.gateway:
            hint = f"Move it with `sky-ext serve update {name} --port {order.port}`."
        raise errors.ClusterError(f"The service {name!r} exists at another address.", hint)
    if old and (old.fingerprint, old.spec) != (new.fingerprint, new.spec):
        hint = f"Change it with `sky-ext serve update {name}`, or choose another name with -n."
        raise errors.ClusterError(f"The service {name!r} exists, with another task.", hint)
