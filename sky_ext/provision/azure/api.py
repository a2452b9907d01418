"""Azure Resource Manager through the SDKs: wire JSON in, wire JSON or a typed error out.

The SDKs build, sign and page the requests. Their retries, pollers and provider registration are
left out, since those sleep where Ctrl-C cannot reach, repeat creates, and have no deadline.
"""

from __future__ import annotations

import functools
import json
import logging
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from sky_ext import __version__, waiting
from sky_ext.errors import CloudError, UsageError, WaitTimeout
from sky_ext.provision import sdks
from sky_ext.provision.azure import credentials, refusals
from sky_ext.provision.azure.settings import MANAGEMENT_URL, endpoint
from sky_ext.provision.retry import Throttled, Transient, retrying

Json = dict[str, Any]

# Only these mean that a thing is absent. A bare 404 or `SubscriptionNotFound` does not.
GONE = ("ResourceGroupNotFound", "ResourceNotFound", "NotFound")
POLL_GAP = 6.0  # Azure allows 12 reads a minute for each VM

_CLIENTS = {
    "resource": ("azure.mgmt.resource.resources", "ResourceManagementClient"),
    "compute": ("azure.mgmt.compute", "ComputeManagementClient"),
    "network": ("azure.mgmt.network", "NetworkManagementClient"),
}
_connecting = threading.RLock()  # threads share one login, and import the SDKs one at a time

# Without a handler, the login libraries print each failure to stderr.
for _logger in ("azure", "msal"):
    logging.getLogger(_logger).addHandler(logging.NullHandler())


class Kind(NamedTuple):
    title: str
    client: str
    operations: str  # the attribute of the SDK client
    slow: bool = True  # writes are long-running operations


GROUP = Kind("resource group", "resource", "resource_groups")  # slow to delete, not to create
RESOURCE = Kind("resource", "resource", "resources")
PROVIDER = Kind("provider", "resource", "providers")
TAGS = Kind("tags", "resource", "tags")
VM = Kind("VM", "compute", "virtual_machines")
EXTENSION = Kind("VM extension", "compute", "virtual_machine_extensions")
DISK = Kind("disk", "compute", "disks")
AVAILABILITY_SET = Kind("availability set", "compute", "availability_sets", slow=False)
USAGE = Kind("quota", "compute", "usage")
NIC = Kind("network interface", "network", "network_interfaces")
ADDRESS = Kind("public IP address", "network", "public_ip_addresses")
FIREWALL = Kind("network security group", "network", "network_security_groups")
RULE = Kind("security rule", "network", "security_rules")
NETWORK = Kind("virtual network", "network", "virtual_networks")


@dataclass(frozen=True)
class Reply:
    status: int
    body: Json
    operation: str | None  # where to ask how the work is going


class _Tolerated(Exception):
    """An error code that the caller expects."""


def connect(subscription: str) -> Api:
    url = endpoint()
    if not url.startswith("https://"):
        raise UsageError(f"SKY_EXT_AZURE_URL is {url}.", "The Azure SDKs need an https:// URL.")
    with _connecting:
        return _connect(credentials.find(), subscription, url)


@functools.cache
def _connect(who: credentials.Login, subscription: str, url: str) -> Api:
    sdks.load("azure.identity", "azure")
    return Api(who, subscription, url)


