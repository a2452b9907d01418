"""The Azure subscription: its settings, which one it is, and what the login may do in it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from urllib.parse import quote

from sky_ext import parallel
from sky_ext.errors import CredentialsRejected, Unsupported
from sky_ext.provision.azure.api import GONE, PROVIDER, UNREADABLE, Api, Json, connect
from sky_ext.provision.azure.credentials import cli_subscription, find_login, variable
from sky_ext.provision.instances import Account

NAMESPACES = ("Microsoft.Compute", "Microsoft.Network")
_SUBSCRIPTION_HINT = "Set azure.subscription_id in config.yaml, or AZURE_SUBSCRIPTION_ID."


CREATE_VM = "Microsoft.Compute/virtualMachines/write"
ASSIGN_ROLE = "Microsoft.Authorization/roleAssignments/write"
CONTRIBUTOR = "b24988ac-6180-42a0-ab88-20f7382dd24c"
OWNER = "8e3af657-a8ff-443c-a75c-2fe8c4bcb635"
VM_CONTRIBUTOR = "9980e02c-c2be-4d73-94e8-173b1dc7cf3c"

AUTHORIZATION = "providers/Microsoft.Authorization"
ROLES_VERSION = "api-version=2022-04-01"
# SkyPilot's words for its own ways to pass credentials. None of them names an identity.
_NO_IDENTITY = ("LOCAL_CREDENTIALS", "SERVICE_ACCOUNT", "NO_UPLOAD")


@dataclass(frozen=True)
class Settings:
    """The `azure` section of config.yaml. Where SkyPilot has a setting, the name is the same."""

    subscription_id: str | None = None
    regions: tuple[str, ...] = ()
    resource_group_vm: str | None = None
    vpc_name: str | dict[str, str] | None = None
    use_internal_ips: bool = False
    check_outbound: bool = True
    remote_identity: str | None = None
    assign_role: bool = True
    grid_driver: str = ""  # a pin goes stale: two branches behind the host's, it finds no GPU
    metadata_url: str | None = None


@dataclass(frozen=True)
class Grant:
    """How a launch will give its VMs the right to halt."""

    identity: str | None  # the id of the user's managed identity; None for each VM's own
    principal: str | None  # of that identity
    assign: bool  # we assign the role
    lacking: str | None  # why the VMs will have no such right


def get_account(settings: Settings) -> str:
    """Return the subscription's id: from the settings, the environment, the CLI or Azure."""
    find_login()
    named = settings.subscription_id or variable("AZURE_SUBSCRIPTION_ID")
    subscription = (named or cli_subscription() or _only_subscription()).strip().lower()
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
        raise CredentialsRejected(f"This Azure login sees {seen}.", _SUBSCRIPTION_HINT)
    return ids[0]


def check_credentials(settings: Settings) -> Account:
    api = connect(get_account(settings))
    grant = preflight(api, settings)
    return Account(api.subscription, api.login.source, notes=tuple(filter(None, [grant.lacking])))


def preflight(api: Api, settings: Settings) -> Grant:
    """Raise what would make every region fail, and else plan the VMs' right to halt."""

    def unregistered(namespace: str) -> bool:
        provider = api.get(PROVIDER, namespace, absent=UNREADABLE)
        return provider is not None and provider.get("registrationState") != "Registered"

    answers = parallel.map_all(unregistered, NAMESPACES)
    if missing := [name for name, absent in zip(NAMESPACES, answers, strict=True) if absent]:
        commands = " and ".join(f"`az provider register --namespace {name}`" for name in missing)
        raise Unsupported(
            f"Subscription {api.subscription} is not registered for {' and '.join(missing)}.",
            f"Run {commands}, and wait a minute.",
        )
    return _plan_grant(api, settings)


def _plan_grant(api: Api, settings: Settings) -> Grant:
    """Decide how VMs get the right to halt. Raise unless the login may create VMs at all."""
    scope = api.scope
    if settings.resource_group_vm:
        scope += f"/resourceGroups/{quote(settings.resource_group_vm)}"
    permissions = api.pages(f"{scope}/{AUTHORIZATION}/permissions?{ROLES_VERSION}", absent=GONE)
    if permissions is None:
        raise Unsupported(
            f"The resource group {settings.resource_group_vm!r} does not exist.",
            "Create it, or mend azure.resource_group_vm.",
        )
    if not _allows(permissions, CREATE_VM):
        raise CredentialsRejected(
            f"This login lacks {CREATE_VM} on {scope}.",
            "Ask for the Contributor role there, or name a group where you have it in "
            "azure.resource_group_vm.",
        )
    identity, principal = _managed_identity(api, settings)
    if principal and _has_role(api, scope, principal):
        return Grant(identity, principal, assign=False, lacking=None)
    if settings.assign_role and _allows(permissions, ASSIGN_ROLE):
        return Grant(identity, principal, assign=True, lacking=None)
    cause = (
        f"this login lacks {ASSIGN_ROLE}" if settings.assign_role else "azure.assign_role is off"
    )
    lacking = (
        f"An Azure VM needs a role to stop itself, and {cause}. Set azure.remote_identity to a "
        f"managed identity that has Virtual Machine Contributor on {scope}."
    )
    return Grant(identity, principal, assign=False, lacking=lacking)


def _allows(permissions: list[Json], action: str) -> bool:
    def covers(patterns: list[str] | None) -> bool:
        return any(fnmatchcase(action.lower(), pattern.lower()) for pattern in patterns or [])

    return any(
        covers(role.get("actions")) and not covers(role.get("notActions")) for role in permissions
    )


def _managed_identity(api: Api, settings: Settings) -> tuple[str | None, str | None]:
    """Return the id and the principal of the identity that the settings name, if any."""
    wanted = settings.remote_identity
    if not wanted or wanted in _NO_IDENTITY:
        return None, None
    path = "providers/Microsoft.ManagedIdentity/userAssignedIdentities?api-version=2023-01-31"
    found = [
        identity
        for identity in api.pages(f"{api.scope}/{path}") or []
        if wanted.lower() in (identity["name"].lower(), identity["id"].lower())
    ]
    if len(found) != 1:
        raise Unsupported(
            f"{len(found) or 'No'} managed identities of this subscription are called {wanted!r}.",
            "Set azure.remote_identity to an id from `az identity list`.",
        )
    return found[0]["id"], found[0]["properties"]["principalId"]


def _has_role(api: Api, scope: str, principal: str) -> bool:
    where = quote(f"atScope() and assignedTo('{principal}')")
    assignments = api.pages(
        f"{scope}/{AUTHORIZATION}/roleAssignments?{ROLES_VERSION}&$filter={where}"
    )
    roles = {each["properties"]["roleDefinitionId"].split("/")[-1] for each in assignments or []}
    return bool(roles & {OWNER, CONTRIBUTOR, VM_CONTRIBUTOR})
