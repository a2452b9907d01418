"""RunPod, on REST v2: pods, Instant Clusters and network volumes. See docs/clouds/runpod.md."""

from importlib import resources
from pathlib import Path

from sky_ext.provision.runpod.capabilities import CAPABILITIES
from sky_ext.provision.runpod.catalog import fetch_catalog
from sky_ext.provision.runpod.inventory import (
    check_credentials,
    get_account,
    list_clusters,
    query_instances,
)
from sky_ext.provision.runpod.launching import (
    bootstrap_instances,
    node_setup,
    run_instances,
    stop_instances,
)
from sky_ext.provision.runpod.offers import catalog_offers, list_offers
from sky_ext.provision.runpod.places import canonical_region
from sky_ext.provision.runpod.readiness import get_cluster_info, read_console, wait_instances
from sky_ext.provision.runpod.settings import Settings
from sky_ext.provision.runpod.teardown import terminate_instances
from sky_ext.provision.runpod.volumes import create_volume, delete_volume, list_volumes

TEMPLATE = Path(str(resources.files("sky_ext.templates") / "runpod.yml.j2"))

__all__ = [
    "CAPABILITIES",
    "TEMPLATE",
    "Settings",
    "bootstrap_instances",
    "canonical_region",
    "catalog_offers",
    "check_credentials",
    "create_volume",
    "delete_volume",
    "fetch_catalog",
    "get_account",
    "get_cluster_info",
    "list_clusters",
    "list_offers",
    "list_volumes",
    "node_setup",
    "query_instances",
    "read_console",
    "run_instances",
    "stop_instances",
    "terminate_instances",
    "wait_instances",
]
