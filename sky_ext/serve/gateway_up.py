"""`gateway up`: plan, approve, and have the controller that is to keep it rent it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from sky_ext import errors
from sky_ext.config import Config, reader
from sky_ext.controller.remote import manner
from sky_ext.events import Report, Step, ignore
from sky_ext.planner.plans import Plan
from sky_ext.serve import desk, planning, routing
from sky_ext.serve.order import GatewayWish
from sky_ext.serve.views import Gateway

_THEIRS = (
    "The rented controller keeps it and its services, and so runs for as long as the gateway does."
)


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
    wish = GatewayWish(name, infra, domain, email, instance_type, _acme_root(reader.load(report)))
    place = routing.for_gateway(name, infra.partition("/")[0].strip().lower())
    with manner.reporting(report):
        report(Step("Finding offers"))
        if plan := place.call(desk.gateway_plan, wish):
            planning.check_has_offers(plan)
            plan = replace(plan, notices=(*plan.notices, *[_THEIRS] * place.is_rented))
            if confirm and not confirm(plan):
                raise errors.Cancelled("Not confirmed, so nothing was rented.")
        if place.is_rented:
            routing.expect_gateway(name)
        try:
            return place.call(desk.gateway_up, wish, plan.ceiling if plan else 0.0, report)
        finally:
            place.catch_up()


def _acme_root(config: Config) -> str | None:
    if not config.acme_ca_file:
        return None
    try:
        return Path(config.acme_ca_file).expanduser().read_text("ascii")
    except (OSError, ValueError) as error:
        hint = "Name a PEM file in config.yaml, or remove the key."
        raise errors.UsageError(f"Cannot read acme_ca_file: {error}.", hint) from error
