"""The kinds of Nebius resource that we use, and where the SDK keeps each one's service."""

from __future__ import annotations

from typing import Any, NamedTuple

# A message of the API as JSON, with the field names of the protos. Defaults are left out.
Json = dict[str, Any]


class Kind(NamedTuple):
    word: str  # what users see it called
    package: str  # under nebius.api.nebius
    service: str
    lister: str = "List"
    items: str = "items"
    children: tuple[Kind, ...] = ()  # these must go before it can


TENANT = Kind("tenant", "iam.v2", "Tenant")  # support for v1 of these two ended on 2026-12-16
PROJECT = Kind("project", "iam.v2", "Project")
PROFILE = Kind("profile", "iam.v1", "Profile")
SUBNET = Kind("subnet", "vpc.v1", "Subnet")
PLATFORM = Kind("platform", "compute.v1", "Platform")
ADVICE = Kind("capacity report", "capacity.v1", "ResourceAdvice")
CALCULATOR = Kind("price", "billing.v1alpha1", "Calculator")
SPOT_PRICE = Kind("spot price", "billing.v1alpha1", "SpotPrice")
OWN_GROUP = Kind("group", "iam.v1", "GroupMembership", "ListMemberOf")

VM = Kind("VM", "compute.v1", "Instance")
GPU_CLUSTER = Kind("GPU cluster", "compute.v1", "GpuCluster")
PRICE_CAP = Kind("pricing policy", "billing.v1", "PricingPolicy")
RULE = Kind("security rule", "vpc.v1", "SecurityRule")
FIREWALL = Kind("security group", "vpc.v1", "SecurityGroup", children=(RULE,))
SERVICE_ACCOUNT = Kind("service account", "iam.v1", "ServiceAccount")
PERMIT = Kind("access permit", "iam.v1", "AccessPermit")
MEMBERSHIP = Kind("group membership", "iam.v1", "GroupMembership", "ListMembers", "memberships")
GROUP = Kind("IAM group", "iam.v1", "Group", children=(PERMIT, MEMBERSHIP))


def id_of(resource: Json) -> str:
    return str(resource["metadata"]["id"])


def name_of(resource: Json) -> str:
    return str(resource.get("metadata", {}).get("name", ""))


def dig(message: Any, *path: str | int) -> Any:
    """The value at a path in a message, or None where the cloud left it out."""
    try:
        for step in path:
            message = message[step]
    except LookupError:
        return None
    return message
