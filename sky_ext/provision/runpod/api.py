"""RunPod's REST v2 API: its key, its calls, its errors, and the pace that its quota allows."""

from __future__ import annotations

import contextlib
import json
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from urllib.parse import quote

from sky_ext.errors import (
    CloudError,
    CloudUnreachable,
    InvalidRequest,
    LowBalance,
    OfferUnavailable,
)
from sky_ext.provision import kit
from sky_ext.provision.kit.api import CONNECT_TIMEOUT
from sky_ext.provision.retry import Throttled, retrying

if TYPE_CHECKING:
    import requests


Json = Mapping[str, Any]

T = TypeVar("T")
LOG_SILENCE = 1.5  # the log stream stays open, so a pause this long ends the backlog
LOG_TIMEOUT = 4.0

KEY_VARIABLE = "RUNPOD_API_KEY"
KEY_HINT = (
    "Create a key under Settings > API Keys in the RunPod console, and export it as "
    f"{KEY_VARIABLE}."
)
_SOLD_OUT = re.compile(r"no (longer any )?instances available|does not have the resources", re.I)

# A quota's header gives the calls that remain, and the seconds to the reset.
_QUOTA_WINDOW = re.compile(r"r=(\d{1,9});\s*t=(\d{1,9})")
_RESERVED_CALLS = 6  # for what follows a wait, and for other commands
_HORIZON = 600.0  # no wait is quick for longer, so a day's calls need not last the day
_LONGEST_GAP = 30.0

_quota_windows: dict[str, list[tuple[int, float]]] = {}


class Kind(NamedTuple):
    """A kind of resource, and where the API lists it."""

    path: str
    key: str  # of the items in a listing
    noun: str


class Named(NamedTuple):
    """An Instant Cluster, a template or a registry login."""

    id: str
    name: str


PODS = Kind("/v2/pods", "pods", "pod")
CLUSTERS = Kind("/v2/clusters", "clusters", "Instant Cluster")
TEMPLATES = Kind("/v2/templates", "templates", "template")
REGISTRIES = Kind("/v2/registries", "registries", "registry login")
VOLUMES = Kind("/v2/network-volumes", "networkVolumes", "network volume")
GPU_TYPES = Kind("/v2/catalog/gpus", "gpus", "GPU type")
CPU_TYPES = Kind("/v2/catalog/cpus", "cpus", "CPU type")


