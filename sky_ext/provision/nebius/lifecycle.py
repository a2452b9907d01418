"""Creates, resumes, stops and describes a cluster's VMs."""

from __future__ import annotations

import contextlib
import copy
from dataclasses import replace

from sky_ext import names, parallel, waiting
from sky_ext.errors import (
    BadHost,
    CloudError,
    InvalidRequest,
    OfferUnavailable,
    RegionUnavailable,
    WaitTimeout,
)
from sky_ext.provision.contract import Progress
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
from sky_ext.provision.nebius import failures, identity, kinds, network, prices, vms
from sky_ext.provision.nebius.api import OPERATION_TIMEOUT, NebiusApi
from sky_ext.provision.nebius.guard import USER
from sky_ext.provision.nebius.kinds import Json, dig, id_of, name_of


def bootstrap_instances(
    region: str, cluster_name_on_cloud: str, config: ProvisionConfig
) -> ProvisionConfig:
    name, provider = cluster_name_on_cloud, config.provider_config
    api, project = NebiusApi.of(provider), provider["project_id"]
    subnet = network.subnet(api, provider)
    # The firewall comes first and goes last, so it shows in any listing while anything is left.
    made = {
        "subnet_id": id_of(subnet),
        "firewall_id": network.firewall(api, name, provider, subnet["spec"]["network_id"]),
    }
    if fabric := provider["fabric"]:
        spec: Json = {"infiniband_fabric": fabric}
        made["gpu_cluster_id"] = api.ensure(kinds.GPU_CLUSTER, project, name, spec)
    if cap := provider["max_gpu_price"]:
        spec = {
            "compute_instance_spec": {
                "v1": {"platform": config.node_config["resources"]["platform"]}
            },
            "pricing": {"max_price_v1": {"max_price": cap}},
        }
        made["price_cap_id"] = api.ensure(kinds.PRICE_CAP, project, name, spec)
    if provider["identity"]:
        made |= identity.create(api, project, name)
    return replace(config, provider_config={**provider, **made})


def run_instances(
    region: str, cluster_name: str, cluster_name_on_cloud: str, config: ProvisionConfig
) -> ProvisionRecord:
    provider = config.provider_config
    api = NebiusApi.of(provider)
    existing = _settled(api, cluster_name_on_cloud, provider)
    resumed = [id_of(vm) for vm in existing.values() if vms.is_off(vm)]
    parallel.map_all(lambda vm_id: _start(api, vm_id), resumed)

    missing = [r for r in range(config.count) if r not in existing and config.create_missing]
    created = parallel.map_all(
        lambda rank: _create(api, names.node(cluster_name_on_cloud, rank), config), missing
    )
    ids = {rank: id_of(vm) for rank, vm in existing.items()} | dict(
        zip(missing, created, strict=True)
    )
    return ProvisionRecord(ids.get(0), tuple(created), tuple(resumed))


def _start(api: NebiusApi, vm_id: str) -> None:
    up = (InstanceState.PENDING, InstanceState.RUNNING)
    api.change(kinds.VM, "Start", vm_id, lambda: vms.state_now(api, vm_id) in up)


def _settled(api: NebiusApi, name: str, provider: ProviderConfig) -> dict[int, Json]:
    """A VM on its way down cannot be started yet, and one being deleted still holds its name."""
    leaving = {InstanceState.STOPPING, InstanceState.DELETING}
    for _ in waiting.poll(OPERATION_TIMEOUT):
        found = vms.of_cluster(api, name, provider)
        if not leaving & {vms.state(vm)[0] for vm in found.values()}:
            return found
    raise _timeout(found, "finish stopping", OPERATION_TIMEOUT)


def _create(api: NebiusApi, name: str, config: ProvisionConfig) -> str:
    provider, spec = config.provider_config, copy.deepcopy(config.node_config)
    metadata = {"parent_id": provider["project_id"], "name": name, "labels": spec.pop("labels")}
    spec["boot_disk"]["managed_disk"] |= {"name": name, "labels": metadata["labels"]}
    spec["network_interfaces"][0] |= {
        "subnet_id": provider["subnet_id"],
        "security_groups": [{"id": provider["firewall_id"]}],
    }
    if provider["fabric"]:
        spec["gpu_cluster"] = {"id": provider["gpu_cluster_id"]}
    if provider["max_gpu_price"]:
        spec["spot_pricing_policy"] = {"id": provider["price_cap_id"]}
    if provider["identity"]:
        spec["service_account_id"] = provider["service_account_id"]
    return api.create(kinds.VM, metadata, spec, wait=False)


def wait_instances(
    region: str,
    cluster_name_on_cloud: str,
    state: InstanceState,
    provider_config: ProviderConfig,
    timeout: float,
    progress: Progress,
) -> None:
    api = NebiusApi.of(provider_config)
    starting = state is InstanceState.RUNNING
    for _ in waiting.poll(timeout):
        found = vms.of_cluster(api, cluster_name_on_cloud, provider_config)
        progress(vms.statuses(found))
        if starting:
            found = _complete(api, cluster_name_on_cloud, provider_config, found)
        group = provider_config.get("group_id") if starting else None
        granted = not group or identity.grant(api, group, map(id_of, found.values()))
        there = [_is_up(api, vm) if starting else _is_down(vm) for vm in found.values()]
        if all(there) and granted:
            return
    raise _timeout(found, "start" if starting else "stop", timeout)


