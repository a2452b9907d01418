"""Waiting until a cluster's VMs run, with their GPU driver, or are deallocated."""

from __future__ import annotations

from dataclasses import replace

from sky_ext import names, parallel, waiting
from sky_ext.errors import BadHost, CloudError, WaitTimeout
from sky_ext.provision.azure.api import EXTENSION, POLL_GAP
from sky_ext.provision.azure.cluster import OFF, Cluster, Vm
from sky_ext.provision.contract import Progress
from sky_ext.provision.instances import InstanceState, InstanceStatus, ProviderConfig
from sky_ext.provision.retry import Transient

DRIVER = "NvidiaGpuDriverLinux"


def wait_instances(
    region: str,
    cluster_name_on_cloud: str,
    state: InstanceState,
    provider_config: ProviderConfig,
    timeout: float,
    progress: Progress,
) -> None:
    """Reads the VMs and not their operations, so that any later command can take up the wait."""
    cluster = Cluster(cluster_name_on_cloud, provider_config)
    starting = state is InstanceState.RUNNING
    done = (state,) if starting else OFF
    last = ""
    for _ in waiting.poll(timeout, longest=POLL_GAP):
        try:
            statuses = (
                _starting(cluster) if starting else {vm.name: vm.status for vm in cluster.vms()}
            )
        except Transient as error:  # Azure carries on while it throttles us
            last = error.message
            continue
        progress(statuses)
        behind = [
            f"{name}: {each.reason}" for name, each in statuses.items() if each.state not in done
        ]
        if not behind:
            return
        last = "; ".join(behind)
    raise WaitTimeout(f"Azure's VMs were not {state.value} after {timeout:g} s. {last}")


def _starting(cluster: Cluster) -> dict[str, InstanceStatus]:
    """By name, since a listing can lag behind a create."""
    statuses = parallel.map_all(
        lambda rank: _check(cluster, rank), range(cluster.provider["count"])
    )
    return {names.node(cluster.name, rank): each for rank, each in enumerate(statuses)}


def _check(cluster: Cluster, rank: int) -> InstanceStatus:
    vm, name = cluster.vm(names.node(cluster.name, rank)), f"The {names.label(rank)} VM"
    if vm is None or vm.state is InstanceState.DELETING:
        raise BadHost(f"{name} vanished from Azure while it was starting.")
    status, failure = vm.status, vm.failure
    # A running VM keeps the failure of any operation on it, such as a patch that a policy made.
    if failure and (status.state is not InstanceState.RUNNING or isinstance(failure, BadHost)):
        kind = BadHost if type(failure) in (CloudError, Transient) else type(failure)
        raise kind(f"{name} failed. {failure.message}", failure.hint)
    if status.state in OFF:
        raise BadHost(f"{name} stopped while it was starting: {status.reason}.")
    if status.state is InstanceState.RUNNING and not _has_driver(cluster, vm):
        return replace(status, state=InstanceState.PENDING, reason="installing the GRID driver")
    return status


def _has_driver(cluster: Cluster, vm: Vm) -> bool:
    """Begins the installation where one is due. Azure takes an extension only on a running VM."""
    body = cluster.provider["driver"]
    if not body:
        return True
    path = (cluster.group, vm.name, DRIVER)
    extension = cluster.api.get(EXTENSION, *path, expand="instanceView")
    if extension is None:
        cluster.api.put(EXTENSION, *path, body={**body, "tags": vm.data.get("tags") or {}})
        return False
    properties = extension["properties"]
    if properties["provisioningState"] == "Failed":
        statuses = (properties.get("instanceView") or {}).get("statuses") or []
        said = " ".join(each.get("message") or "" for each in statuses)
        raise BadHost(
            f"Azure could not install the GRID driver on {vm.name}. {said}",
            "Change or remove azure.grid_driver, or name an image that has the driver.",
        )
    return bool(properties["provisioningState"] == "Succeeded")
