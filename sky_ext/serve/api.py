"""The API for gateways, and for looking at services and ending them. deploy.py starts them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from sky_ext import errors, names
from sky_ext.config import Config, reader
from sky_ext.controller.client import Client, approve
from sky_ext.controller.listings import merged
from sky_ext.controller.remote import abandoned, cleanup
from sky_ext.events import Report, Step, harmless, ignore
from sky_ext.planner.plans import Plan
from sky_ext.serve import gateways, handlers, planning, tokens
from sky_ext.serve.gateways import GatewayRequest
from sky_ext.state import rented, services
from sky_ext.state.gateways import named as own_gateway
from sky_ext.state.summaries import Gateway, Keeper, Service

_ON_RENTED_CONTROLLER = (
    "The rented controller keeps it and its services, and so runs for as long as the gateway does."
)


def serve_status(patterns: Sequence[str] = (), *, refresh: bool = True) -> list[Service]:
    """Return the services that these names or wildcards select, or all.

    Without `refresh`, a rented controller is not asked.
    """
    are_own = bool(patterns) and all(map(services.named, patterns))
    problem = _catch_up() if refresh and not are_own else ""
    mirrored = {each.name: each for each in abandoned.services() if not services.named(each.name)}
    for each in rented.services():
        mirrored[each.name] = replace(each, problem=problem or each.problem)
    found = merged(patterns, handlers.service_status, list(mirrored.values()))
    return sorted(found, key=lambda each: each.name)


def serve_token(name: str, *, token_name: str = "default", rotate: bool = False) -> str:
    """Return a token for the service's requests. It is made if none has that name yet.

    With `rotate`, a new one takes the old one's place.
    """
    return (
        Client().of_service(name).call(tokens.get, name, names.check(token_name, "token"), rotate)
    )


def serve_token_names(name: str) -> list[str]:
    """Return the names of the tokens that the service accepts."""
    return Client().of_service(name).call(tokens.names, name)


def serve_revoke(name: str, token_name: str) -> None:
    """Return once the gateway refuses this token. The others go on working."""
    Client().of_service(name).call(tokens.revoke, name, token_name)


def serve_logs(
    name: str,
    of: int | Literal["controller", "gateway"] | None = None,
    *,
    follow: bool = True,
    tail: int = 0,
    report: Report = ignore,
) -> None:
    """Report a log as `Output` events: a replica's, by default the newest, or one of the others."""
    client = Client().of_service(name)
    if isinstance(of, str):
        handler = {"controller": handlers.controller_log, "gateway": handlers.gateway_log}[of]
        client.follow_log(handler, name, None, report, follow, tail)
    else:
        client.follow_log(handlers.replica_log, name, of, report, follow, tail)


def serve_down(
    name: str,
    *,
    replica: int | None = None,
    purge: bool = False,
    force: bool = False,
    report: Report = ignore,
) -> None:
    """Delete a service, and return once its replicas are confirmed gone.

    A replica with files that its buckets lack is stopped and kept, unless `force`.
    Given a `replica`, only that one is drained and replaced, in the background.
    """
    if replica is not None and (purge or force):
        raise errors.UsageError("`purge` and `force` are for a whole service.", "Leave them out.")
    report = harmless(report)
    if replica is None and not services.named(name):
        _catch_up()
        if _end_leftovers(Keeper("service", name), rented.services(), purge, force, report):
            return
    client = Client(report).of_service(name)
    with client.changing(is_brief=False):
        if replica is None:
            client.call(handlers.down, name, purge, force, report)
        else:
            client.call(handlers.replace_replica, name, replica)


def gateway_up(
    name: str,
    infra: str,
    *,
    domain: str | None = None,
    email: str | None = None,
    instance_type: str | None = None,
    confirm: Callable[[Plan], bool] | None = None,
    report: Report = ignore,
) -> Gateway:
    """Rent a small VM with a static address, and return once it has a certificate.

    That is for `domain`, or else for the address. On a gateway that exists, it changes those.
    """
    acme_root = _read_acme_root(reader.load(report))
    request = GatewayRequest(name, infra, domain, email, instance_type, acme_root)
    client = Client(report).for_gateway(name, infra.partition("/")[0].strip().lower())
    report(Step("Finding offers"))
    if plan := client.call(gateways.plan, request):
        planning.check_has_offers(plan)
        if client.is_rented:
            plan = replace(plan, notices=(*plan.notices, _ON_RENTED_CONTROLLER))
        approve(plan, confirm)
    with client.changing(is_brief=False):
        if client.is_rented:
            rented.expect_gateway(name)
        return client.call(gateways.bring_up, request, plan.ceiling if plan else 0.0, report)


def gateway_status(patterns: Sequence[str] = (), *, refresh: bool = True) -> list[Gateway]:
    """Return the rented gateways that these names or wildcards select, or all."""
    problem = _catch_up() if refresh else ""
    mirrored = {each.name: each for each in abandoned.gateways() if not own_gateway(each.name)}
    for each in rented.gateways():
        mirrored[each.name] = replace(each, status="UNKNOWN") if problem else each
    found = merged(patterns, handlers.gateway_status, list(mirrored.values()))
    return sorted(found, key=lambda each: each.name)


def gateway_down(name: str, *, purge: bool = False, report: Report = ignore) -> None:
    """Delete a rented gateway with its address. Refuse while a service is on it."""
    report = harmless(report)
    if not own_gateway(name):
        _catch_up()
        if _end_leftovers(Keeper("gateway", name), rented.gateways(), purge, True, report):
            return
    client = Client(report).of_gateway(name)
    with client.changing(is_brief=False):
        client.call(gateways.take_down, name, purge, report)


def _catch_up() -> str:
    """Ask a rented controller that has a gateway, and return why it did not answer, if so."""
    error = Client(reach="running").catch_up() if rented.gateways() else None
    return f"It is shown as last seen. {error.message}" if error else ""


def _end_leftovers(
    keeper: Keeper, live: Sequence[Service | Gateway], purge: bool, force: bool, report: Report
) -> bool:
    """End the machines that a deleted controller held for this. Return whether that was all.

    Those that may have files that their buckets lack are stopped and kept, unless `force`.
    """
    leftovers = abandoned.leftovers([keeper])
    cleanup.end(leftovers, True if force or purge else None, purge, report)
    if keeper.id in [each.name for each in live]:
        return False
    if kept := [each.cluster.name for each in abandoned.leftovers([keeper])]:
        raise errors.ClusterError(
            f"{names.first_few(kept)} may have files that a bucket lacks, and so was only stopped.",
            f"`sky-ext serve down {keeper.id} --force` deletes those too.",
        )
    return bool(leftovers)


def _read_acme_root(config: Config) -> str | None:
    if not config.acme_ca_file:
        return None
    try:
        return Path(config.acme_ca_file).expanduser().read_text("ascii")
    except (OSError, ValueError) as error:
        hint = "Name a PEM file in config.yaml, or remove the key."
        raise errors.UsageError(f"Cannot read acme_ca_file: {error}.", hint) from error