class Api(kit.HttpApi):
    """A client for the account whose key this process has."""

    cloud = "RunPod"
    key_hint = KEY_HINT
    scope_hint = (
        "Give the key read and write access under Settings > API Keys in the RunPod console."
    )
    key: kit.Key

    def __init__(self) -> None:
        super().__init__(base_url(), find_key())

    def listing(self, kind: Kind, read: Callable[[Json], T], **params: str | int) -> list[T]:
        """Read every item of a kind, from all pages."""

        def read_page(reply: Json) -> kit.Page[T]:
            paging = reply.get("pagination") or {}
            cursor = paging["nextCursor"] if paging.get("hasNextPage") else None
            if not isinstance(reply[kind.key], list):
                raise TypeError("the listing is not a list")
            if paging.get("hasNextPage") and not cursor:
                raise ValueError("the listing is cut short")
            return kit.Page([read(item) for item in reply[kind.key]], cursor)

        def fetch(cursor: str | None) -> kit.Page[T]:
            query = {**params, "cursor": cursor} if cursor else params
            return self.call(f"list {kind.noun}s", "GET", kind.path, read_page, params=query)

        return kit.list_pages(self.cloud, fetch)

    def named(self, kind: Kind) -> list[Named]:
        return self.listing(kind, read_named)

    def item(self, kind: Kind, item_id: str, read: Callable[[Json], T]) -> T | None:
        """Read one item by its id. Return None if RunPod says that there is none."""
        try:
            return self.call(f"read {kind.noun} {item_id}", "GET", _path(kind, item_id), read)
        except kit.NotFound:
            return None

    def probe(self, kind: Kind) -> None:
        """Prove that the key may read this kind."""
        self.call(f"list {kind.noun}s", "GET", kind.path, itemgetter(kind.key), params={"limit": 1})

    def create(self, kind: Kind, body: Json) -> str:
        """Create an item and return its id. After `Transient` it may exist all the same."""
        action, secrets = f"create the {kind.noun}", [body.get("password", "")]
        try:
            return self.call(
                action, "POST", kind.path, read_named, Throttled, json=body, secrets=secrets
            ).id
        except kit.Forbidden as error:
            if kind in (PODS, CLUSTERS):  # The key may be barred from this GPU pool alone.
                raise OfferUnavailable(error.message, error.hint) from error
            raise
        except kit.Refused as error:
            if kind in (PODS, CLUSTERS) and error.status == 400:
                raise not_placed(error.detail) from error
            raise InvalidRequest(error.message, "Mend the request and try again.") from error

    def act(self, pod_id: str, action: str) -> None:
        """Ask a pod to `start` or to `stop`."""
        path, body = _path(PODS, pod_id) + "/action", {"action": action}
        retrying(lambda: self.send(f"{action} pod {pod_id}", "POST", path, json=body))

    def delete(self, kind: Kind, item_id: str) -> None:
        """Ask for an item's deletion, unless it is already gone. Only a listing confirms it."""
        action = f"delete {kind.noun} {item_id}"
        try:
            retrying(lambda: self.send(action, "DELETE", _path(kind, item_id)))
        except kit.Refused as error:
            # An unknown registry login is a 400.
            if error.status != 404 and "not found" not in error.detail.lower():
                raise

    def log(self, pod_id: str, source: str) -> list[str]:
        """Read the last lines of a pod's `system` or `container` log."""
        import requests

        action, path = f"read the log of pod {pod_id}", _path(PODS, pod_id) + "/logs"
        params, timeout = {"source": source, "tail": 100}, (CONNECT_TIMEOUT, LOG_SILENCE)
        response = self.send(action, "GET", path, params=params, timeout=timeout, stream=True)
        lines: list[str] = []
        with response, contextlib.suppress(requests.RequestException):
            for line in _events(response, time.monotonic() + LOG_TIMEOUT):
                lines.append(line)
        return lines

    def graphql_status(self) -> int:
        """Return the HTTP status with which GraphQL answers a harmless query."""
        query = {"query": "query { gpuTypes { id } }"}
        return self.request("reach GraphQL", "POST", "/graphql", json=query).status_code

    def transmit(self, method: str, path: str, **options: Any) -> requests.Response:
        """Send a request, and note how many calls REST's reply says are left."""
        response = super().transmit(method, path, **options)
        if path.startswith("/v2/"):
            _note_quota(self.url, response.headers.get("RateLimit", ""))
        return response

    def explain(self, body: dict[str, Any]) -> str:
        """Take RunPod's words from a problem document. Any other body has none."""
        with contextlib.suppress(KeyError, TypeError):
            return " ".join([body["detail"], *(body.get("errors") or ())])
        return ""

    def classify(self, reply: kit.ErrorReply) -> CloudError:
        if reply.status == 402:
            return low_balance(reply.answer)
        if reply.status == 410:
            text = f"RunPod has retired this API ({reply.answer})."
            return CloudUnreachable(text, "Update sky-ext.")
        if reply.status in (413, 422):
            return InvalidRequest(reply.message, "Check the task's image, ports and volumes.")
        error = super().classify(reply)
        from_runpod = isinstance(reply.body.get("detail"), str)
        if isinstance(error, kit.Refused | kit.Forbidden) and not from_runpod:
            # A proxy's own 403 or 404 says nothing about the key or the pod.
            return CloudUnreachable(
                f"Something other than RunPod's API answered when asked to {reply.action} "
                f"({reply.answer}).",
                "Check SKY_EXT_RUNPOD_URL and any proxy, then run the command again.",
            )
        return error


def base_url() -> str:
    return kit.endpoint("SKY_EXT_RUNPOD_URL", "https://api.runpod.io")


def find_key() -> kit.Key:
    """Find the API key where RunPod's own tools keep it."""
    files = [Path.home() / ".runpod" / "config.toml"]
    return kit.find_key("RunPod", KEY_VARIABLE, files, KEY_HINT, _key_in_config)


def _key_in_config(text: str) -> str:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    config = tomllib.loads(text)
    # The Python SDK writes a profile, and runpodctl a top-level key.
    profile = config.get("default")
    from_sdk = profile.get("api_key") if isinstance(profile, dict) else None
    return str(from_sdk or config.get("apiKey") or config.get("apikey") or "")


def low_balance(answer: str) -> LowBalance:
    return LowBalance(
        f"The RunPod balance is too low ({answer}).",
        "Add at least an hour's credit under Billing in the RunPod console.",
    )


def not_placed(detail: str) -> OfferUnavailable:
    """Make the error for a create that got a 400.

    No code tells a full data centre from a broken rule, so both move on to the next offer.
    """
    if _SOLD_OUT.search(detail):
        return OfferUnavailable(
            f"RunPod has no capacity: {detail}",
            "Try another GPU or region.",
        )
    return OfferUnavailable(
        f"RunPod refused this offer: {detail}",
        "If every offer gets this answer, the request or an account limit is the cause.",
    )


def quota_gap(url: str, pollers: int) -> float:
    """Return the seconds between each poller's calls that make the quota last until its reset."""
    gaps = [0.0]
    for calls, reset in _quota_windows.get(url, ()):
        left = reset - time.monotonic()
        gaps.append(min(left, min(left, _HORIZON) * pollers / max(calls - _RESERVED_CALLS, 1)))
    return min(max(gaps), _LONGEST_GAP)


def _note_quota(url: str, header: str) -> None:
    if found := _QUOTA_WINDOW.findall(header):
        _quota_windows[url] = [
            (int(calls), time.monotonic() + int(reset)) for calls, reset in found
        ]


def _path(kind: Kind, item_id: str) -> str:
    return f"{kind.path}/{quote(item_id, safe='')}"


def _events(response: requests.Response, deadline: float) -> Iterator[str]:
    """Yield the lines of a log stream until the deadline."""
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
