"""Turns RunPod's error replies into errors that tell the launcher its next move."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping

from sky_ext.errors import (
    CloudError,
    CloudUnreachable,
    CredentialsRejected,
    InvalidRequest,
    LowBalance,
    OfferUnavailable,
)
from sky_ext.provision.retry import Throttled, Transient
from sky_ext.provision.runpod.credentials import HOW_TO

TRY_LATER = "Check your connection and RunPod's status, then run the command again."
_SOLD_OUT = re.compile(r"no (longer any )?instances available|does not have the resources", re.I)


class Refused(CloudError):
    """A 400, 404 or 409 from the API itself. What it means depends on the call."""

    status = 0
    detail = ""


class Forbidden(CredentialsRejected):
    """A 403: the key is good, but lacks a scope or access to a GPU pool."""


def classify(
    action: str, status: int, headers: Mapping[str, str], body: str, key_source: str
) -> CloudError:
    detail = _detail(body)
    answer = f"HTTP {status}: {detail}" if detail else f"HTTP {status}"
    failed = f"RunPod failed to {action} ({answer})."
    if status == 429:
        pause = headers.get("Retry-After", "")
        return Throttled(
            f"RunPod is rate-limiting this account ({answer}).",
            f"Run the command again in {f'{pause} s' if pause.isdecimal() else 'a minute'}.",
            float(pause) if pause.isdecimal() else None,
        )
    if status >= 500 or status == 408:
        return Transient(failed, TRY_LATER)
    if status == 401:
        return CredentialsRejected(
            f"RunPod rejects the API key in {key_source} ({answer}).", HOW_TO
        )
    if status == 402:
        return low_balance(answer)
    if status == 410:
        return CloudUnreachable(f"RunPod has retired this API ({answer}).", "Update sky-ext.")
    if status in (413, 422):
        return InvalidRequest(
            f"RunPod refused to {action} ({answer}).", "Check the task's image, ports and volumes."
        )
    if detail is None:
        # A proxy's own 403 or 404 says nothing about the key or the pod.
        return CloudUnreachable(
            f"Something other than RunPod's API answered when asked to {action} ({answer}).",
            "Check SKY_EXT_RUNPOD_URL and any proxy, then run the command again.",
        )
    if status == 403:
        return Forbidden(
            f"The RunPod API key in {key_source} may not {action} ({answer}).",
            "Give the key read and write access under Settings > API Keys in the RunPod console.",
        )
    refused = Refused(f"RunPod refused to {action} ({answer}).", TRY_LATER)
    refused.status, refused.detail = status, detail
    return refused


def low_balance(answer: str) -> LowBalance:
    return LowBalance(
        f"The RunPod balance is too low ({answer}).",
        "Add at least an hour's credit under Billing in the RunPod console.",
    )


def not_placed(detail: str) -> OfferUnavailable:
    """No code tells a full data centre from a broken rule, so both move on to the next offer."""
    if _SOLD_OUT.search(detail):
        return OfferUnavailable(
            f"RunPod has no capacity: {detail}",
            "Try another GPU or region, or launch with --retry-until-up.",
        )
    return OfferUnavailable(
        f"RunPod refused this offer: {detail}",
        "If every offer gets this answer, the request or an account limit is the cause.",
    )


def _detail(body: str) -> str | None:
    """RunPod's own words; None when the body is not one of its problem documents."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        problem = json.loads(body)
        return " ".join([problem["detail"], *(problem.get("errors") or ())])[:500]
    return None
