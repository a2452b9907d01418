"""The provisioner's functions. The folders under `local/` in the home are the whole truth."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sky_ext import home, names
from sky_ext.errors import BadHost, CloudError, TeardownIncomplete
from sky_ext.provision.contract import Progress
from sky_ext.provision.instances import (
    Account,
    CloudCluster,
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
from sky_ext.provision.local import machine
from sky_ext.provision.offers import Offer, OfferRequest

_LOOPBACK = "127.0.0.1"
_NOTE = (
    "Local nodes are folders and processes on this machine. They are no sandbox: the task runs "
    "as you, on whatever hardware is here."
)


def get_account(settings: Any) -> str:
    return "this machine"


def check_credentials(settings: Any) -> Account:
    return Account(get_account(settings), "none needed")


def list_offers(request: OfferRequest, settings: Any) -> list[Offer]:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    offer = Offer(
        cloud="local",
        instance_type="this-machine",
        region="",
        price=0.0,
        cpus=os.cpu_count(),
        memory_gb=round(memory / 2**30),
        disk_gb=shutil.disk_usage(home.folder()).free >> 30,
        stock="high",
        notes=(_NOTE,),
    )
    return [offer]


def list_clusters(settings: Any) -> list[CloudCluster]:
    found = [folder.name for folder in _root().glob("*") if names.parse(folder.name)]
    return [CloudCluster(name, "", {}, query_instances(name, {})) for name in found if _nodes(name)]


def node_setup(
    cluster_name_on_cloud: str, offer: Offer, request: OfferRequest, settings: Any
) -> NodeSetup:
    return NodeSetup()  # no boot script runs: `machine.start` does its work


def bootstrap_instances(
    region: str, cluster_name_on_cloud: str, config: ProvisionConfig
) -> ProvisionConfig:
    home.folder("local", cluster_name_on_cloud)
    open_ports(cluster_name_on_cloud, config.node_config["ports"], config.provider_config)
    return config


def run_instances(
    region: str, cluster_name: str, cluster_name_on_cloud: str, config: ProvisionConfig
) -> ProvisionRecord:
    created: list[str] = []
    resumed: list[str] = []
    for rank in range(config.count):
        folder = _root() / cluster_name_on_cloud / names.label(rank)
        if machine.is_running(folder) or not (folder.exists() or config.create_missing):
            continue
        (resumed if folder.exists() else created).append(names.node(cluster_name_on_cloud, rank))
        try:
            machine.start(folder)
        except (OSError, ValueError) as error:
            hint = "Check the free space and permissions."
            raise CloudError(f"Cannot set up {folder}: {error}.", hint) from error
    return ProvisionRecord(names.node(cluster_name_on_cloud, 0), tuple(created), tuple(resumed))


def wait_instances(
    region: str,
    cluster_name_on_cloud: str,
    state: InstanceState,
    provider_config: ProviderConfig,
    timeout: float,
    progress: Progress,
) -> None:
    """Local nodes change state at once, so there is only checking to do."""
    statuses = query_instances(cluster_name_on_cloud, provider_config)
    progress(statuses)
    if any(status.state is not state for status in statuses.values()):
        raise BadHost(f"A local node is not {state.value}.", "Run the command again.")


def query_instances(
    cluster_name_on_cloud: str, provider_config: ProviderConfig
) -> dict[str, InstanceStatus]:
    statuses = {}
    for rank, folder in _nodes(cluster_name_on_cloud).items():
        state = InstanceState.RUNNING if machine.is_running(folder) else InstanceState.STOPPED
        statuses[names.node(cluster_name_on_cloud, rank)] = InstanceStatus(
            state, state.value, rank, 0.0
        )
    return statuses


def get_cluster_info(
    region: str, cluster_name_on_cloud: str, provider_config: ProviderConfig
) -> ClusterInfo:
    ports = {port: Endpoint(_LOOPBACK, port) for port in _ports(cluster_name_on_cloud)}
    instances = [
        InstanceInfo(
            names.node(cluster_name_on_cloud, rank),
            _LOOPBACK,
            ports=ports,
            started=_read(folder / ".sky_ext/started"),
            folder=str(folder),
        )
        for rank, folder in _nodes(cluster_name_on_cloud).items()
    ]
    return ClusterInfo(tuple(instances))


def open_ports(
    cluster_name_on_cloud: str, ports: Sequence[int], provider_config: ProviderConfig
) -> None:
    """Nothing is closed on this machine, so this only remembers them for `get_cluster_info`."""
    listed = sorted({*_ports(cluster_name_on_cloud), *ports})
    home.write(_root() / cluster_name_on_cloud / "ports.json", json.dumps(listed))


def read_console(instance_id: str, provider_config: ProviderConfig) -> str:
    cluster = names.parse(instance_id)
    assert cluster
    label = names.label(names.rank_of(cluster.name_on_cloud, instance_id) or 0)
    return _read(_root() / cluster.name_on_cloud / label / ".sky_ext/console")


def stop_instances(
    cluster_name_on_cloud: str, provider_config: ProviderConfig, worker_only: bool = False
) -> None:
    for rank, folder in _nodes(cluster_name_on_cloud).items():
        if rank or not worker_only:
            machine.stop(folder)


def terminate_instances(
    cluster_name_on_cloud: str, provider_config: ProviderConfig, worker_only: bool = False
) -> None:
    stop_instances(cluster_name_on_cloud, provider_config, worker_only)
    cluster = _root() / cluster_name_on_cloud
    try:
        for rank, folder in _nodes(cluster_name_on_cloud).items():
            if rank or not worker_only:
                machine.delete(folder)
        if not worker_only and cluster.exists():
            shutil.rmtree(cluster)
    except OSError as error:
        raise TeardownIncomplete(
            f"Cannot delete {error.filename}: {error.strerror}.", f"Delete {cluster} yourself."
        ) from error


def _root() -> Path:
    return home.path() / "local"


def _nodes(cluster_name_on_cloud: str) -> dict[int, Path]:
    ranked = {
        int(match[1] or 0): path
        for path in (_root() / cluster_name_on_cloud).glob("*")
        if (match := re.fullmatch(r"head|worker([1-9][0-9]*)", path.name))
    }
    return dict(sorted(ranked.items()))


def _ports(cluster_name_on_cloud: str) -> list[int]:
    return list(json.loads(_read(_root() / cluster_name_on_cloud / "ports.json") or "[]"))


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8") if path.exists() else ""
