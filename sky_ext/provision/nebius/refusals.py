"""Types Nebius's failures by the launcher's next move."""

from __future__ import annotations

from typing import Any

from sky_ext.errors import (
    CloudError,
    CredentialsRejected,
    InvalidRequest,
    OfferUnavailable,
    RegionUnavailable,
)
from sky_ext.provision.nebius.credentials import Credential
from sky_ext.provision.retry import Throttled, Transient

ADDRESS_QUOTA = "vpc.ipv4-address.public.count"
DEFAULT_ADDRESSES = 3
ADDRESS_HINT = (
    f"Each node takes one public address, and a new account's quota is {DEFAULT_ADDRESSES}. "
    f"To run more nodes at once, ask for more of {ADDRESS_QUOTA} in the Nebius console."
)


class NotFound(CloudError):
    """Nebius says that the resource, or its parent, does not exist."""


class Busy(OfferUnavailable):
    """Another operation on the resource is under way. This call had no effect."""


class WrongState(CloudError):
    """The resource's state does not allow the call."""


class Denied(CredentialsRejected):
    """The credential is good but lacks a role."""


_BY_CODE: dict[str, type[CloudError]] = {
    "NOT_FOUND": NotFound,
    "ALREADY_EXISTS": Transient,  # an earlier try has landed, so the caller looks for it
    "FAILED_PRECONDITION": WrongState,
    "UNIMPLEMENTED": CloudError,
    "RESOURCE_EXHAUSTED": OfferUnavailable,
}


def classify(status: Any, action: str, credential: Credential) -> CloudError:
    """Details come before the code: no capacity, no quota and a rate limit all share one."""
    errors = getattr(status, "service_errors", ())
    details = {error.details.field: error.details.value for error in errors if error.details}
    code = status.code.name
    said = f"{code}: {status.message}".rstrip(".") if status.message else code
    message = f"Nebius could not {action}: {said}."
    if "quota_failure" in details or "Quota limit exceeded" in said:
        violations = getattr(details.get("quota_failure"), "violations", ())
        limits = [f" {v.quota} allows {v.limit}; {v.requested} are needed." for v in violations]
        message += "".join(limits)
        if ADDRESS_QUOTA in message:  # no other fabric or GPU would do better
            return RegionUnavailable(message, ADDRESS_HINT)
        return OfferUnavailable(
            message,
            "Stopped VMs count too. Delete some, or ask for more quota in the Nebius console.",
        )
    if "too_many_requests" in details:
        return Throttled(
            f"{message} Too many requests.", "Wait a minute and run the command again."
        )
    if "not_enough_resources" in details:
        return OfferUnavailable(f"Nebius has no capacity: {said}.")
    if details.keys() & {"operation_conflict", "operation_aborted"}:
        return Busy(message, "Run the command again when that operation has ended.")
    if code == "UNAUTHENTICATED":
        return CredentialsRejected(
            f"Nebius rejects the credential from {credential.source}: {said}.", credential.remedy
        )
    if code == "PERMISSION_DENIED":
        return Denied(
            message, "In the Nebius console, check that the account is in `editors` and can pay."
        )
    if code in ("INVALID_ARGUMENT", "OUT_OF_RANGE"):
        violations = getattr(details.get("bad_request"), "violations", ())
        fields = [f" {v.field}: {v.message}." for v in violations if v.field]
        hint = "In a launch, check image_id, disk_size and labels. Otherwise run the command again."
        return InvalidRequest(message + "".join(fields), hint)
    if code in _BY_CODE:
        return _BY_CODE[code](message, "Look at the project in the Nebius console.")
    return Transient(message, "Check the network, then run the command again.")
