"""Vast.ai: containers on a market of independent hosts. docs/clouds/vast.md is the manual."""

from importlib import resources
from pathlib import Path

from sky_ext.provision.offers import Capabilities, Feature
from sky_ext.provision.vast.account import check_credentials, get_account
from sky_ext.provision.vast.catalog import catalog_offers, fetch_catalog
from sky_ext.provision.vast.container import node_setup
from sky_ext.provision.vast.lifecycle import (
    bootstrap_instances,
    get_cluster_info,
    list_clusters,
    query_instances,
    read_console,
    run_instances,
    stop_instances,
    terminate_instances,
    wait_instances,
)
from sky_ext.provision.vast.offers import NO_PRIVATE_NETWORK, canonical_region, list_offers
from sky_ext.provision.vast.settings import Settings

TEMPLATE = Path(str(resources.files("sky_ext.templates") / "vast.yml.j2"))

_NEEDS_KEY = "It needs the key that Vast.ai gives each instance, which a host may leave unset."

CAPABILITIES = Capabilities(
    title="Vast.ai",
    machines="container",
    lacks={
        Feature.PORTS_LATER: "Vast.ai publishes ports only when an instance is created.",
        Feature.VOLUMES: "A Vast.ai volume is tied to one machine, and cannot follow a cluster.",
        Feature.FUSE: "Vast.ai has no option that gives a container the FUSE device.",
        Feature.LABELS: "A Vast.ai instance has one label, which holds the cluster's name.",
    },
    caveats={
        Feature.MULTI_NODE: f"{NO_PRIVATE_NETWORK} It needs the setting vast.allow_multi_node.",
        Feature.STOP: "A stop frees the GPU; `start` fails while another renter has it.",
        Feature.SPOT: "An outbid node keeps its disk, and may resume by itself and bill again.",
        Feature.PORTS: "Each gets a random outside port, which changes at every start.",
        Feature.SELF_STOP: _NEEDS_KEY,
        Feature.SELF_DELETE: _NEEDS_KEY,
    },
)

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
    "query_instances",
    "read_console",
    "run_instances",
    "stop_instances",
    "terminate_instances",
    "wait_instances",
]