def _complete(
    api: NebiusApi, name: str, provider: ProviderConfig, found: dict[int, Json]
) -> dict[int, Json]:
    """Ask by name for any node that the list lacks, before calling it vanished."""

    def get(rank: int) -> Json:
        node = names.node(name, rank)
        try:
            return api.read(kinds.VM, "GetByName", parent_id=provider["project_id"], name=node)
        except failures.NotFound:
            raise BadHost(f"The Nebius VM {node} has vanished.") from None

    return {rank: found.get(rank) or get(rank) for rank in range(provider["num_nodes"])}


def _is_up(api: NebiusApi, vm: Json) -> bool:
    """Raises for a VM that will never be. A failed start leaves its reason in the operation."""
    state, reason = vms.state(vm)
    if state in (InstanceState.FAILED, InstanceState.DELETING):
        raise BadHost(f"The Nebius VM {name_of(vm)} is in the state {reason}.")
    if vms.is_off(vm):
        ended, failure = api.last_operation(id_of(vm))
        if isinstance(failure, OfferUnavailable | RegionUnavailable | InvalidRequest):
            raise failure
        # The start may have succeeded since the VM was listed.
        if ended and vms.state_now(api, id_of(vm)) in vms.OFF:
            cause = failure.message if failure else f"It is {reason}."
            raise BadHost(f"The Nebius VM {name_of(vm)} did not stay up. {cause}")
    return state is InstanceState.RUNNING and bool(vms.address(vm, public=True))


def _is_down(vm: Json) -> bool:
    if vms.state(vm)[0] is InstanceState.FAILED:
        raise BadHost(
            f"The Nebius VM {name_of(vm)} is in the state ERROR, and cannot be stopped.",
            "Take the cluster down.",
        )
    return vms.is_off(vm)


def _timeout(found: dict[int, Json], action: str, seconds: float) -> WaitTimeout:
    states = "; ".join(f"{names.label(rank)} is {vms.state(vm)[1]}" for rank, vm in found.items())
    return WaitTimeout(f"The Nebius VMs did not {action} within {seconds:.0f} seconds: {states}.")


def stop_instances(
    cluster_name_on_cloud: str, provider_config: ProviderConfig, worker_only: bool = False
) -> None:
    api = NebiusApi.of(provider_config)
    found = vms.of_cluster(api, cluster_name_on_cloud, provider_config)
    down = (InstanceState.STOPPED, InstanceState.STOPPING, InstanceState.DELETING)

    def stop(vm_id: str) -> None:
        with contextlib.suppress(failures.NotFound):
            api.change(
                kinds.VM, "Stop", vm_id, lambda: vms.state_now(api, vm_id) in (*down, *vms.OFF)
            )

    # A preempted VM is asked too, so that it then counts as stopped by the user.
    targets = [
        id_of(vm)
        for rank, vm in found.items()
        if (rank or not worker_only) and vms.state(vm)[0] not in down
    ]
    # One refusal must not leave the other VMs running.
    for outcome in parallel.attempt_all(stop, targets):
        if outcome:
            raise outcome


def query_instances(
    cluster_name_on_cloud: str, provider_config: ProviderConfig
) -> dict[str, InstanceStatus]:
    api = NebiusApi.of(provider_config)
    return vms.statuses(vms.of_cluster(api, cluster_name_on_cloud, provider_config))


def get_cluster_info(
    region: str, cluster_name_on_cloud: str, provider_config: ProviderConfig
) -> ClusterInfo:
    api = NebiusApi.of(provider_config)
    found = list(vms.of_cluster(api, cluster_name_on_cloud, provider_config).values())
    if not found:
        return ClusterInfo(())
    firewall = dig(found[0], "spec", "network_interfaces", 0, "security_groups", 0, "id")
    ports = network.opened(api.list_all(kinds.RULE, parent_id=firewall)) if firewall else set()
    rate = None
    with contextlib.suppress(CloudError):  # no price is no reason to lose the addresses
        rate = _rate(api, provider_config, found[0]["spec"])
    return ClusterInfo(tuple(_describe(vm, ports, rate) for vm in found))


def _describe(vm: Json, ports: set[int], rate: float | None) -> InstanceInfo:
    private, public = vms.address(vm, public=False), vms.address(vm, public=True)
    return InstanceInfo(
        id_of(vm),
        private,
        ssh=(Endpoint(public, 22),) if public else (),
        ssh_user=USER,
        peer_ssh=Endpoint(private, 22),
        ports={port: Endpoint(public, port) for port in sorted(ports - {22}) if public},
        hourly_cost=rate,
    )


def _rate(api: NebiusApi, provider: ProviderConfig, spec: Json) -> float | None:
    """Today's price for the VM as Nebius describes it, not as we asked for it."""
    project, spot = provider["project_id"], "preemptible" in spec
    platform, preset = spec["resources"]["platform"], spec["resources"]["preset"]
    disk = dig(spec, "boot_disk", "managed_disk", "spec") or {}
    if "size_gibibytes" not in disk:
        return None
    if spot and prices.floats(platform):
        per_gpu = prices.spot_market(api).get((provider["region"], platform))
        compute = per_gpu and per_gpu * provider["gpu_count"]
    else:
        compute = prices.vm(api, project, platform, preset, spot)
    return compute and compute + prices.disk(api, project, disk["type"], disk["size_gibibytes"])
