"""Vast's REST API: wire format, paging and retries.

Changes go through the SDK's bare client. Reads do not, so that a command that only looks is spared
the SDK's import. Its own methods are passed over: they repeat a create after a 5xx, and read a
refused listing as an empty account. Paths keep their trailing slash, or Vast does nothing.
"""

from __future__ import annotations

import functools
import json
import os
import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from operator import itemgetter
from typing import TYPE_CHECKING, Any, TypeVar

from sky_ext import waiting
from sky_ext.errors import CloudError, CloudUnreachable
from sky_ext.provision import http, sdks
from sky_ext.provision.retry import Throttled, Transient, retrying
from sky_ext.provision.vast import credentials, pacing, refusals

if TYPE_CHECKING:
    import requests

T = TypeVar("T")
Row = dict[str, Any]

TIMEOUT = 30
PAGE_SIZE = 25  # the most that Vast gives
LOG_TIMEOUT = 25  # a log is ready in 5 to 20 s
_SDK = "vastai.api.client"
_SEARCH = "/bundles/"  # a read, though it is posted


class _PartialListing(Transient):
    """The pages do not add up, perhaps because instances came and went in between."""


def endpoint_url() -> str:
    return (os.environ.get("SKY_EXT_VAST_URL") or "https://console.vast.ai").rstrip("/")


def load_ahead() -> None:
    sdks.load_ahead([_SDK], "vast")


