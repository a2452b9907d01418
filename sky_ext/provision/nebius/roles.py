"""A service account per cluster, with rights on that cluster's VMs and nothing else."""

from __future__ import annotations

from sky_ext import parallel
from sky_ext.errors import CloudError, InvalidRequest, OfferUnavailable
from sky_ext.provision.nebius import kinds, refusals
from sky_ext.provision.nebius.api import NebiusApi
from sky_ext.provision.nebius.kinds import dig, id_of

NOT_ADMIN = (
    "A Nebius VM can delete itself only if this account may grant it the right. "
    "For --down, and for a stop through the API, add the account to the `admins` group."
)
TURNED_OFF = "A Nebius VM needs a role to delete itself, and nebius.assign_role is off."
POWERS_OFF = (
    "These VMs can stop themselves only by powering off, which Nebius may answer with a restart. "
    "Check with `sky-ext status --refresh` that the stop has held."
)


def held(api: NebiusApi) -> set[tuple[str, str]]:
    """Each role of the caller, with what it is on. No call asks for rights directly."""
    profile = api.read(kinds.PROFILE, "Get")
    subjects = [
        dig(profile, "service_account_profile", "info", "metadata", "id"),
        *(t.get("tenant_user_account_id") for t in dig(profile, "user_profile", "tenants") or ()),
    ]
    found: set[tuple[str, str]] = set()
    for subject in filter(None, subjects):
        try:
            groups = api.list_all(kinds.OWN_GROUP, subject_id=subject)
            permits = parallel.map_all(
                lambda group: api.list_all(kinds.PERMIT, parent_id=id_of(group)), groups
            )
        except refusals.Denied:
            continue
        specs = [permit["spec"] for listed in permits for permit in listed]
        found |= {(spec["role"], spec["resource_id"]) for spec in specs}
    return found


def create(api: NebiusApi, project: str, name: str) -> dict[str, str]:
    """Roles go to groups only, so the account gets a group of its own."""
    try:
        account, group = parallel.map_all(
            lambda kind: api.ensure(kind, project, name, {}), [kinds.SERVICE_ACCOUNT, kinds.GROUP]
        )
        api.ensure(kinds.MEMBERSHIP, group, "", {"member_id": account})
    except (refusals.Denied, InvalidRequest, OfferUnavailable) as error:
        hint = "Set nebius.assign_role to false to launch VMs that have no role."
        raise CloudError(error.message, hint) from error
    return {"service_account_id": account, "group_id": group}


def grant(api: NebiusApi, group: str, vm_id: str) -> bool:
    """False while Nebius takes no permit for the VM, as may be until its create has ended."""
    try:
        api.ensure(kinds.PERMIT, group, "", {"resource_id": vm_id, "role": "editor"})
    except refusals.NotFound:
        return False
    return True
