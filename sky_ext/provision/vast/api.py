"""Vast's REST API: wire format, paging and retries.

Changes go through the SDK's bare client. Reads do not, so that a command that only looks is spared
the SDK's import. Its own methods are passed over: they repeat a create after a 5xx, and read a
refused listing as an empty account. Paths keep their trailing slash, or Vast does nothing.
"""

from __future__ import annotations

import functools
import json
import os
import random
import re
import shlex
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from sky_ext import home, waiting
from sky_ext.errors import (
    BadHost,
    CloudError,
    CloudUnreachable,
    CredentialsMissing,
    CredentialsRejected,
    InvalidRequest,
    LowBalance,
    OfferUnavailable,
    StateError,
)
from sky_ext.provision import kit, sdks
from sky_ext.provision.retry import Throttled, Transient, retrying

if TYPE_CHECKING:
    import requests

T = TypeVar("T")
Row = dict[str, Any]

TIMEOUT = 30
PAGE_SIZE = 25  # the most that Vast gives
LOG_TIMEOUT = 25  # a log is ready in 5 to 20 s
_SDK = "vastai.api.client"
_SEARCH = "/bundles/"  # a read, though it is posted

KEY_VARIABLE = "VAST_API_KEY"
KEY_HINT = (
    "Create a key at https://console.vast.ai/manage-keys/, then run `vastai set api-key KEY` "
    f"or set {KEY_VARIABLE}."
)


_LOG_IN = f"Run `vastai tfa login`, and leave {KEY_VARIABLE} unset so that its session key is used."
_PERMISSIONS = "A scoped key needs misc, user_read, instance_read and instance_write."

# The least seconds between calls that Vast documents. Any other endpoint is given one.
GAPS = {"search": 6.0, "create": 4.5, "list": 1.0, "show": 2.0, "change": 1.0, "destroy": 3.0}
_CONTENDED = "vast-listings-refused"  # a file, through which commands tell each other
_CONTENDED_SECONDS = 10.0


_pace_lock = threading.Lock()


class _PartialListing(Transient):
    """The pages do not add up, perhaps because instances came and went in between."""


def endpoint_url() -> str:
    return (os.environ.get("SKY_EXT_VAST_URL") or "https://console.vast.ai").rstrip("/")


def load_ahead() -> None:
    sdks.load_ahead([_SDK], "vast")


class VastApi:
    def __init__(self) -> None:
        self._keys = find_keys()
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
        except InstanceGone:
            return False

    def start(self, instance_id: str) -> None:
        self._change("change", "start", instance_id, "put", {"state": "running"})

    def stop(self, instance_id: str) -> None:
        self._change("change", "stop", instance_id, "put", {"state": "stopped"})

    def relabel(self, instance_id: str, label: str) -> None:
        self._change("change", "label", instance_id, "put", {"label": label})

    def destroy(self, instance_id: str) -> None:
        with suppress(InstanceGone):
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
            _wait_for_turn(self.url, endpoint)
        try:
            try:
                reply = self._send(action, method, path, query, body)
            except SessionExpired:
                self.key = self._keys[-1]
                reply = self._send(action, method, path, query, body)
        except Throttled as error:
            error.retry_after = _slow_down(self.url, endpoint, error.retry_after)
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
        raise classify(action, response.status_code, said, pause, self.key.source)

    def _read(
        self, method: str, path: str, query: Row | None, body: Row | None
    ) -> requests.Response:
        url = self.url + (path if path.startswith("/api/") else f"/api/v0{path}")
        params = {
            key: value if isinstance(value, str) else json.dumps(value)
            for key, value in (query or {}).items()
        }
        headers = {"Authorization": f"Bearer {self.key.value}"}
        return kit.session().request(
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


@dataclass(frozen=True)
class Key:
    source: str
    value: str = field(repr=False)


def find_keys() -> list[Key]:
    """The key to use, then the one to fall back on when the first is an expired 2FA session.

    The SDK never reads the session key, and with 2FA on, the plain key cannot even destroy.
    """
    if value := os.environ.get(KEY_VARIABLE, "").strip():
        return [_checked(KEY_VARIABLE, value)]
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "vastai"
    plain = _key_in(folder / "vast_api_key") or _key_in(Path.home() / ".vast_api_key")
    keys = [key for key in (_key_in(folder / "vast_tfa_key"), plain) if key]
    if not keys:
        raise CredentialsMissing("No Vast.ai API key was found.", KEY_HINT)
    return keys


def _key_in(path: Path) -> Key | None:
    try:
        value = path.read_text(encoding="utf-8-sig", errors="replace").strip()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise CredentialsRejected(f"Cannot read {path}: {error.strerror}.", KEY_HINT) from error
    return _checked(str(path), value) if value else None


def _checked(source: str, value: str) -> Key:
    # Left to `requests`, such a key would be quoted whole in an error about headers.
    if not re.fullmatch(r"[!-~]+", value):
        raise CredentialsRejected(
            f"{source} should hold only the Vast.ai key, as one word of plain text.", KEY_HINT
        )
    return Key(source, value)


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
        return CredentialsRejected(text, KEY_HINT)
    if code == "auth_error" or status in (401, 403):
        return CredentialsRejected(text, f"{_PERMISSIONS} {KEY_HINT}")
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


@dataclass
class _Pace:
    gap: float = 0.0
    next_turn: float = 0.0


_paces: dict[tuple[str, str], _Pace] = {}


def _slow_down(url: str, endpoint: str, retry_after: float | None) -> float:
    """Take note of a 429, and return how long its caller is to wait."""
    documented = GAPS.get(endpoint, 1.0)
    pause = retry_after if retry_after and retry_after > 0 else documented
    with _pace_lock:
        pace = _paces.setdefault((url, endpoint), _Pace())
        pace.gap = max(pace.gap, min(pause, documented))
    if endpoint == "list":
        with suppress(OSError, StateError):
            (home.folder("locks") / _CONTENDED).touch()
    # Other processes were told the same, and must not all come back at once.
    return pause * random.uniform(1, 1.3)


def is_contended() -> bool:
    """Whether any command on this computer has just been refused a listing."""
    with suppress(OSError):
        age = time.time() - (home.path() / "locks" / _CONTENDED).stat().st_mtime
        return abs(age) < _CONTENDED_SECONDS
    return False


def _wait_for_turn(url: str, endpoint: str) -> None:
    with _pace_lock:
        pace, now = _paces.get((url, endpoint), _Pace()), time.monotonic()
        turn = max(now, pace.next_turn)
        pace.next_turn = turn + pace.gap
    waiting.sleep(turn - now)
