"""RunPod's REST v2 API: requests, paging and retries. Knows nothing of our clusters."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from urllib.parse import quote

from sky_ext.errors import InvalidRequest, OfferUnavailable
from sky_ext.provision import http
from sky_ext.provision.offers import Volume
from sky_ext.provision.retry import Throttled, Transient, retrying
from sky_ext.provision.runpod import credentials, nodes, quota, refusals
from sky_ext.provision.runpod.nodes import Json, Named, Pod
from sky_ext.provision.runpod.refusals import Forbidden, Refused

if TYPE_CHECKING:
    import requests

T = TypeVar("T")

CONNECT_TIMEOUT = 5.0
READ_TIMEOUT = 30.0
LOG_SILENCE = 1.5  # the log stream stays open, so a pause this long ends the backlog
LOG_TIMEOUT = 4.0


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
        self.key = credentials.find()
        self.url = base_url()

    def pods(self) -> list[Pod]:
        """Members of Instant Clusters included, but no addresses: `pod` has those."""
        pods = self.listing(PODS, nodes.pod, includeClusterPods="true")
        return [pod for pod in pods if pod.reason != nodes.GONE]

    def named(self, kind: Kind) -> list[Named]:
        return self.listing(kind, nodes.named)

    def volumes(self) -> list[Volume]:
        return self.listing(VOLUMES, nodes.volume)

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

    def probe(self, kind: Kind) -> None:
        """Prove that the key may read this kind."""
        self._get(f"list {kind.noun}s", kind.path, lambda reply: reply[kind.key], {"limit": 1})

    def pod(self, pod_id: str) -> Pod | None:
        try:
            pod = self._get(f"read pod {pod_id}", _path(PODS, pod_id), nodes.pod, {})
        except Refused as error:
            if error.status == 404:
                return None
            raise
        return None if pod.reason == nodes.GONE else pod

    def create(self, kind: Kind, body: Json) -> str:
        """Return the new id. After `Transient` the thing may exist: there is no idempotency key."""

        def send() -> str:
            action = f"create the {kind.noun}"
            return self._call(action, "POST", kind.path, nodes.named, json=body).id

        try:
            return retrying(send, on=Throttled)
        except Forbidden as error:
            if kind in (PODS, CLUSTERS):  # it may be this GPU pool alone
                raise OfferUnavailable(error.message, error.hint) from error
            raise
        except Refused as error:
            if kind in (PODS, CLUSTERS) and error.status == 400:
                raise refusals.not_placed(error.detail) from error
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
                f"RunPod sent a malformed reply when asked to {action}.", refusals.TRY_LATER
            ) from error

    def _send(
        self, action: str, method: str, path: str, timeout: float | None = None, **options: Any
    ) -> requests.Response:
        response = self._request(action, method, "/v2" + path, timeout, **options)
        quota.note(self.url, response.headers.get("RateLimit", ""))
        if response.status_code < 300:
            return response
        body = response.content.decode(errors="replace")
        for secret in filter(None, (self.key.secret, options.get("json", {}).get("password"))):
            body = body.replace(json.dumps(secret)[1:-1], "***")
        raise refusals.classify(
            action, response.status_code, response.headers, body, self.key.source
        )

    def _request(
        self, action: str, method: str, path: str, timeout: float | None = None, **options: Any
    ) -> requests.Response:
        import requests

        try:
            return http.session().request(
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
                refusals.TRY_LATER,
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
