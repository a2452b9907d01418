"""What all of Nebius's resources share: ids, unique names, pages and operations."""

import copy
import datetime
import itertools
import re

from tests.fakes.nebius.wire import Refusal

DEFAULT_PAGE = 10
_numbers = itertools.count(1)


def new_id(prefix):
    return f"{prefix}-e00{next(_numbers):08x}"


def require(condition, problem):
    """The SDK validates nothing, so every rule is the server's."""
    if not condition:
        raise Refusal(
            "INVALID_ARGUMENT", problem, bad_request={"violations": [{"message": problem}]}
        )


def not_found(resource_id):
    return Refusal(
        "NOT_FOUND", f"{resource_id} not found", resource_not_found={"resource_id": resource_id}
    )


def _now():
    return datetime.datetime.now(datetime.timezone.utc).isoformat()


class Store:
    def __init__(self, cloud):
        self._cloud = cloud
        self._resources = {}  # id -> (kind, resource)
        self.operations = {}

    def add(self, kind, parent_id, name="", spec=None, status=None, labels=None):
        twin = name and self.named(kind, parent_id, name)
        if twin:
            detail = {"resource_id": twin["metadata"]["id"]}
            raise Refusal("ALREADY_EXISTS", f"{name} exists", resource_already_exists=detail)
        # Nebius's own rules for names and labels are unconfirmed; these are the strictest known.
        require(len(name) <= 63, "metadata.name is too long")
        for text in itertools.chain(*(labels or {}).items()):
            require(re.fullmatch(r"[a-z0-9_-]{0,63}", text), f"{text!r} is not valid in a label")
        metadata = {"id": new_id(kind.lower()), "parent_id": parent_id, "name": name}
        metadata |= {"labels": labels or {}, "created_at": _now()}
        resource = {"metadata": metadata, "spec": spec or {}, "status": status or {}}
        self._resources[metadata["id"]] = kind, resource
        return resource

    def remove(self, resource_id):
        del self._resources[resource_id]

    def get(self, kind, resource_id):
        found, resource = self._resources.get(resource_id, (None, None))
        if found is None or kind not in (None, found):
            raise not_found(resource_id)
        return resource

    def all(self, kind, parent_id=None):
        return [
            resource
            for found, resource in list(self._resources.values())
            if found == kind and parent_id in (None, resource["metadata"]["parent_id"])
        ]

    def named(self, kind, parent_id, name):
        return next((r for r in self.all(kind, parent_id) if r["metadata"]["name"] == name), None)

    def lineage(self, resource_id):
        """The id, and those of its parents up to the tenant."""
        parent = self.get(None, resource_id)["metadata"]["parent_id"]
        return [resource_id, *(self.lineage(parent) if parent else ())]

    def page(self, items, request, field="items"):
        size = int(request.get("page_size", DEFAULT_PAGE))
        require(size <= 1000, "page_size is over 1000")
        start = int(request.get("page_token", 0))
        end = start + min(size, self._cloud.longest_page)
        return {field: items[start:end], "next_page_token": str(end) if end < len(items) else ""}

    def begin(self, resource_id):
        """An operation has no status until it ends."""
        operation = {"id": new_id("operation"), "resource_id": resource_id, "created_at": _now()}
        self.operations[operation["id"]] = operation
        return operation

    def end(self, operation, refusal=None):
        operation.setdefault("status", refusal.status() if refusal else {})

    def quick(self, resource_id, effect=lambda: None):
        """An operation that is still pending in the reply, and ends right after."""
        operation = self.begin(resource_id)
        pending = copy.copy(operation)
        self._cloud.later(self._cloud.operation_delay, lambda: (effect(), self.end(operation)))
        return pending
