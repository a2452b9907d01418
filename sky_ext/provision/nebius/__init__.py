"""Nebius AI Cloud: VMs through its gRPC SDK. docs/clouds/nebius.md is the manual."""

from importlib import resources
from pathlib import Path

from sky_ext.provision.nebius.account import check_credentials, get_account
from sky_ext.provision.nebius.catalog import fetch_catalog
from sky_ext.provision.nebius.guard import node_setup
from sky_ext.provision.nebius.inventory import list_clusters, terminate_instances
from sky_ext.provision.nebius.lifecycle import (
    bootstrap_instances,
    get_cluster_info,
    query_instances,
    run_instances,
    stop_instances,
    wait_instances,
)
from sky_ext.provision.nebius.network import open_ports
from sky_ext.provision.nebius.offers import catalog_offers, list_offers
from sky_ext.provision.nebius.settings import Settings
from sky_ext.provision.offers import Capabilities, Feature

TEMPLATE = Path(str(resources.files("sky_ext.templates") / "nebius.yml.j2"))
CAPABILITIES = Capabilities(
    title="Nebius",
    machines="vm",
    lacks={Feature.VOLUMES: "sky-ext does not manage Nebius's shared file systems."},
    caveats={
        Feature.MULTI_NODE: "InfiniBand needs 8 GPUs a node; smaller nodes use Ethernet.",
        Feature.SPOT: "GPU machines only.",
        Feature.SELF_DELETE: "A VM can delete itself if an admin launched it.",
    },
)

__all__ = [
    "CAPABILITIES",
    "TEMPLATE",
    "Settings",
    "bootstrap_instances",
    "catalog_offers",
    "check_credentials",
    "fetch_catalog",
    "get_account",
    "get_cluster_info",
    "list_clusters",
    "list_offers",
    "node_setup",
    "open_ports",
    "query_instances",
    "run_instances",
    "stop_instances",
    "terminate_instances",
    "wait_instances",
]
