"""Turns Vast's refusals into errors. The status alone misleads: a bad key can be a 404, and a
refused start is a 200."""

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
)
from sky_ext.provision.retry import Throttled, Transient
from sky_ext.provision.vast.credentials import SET_A_KEY, VARIABLE

_LOG_IN = f"Run `vastai tfa login`, and leave {VARIABLE} unset so that its session key is used."
_PERMISSIONS = "A scoped key needs misc, user_read, instance_read and instance_write."


class SessionExpired(CredentialsRejected):
    """The 2FA session key has run out."""


class QuotaExhausted(CloudError):
    """No more searches today. Every other call still works."""


class InstanceGone(BadHost):
    """Vast says in so many words that the instance does not exist."""


class StartQueued(OfferUnavailable):
    """The GPU is taken, and Vast will start the instance whenever it comes free."""


class Declined(CloudError):
    """A 200 that reports failure, with no reason that we know."""


class RentedAnyway(BadHost):
    """A create that reports failure, yet names a contract."""

    contract: int


def classify(
    action: str, status: int, body: Mapping[str, Any], retry_after: float | None, key_source: str
) -> CloudError:
    code = str(body.get("error") or "")
    words = str(body.get("msg") or body.get("detail") or "").strip()[:300]
    said = ": ".join(filter(None, (f"HTTP {status} {code}".strip(), words))).rstrip(".")
    text = f"Vast.ai did not {action} ({said})."
    if isinstance(body.get("new_contract"), int):
        rented = RentedAnyway(text)
        rented.contract = body["new_contract"]
        return rented
    if code == "search_quota_exceeded":
        return QuotaExhausted(
            f"Today's search quota on Vast.ai is used up ({said}).",
            "It resets at 00:00 UTC. Clusters that exist can still be used, stopped and deleted.",
        )
    if status == 429 or words.startswith("API requests too frequent"):
        return Throttled(text, "Try again in a minute.", retry_after)
    if status >= 500:
        return Transient(text, "Try again later.")
    known = _about_the_call(code, words, text) or _about_the_key(
        status, code, words, said, key_source
    )
    return known or (Declined(text) if status == 200 else CloudError(text))


def _about_the_key(status: int, code: str, words: str, said: str, source: str) -> CloudError | None:
    text = f"Vast.ai rejected the API key from {source} ({said})."
    if "Session expired" in words:
        return SessionExpired(text, _LOG_IN)
    if "Two Factor Authentication" in words:
        return CredentialsRejected(text, _LOG_IN)
    if "Invalid user key" in words:
        return CredentialsRejected(text, SET_A_KEY)
    if code == "auth_error" or status in (401, 403):
        return CredentialsRejected(text, f"{_PERMISSIONS} {SET_A_KEY}")
    return None


def _about_the_call(code: str, words: str, text: str) -> CloudError | None:
    if "no_such_ask" in code + words:
        # Vast's words add only the offer's id, which would keep like failures from being merged.
        return OfferUnavailable("The offer on Vast.ai is no longer available (no_such_ask).")
    if code in ("no_such_instance", "not_found"):
        return InstanceGone(text)
    if code == "resources_unavailable":
        return StartQueued(text)
    if code == "insufficient_credit":
        return LowBalance(text, "Add credit on the billing page of the Vast.ai console.")
    if code == "spend_rate_limit":
        return LowBalance(text, "Vast.ai caps what a new account may spend; try a cheaper GPU.")
    if code == "invalid_args":
        return InvalidRequest(text, "Check the task's image, disk size and ports.")
    return None
