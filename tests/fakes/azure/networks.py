"""Virtual networks, firewalls, and the NICs and addresses that a VM's body asks for."""

import ipaddress
import secrets

from tests.fakes.azure import wire
from tests.fakes.azure.store import group_of, id_of
from tests.fakes.azure.wire import GROUP, NETWORK, page, refusal
from tests.fakes.web import Response


class Networks:
    def __init__(self, cloud):
        self.cloud = cloud
        self.store = cloud.store
        self.routes_by_table = {}

    def routes(self, router):
        firewall = f"{GROUP}{NETWORK}/networkSecurityGroups/{{name}}"
        router.add("PUT", firewall, self.put_firewall)
        router.add("PUT", firewall + "/securityRules/{rule}", self.put_rule)
        router.add("PUT", f"{GROUP}{NETWORK}/virtualNetworks/{{name}}", self.put_network)
        router.add("GET", f"{GROUP}{NETWORK}/routeTables/{{name}}/routes", self.list_routes)

    def _put(self, request, data):
        """Replaces the whole object."""
        self.store.admit(id_of(request), data)
        thing = self.store.add(id_of(request), data)
        return self._update(thing, thing)

    def _update(self, thing, reply):
        def done():
            thing["properties"]["provisioningState"] = "Succeeded"
            for vm in self.cloud.nodes:
                self.apply_firewall(vm)

        thing["properties"]["provisioningState"] = "Updating"
        return Response(201, reply, self.store.begin(done)[1])

    def put_network(self, request, **_):
        data = wire.body(request, "network", "VirtualNetwork")
        for subnet in data["properties"]["subnets"]:
            subnet["id"] = f"{id_of(request)}/subnets/{subnet['name']}"
            # The default of API versions released after March 2026.
            subnet["properties"].setdefault("defaultOutboundAccess", False)
        return self._put(request, data)

    def put_firewall(self, request, **_):
        data = wire.body(request, "network", "NetworkSecurityGroup")
        _check_rules(data["properties"].setdefault("securityRules", []))
        return self._put(request, data)

    def put_rule(self, request, rule, **_):
        firewall = self.store.get(id_of(request).rsplit("/", 2)[0])
        new = {**wire.body(request, "network", "SecurityRule"), "name": rule, "id": id_of(request)}
        rules = [each for each in firewall["properties"]["securityRules"] if each["name"] != rule]
        _check_rules([*rules, new])
        firewall["properties"]["securityRules"] = [*rules, new]
        return self._update(firewall, new)

    def list_routes(self, request, name, **_):
        return page(self.cloud, request, [{"properties": r} for r in self.routes_by_table[name]])

    def referenced(self, id, region):
        thing = self.store.find(id)
        if not thing or thing["location"].replace(" ", "").lower() != region:
            raise refusal(400, "InvalidResourceReference", f"{id} was not found in {region}.")
        if thing["properties"].get("provisioningState", "Succeeded") != "Succeeded":
            raise refusal(400, "ReferencedResourceNotProvisioned", f"{id} is not ready.")
        return thing

    def check(self, nic, region):
        """Refuses a VM's inline NIC, or returns the network that it joins."""
        configuration = nic["properties"]["ipConfigurations"][0]["properties"]
        if firewall := nic["properties"].get("networkSecurityGroup"):
            self.referenced(firewall["id"], region)
        if address := configuration.get("publicIPAddressConfiguration"):
            if address.get("sku", {}).get("name") != "Standard":
                raise refusal(400, "IPv4BasicSkuPublicIpCountLimitReached", "Basic is retired.")
            if region in self.cloud.out_of_addresses:
                raise refusal(400, "PublicIPCountLimitReached", "No more public IP addresses.")
        return self.referenced(configuration["subnet"]["id"].rsplit("/", 2)[0], region)

    def attach(self, vm, nic, network):
        """The names in the body are only prefixes, and ids come back in another case."""
        providers = f"{group_of(vm.data['id'])}{NETWORK}"
        place = {"location": vm.data["location"]}
        wanted = nic["properties"]["ipConfigurations"][0]["properties"]
        configuration = {
            "subnet": wanted["subnet"],
            "privateIPAddress": self._join(vm, network, wanted["subnet"]["id"]),
        }
        if address := wanted.get("publicIPAddressConfiguration"):
            id = f"{providers}/publicIPAddresses/{address['name']}-{secrets.token_hex(4)}"
            self.store.add(id, {**place, "properties": {"ipAddress": vm.machine.public_address}})
            configuration["publicIPAddress"] = {"id": id.upper()}
            vm.public = True
            vm.adopt(id, address["properties"])
        properties = {
            "virtualMachine": {"id": vm.data["id"].upper()},
            "networkSecurityGroup": nic["properties"].get("networkSecurityGroup"),
            "ipConfigurations": [{"name": "ip", "properties": configuration}],
        }
        id = f"{providers}/networkInterfaces/{nic['name']}-{secrets.token_hex(4)}"
        vm.nic = self.store.add(id, {**place, "properties": properties})
        vm.adopt(id, nic["properties"])
        self.apply_firewall(vm)

    def _join(self, vm, network, subnet_id):
        """The laptop reaches the user's networks, as over a VPN, but not a cluster's own."""
        if network["id"].lower() in self.cloud.users_own:
            return vm.machine.address
        subnets = {each["id"].lower(): each for each in network["properties"]["subnets"]}
        block = ipaddress.ip_network(subnets[subnet_id.lower()]["properties"]["addressPrefix"])
        taken = [each.machine.lans.get("eth0") for each in self.cloud.nodes]
        offered = ((network["id"], f"{block[n]}/{block.prefixlen}") for n in range(4, 250))
        vm.machine.lans = {"eth0": next(wire for wire in offered if wire not in taken)}
        return vm.machine.lans["eth0"][1].partition("/")[0]

    def apply_firewall(self, vm):
        """A Standard address is closed until a rule opens it."""
        named = vm.nic["properties"]["networkSecurityGroup"]
        firewall = vm.public and named and self.store.find(named["id"])
        wanted = set()
        for rule in firewall["properties"]["securityRules"] if firewall else ():
            rule = rule["properties"]
            if (rule["direction"], rule["access"]) == ("Inbound", "Allow"):
                for ends in (each.split("-") for each in rule["destinationPortRanges"]):
                    wanted.update(range(int(ends[0]), int(ends[-1]) + 1))
        for port in set(vm.machine.published) - wanted:
            vm.machine.unpublish(port)
        for port in wanted - set(vm.machine.published):
            vm.machine.publish(port, port)


def _check_rules(rules):
    slots = [(rule["properties"]["direction"], rule["properties"]["priority"]) for rule in rules]
    if len(set(slots)) < len(slots):
        raise refusal(400, "SecurityRuleConflict", "Rules cannot share priority and direction.")
    if not all(100 <= priority <= 4096 for _, priority in slots):
        raise refusal(400, "SecurityRuleInvalidPriority", "Priorities run from 100 to 4096.")
