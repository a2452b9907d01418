"""Plans, rents, equips and deletes a gateway's machine. Each step is safe to repeat."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from sky_ext import errors, waiting
from sky_ext.cluster import launch, lookup, refresh, rent
from sky_ext.cluster.fleet import Fleet
from sky_ext.cluster.teardown import down
from sky_ext.config import Config, reader
from sky_ext.events import Notice, Report, Step, ignore
from sky_ext.planner import planning
from sky_ext.planner.plans import Plan, Purpose
from sky_ext.provision import registry
from sky_ext.serve import views
from sky_ext.serve.planning import check_name
from sky_ext.state import gateways, rentals, services
from sky_ext.state.gateways import GatewayRecord
from sky_ext.state.records import Phase
from sky_ext.state.summaries import Gateway
from sky_ext.task.task import Task

_DISK_GB = 32
_CERTIFICATE_SECONDS = 120
_DOMAIN = re.compile(r"([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?\.)+[a-z][-a-z0-9]{0,61}[a-z0-9]")
_EMAIL = re.compile(r"[-+.\w]+@[-.a-zA-Z0-9]+", re.ASCII)
_NOTICES = (
    "The gateway is open on ports 22, 80 and 443. It has no cloud identity and no limit, so it "
    "bills until `sky-ext gateway down`.",
    "It asks a certificate authority for a certificate, which accepts that authority's terms.",
)


@dataclass(frozen=True)
class GatewayRequest:
    """What `gateway up` hands to the controller."""

    name: str
    infra: str
    domain: str | None = None  # For these two, None keeps what the gateway has.
    email: str | None = None
    instance_type: str | None = None
    acme_root: str | None = None  # This is the text of acme_ca_file.


def plan(request: GatewayRequest) -> Plan | None:
    """Return the plan for a gateway, or None if nothing is to be rented or started."""
    config = reader.load().without_limits()
    task, old = _task(request, config), rentals.cluster(_record_of(request).cluster)
    if old and old.phase is Phase.UP:
        with lookup.locked(old.name, config, ignore):
            old = refresh.one(old, config, ignore).rental
        old = None if old.ended else old
    if old and old.phase is Phase.UP:
        return None
    if old and old.claimed and old.phase is not Phase.DELETING:
        return rent.reuse_plan(old, old.limits)
    found = planning.plan(task, config, purpose=Purpose.GATEWAY)
    return replace(found, notices=(*found.notices, *_NOTICES))


def bring_up(request: GatewayRequest, ceiling: float, report: Report) -> Gateway:
    """Rent or reuse a gateway's machine, and return once it has a certificate.

    `ceiling` is the approved price of a new machine.
    """
    config = reader.load().without_limits()
    name, task, gateway = request.name, _task(request, config), _record_of(request)
    cluster, approved = gateway.cluster, partial(replace, ceiling=ceiling)
    with lookup.locked(cluster, config, report):
        if rentals.cluster(cluster) and not gateways.named(name):
            hint = "Choose another name."
            raise errors.ClusterError(f"A cluster named {cluster!r} exists already.", hint)
        if not gateways.named(name):
            gateways.put(gateway)
        try:
            nodes = launch.obtain(
                cluster, task, config, report=report, amend=approved, purpose=Purpose.GATEWAY
            )
        except BaseException:
            if not (rentals.all_named(cluster) or _services_on(name)):
                gateways.remove(gateway)
            raise
        with nodes:
            gateway = _install_caddy(gateway, nodes, config, request.acme_root, report)
    return views.of_gateway(gateway, services.every())


def take_down(name: str, purge: bool, report: Report) -> None:
    """Delete a gateway and its machine, unless a service still needs it."""
    with gateways.lock():
        gateway = gateways.find(name)
        if users := _services_on(name):
            raise errors.ClusterError(
                f"The gateway {name!r} carries {', '.join(users)}.",
                f"Run `sky-ext serve down {' '.join(users)}` first.",
            )
        gateways.put(replace(gateway, address="", certified=False))  # No service may join now.

    if rentals.all_named(gateway.cluster):
        with suppress(errors.ClusterNotFound):
            down(gateway.cluster, purge=purge, report=report)
    gateways.remove(gateway)


def _services_on(name: str) -> list[str]:
    """Return the services that need this gateway. One that only keeps disks does not."""
    running = (each for each in services.every() if each.live or not each.ending)
    return [service.name for service in running if service.gateway == name]


def _record_of(request: GatewayRequest) -> GatewayRecord:
    """Check the request, and return the gateway's record with its domain and email."""
    name, domain, email = check_name(request.name, "gateway"), request.domain, request.email
    old = next((each for each in gateways.present() if each.name == name), GatewayRecord(name))
    if domain is not None and not _DOMAIN.fullmatch(domain := domain.strip().lower().rstrip(".")):
        hint = "Write it like llm.example.com, with no https://, port or wildcard."
        raise errors.UsageError(f"{domain!r} is not a domain.", hint)
    if email is not None and not _EMAIL.fullmatch(email):
        raise errors.UsageError(f"{email!r} is not an email address.", "Mend or leave out --email.")
    return replace(old, domain=domain or old.domain, email=email or old.email)


def _task(request: GatewayRequest, config: Config) -> Task:
    """Return the task for a gateway's machine. Raise if that cloud cannot hold one."""
    resources = {
        "infra": request.infra,
        "instance_type": request.instance_type,
        "disk_size": _DISK_GB,
    }
    task = Task.from_dict({"resources": {**resources, "ports": [80, 443]}})
    cloud = task.candidates[0].cloud
    if not cloud or (wanted := registry.load(cloud, config).capabilities.gateway_settings) is None:
        raise errors.UsageError(
            f"{request.infra!r} cannot hold a gateway, which needs port 443 on a static address.",
            "Use --infra azure or --infra nebius. Replicas can be on any cloud.",
        )
    return replace(task, cloud_settings={cloud: wanted}, race=1)


def _install_caddy(
    gateway: GatewayRecord, nodes: Fleet, config: Config, root: str | None, report: Report
) -> GatewayRecord:
    """Install the public Caddy, and wait for its certificate."""
    address = nodes.rental.nodes[0].login.addresses[0][0]
    gateway = replace(gateway, address=address, certified=False)
    report(Step("Installing Caddy"))
    settings = {
        "host": gateway.host,
        "is_domain": bool(gateway.domain),
        "email": gateway.email,
        "acme_url": config.acme_url,
        "acme_root": root,
        "caddy": [config.caddy_url, config.caddy_sha256],
    }
    nodes.head.call("install_front", settings=settings)
    gateways.put(gateway)
    if gateway.domain:
        report(Notice(f"{gateway.domain} needs an A record with the address {address}."))
    report(Step(f"Waiting for a certificate for {gateway.host}"))
    for _ in waiting.poll(_CERTIFICATE_SECONDS, 0.2, 2):
        if not (problem := nodes.head.call("certificate_problem")):
            return gateways.put(replace(gateway, certified=True))
    record = f"Point {gateway.domain} at {address}, then run" if gateway.domain else "Run"
    raise errors.NodeError(
        f"The gateway {gateway.name!r} is up and billing, and has no certificate yet: {problem}",
        f"{record} this command again, or `sky-ext gateway down {gateway.name}`.",
    )
