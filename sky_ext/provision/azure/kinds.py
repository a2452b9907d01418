"""The kinds of Azure resource that we use: which SDK writes each, and where it is read."""

from __future__ import annotations

from typing import NamedTuple

IN_GROUP = "/resourceGroups/{}"


class Kind(NamedTuple):
    title: str
    client: str
    operations: str  # the attribute of the SDK client
    path: str  # of their listing, under the subscription; empty if we never read one
    version: str  # of the API, for reads; as the SDK sends it
    slow: bool = True  # writes are long-running operations


def _resource(title: str, operations: str, path: str = "") -> Kind:
    return Kind(title, "resource", operations, path, "2025-04-01")


def _compute(title: str, operations: str, path: str) -> Kind:
    path = f"{IN_GROUP}/providers/Microsoft.Compute/{path}"
    return Kind(title, "compute", operations, path, "2026-04-01")


def _network(title: str, operations: str, path: str) -> Kind:
    path = f"{IN_GROUP}/providers/Microsoft.Network/{path}"
    return Kind(title, "network", operations, path, "2026-05-01")


GROUP = _resource("resource group", "resource_groups", "/resourcegroups")  # slow only to delete
RESOURCE = _resource("resource", "resources", "/resources")
PROVIDER = _resource("provider", "providers", "/providers")
TAGS = _resource("tags", "tags")
VM = _compute("VM", "virtual_machines", "virtualMachines")
EXTENSION = _compute("VM extension", "virtual_machine_extensions", "virtualMachines/{}/extensions")
DISK = _compute("disk", "disks", "disks")._replace(version="2026-03-02")
AVAILABILITY_SET = _compute("availability set", "availability_sets", "availabilitySets")._replace(
    slow=False
)
USAGE = _compute("quota", "usage", "")._replace(
    path="/providers/Microsoft.Compute/locations/{}/usages"
)
NIC = _network("network interface", "network_interfaces", "networkInterfaces")
ADDRESS = _network("public IP address", "public_ip_addresses", "publicIPAddresses")
FIREWALL = _network("network security group", "network_security_groups", "networkSecurityGroups")
RULE = _network("security rule", "security_rules", "networkSecurityGroups/{}/securityRules")
NETWORK = _network("virtual network", "virtual_networks", "virtualNetworks")
