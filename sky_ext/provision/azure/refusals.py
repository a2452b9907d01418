"""Turns Azure's error codes into errors typed by the launcher's next move.

The code decides, never the status: a failed operation arrives with HTTP 200, and one 409 means a
full region where another means a wrong request.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sky_ext.errors import (
    BadHost,
    CloudError,
    CredentialsRejected,
    InvalidRequest,
    LowBalance,
    OfferUnavailable,
    RegionUnavailable,
    Unsupported,
)
from sky_ext.provision.retry import Transient

QUOTA_HINT = "Request more in the Azure portal, under Quotas > Compute."
REGISTER_HINT = "Run `az provider register --namespace NAME` for it, and wait a minute."

# RequestDisallowedByAzure also refuses a whole login, such as one without MFA.
_CLOSED_REGION = ("not accepting new customers", "locationineligible", "available regions")

_KINDS: dict[str, tuple[type[CloudError], str]] = {
    code.lower(): (kind, hint)
    for kind, hint, codes in (
        (
            OfferUnavailable,
            "",
            "SkuNotAvailable AllocationFailed ZonalAllocationFailed "
            "OverconstrainedAllocationRequest OverconstrainedZonalAllocationRequest "
            "SpotPriceGreaterThanProvidedMaxPrice AzureSpotIsNotSupportedForThisVMSize",
        ),
        (
            OfferUnavailable,
            "If the policy asks for tags, give them as `resources.labels`.",
            "RequestDisallowedByPolicy",
        ),
        (BadHost, "", "OSProvisioningTimedOut OSProvisioningClientError VMStartTimedOut"),
        (
            RegionUnavailable,
            "",
            "PublicIPCountLimitReached RegionDoesNotAllowProvisioning GalleryImageNotFound "
            "LocationNotAvailableForResourceGroup NoRegisteredProviderFound",
        ),
        (Unsupported, REGISTER_HINT, "MissingSubscriptionRegistration"),
        (
            CredentialsRejected,
            "Ask for the Contributor role on the subscription, or on `azure.resource_group_vm`.",
            "AuthorizationFailed LinkedAuthorizationFailed",
        ),
        (
            CredentialsRejected,
            "Check that the login and the subscription belong together: `az account list`.",
            "InvalidAuthenticationTokenTenant SubscriptionNotFound InvalidSubscriptionId",
        ),
        (
            LowBalance,
            "Check the subscription's credit and payment in the Azure portal.",
            "ReadOnlyDisabledSubscription",
        ),
        (InvalidRequest, "Check `resources.image_id`.", "PlatformImageNotFound ImageNotFound"),
        (Transient, "", "RetryableError AnotherOperationInProgress"),
    )
    for code in codes.split()
}


def classify(error: Mapping[str, Any], status: int = 200) -> CloudError:
    """`error` is Azure's `{"code", "message", "target", "details"}`."""
    code, target = str(error.get("code") or ""), str(error.get("target") or "")
    said = " ".join(str(error.get("message") or "").split())
    label = f"HTTP {status} {code}".strip() if status >= 400 else code
    message = f"Azure answered {label}: {said}".removesuffix(": ")
    if "exceeding approved" in said:
        # A family's quota and the spot quota leave the region's other offers open.
        kind = RegionUnavailable if "Total Regional Cores" in said else OfferUnavailable
        return kind(message, QUOTA_HINT)
    if code == "RequestDisallowedByAzure" and any(words in said for words in _CLOSED_REGION):
        return RegionUnavailable(message, "Leave this region out of azure.regions.")
    if target == "osDisk.diskSizeGB":
        return InvalidRequest(message, "Raise `resources.disk_size` to at least the image's size.")
    known, hint = _KINDS.get(code.lower(), (None, ""))
    if known:
        return known(message, hint)
    if target.startswith("imageReference"):
        return InvalidRequest(message, "Check `resources.image_id`.")
    if status >= 500 or status == 408:
        return Transient(message)
    if status in (401, 403):
        return CredentialsRejected(message, "Run `sky-ext check azure`.")
    if details := error.get("details"):
        inner = classify(details[0], status)
        return type(inner)(f"{message} {inner.message}", inner.hint)
    return CloudError(message)
