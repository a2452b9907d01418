"""Microsoft Azure: VMs in a resource group, through the Azure SDKs. See docs/clouds/azure.md."""

from importlib import resources
from pathlib import Path

from sky_ext.provision.azure.account import check_credentials, get_account, list_clusters
from sky_ext.provision.azure.bootstrap import bootstrap_instances, open_ports
from sky_ext.provision.azure.catalog import catalog_offers, fetch_catalog
from sky_ext.provision.azure.lifecycle import (
    get_cluster_info,
    query_instances,
    read_console,
    run_instances,
    stop_instances,
)
from sky_ext.provision.azure.node import node_setup
from sky_ext.provision.azure.offers import list_offers
from sky_ext.provision.azure.readiness import wait_instances
from sky_ext.provision.azure.settings import Settings, canonical_region
from sky_ext.provision.azure.teardown import terminate_instances
from sky_ext.provision.offers import Capabilities, Feature

_NEEDS_ROLE = "Needs the right to assign a role, or a managed identity that has one."

CAPABILITIES = Capabilities(
    title="Azure",
    machines="vm",
    lacks={Feature.VOLUMES: "sky-ext does not manage Azure disks or file shares as volumes."},
    caveats={Feature.SELF_STOP: _NEEDS_ROLE, Feature.SELF_DELETE: _NEEDS_ROLE},
)
TEMPLATE = Path(str(resources.files("sky_ext.templates") / "azure.yml.j2"))

__all__ = [
    "CAPABILITIES",
    "TEMPLATE",
    "Settings",
    "bootstrap_instances",
    "canonical_region",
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
    "read_console",
    "run_instances",
    "stop_instances",
    "terminate_instances",
    "wait_instances",
]
