"""Where a cluster's VMs are reached."""

from __future__ import annotations

from collections.abc import Sequence

from sky_ext import parallel
from sky_ext.errors import CloudError
from sky_ext.provision.azure import bootstrap
from sky_ext.provision.azure.cluster import Cluster, cluster_of
from sky_ext.provision.azure.kinds import ADDRESS, NIC
from sky_ext.provision.azure.nodes import Vm
from sky_ext.provision.instances import ClusterInfo, Endpoint, InstanceInfo


def read(cluster: Cluster, vms: Sequence[Vm]) -> ClusterInfo:
    """Follows the ids from VM to NIC to address, as Azure picks the last two names."""
    nics, addresses = parallel.map_all(
        lambda kind: cluster.api.items(kind, cluster.group), (NIC, ADDRESS)
    )
    public = {each["id"].lower(): each["properties"].get("ipAddress") for each in addresses}
    ours = [nic["properties"] for nic in nics if cluster_of(NIC, nic["name"])]
    by_vm = {
        nic.get("virtualMachine", {}).get("id", "").split("/")[-1].lower(): nic for nic in ours
    }
    ports = bootstrap.opened_ports(cluster)

    def info(name: str) -> InstanceInfo:
        properties = by_vm[name]["ipConfigurations"][0]["properties"]
        if not (private := properties.get("privateIPAddress")):
            raise CloudError(f"Azure reports no private address for {name}.")
        address_id = properties.get("publicIPAddress", {}).get("id", "").lower()
        host = private if cluster.provider.get("use_internal_ips") else public.get(address_id)
        return InstanceInfo(
            instance_id=name,
            internal_ip=private,
            ssh=(Endpoint(host, 22),) if host else (),
            ssh_user=cluster.provider.get("user", ""),
            peer_ssh=Endpoint(private, 22),
            ports={port: Endpoint(host, port) for port in ports} if host else {},
        )

    return ClusterInfo(tuple(info(vm.id) for vm in vms if vm.id in by_vm))
