"""The resources of all subscriptions, by id in any letter case, and operations on them."""

import uuid
from urllib.parse import unquote

from tests.fakes.azure.wire import check_tags, refusal
from tests.fakes.web import HttpError, Response

# One code, RequestDisallowedByAzure, with three meanings. Only the key phrases are Azure's.
DISALLOWED = {
    "new tenant": "The selected region is currently not accepting new customers: "
    "https://aka.ms/locationineligible.",
    "held to regions": "This policy maintains a set of best available regions.",
    "no mfa": "You tried to create resources without authenticating through MFA.",
}


def group_of(id):
    return "/".join(id.split("/")[:5])


def id_of(request):
    return unquote(request.path)


class Store:
    def __init__(self, cloud):
        self.cloud = cloud
        self.things = {}
        self.operations = {}
        self.locked = set()  # ids under a CanNotDelete lock

    def add(self, id, data):
        parts = id.split("/")
        kind = "/".join(parts[6:8]) or "Microsoft.Resources/resourceGroups"
        thing = {**data, "id": id, "name": parts[-1], "type": kind}
        thing["properties"] = {"provisioningState": "Succeeded", **data.get("properties", {})}
        self.things[id.lower()] = thing
        return thing

    def find(self, id):
        return self.things.get(id.lower())

    def get(self, id):
        if not self.find(group_of(id)):
            name = group_of(id).split("/")[-1]
            raise refusal(404, "ResourceGroupNotFound", f"Resource group '{name}' was not found.")
        if not self.find(id):
            raise refusal(404, "ResourceNotFound", f"The resource '{id}' was not found.")
        return self.find(id)

    def remove(self, id):
        """Role assignments go with their scope."""
        self.things.pop(id.lower(), None)
        self.cloud.access.forget(id)

    def under(self, scope, kind=""):
        return [
            thing
            for id, thing in self.things.items()
            if id.startswith(scope.lower() + "/") and thing["type"].lower().endswith(kind.lower())
        ]

    def admit(self, id, data):
        """What every PUT into a group must get past."""
        group = self.get(group_of(id))
        if group["properties"]["provisioningState"] == "Deleting":
            raise refusal(409, "ResourceGroupBeingDeleted", "The group is being deprovisioned.")
        self.check_region(id, data)
        check_tags(data.get("tags"))
        if self.cloud.required_tag and self.cloud.required_tag not in data.get("tags", {}):
            raise refusal(403, "RequestDisallowedByPolicy", "Policy: 'Require a tag on resources'.")

    def check_region(self, id, data):
        if why := self.cloud.disallowed.get(data.get("location")):
            message = f"Resource '{id.split('/')[-1]}' was disallowed by Azure: {why}"
            raise refusal(403, "RequestDisallowedByAzure", message)

    def check_lock(self, id):
        if any(f"{each}/".lower().startswith(f"{id}/".lower()) for each in self.locked):
            raise refusal(409, "ScopeLocked", f"The scope '{id}' is locked against deletion.")

    def begin(self, work=None, header="Azure-AsyncOperation"):
        """An operation, and the header that points to it. `work` runs after a while."""
        operation = self.operations[key := str(uuid.uuid4())] = {"status": "InProgress"}
        if work:
            self.cloud.later(self.cloud.boot_delay / 6, lambda: self._run(operation, work))
        path = "operations" if header == "Azure-AsyncOperation" else "operationresults"
        # Real ones reach 4 KB.
        return operation, {header: f"{self.cloud.url}/{path}/{key}?api-version=1&c={'x' * 2000}"}

    def _run(self, operation, work):
        try:
            work()
            operation["status"] = "Succeeded"
        except HttpError as error:
            operation.update(status="Failed", **error.response.body)

    def read_operation(self, request, key):
        """HTTP 200 even for a failure, and no Retry-After."""
        return self.operations[key]

    def read_result(self, request, key):
        operation = self.operations[key]
        if operation["status"] == "Failed":
            return Response(409, {"error": operation["error"]})
        return Response(202 if operation["status"] == "InProgress" else 200)