class Api:
    def __init__(self, who: credentials.Login, subscription: str, url: str) -> None:
        self.login = who
        self.subscription = subscription
        self.scope = f"/subscriptions/{subscription}"
        self._url = url
        self._tokens = credentials.Tokens(who, subscription)
        self._clients: dict[str, Any] = {}

    def get(
        self, kind: Kind, *path: str, absent: Collection[str] = GONE, **options: Any
    ) -> Json | None:
        """One resource, or None when Azure answers with one of the `absent` codes."""
        send = functools.partial(self._operations(kind).get, *path, **options)
        replies = retrying(lambda: _exchange(send, absent, field="id"))
        return replies[0].body if replies else None

    def items(
        self,
        kind: Kind,
        *path: str,
        method: str = "list",
        absent: Collection[str] = ("ResourceGroupNotFound",),
        **options: Any,
    ) -> list[Json]:
        """All pages of a listing. An error after the first page is never taken as its end."""
        listing = getattr(self._operations(kind), method)

        def send(**hook: Any) -> None:
            for _ in listing(*path, **options, **hook):
                pass

        pages = retrying(lambda: _exchange(send, absent, field="value"))
        return [item for page in pages for item in page.body["value"]]

    def put(self, kind: Kind, *path: str, body: Json, on: type[Transient] = Transient) -> Reply:
        """Send the first request only. `finish` waits for the rest."""
        slow = kind.slow and kind is not GROUP
        send = self._writer(kind, "create_or_update", slow, *path, body)
        return retrying(lambda: _exchange(send, (), field="id"), on)[0]

    def act(self, kind: Kind, action: str, *path: Any, **options: Any) -> Reply | None:
        """Begin a delete, start or the like, which is safe to repeat. None if the thing is gone."""
        send = self._writer(kind, action, kind.slow, *path, **options)
        return next(iter(retrying(lambda: _exchange(send, GONE))), None)

    def request(
        self, method: str, url: str, body: Json | None = None, absent: Collection[str] = ()
    ) -> Reply | None:
        """A call that the four SDK packages have no method for."""
        send = self._sender(method, url, body)
        return next(iter(retrying(lambda: _exchange(send, absent))), None)

    def pages(self, url: str, absent: Collection[str] = ()) -> list[Json] | None:
        """A listing by its path. None when Azure answers with one of the `absent` codes."""
        items: list[Json] = []
        while url:
            send = self._sender("GET", url)
            replies = retrying(functools.partial(_exchange, send, absent, field="value"))
            if not replies:
                return None
            items += replies[0].body["value"]
            url = replies[0].body.get("nextLink") or ""
        return items

    def finish(self, reply: Reply | None, what: str, timeout: float) -> None:
        """Wait for an operation, and raise its error. Azure carries on while it throttles us."""
        if reply is None or reply.operation is None:
            return
        last = "it is still in progress"
        for _ in waiting.poll(timeout, longest=POLL_GAP):
            try:
                progress = self.request("GET", reply.operation, absent=GONE)
            except Transient as error:
                last = error.message
                continue
            # `Azure-AsyncOperation` answers with a status word, `Location` with 202 until done.
            if progress is None:
                return
            word = progress.body.get("status", "InProgress" if progress.status == 202 else None)
            if word in ("Failed", "Canceled"):
                raise refusals.classify(progress.body.get("error") or {"code": word})
            if word in ("Succeeded", None):
                return
        raise WaitTimeout(f"Azure did not finish {what} in {timeout:g} s: {last}")

    def _writer(
        self, kind: Kind, action: str, slow: bool, *args: Any, **options: Any
    ) -> Callable[..., Any]:
        if slow:
            action, options = f"begin_{action}", {**options, "polling": False}
        return functools.partial(getattr(self._operations(kind), action), *args, **options)

    def _sender(self, method: str, url: str, body: Json | None = None) -> Callable[..., Any]:
        client = self._client("resource")
        from azure.core.rest import HttpRequest

        return functools.partial(client.send_request, HttpRequest(method, url, json=body))

    def _operations(self, kind: Kind) -> Any:
        return getattr(self._client(kind.client), kind.operations)

    def _client(self, name: str) -> Any:
        with _connecting:
            if name not in self._clients:
                self._clients[name] = self._new_client(*_CLIENTS[name])
            return self._clients[name]

    def _new_client(self, module: str, class_name: str) -> Any:
        client = getattr(sdks.load(module, "azure"), class_name)
        from azure.core.pipeline import policies

        pipeline = [
            policies.RequestIdPolicy(),
            policies.UserAgentPolicy(f"sky-ext/{__version__}"),
            policies.BearerTokenCredentialPolicy(self._tokens, f"{MANAGEMENT_URL}/.default"),
            policies.CustomHookPolicy(),
        ]
        timeouts = {"connection_timeout": 10, "read_timeout": 60}
        return client(
            self._tokens, self.subscription, base_url=self._url, policies=pipeline, **timeouts
        )


def _exchange(send: Callable[..., Any], absent: Collection[str], field: str = "") -> list[Reply]:
    """Make one SDK call and return its replies; none when the first had an `absent` code."""
    from azure.core.exceptions import AzureError

    replies: list[Reply] = []

    def keep(exchange: Any) -> None:
        replies.append(_read(exchange.http_response, () if replies else absent, field))

    try:
        send(raw_response_hook=keep)
    except _Tolerated:
        return []
    except (AzureError, OSError) as error:
        raise Transient(f"Azure gave no usable answer: {error}") from error
    return replies


def _read(response: Any, absent: Collection[str], field: str) -> Reply:
    """Stricter than the SDKs, which take `{}` for an empty listing."""
    status, headers, content = response.status_code, response.headers, response.read()
    try:
        body = json.loads(content or "{}")
    except ValueError:
        body = None
    if status >= 400:
        raise _refusal(status, body, headers.get("Retry-After", ""), absent)
    expected = list if field == "value" else str
    if not isinstance(body, dict) or (field and not isinstance(body.get(field), expected)):
        raise Transient(f"Azure sent a malformed reply (HTTP {status}).")
    return Reply(status, body, headers.get("Azure-AsyncOperation") or headers.get("Location"))


def _refusal(
    status: int, body: Any, retry_after: str, absent: Collection[str]
) -> CloudError | _Tolerated:
    error = body.get("error") if isinstance(body, dict) else None
    error = error if isinstance(error, dict) else {}
    if error.get("code") in absent:
        return _Tolerated()
    refusal = refusals.classify(error, status)
    if status == 429:
        pause = float(retry_after) if retry_after.isdecimal() else None
        return Throttled(f"Azure is throttling this account. {refusal.message}", "", pause)
    return refusal
