"""Nebius's API as JSON in and out: deadlines, retries, paging and operations."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import time
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from sky_ext import parallel, waiting
from sky_ext.errors import CloudError, CloudUnreachable, WaitTimeout
from sky_ext.provision import kit, retry, sdks
from sky_ext.provision.nebius import connection, credentials, refusals
from sky_ext.provision.nebius.kinds import VM, Json, Kind, id_of, name_of

CALL_TIMEOUT = 20.0
OPERATION_TIMEOUT = 600.0  # a VM that waits for capacity is busy for up to six minutes
PAGE_SIZE = 100


class NebiusApi:
    def __init__(self, credentials_file: str | None = None, profile: str | None = None) -> None:
        self.credential = credentials.find(credentials_file, profile)
        self._sdk = connection.connect(self.credential)

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> NebiusApi:
        """From a provider config, or from `vars(settings)`."""
        return cls(config.get("credentials_file"), config.get("profile"))

    def read(self, kind: Kind, method: str, **request: Any) -> Json:
        reply = self._call(kind, method, request)
        return dict(json.loads(reply.to_json(preserving_proto_field_name=True)))

    def list_all(self, kind: Kind, **request: Any) -> list[Json]:
        found: list[Json] = []
        tokens = [""]
        while True:
            page = self.read(
                kind, kind.lister, page_size=PAGE_SIZE, page_token=tokens[-1], **request
            )
            found += page.get(kind.items, [])
            if not (token := page.get("next_page_token")):
                return found
            if token in tokens:
                raise CloudUnreachable(f"Nebius's list of {kind.word}s repeats a page.")
            tokens.append(token)

    def find(self, kind: Kind, parent: str, name: str, spec: Json | None = None) -> list[str]:
        """Ids by name or, for permits and memberships, which have no names, by `spec`."""
        listed = self.list_all(kind, parent_id=parent)
        if name or spec is None:
            return [id_of(each) for each in listed if name_of(each) == name]
        return [id_of(each) for each in listed if spec.items() <= each["spec"].items()]

    def create(self, kind: Kind, metadata: Json, spec: Json, wait: bool = True) -> str:
        """Sends it once, and returns the id."""
        operation = self._call(
            kind, "Create", {"metadata": metadata, "spec": spec}, retry.Throttled
        )
        if wait:
            self._finish(kind, operation, f"create the {kind.word}")
        return str(operation.resource_id)

    def ensure(self, kind: Kind, parent: str, name: str, spec: Json) -> str:
        find = functools.partial(self.find, kind, parent, name, spec)
        create = functools.partial(self.create, kind, {"parent_id": parent, "name": name}, spec)
        drop = functools.partial(self.delete, kind)
        return found[0] if (found := find()) else kit.create_once(create, find, drop)

    def change(
        self, kind: Kind, method: str, resource_id: str, done: Callable[[], bool] = lambda: False
    ) -> Any:
        """Start, stop or delete, as soon as no other operation is in the way.

        A repeat after a lost reply may be refused because the first try worked: `done` tells.
        """
        for _ in waiting.poll(OPERATION_TIMEOUT):
            try:
                return self._call(kind, method, {"id": resource_id})
            except (refusals.Busy, refusals.WrongState) as error:
                if done():
                    return None
                if isinstance(refusal := error, refusals.WrongState):
                    break
        raise refusal

    def delete(self, kind: Kind, resource_id: str) -> None:
        """Delete it and its children, and wait for that. Already gone is success."""
        with contextlib.suppress(refusals.NotFound):
            for child in kind.children:
                for each in self.list_all(child, parent_id=resource_id):
                    self.delete(child, id_of(each))
            self._finish(kind, self.change(kind, "Delete", resource_id), f"delete the {kind.word}")

    def last_operation(self, vm_id: str) -> tuple[bool, CloudError | None]:
        """Whether the VM's newest operation has ended, and how it failed if it did."""
        service = self._client(VM).operation_service()
        request = _package("common.v1").ListOperationsRequest(resource_id=vm_id, page_size=1000)
        listed = self._wait(functools.partial(service.list, request), "read the VM")
        if not listed.operations:
            return True, None
        status = max(listed.operations, key=lambda operation: operation.created_at).status
        return status is not None, self._failure(status, "start the VM")

    def _finish(self, kind: Kind, operation: Any, action: str) -> None:
        """Not the SDK's own wait: that one cannot be interrupted, and polls once a second."""
        service = self._client(kind).operation_service()
        request = _package("common.v1").GetOperationRequest(id=operation.id)
        outage = ""
        for _ in waiting.poll(OPERATION_TIMEOUT, longest=2):
            try:
                if not operation.done():
                    operation = self._wait(functools.partial(service.get, request), action)
            except CloudUnreachable as error:  # the operation carries on
                outage = f" {error.message}"
            if operation.done():
                if failure := self._failure(operation.status(), action):
                    raise failure
                return
        raise WaitTimeout(f"Nebius did not {action} within {OPERATION_TIMEOUT:.0f} s.{outage}")

    def _failure(self, status: Any, action: str) -> CloudError | None:
        if status is None or status.code.name == "OK":
            return None
        return refusals.classify(status, action, self.credential)

    def _client(self, kind: Kind) -> Any:
        return getattr(_package(kind.package), f"{kind.service}ServiceClient")(self._sdk)

    def _call(
        self, kind: Kind, method: str, request: Json, on: type[retry.Transient] = retry.Transient
    ) -> Any:
        client = self._client(kind)
        input_type = client.get_descriptor().methods_by_name[method].input_type
        model = _package(kind.package).REGISTRY.message_class(input_type.full_name)
        message = model.from_json(json.dumps(request))
        words = [word.lower() for word in re.findall("[A-Z][a-z]*", method)]
        function = getattr(client, "_".join(words))
        send = functools.partial(
            function, message, metadata=[("x-idempotency-key", str(uuid.uuid4()))]
        )
        action = f"list {kind.word}s" if words[0] == "list" else f"{words[0]} the {kind.word}"
        return retry.retrying(lambda: self._wait(send, action), on)

    def _wait(self, begin: Callable[..., Any], action: str) -> Any:
        """One attempt. The SDK would repeat at once what is better repeated with a pause."""
        from nebius.aio.service_error import RequestError
        from nebius.aio.token import options

        def run(_: None) -> Any:
            call = begin(
                retries=1,
                timeout=CALL_TIMEOUT,
                per_retry_timeout=CALL_TIMEOUT,
                # Without these, a rejected key blocks for 15 minutes and looks like a timeout.
                auth_timeout=CALL_TIMEOUT,
                auth_options={
                    options.OPTION_RENEW_SYNCHRONOUS: "true",
                    options.OPTION_RENEW_REQUEST_TIMEOUT: "5",
                },
            )
            call.wait_for_ready = False  # a dead endpoint fails now, not at the deadline
            started = time.monotonic()
            try:
                if (reply := call.wait()) is not None:
                    return reply
                # gRPC logs a reply that it cannot decode, and hands on None.
                failure: CloudError = retry.Transient(f"Nebius could not {action}: garbled reply.")
            except RequestError as error:
                failure = refusals.classify(error.status, action, self.credential)
            except Exception as error:  # a garbled operation, or a failed token renewal
                failure = retry.Transient(f"Nebius could not {action}: {error!r}.")
            slow = time.monotonic() - started > CALL_TIMEOUT / 2
            if slow and isinstance(failure, retry.Transient):  # five such tries look like a hang
                raise CloudUnreachable(failure.message, failure.hint)
            raise failure

        # On a thread of its own, since the SDK refuses to block inside an event loop (a notebook).
        return parallel.map_all(run, [None])[0]


def _package(name: str) -> Any:
    return sdks.load(f"nebius.api.nebius.{name}", "nebius")
