"""A cluster's nodes, from start to deletion. An instance's id is its host, as listed."""

from __future__ import annotations

from sky_ext import parallel
from sky_ext.errors import BadHost, TeardownIncomplete
from sky_ext.provision.contract import Progress
from sky_ext.provision.instances import (
    ClusterInfo,
    Endpoint,
    InstanceInfo,
    InstanceState,
    InstanceStatus,
    NodeSetup,
    ProviderConfig,
    ProvisionConfig,
    ProvisionRecord,
)
from sky_ext.provision.offers import Offer, OfferRequest
from sky_ext_ssh.client import Report, Ssh
from sky_ext_ssh.pool import Settings


def node_setup(
    cluster_name_on_cloud: str, offer: Offer, request: OfferRequest, settings: Settings
) -> NodeSetup:
    return NodeSetup()  # the boot script takes a machine over, so machine.py does its work


def bootstrap_instances(
    region: str, cluster_name_on_cloud: str, config: ProvisionConfig
) -> ProvisionConfig:
    return config


def run_instances(
    region: str, cluster_name: str, cluster_name_on_cloud: str, config: ProvisionConfig
) -> ProvisionRecord:
    provider, key = config.provider_config, config.node_config["public_key"]
    ssh, hosts = Ssh(provider["ssh_config"]), provider["hosts"]
    known = {node.host: node for node in _nodes(cluster_name_on_cloud, provider)}
    resumed = [host for host, node in known.items() if not node.started]
    created = [host for host in hosts if host not in known and config.create_missing]

    def start(host: str) -> None:
        ssh.call(host, "start", cluster=cluster_name_on_cloud, rank=hosts.index(host), key=key)

    parallel.map_all(start, resumed + created)
    return ProvisionRecord(hosts[0], tuple(created), tuple(resumed))


def wait_instances(
    region: str,
    cluster_name_on_cloud: str,
    state: InstanceState,
    provider_config: ProviderConfig,
    timeout: float,
    progress: Progress,
) -> None:
    """Nodes change state at once, so there is only checking to do."""
    statuses = query_instances(cluster_name_on_cloud, provider_config)
    progress(statuses)
    for host in provider_config["hosts"] if state is InstanceState.RUNNING else statuses:
        if host not in statuses or statuses[host].state is not state:
            now = statuses[host].reason if host in statuses else "gone"
            raise BadHost(f"The node on {host} is {now}, not {state.value}.")


def query_instances(
    cluster_name_on_cloud: str, provider_config: ProviderConfig
) -> dict[str, InstanceStatus]:
    return {node.host: node.status for node in _nodes(cluster_name_on_cloud, provider_config)}


def get_cluster_info(
    region: str, cluster_name_on_cloud: str, provider_config: ProviderConfig
) -> ClusterInfo:
    def addresses(node: Report) -> InstanceInfo:
        user, name, port = Ssh(provider_config["ssh_config"]).resolve(node.host)
        return InstanceInfo(
            node.host,
            internal_ip=node.address,
            ssh=(Endpoint(name, port),),
            ssh_user=user,
            peer_ssh=Endpoint(node.address, node.port),
            ports={each: Endpoint(name, each) for each in provider_config.get("ports", ())},
            started=node.started,
        )

    return ClusterInfo(tuple(map(addresses, _nodes(cluster_name_on_cloud, provider_config))))


def read_console(instance_id: str, provider_config: ProviderConfig) -> str:
    return Ssh(provider_config["ssh_config"]).call(instance_id, "look").console


def stop_instances(
    cluster_name_on_cloud: str, provider_config: ProviderConfig, worker_only: bool = False
) -> None:
    """End the cluster's processes. The machines stay on, and stay reserved for it."""
    _, failures = Ssh(provider_config["ssh_config"]).call_all(
        provider_config["hosts"][worker_only:], "stop", cluster=cluster_name_on_cloud
    )
    if failures:
        raise failures[0]


def terminate_instances(
    cluster_name_on_cloud: str, provider_config: ProviderConfig, worker_only: bool = False
) -> None:
    _, failures = Ssh(provider_config["ssh_config"]).call_all(
        provider_config["hosts"][worker_only:], "down", cluster=cluster_name_on_cloud
    )
    if failures:
        raise TeardownIncomplete(
            "\n".join(
                ["Its files, key or jobs may remain:", *(f"  {f.message}" for f in failures)]
            ),
            "Your own machines cost nothing meanwhile.",
        )


def _nodes(cluster_name_on_cloud: str, provider_config: ProviderConfig) -> list[Report]:
    reports, failures = Ssh(provider_config["ssh_config"]).call_all(
        provider_config["hosts"], "look"
    )
    if failures:  # "could not ask" never means "gone"
        raise failures[0]
    return [report for report in reports if report.cluster == cluster_name_on_cloud]
