"""RunPod's REST v2 API: requests, paging and retries. Knows nothing of our clusters."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from urllib.parse import quote

from sky_ext.errors import (
    CloudError,
    CloudUnreachable,
    CredentialsMissing,
    CredentialsRejected,
    InvalidRequest,
    LowBalance,
    OfferUnavailable,
)
from sky_ext.provision import kit
from sky_ext.provision.retry import Throttled, Transient, retrying

if TYPE_CHECKING:
    import requests


Json = Mapping[str, Any]

T = TypeVar("T")

CONNECT_TIMEOUT = 5.0
READ_TIMEOUT = 30.0
LOG_SILENCE = 1.5  # the log stream stays open, so a pause this long ends the backlog
LOG_TIMEOUT = 4.0

KEY_VARIABLE = "RUNPOD_API_KEY"
KEY_HINT = (
    "Create a key under Settings > API Keys in the RunPod console, and export it as "
    f"{KEY_VARIABLE}."
)


TRY_LATER = "Check your connection and RunPod's status, then run the command again."
_SOLD_OUT = re.compile(r"no (longer any )?instances available|does not have the resources", re.I)

_QUOTA_WINDOW = re.compile(
    r"r=(\d{1,9});\s*t=(\d{1,9})"
)  # calls that remain, and seconds to the reset
_RESERVED_CALLS = 6  # for what follows a wait, and for other commands
_HORIZON = 600.0  # no wait is quick for longer, so a day's calls need not last the day
_LONGEST_GAP = 30.0

_quota_windows: dict[str, list[tuple[int, float]]] = {}


class Named(NamedTuple):
    """An Instant Cluster, a template or a registry login."""

    id: str
    name: str


class Kind(NamedTuple):
    path: str
    key: str  # of the items in a listing
    noun: str


PODS = Kind("/pods", "pods", "pod")
CLUSTERS = Kind("/clusters", "clusters", "Instant Cluster")
TEMPLATES = Kind("/templates", "templates", "template")
REGISTRIES = Kind("/registries", "registries", "registry login")
VOLUMES = Kind("/network-volumes", "networkVolumes", "network volume")
GPU_TYPES = Kind("/catalog/gpus", "gpus", "GPU type")
CPU_TYPES = Kind("/catalog/cpus", "cpus", "CPU type")


def base_url() -> str:
    return (os.environ.get("SKY_EXT_RUNPOD_URL") or "https://api.runpod.io").rstrip("/")


class Api:
    def __init__(self) -> None:
        self.key = find_key()
        self.url = base_url()

    def named(self, kind: Kind) -> list[Named]:
        return self.listing(kind, read_named)

    def listing(self, kind: Kind, read: Callable[[Json], T], **params: str | int) -> list[T]:
        """Every page, or an error."""

        def read_page(reply: Json) -> tuple[list[T], str | None]:
            paging = reply.get("pagination") or {}
            cursor = paging["nextCursor"] if paging.get("hasNextPage") else None
            if not isinstance(reply[kind.key], list):
                raise TypeError("the listing is not a list")
            if paging.get("hasNextPage") and (not cursor or cursor in cursors):
                raise ValueError("the listing is cut short")
            return [read(item) for item in reply[kind.key]], cursor

        items: list[T] = []
        cursors: list[str] = []
        while True:
            page, cursor = self._get(f"list {kind.noun}s", kind.path, read_page, params)
            items += page
            if cursor is None:
                return items
            cursors.append(cursor)
            params = {**params, "cursor": cursor}

    def item(self, kind: Kind, item_id: str, read: Callable[[Json], T]) -> T | None:
        """Read one item by its id. Return None if RunPod says that there is none."""
        try:
            return self._get(f"read {kind.noun} {item_id}", _path(kind, item_id), read, {})
        except Refused as error:
            if error.status == 404:
                return None
            raise

    def probe(self, kind: Kind) -> None:
        """Prove that the key may read this kind."""
        self._get(f"list {kind.noun}s", kind.path, lambda reply: reply[kind.key], {"limit": 1})

    def create(self, kind: Kind, body: Json) -> str:
        """Return the new id. After `Transient` the thing may exist: there is no idempotency key."""

        def send() -> str:
            action = f"create the {kind.noun}"
            return self._call(action, "POST", kind.path, read_named, json=body).id

        try:
            return retrying(send, on=Throttled)
        except Forbidden as error:
            if kind in (PODS, CLUSTERS):  # it may be this GPU pool alone
                raise OfferUnavailable(error.message, error.hint) from error
            raise
        except Refused as error:
            if kind in (PODS, CLUSTERS) and error.status == 400:
                raise not_placed(error.detail) from error
            raise InvalidRequest(error.message, "Mend the request and try again.") from error

    def act(self, pod_id: str, action: str) -> None:
        path, body = _path(PODS, pod_id) + "/action", {"action": action}
        retrying(lambda: self._send(f"{action} pod {pod_id}", "POST", path, json=body))

    def delete(self, kind: Kind, item_id: str) -> None:
        """Already gone is success. Only a listing confirms the deletion."""
        action = f"delete {kind.noun} {item_id}"
        try:
            retrying(lambda: self._send(action, "DELETE", _path(kind, item_id)))
        except Refused as error:
            # An unknown registry login is a 400.
            if error.status != 404 and "not found" not in error.detail.lower():
                raise

    def log(self, pod_id: str, source: str) -> list[str]:
        """The last lines of the `system` or the `container` log."""
        import requests

        action, path = f"read the log of pod {pod_id}", _path(PODS, pod_id) + "/logs"
        params = {"source": source, "tail": 100}
        response = self._send(action, "GET", path, LOG_SILENCE, params=params, stream=True)
        lines: list[str] = []
        with response, contextlib.suppress(requests.RequestException):
            for line in _events(response, time.monotonic() + LOG_TIMEOUT):
                lines.append(line)
        return lines

    def graphql_status(self) -> int:
        """The HTTP status that GraphQL gives a harmless query."""
        query = {"query": "query { gpuTypes { id } }"}
        return self._request("reach GraphQL", "POST", "/graphql", json=query).status_code

    def _get(self, action: str, path: str, read: Callable[[Json], T], params: Json) -> T:
        return retrying(lambda: self._call(action, "GET", path, read, params=params))

    def _call(
        self, action: str, method: str, path: str, read: Callable[[Json], T], **options: Any
    ) -> T:
        response = self._send(action, method, path, **options)
        try:
            return read(response.json())
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Transient(
                f"RunPod sent a malformed reply when asked to {action}.", TRY_LATER
            ) from error

    def _send(
        self, action: str, method: str, path: str, timeout: float | None = None, **options: Any
    ) -> requests.Response:
        response = self._request(action, method, "/v2" + path, timeout, **options)
        _note_quota(self.url, response.headers.get("RateLimit", ""))
        if response.status_code < 300:
            return response
        body = response.content.decode(errors="replace")
        for secret in filter(None, (self.key.secret, options.get("json", {}).get("password"))):
            body = body.replace(json.dumps(secret)[1:-1], "***")
        raise classify(action, response.status_code, response.headers, body, self.key.source)

    def _request(
        self, action: str, method: str, path: str, timeout: float | None = None, **options: Any
    ) -> requests.Response:
        import requests

        try:
            return kit.session().request(
                method,
                self.url + path,
                auth=self._sign,  # as a plain header, an entry in ~/.netrc would replace it
                timeout=(CONNECT_TIMEOUT, timeout or READ_TIMEOUT),
                allow_redirects=False,
                **options,
            )
        except requests.RequestException as error:
            raise Transient(
                f"No answer from RunPod at {self.url} when asked to {action} "
                f"({type(error).__name__}).",
                TRY_LATER,
            ) from error

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {self.key.secret}"
        return request


def _path(kind: Kind, item_id: str) -> str:
    return f"{kind.path}/{quote(item_id, safe='')}"


def _events(response: requests.Response, deadline: float) -> Iterator[str]:
    # Byte by byte: a larger read would hold the last lines back until the stream ends.
    for event in response.iter_lines(chunk_size=1):
        if event.startswith(b"data:"):
            with contextlib.suppress(ValueError, KeyError, TypeError):
                yield str(json.loads(event[5:])["line"])
        if time.monotonic() > deadline:
            return


def read_named(reply: Json) -> Named:
    if not isinstance(reply["id"], str) or not isinstance(reply["name"], str):
        raise TypeError("an id or a name is not text")
    return Named(reply["id"], reply["name"])


@dataclass(frozen=True)
class Key:
    secret: str = field(repr=False)
    source: str

    @property
    def fingerprint(self) -> str:
        """Stands in for the account's id, which the API does not give."""
        return "key-" + hashlib.sha256(self.secret.encode()).hexdigest()[:12]


