"""Creating, starting, stopping and finding a cluster's VMs. A VM's id is its name."""

from __future__ import annotations

import base64
import copy
from collections.abc import Mapping

from sky_ext import names, parallel, waiting
from sky_ext.errors import BadHost, CloudError, WaitTimeout
from sky_ext.provision.azure import bootstrap, roles
from sky_ext.provision.azure.api import ADDRESS, NIC, POLL_GAP, TAGS, VM, Json
from sky_ext.provision.azure.cluster import BY_USER, OFF, STOPPED_TAG, Cluster, Vm, cluster_of
from sky_ext.provision.boot import HALTED_MARK
from sky_ext.provision.instances import (
    ClusterInfo,
    Endpoint,
    InstanceInfo,
    InstanceState,
    InstanceStatus,
    ProviderConfig,
    ProvisionConfig,
    ProvisionRecord,
)
from sky_ext.provision.retry import Throttled, retrying

TIMEOUT = 600.0


def run_instances(
    region: str, cluster_name: str, cluster_name_on_cloud: str, config: ProvisionConfig
) -> ProvisionRecord:
    cluster = Cluster(cluster_name_on_cloud, config.provider_config)
    existing = {vm.name: vm for vm in cluster.vms()}
    wanted = [names.node(cluster.name, rank) for rank in range(config.count)]
    missing = [name for name in wanted if name not in existing]
    if missing and not config.create_missing:
        raise BadHost(f"Azure no longer has {', '.join(missing)}.")

    def converge(name: str) -> bool:
        vm = existing.get(name) or _create(cluster, name, config.node_config)
        if config.create_missing:
            roles.assign(cluster, vm)
        return name in existing and _resume(cluster, vm)

    resumed = parallel.map_all(converge, wanted)
    started = (name for name, done in zip(wanted, resumed, strict=True) if done)
    return ProvisionRecord(wanted[0], tuple(missing), tuple(started))


def _create(cluster: Cluster, name: str, node: Json) -> Vm:
    body = _vm_body(name, node)
    sent = False

    def attempt() -> Vm:
        nonlocal sent
        if sent and (landed := cluster.vm(name)):
            return landed
        sent = True
        return Vm(cluster.api.put(VM, cluster.group, name, body=body, on=Throttled).body)

    return retrying(attempt)


def _vm_body(name: str, node: Json) -> Json:
    """The template's VM, with the names that differ from node to node."""
    body: Json = copy.deepcopy(node["vm"])
    body["tags"] = {**node["labels"], **node["tags"], **body["tags"]}
    properties = body["properties"]
    properties["osProfile"]["computerName"] = name
    properties["osProfile"]["customData"] = base64.b64encode(node["cloud_init"].encode()).decode()
    properties["storageProfile"]["osDisk"]["name"] = f"{name}-disk"
    nic = properties["networkProfile"]["networkInterfaceConfigurations"][0]
    nic["name"] = f"{name}-nic"
    if address := nic["properties"]["ipConfigurations"][0]["properties"].get(
        "publicIPAddressConfiguration"
    ):
        address["name"] = f"{name}-ip"
    return body


def _resume(cluster: Cluster, vm: Vm) -> bool:
    """Start a VM that is off, or on its way there. True if it was."""
    for _ in waiting.poll(TIMEOUT, longest=POLL_GAP):
        if vm.state is not InstanceState.STOPPING:
            break
        vm = cluster.vm(vm.name) or vm
    else:
        raise WaitTimeout(f"{vm.name} is still {vm.power} after {TIMEOUT:g} s.")
    # A stale tag would hide the next eviction.
    if reason := vm.tag(STOPPED_TAG):
        _tag(cluster, vm, "Delete", reason)
    if vm.state not in (*OFF, InstanceState.HALTED):
        return False
    cluster.api.act(VM, "start", cluster.group, vm.name)
    return True


def stop_instances(
    cluster_name_on_cloud: str, provider_config: ProviderConfig, worker_only: bool = False
) -> None:
    """Deallocate, since a VM that is merely powered off is still billed."""
    cluster = Cluster(cluster_name_on_cloud, provider_config)

    def stop(vm: Vm) -> None:
        try:
            if vm.spot and not vm.tag(STOPPED_TAG):
                _tag(cluster, vm, "Merge", BY_USER)
        finally:  # the bill matters more than the tag
            if vm.state not in OFF:
                cluster.api.act(VM, "deallocate", cluster.group, vm.name)

    for outcome in parallel.attempt_all(stop, cluster.vms(worker_only)):
        if isinstance(outcome, Exception):
            raise outcome


def _tag(cluster: Cluster, vm: Vm, operation: str, reason: str) -> None:
    change = {"operation": operation, "properties": {"tags": {STOPPED_TAG: reason}}}
    reply = cluster.api.act(TAGS, "update_at_scope", vm.data["id"].lstrip("/"), change)
    cluster.api.finish(reply, f"tagging {vm.name}", TIMEOUT)


def query_instances(
    cluster_name_on_cloud: str, provider_config: ProviderConfig
) -> dict[str, InstanceStatus]:
    return {vm.name: vm.status for vm in Cluster(cluster_name_on_cloud, provider_config).vms()}


def read_console(instance_id: str, provider_config: ProviderConfig) -> str:
    """Only why the VM halted itself, which it leaves in a tag. The rest stays on its disk."""
    parsed = names.parse(instance_id)
    vm = Cluster(parsed.name_on_cloud, provider_config).vm(instance_id) if parsed else None
    reason = vm and vm.tag(STOPPED_TAG)
    return f"{HALTED_MARK}{reason}\n" if reason and reason != BY_USER else ""


def get_cluster_info(
    region: str, cluster_name_on_cloud: str, provider_config: ProviderConfig
) -> ClusterInfo:
    """Follows the ids from VM to NIC to address, as Azure picks the last two names."""
    cluster = Cluster(cluster_name_on_cloud, provider_config)
    nics, addresses = parallel.map_all(
        lambda kind: cluster.api.items(kind, cluster.group), (NIC, ADDRESS)
    )
    public = {each["id"].lower(): each["properties"].get("ipAddress") for each in addresses}
    ports = bootstrap.opened_ports(cluster)
    by_rank = {}
    for nic in nics:
        properties = nic["properties"]
        vm_name = properties.get("virtualMachine", {}).get("id", "").split("/")[-1].lower()
        rank = names.rank_of(cluster.name, vm_name)
        if rank is not None and cluster_of(NIC, nic["name"]):
            configuration = properties["ipConfigurations"][0]
            by_rank[rank] = _info(cluster, vm_name, configuration, public, ports)
    return ClusterInfo(tuple(by_rank[rank] for rank in sorted(by_rank)))


def _info(
    cluster: Cluster,
    name: str,
    configuration: Json,
    public: Mapping[str, str | None],
    ports: list[int],
) -> InstanceInfo:
    provider, properties = cluster.provider, configuration["properties"]
    private = properties.get("privateIPAddress")
    if not private:
        raise CloudError(f"Azure reports no private address for {name}.")
    address_id = properties.get("publicIPAddress", {}).get("id", "").lower()
    host = private if provider.get("use_internal_ips") else public.get(address_id)
    return InstanceInfo(
        instance_id=name,
        internal_ip=private,
        ssh=(Endpoint(host, 22),) if host else (),
        ssh_user=provider.get("user", ""),
        peer_ssh=Endpoint(private, 22),
        ports={port: Endpoint(host, port) for port in ports} if host else {},
    )