class VastApi:
    def __init__(self) -> None:
        self._keys = credentials.find()
        self.key = self._keys[0]
        self.url = endpoint_url()
        sdks.require("vastai", "vast")

    def user(self) -> Row:
        def read(reply: Row) -> Row:
            return {"id": int(reply["id"]), "credit": _number(reply.get("credit"))}

        return self._retried("user", "show the account", "/users/current/", read)

    def search(self, query: Row, patient: bool = True) -> list[Row]:
        def read(reply: Row) -> list[Row]:
            return _rows(reply["offers"])

        call = self._retried if patient else functools.partial(self._call, paced=False)
        return call("search", "search its offers", _SEARCH, read, method="post", body=query)

    def create(self, offer_id: int, body: Row) -> str:
        """Sent again only after a 429, which has no effect."""

        def once() -> str:
            action, path = f"rent offer {offer_id}", f"/asks/{offer_id}/"
            return self._call("create", action, path, _contract, method="put", body=body)

        # Launches in other processes share the account's few creates a minute, so wait longer.
        return retrying(lambda: retrying(once, Throttled), Throttled)

    def instances(self) -> list[Row]:
        """All on the account, or an error: never a part."""
        return retrying(self._all_pages, _PartialListing)

    def exists(self, instance_id: str) -> bool:
        action, path = f"show instance {instance_id}", f"/instances/{instance_id}/"
        try:
            row = self._retried(
                "show", action, path, itemgetter("instances"), query={"owner": "me"}
            )
            return row is not None
        except refusals.InstanceGone:
            return False

    def start(self, instance_id: str) -> None:
        self._change("change", "start", instance_id, "put", {"state": "running"})

    def stop(self, instance_id: str) -> None:
        self._change("change", "stop", instance_id, "put", {"state": "stopped"})

    def relabel(self, instance_id: str, label: str) -> None:
        self._change("change", "label", instance_id, "put", {"label": label})

    def destroy(self, instance_id: str) -> None:
        with suppress(refusals.InstanceGone):
            self._change("destroy", "destroy", instance_id, "delete", {})

    def attach_key(self, instance_id: str, public_key: str) -> None:
        """To this instance alone: account keys are refused for teams."""
        try:
            self._change(
                "key", "add a key to", instance_id, "post", {"ssh_key": public_key}, "ssh/"
            )
        except CloudError as error:
            if "already associated" not in error.message:
                raise

    def logs(self, instance_id: str) -> str:
        import requests

        action = f"fetch the log of instance {instance_id}"
        path, read = f"/instances/request_logs/{instance_id}/", itemgetter("result_url")
        address = self._retried("logs", action, path, read, method="put", body={"tail": "200"})
        # The host uploads the log to another service, which must not be sent the key.
        for _ in waiting.poll(LOG_TIMEOUT):
            with suppress(requests.RequestException):
                response = requests.get(address, timeout=LOG_TIMEOUT)
                if response.status_code == 200:
                    return response.content.decode(errors="replace")
        raise CloudUnreachable(f"The host of instance {instance_id} did not send its log.")

    def _all_pages(self) -> list[Row]:
        found: dict[int, Row] = {}
        query: Row = {"limit": PAGE_SIZE, "order_by": [{"col": "id", "dir": "asc"}]}
        while True:
            rows, token, total = self._retried(
                "list", "list the instances", "/api/v1/instances/", _page, query=query
            )
            before = len(found)
            found.update({row["id"]: row for row in rows})
            if not token or len(found) == before:
                break
            query["after_token"] = token
        if token or len(found) < total:
            raise _PartialListing(
                f"Vast.ai listed only {len(found)} of {total} instances.", "Try again."
            )
        return list(found.values())

    def _change(
        self, endpoint: str, verb: str, instance_id: str, method: str, body: Row, tail: str = ""
    ) -> None:
        action, path = f"{verb} instance {instance_id}", f"/instances/{instance_id}/{tail}"
        self._retried(endpoint, action, path, itemgetter("success"), method=method, body=body)

    def _retried(
        self, endpoint: str, action: str, path: str, read: Callable[[Row], T], **options: Any
    ) -> T:
        return retrying(lambda: self._call(endpoint, action, path, read, **options))

    def _call(
        self,
        endpoint: str,
        action: str,
        path: str,
        read: Callable[[Row], T],
        *,
        method: str = "get",
        query: Row | None = None,
        body: Row | None = None,
        paced: bool = True,
    ) -> T:
        """One request. `read` takes what matters out of the reply, and fails on any other shape."""
        if paced:
            pacing.wait_for_turn(self.url, endpoint)
        try:
            try:
                reply = self._send(action, method, path, query, body)
            except refusals.SessionExpired:
                self.key = self._keys[-1]
                reply = self._send(action, method, path, query, body)
        except Throttled as error:
            error.retry_after = pacing.slow_down(self.url, endpoint, error.retry_after)
            raise
        try:
            return read(reply)
        except (KeyError, TypeError, ValueError) as error:
            raise Transient(
                f"Vast.ai gave a malformed reply when asked to {action}.", "Try again later."
            ) from error

    def _send(
        self, action: str, method: str, path: str, query: Row | None, body: Row | None
    ) -> Row:
        import requests

        send = self._read if method == "get" or path == _SEARCH else self._write
        try:
            response = send(method, path, query, body)
        except requests.RequestException as error:
            raise Transient(
                f"Vast.ai did not answer when asked to {action} ({type(error).__name__}).",
                f"Check your connection to {self.url}.",
            ) from error
        try:
            reply = dict(response.json())
        except (TypeError, ValueError):
            reply = {}
        if response.status_code == 200 and reply.get("success", True) and not reply.get("error"):
            return reply
        said = _without_secrets(reply or {"msg": response.reason}, self.key.value, body)
        pause = _number(response.headers.get("Retry-After")) or _number(reply.get("retry_after"))
        raise refusals.classify(action, response.status_code, said, pause, self.key.source)

    def _read(
        self, method: str, path: str, query: Row | None, body: Row | None
    ) -> requests.Response:
        url = self.url + (path if path.startswith("/api/") else f"/api/v0{path}")
        params = {
            key: value if isinstance(value, str) else json.dumps(value)
            for key, value in (query or {}).items()
        }
        headers = {"Authorization": f"Bearer {self.key.value}"}
        return http.session().request(
            method, url, params=params, json=body, headers=headers, timeout=TIMEOUT
        )

    def _write(
        self, method: str, path: str, query: Row | None, body: Row | None
    ) -> requests.Response:
        # `retry` counts attempts, so 1 switches the SDK's retries off.
        client = sdks.load(_SDK, "vast").VastClient(
            self.key.value, self.url, retry=1, timeout=TIMEOUT
        )
        response: requests.Response = getattr(client, method)(path, query, body)
        return response


def _contract(reply: Row) -> str:
    return str(int(reply["new_contract"]))


def _page(reply: Row) -> tuple[list[Row], str | None, int]:
    return _rows(reply["instances"]), reply["next_token"], int(reply.get("total_instances") or 0)


def _rows(value: Any) -> list[Row]:
    if not isinstance(value, list):
        raise TypeError("not a list")
    return [{**row, "id": int(row["id"])} for row in value]


def _number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError):
        return None


def _without_secrets(reply: Mapping[str, Any], key: str, body: Row | None) -> Row:
    """In case Vast quotes the request back."""
    text = str(reply.get("msg") or reply.get("detail") or "").replace(key, "***")
    if login := (body or {}).get("image_login"):
        text = text.replace(login, "***").replace(shlex.split(login)[3], "***")
    return {**reply, "msg": text}
