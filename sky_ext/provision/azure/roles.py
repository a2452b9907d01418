"""What the user may do, and the role with which a VM stops or deletes itself."""

from __future__ import annotations

import uuid
from dataclasses import dataclass
from fnmatch import fnmatchcase
from urllib.parse import quote

from sky_ext.errors import CredentialsRejected, Unsupported
from sky_ext.provision.azure.api import GONE, Api, Json
from sky_ext.provision.azure.cluster import Cluster
from sky_ext.provision.azure.nodes import Vm
from sky_ext.provision.azure.settings import Settings

CREATE_VM = "Microsoft.Compute/virtualMachines/write"
ASSIGN_ROLE = "Microsoft.Authorization/roleAssignments/write"
CONTRIBUTOR = "b24988ac-6180-42a0-ab88-20f7382dd24c"
OWNER = "8e3af657-a8ff-443c-a75c-2fe8c4bcb635"
VM_CONTRIBUTOR = "9980e02c-c2be-4d73-94e8-173b1dc7cf3c"

_AUTHORIZATION = "providers/Microsoft.Authorization"
_VERSION = "api-version=2022-04-01"
# SkyPilot's words for its own ways to pass credentials. None of them names an identity.
_NO_IDENTITY = ("LOCAL_CREDENTIALS", "SERVICE_ACCOUNT", "NO_UPLOAD")


@dataclass(frozen=True)
class Grant:
    """How a launch will give its VMs the right to halt."""

    identity: str | None  # the id of the user's managed identity; None for each VM's own
    principal: str | None  # of that identity
    assign: bool  # we assign the role
    lacking: str | None  # why the VMs will have no such right


def plan(api: Api, settings: Settings) -> Grant:
    """Raises unless the login may create VMs at all."""
    scope = api.scope
    if settings.resource_group_vm:
        scope += f"/resourceGroups/{quote(settings.resource_group_vm)}"
    permissions = api.pages(f"{scope}/{_AUTHORIZATION}/permissions?{_VERSION}", absent=GONE)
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
    identity, principal = _identity(api, settings)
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


def _identity(api: Api, settings: Settings) -> tuple[str | None, str | None]:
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
    assignments = api.pages(f"{scope}/{_AUTHORIZATION}/roleAssignments?{_VERSION}&$filter={where}")
    roles = {each["properties"]["roleDefinitionId"].split("/")[-1] for each in assignments or []}
    return bool(roles & {OWNER, CONTRIBUTOR, VM_CONTRIBUTOR})


def assign(cluster: Cluster, vm: Vm) -> None:
    """Contributor on the cluster's own group or, in a shared group, on that one VM."""
    if not cluster.provider["assign_role"]:
        return
    principal = cluster.provider["principal"] or vm.data["identity"]["principalId"]
    scope = cluster.group_id if cluster.owns_group else vm.data["id"]
    # The same name each time makes this safe to repeat.
    name = uuid.uuid5(uuid.NAMESPACE_URL, f"{scope}/{principal}/{CONTRIBUTOR}".lower())
    properties = {
        "roleDefinitionId": f"{cluster.api.scope}/{_AUTHORIZATION}/roleDefinitions/{CONTRIBUTOR}",
        "principalId": principal,
        "principalType": "ServicePrincipal",  # or a new identity is refused as not found
    }
    url = f"{quote(scope)}/{_AUTHORIZATION}/roleAssignments/{name}?{_VERSION}"
    try:
        cluster.api.request("PUT", url, {"properties": properties}, ("RoleAssignmentExists",))
    except CredentialsRejected as error:
        raise CredentialsRejected(
            f"{vm.id} could not be given the right to stop itself. {error.message}",
            "Set azure.assign_role to false to launch without it.",
        ) from error