def find_key() -> Key:
    path = Path.home() / ".runpod" / "config.toml"
    if secret := os.environ.get(KEY_VARIABLE, "").strip():
        key = Key(secret, KEY_VARIABLE)
    elif secret := _key_in_config(path):
        key = Key(secret, str(path))
    else:
        raise CredentialsMissing(f"No RunPod API key in {KEY_VARIABLE} or {path}.", KEY_HINT)
    # Checked here because the HTTP library would quote a bad header, key and all.
    if not re.fullmatch(r"[!-~]+", key.secret):
        raise CredentialsRejected(
            f"The RunPod API key in {key.source} has a space or a character that no key has.",
            "Copy the key again, by itself.",
        )
    return key


def _key_in_config(path: Path) -> str:
    if not os.path.exists(path):
        return ""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        config = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise CredentialsRejected(
            f"Cannot read {path}: {error}.", f"Mend the file, or export the key as {KEY_VARIABLE}."
        ) from error
    # The Python SDK writes a profile, and runpodctl a top-level key.
    profile = config.get("default")
    from_sdk = profile.get("api_key") if isinstance(profile, dict) else None
    return str(from_sdk or config.get("apiKey") or config.get("apikey") or "").strip()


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
            f"RunPod rejects the API key in {key_source} ({answer}).", KEY_HINT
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


def _note_quota(url: str, header: str) -> None:
    if found := _QUOTA_WINDOW.findall(header):
        _quota_windows[url] = [
            (int(calls), time.monotonic() + int(reset)) for calls, reset in found
        ]


def quota_gap(url: str, pollers: int) -> float:
    """Seconds between each poller's calls, so that together they last until the next reset."""
    gaps = [0.0]
    for calls, reset in _quota_windows.get(url, ()):
        left = reset - time.monotonic()
        gaps.append(min(left, min(left, _HORIZON) * pollers / max(calls - _RESERVED_CALLS, 1)))
    return min(max(gaps), _LONGEST_GAP)
