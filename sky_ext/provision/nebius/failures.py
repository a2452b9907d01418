"""Types Nebius's failures by the launcher's next move."""

from __future__ import annotations

from typing import Any

from sky_ext.errors import (
    CloudError,
    CredentialsRejected,
    InvalidRequest,
    OfferUnavailable,
)
from sky_ext.provision.nebius.credentials import Credential
from sky_ext.provision.retry import Throttled, Transient


class NotFound(CloudError):
    """Nebius says that the resource, or its parent, does not exist."""


class AlreadyExists(CloudError):
    """The name is taken."""


class Busy(OfferUnavailable):
    """Another operation on the resource is under way. This call had no effect."""


class Denied(CredentialsRejected):
    """The credential is good but lacks a role."""


_BY_CODE: dict[str, type[CloudError]] = {
    "NOT_FOUND": NotFound,
    "ALREADY_EXISTS": AlreadyExists,
    "INVALID_ARGUMENT": InvalidRequest,
    "OUT_OF_RANGE": InvalidRequest,
    "FAILED_PRECONDITION": CloudError,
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
        return OfferUnavailable(
            message + "".join(limits),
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
        return Denied(message, "Add the account to the `editors` group in the Nebius console.")
    if code in _BY_CODE:
        return _BY_CODE[code](message)
    return Transient(message, "Check the network, then run the command again.")
