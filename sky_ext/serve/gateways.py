"""Renting a gateway, setting up its front door, and deleting it. Each is safe to repeat."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sky_ext import errors, waiting
from sky_ext.cluster import launch, lookup
from sky_ext.cluster.down import down
from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.cluster.rent import failover, reuse
from sky_ext.config import Config, reader
from sky_ext.events import Notice, Report, Step, ignore
from sky_ext.offers import Feature, Offer
from sky_ext.planner.model import Plan
from sky_ext.provision import registry
from sky_ext.serve import terms, views
from sky_ext.serve.views import Gateway
from sky_ext.state import gateways, rentals, services
from sky_ext.state.gateways import GatewayRecord
from sky_ext.task.model import Task

_DISK_GB = 32
_CERTIFICATE_SECONDS = 120
_DOMAIN = re.compile(r"([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?\.)+[a-z][-a-z0-9]{0,61}[a-z0-9]")
_EMAIL = re.compile(r"[-+.\w]+@[-.a-zA-Z0-9]+", re.ASCII)
_NOTICES = (
    "The gateway is open on ports 22, 80 and 443. It has no cloud identity and no limit, so it "
    "bills until `sky-ext gateway down`.",
    "It asks a certificate authority for a certificate, which accepts that authority's terms.",
)


def gateway_up(
    name: str,
    infra: str,
    *,
    domain: str | None = None,
    email: str | None = None,
    instance_type: str | None = None,
    confirm: failover.Confirm | None = None,
    report: Report = ignore,
) -> Gateway:
    """Rent a small VM with a static address, and return once it has a certificate.

    That is for `domain`, or else for the address. On a gateway that exists, it changes those.
    """
    config = reader.load(report).without_limits()
    task, root = _task(infra, instance_type, config), _acme_root(config)
    gateway = _described(terms.check_name(name, "gateway"), domain, email)
    cluster = gateway.cluster
    with lookup.locked(cluster, config, report):
        if (old := rentals.cluster(cluster)) and not gateways.named(name):
            hint = "Choose another name."
            raise errors.ClusterError(f"A cluster named {cluster!r} exists already.", hint)
        if not gateways.named(name):
            gateways.put(gateway)
        try:
            nodes = (old and reuse.reuse(old, task, config, False, confirm, report)) or (
                launch.bring_up(cluster, task, config, confirm=confirm, report=report, amend=_told)
            )
        except BaseException:
            if not (rentals.all_named(cluster) or _users(name)):
                gateways.remove(gateway)
            raise
        with nodes:
            gateway = _open(gateway, nodes, config, root, report)
    return views.of_gateway(gateway, services.every())


def take_down(name: str, purge: bool, report: Report) -> None:
    with gateways.turn():
        gateway = gateways.find(name)
        if users := _users(name):
            raise errors.ClusterError(
                f"The gateway {name!r} carries {', '.join(users)}.",
                f"Run `sky-ext serve down {' '.join(users)}` first.",
            )
        gateways.put(replace(gateway, address="", certified=False))  # no service may join now

    if rentals.all_named(gateway.cluster):
        with suppress(errors.ClusterNotFound):
            down(gateway.cluster, purge=purge, report=report)
    gateways.remove(gateway)


def _users(name: str) -> list[str]:
    return [service.name for service in services.every() if service.gateway == name]


def _described(name: str, domain: str | None, email: str | None) -> GatewayRecord:
    """What is not given stays as it was."""
    old = gateways.named(name)
    if not old or (gateways.is_dismissed(old) and not rentals.named(old.cluster)):
        old = GatewayRecord(name)
    if domain is not None and not _DOMAIN.fullmatch(domain := domain.strip().lower().rstrip(".")):
        hint = "Write it like llm.example.com, with no https://, port or wildcard."
        raise errors.UsageError(f"{domain!r} is not a domain.", hint)
    if email is not None and not _EMAIL.fullmatch(email):
        raise errors.UsageError(f"{email!r} is not an email address.", "Mend or leave out --email.")
    return replace(old, domain=domain or old.domain, email=email or old.email)


def _task(infra: str, instance_type: str | None, config: Config) -> Task:
    resources = {"infra": infra, "instance_type": instance_type, "disk_size": _DISK_GB}
    task = Task.from_dict({"resources": {**resources, "ports": [80, 443]}})
    cloud = task.candidates[0].cloud
    if not cloud or (wanted := registry.load(cloud, config).capabilities.gateway_settings) is None:
        raise errors.UsageError(
            f"{infra!r} cannot hold a gateway, which needs ports 80 and 443 on a static address.",
            "Use --infra azure or --infra nebius. Replicas can be on any cloud.",
        )
    return replace(task, cloud_settings={cloud: wanted}, race=1)


def _told(plan: Plan) -> Plan:
    """Less the advice on how to give the machine an identity, which it is to lack."""

    def plain(offer: Offer) -> Offer:
        advice = offer.lacks.get(Feature.SELF_STOP, "")
        return replace(offer, notes=tuple(n.removesuffix(advice).strip() for n in offer.notes))

    choices = tuple(replace(each, offer=plain(each.offer)) for each in plan.choices)
    return replace(plan, choices=choices, notices=_NOTICES)


def _acme_root(config: Config) -> str | None:
    if not config.acme_ca_file:
        return None
    try:
        return Path(config.acme_ca_file).expanduser().read_text("ascii")
    except (OSError, ValueError) as error:
        hint = "Name a PEM file in config.yaml, or remove the key."
        raise errors.UsageError(f"Cannot read acme_ca_file: {error}.", hint) from error


def _open(
    gateway: GatewayRecord, nodes: Fleet, config: Config, root: str | None, report: Report
) -> GatewayRecord:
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
