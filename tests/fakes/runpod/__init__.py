"""A fake RunPod: REST v2, and the GraphQL call that creates Community Cloud pods.

Its behaviour follows RunPod's OpenAPI file and documentation of 2026-08-20, and what users and
other clients have reported since. docs/clouds/runpod.md lists what nobody has confirmed.
"""

import functools
import math
import time
from typing import ClassVar

from tests.fakes.cloud import FakeCloud
from tests.fakes.runpod import graphql, market, openapi
from tests.fakes.runpod.hosts import Hosts
from tests.fakes.runpod.model import Account, new_id, problem
from tests.fakes.runpod.rest import Rest
from tests.fakes.web import HttpError, Response, Router

RATE_LIMITED = "rate limit exceeded for the minute window"


class FakeRunPod(FakeCloud):
    name = "runpod"
    one_node: ClassVar = {"infra": "runpod", "accelerators": "L4:1"}
    two_nodes: ClassVar = {"infra": "runpod", "accelerators": "H100-SXM:8"}
    credential_variables = ("RUNPOD_API_KEY",)

    page_size = 1000  # None: replies have no `pagination`, as before RunPod added it
    host_full = False  # others hold the GPUs of every stopped pod
    cluster_room = 8  # members beyond this many are never placed
    pods_may_delete_themselves = True
    graphql_retired = False
    calls_a_minute = None  # the account's quota, which every reply then states

    def __init__(self):
        super().__init__()
        self.account = Account()
        self.gpus = market.gpu_types()
        self.denied = set()  # scopes that the key lacks, such as "catalog:read" or "pods:write"
        self.hosts = Hosts(self)
        self._accounts = {}
        self._minute_ends, self._calls_made = 0.0, 0
        self.key = self._own_key = self._issue(self.account)

    @functools.cached_property
    def delete_delay(self):
        """How long a deleted pod stays listed."""
        return self.boot_delay / 4

    @functools.cached_property
    def port_delay(self):
        """How long a restarted pod shows its old ports."""
        return self.boot_delay

    def start(self):
        super().start()
        router = Router()
        for method, path, handler, kind in Rest(self).routes():
            handle = functools.partial(self._rest, f"/v2{path}", handler)
            router.add(method, f"/v2{path}", handle, kind)
        router.add("POST", "/graphql", self._graphql, graphql.kind)
        self.url = self.serve(router)

    @property
    def env(self):
        return {"SKY_EXT_RUNPOD_URL": self.url, "RUNPOD_API_KEY": self.key}

    @property
    def nodes(self):
        with self.lock:
            return list(self.account.pods.values())

    pods = nodes

    def holdings(self):
        nouns = {
            "pod": self.account.pods,
            "cluster": self.account.clusters,
            "template": self.account.templates,
            "registry login": self.account.registries,
            "volume": self.account.volumes,
        }
        with self.lock:
            return [f"{noun} {item_id}" for noun, table in nouns.items() for item_id in table]

    def is_billing(self, node):
        return node.status not in ("EXITED", "TERMINATED")

    def hourly_cost(self, node):
        return node.cost

    def error_response(self, status, message):
        return problem(status, RATE_LIMITED if status == 429 else message).response

    def stop_node(self, node):
        with self.lock:
            self.hosts.stop(node)

    def delete_node(self, node):
        with self.lock:
            self.hosts.remove(node)

    def restart_node(self, node):
        with self.lock:
            self.hosts.restart(node)

    def use_wrong_key(self):
        self.key = f"rpa_{new_id()}"

    def switch_account(self):
        self.key = self._issue(Account())

    def rotate_key(self):
        del self._accounts[self._own_key]
        self.key = self._own_key = self._issue(self.account)

    def second_key(self):
        return self._issue(self.account)

    def restore_key(self):
        super().restore_key()
        self.key = self._own_key

    def _issue(self, account):
        key = f"rpa_{new_id()}"
        self._accounts[key] = account
        return key

    def _rest(self, path, handler, request, **arguments):
        _screen(request)
        left, limits = self._count_call()
        try:
            if left < 0:
                raise problem(429, RATE_LIMITED)
            reply = handler(self._caller(request, arguments.get("id")), request, **arguments)
        except HttpError as error:
            reply = error.response
        reply = reply if isinstance(reply, Response) else Response(200, reply)
        reply.headers = reply.headers | limits
        if not any(pod.unknown_state for pod in self.nodes):
            self.crashes += openapi.violations(request.method, path, request, reply)
        return reply

    def _count_call(self):
        """How many are left in this minute, and the headers that say so."""
        if not (quota := self.calls_a_minute):
            return 0, {}
        if (now := time.monotonic()) >= self._minute_ends:
            self._minute_ends, self._calls_made = now + 60, 0
        self._calls_made += 1
        left, reset = quota - self._calls_made, math.ceil(self._minute_ends - now)
        self.throttled += left < 0
        return left, {
            "RateLimit-Policy": f'"minute";q={quota};w=60',
            "RateLimit": f'"minute";r={max(left, 0)};t={reset}',
            **({"Retry-After": str(reset)} if left < 0 else {}),
        }

    def limit_rates(self):
        self.calls_a_minute = 60

    def _graphql(self, request):
        _screen(request)
        return graphql.answer(self, self._caller(request), request)

    def _caller(self, request, target=None):
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        if scheme != "Bearer" or not key:
            raise problem(401, "missing bearer token")
        if pod := next((pod for pod in self.nodes if pod.key == key), None):
            # A pod's own key can stop that pod, and perhaps delete it. It reads nothing.
            deletes = request.method == "DELETE" and self.pods_may_delete_themselves
            stops = request.json == {"action": "stop"}
            if target != pod.id or not (stops or deletes):
                raise problem(403, "access denied")
            return self.account
        if key not in self._accounts:
            raise problem(401, "invalid token")
        resource = request.path.removeprefix("/v2").split("/")[1]
        if f"{resource}:{'read' if request.method == 'GET' else 'write'}" in self.denied:
            raise problem(403, "access denied")
        return self._accounts[key]


def _screen(request):
    """Cloudflare turns some libraries' default agents away."""
    if request.headers.get("User-Agent", "Python-urllib").startswith("Python-urllib"):
        raise HttpError(403, "error code: 1010")


Fake = FakeRunPod
