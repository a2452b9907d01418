"""Resource groups, providers, tags, and the reads and deletes that all resources share."""

import re

from tests.fakes.azure import wire
from tests.fakes.azure.store import id_of
from tests.fakes.azure.wire import COMPUTE, GROUP, NETWORK, SUBSCRIPTION, page, refusal
from tests.fakes.web import Response

KINDS = (
    f"{COMPUTE}/disks",
    f"{COMPUTE}/availabilitySets",
    f"{NETWORK}/networkInterfaces",
    f"{NETWORK}/publicIPAddresses",
    f"{NETWORK}/networkSecurityGroups",
    f"{NETWORK}/virtualNetworks",
)


def references(value):
    """The ids that a resource points to."""
    if isinstance(value, dict):
        own = [value["id"].lower()] if set(value) == {"id"} else []
        return own + references(list(value.values()))
    return [id for each in value for id in references(each)] if isinstance(value, list) else []


class Groups:
    def __init__(self, cloud):
        self.cloud = cloud
        self.store = cloud.store

    def routes(self, router):
        router.add("GET", "/operations/{key}", self.store.read_operation)
        router.add("GET", "/operationresults/{key}", self.store.read_result)
        router.add("GET", SUBSCRIPTION + "/providers/{namespace}", self.read_provider)
        router.add("GET", SUBSCRIPTION + "/resourcegroups", self.list_groups)
        router.add("GET", SUBSCRIPTION + "/resources", self.list_resources)
        router.add("GET", SUBSCRIPTION + f"{NETWORK}/virtualNetworks", self.list_kind)
        router.add("PATCH", "/{scope*}/providers/Microsoft.Resources/tags/default", self.tag)
        router.add("GET", GROUP, self.read)
        router.add("PUT", GROUP, self.put_group)
        router.add("DELETE", GROUP, self.delete_group)
        router.add("PUT", f"{GROUP}{COMPUTE}/availabilitySets/{{name}}", self.put_set)
        for kind in KINDS:
            router.add("GET", GROUP + kind, self.list_kind)
            router.add("GET", f"{GROUP}{kind}/{{name}}", self.read)
            router.add("DELETE", f"{GROUP}{kind}/{{name}}", self.delete, kind="other")

    def read_provider(self, request, subscription, namespace):
        state = "NotRegistered" if namespace in self.cloud.unregistered else "Registered"
        return {"id": id_of(request), "namespace": namespace, "registrationState": state}

    def list_groups(self, request, subscription):
        groups = self.store.under(f"/subscriptions/{subscription}", "resourceGroups")
        return page(self.cloud, request, groups)

    def list_resources(self, request, subscription):
        part = re.fullmatch(r"substringof\('(.*)', name\)", request.query["$filter"])[1]
        found = [
            {key: value for key, value in thing.items() if key != "properties"}
            for thing in self.store.under(f"/subscriptions/{subscription}")
            if "/providers/" in thing["id"] and part in thing["name"]
        ]
        return page(self.cloud, request, found)

    def list_kind(self, request, subscription, group=None):
        scope, kind = id_of(request).split("/providers/")
        if group:
            self.store.get(scope)
        return page(self.cloud, request, self.store.under(scope, kind))

    def read(self, request, **_):
        return self.store.get(id_of(request))

    def put_group(self, request, subscription, group):
        data = wire.body(request, "resource.resources", "ResourceGroup")
        wire.check_tags(data.get("tags"))
        id = f"/subscriptions/{subscription}/resourceGroups/{group}"
        self.store.check_region(id, data)
        if old := self.store.find(id):
            self.store.admit(id, data)
        return Response(200 if old else 201, self.store.add(id, data))

    def delete_group(self, request, **_):
        group = self.store.get(id_of(request))
        self.store.check_lock(group["id"])
        group["properties"]["provisioningState"] = "Deleting"
        for vm in self.cloud.vms.under(group["id"]):
            vm.provisioning = "Deleting"
        return Response(202, None, self.store.begin(lambda: self.empty(group), "Location")[1])

    def empty(self, group):
        for vm in self.cloud.vms.under(group["id"]):
            self.cloud.vms.destroy(vm)
        for thing in [*self.store.under(group["id"]), group]:
            self.store.remove(thing["id"])

    def put_set(self, request, **_):
        data = wire.body(request, "compute", "AvailabilitySet")
        self.store.admit(id_of(request), data)
        thing = self.store.add(id_of(request), data)
        del thing["properties"]["provisioningState"]  # made at once, so it has none
        return thing

    def delete(self, request, **_):
        id = id_of(request).lower()
        if not (thing := self.store.find(id)):
            return Response(204)
        self.store.check_lock(id)
        for other in self.store.things.values():
            if any(f"{each}/".startswith(f"{id}/") for each in references(other)):
                raise refusal(400, "InUse", f"{thing['name']} is in use by {other['id']}.")
        if "/availabilitysets/" in id:
            self.store.remove(id)
            return Response(200)
        return Response(202, None, self.store.begin(lambda: self.store.remove(id))[1])

    def tag(self, request, scope):
        change = wire.body(request, "resource.resources", "TagsPatchResource")
        wire.check_tags(named := change["properties"]["tags"])
        tags = self.store.get(f"/{scope}").setdefault("tags", {})
        if change["operation"] == "Merge":
            tags.update(named)
        else:
            for key in [key for key, value in named.items() if tags.get(key) == value]:
                del tags[key]
        return {"id": id_of(request), "properties": {"tags": tags}}
