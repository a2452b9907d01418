"""The subscription: which one it is, and whether it is usable."""

from __future__ import annotations

import re

from sky_ext import parallel
from sky_ext.errors import CredentialsRejected, Unsupported
from sky_ext.provision.azure import credentials, quota, roles
from sky_ext.provision.azure.api import Api, connect
from sky_ext.provision.azure.kinds import PROVIDER
from sky_ext.provision.azure.settings import Settings
from sky_ext.provision.instances import Account

NAMESPACES = ("Microsoft.Compute", "Microsoft.Network")
_HINT = "Set azure.subscription_id in config.yaml, or AZURE_SUBSCRIPTION_ID."


def get_account(settings: Settings) -> str:
    credentials.find()
    named = settings.subscription_id or credentials.variable("AZURE_SUBSCRIPTION_ID")
    subscription = (named or credentials.cli_subscription() or _only_subscription()).strip().lower()
    if not re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", subscription):
        raise CredentialsRejected(
            f"{subscription!r} is not a subscription id.", "`az account list` shows the ids."
        )
    return subscription


def _only_subscription() -> str:
    listed = connect("none").pages("/subscriptions?api-version=2022-12-01") or []
    ids = [str(each["subscriptionId"]) for each in listed]
    if len(ids) != 1:
        seen = f"the subscriptions {', '.join(ids)}" if ids else "no subscription"
        raise CredentialsRejected(f"This Azure login sees {seen}.", _HINT)
    return ids[0]


def check_credentials(settings: Settings) -> Account:
    api = connect(get_account(settings))
    grant = preflight(api, settings)
    return Account(api.subscription, api.login.source, notes=tuple(filter(None, [grant.lacking])))


def preflight(api: Api, settings: Settings) -> roles.Grant:
    """Finds out, before anything is created, what would make every region fail."""

    def unregistered(namespace: str) -> bool:
        provider = api.get(PROVIDER, namespace, absent=quota.UNREADABLE)
        return provider is not None and provider.get("registrationState") != "Registered"

    answers = parallel.map_all(unregistered, NAMESPACES)
    if missing := [name for name, absent in zip(NAMESPACES, answers, strict=True) if absent]:
        commands = " and ".join(f"`az provider register --namespace {name}`" for name in missing)
        raise Unsupported(
            f"Subscription {api.subscription} is not registered for {' and '.join(missing)}.",
            f"Run {commands}, and wait a minute.",
        )
    return roles.plan(api, settings)
