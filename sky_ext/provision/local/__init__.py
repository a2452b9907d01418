"""Nodes that are folders and processes on this machine, for trying a task before paying."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from sky_ext.provision.local.lifecycle import (
    bootstrap_instances,
    check_credentials,
    get_account,
    get_cluster_info,
    list_clusters,
    list_offers,
    node_setup,
    open_ports,
    query_instances,
    read_console,
    run_instances,
    stop_instances,
    terminate_instances,
    wait_instances,
)
from sky_ext.provision.offers import Capabilities, Feature

_NO_IMAGES = "Local nodes are plain processes, and run no image."
CAPABILITIES = Capabilities(
    title="Local",
    machines="own",
    lacks={
        Feature.SPOT: "This machine is not rented, so it has no spot price.",
        Feature.VOLUMES: "Local nodes have no volumes.",
        Feature.DOCKER_IMAGE: _NO_IMAGES,
        Feature.PRIVATE_IMAGE: _NO_IMAGES,
        Feature.FUSE: "Local nodes mount nothing on this machine.",
        Feature.MOUNT_ANYWHERE: "Local nodes write only inside their own home, so a mount's "
        "path must start with ~ or be relative.",
        Feature.LABELS: "Local nodes have no labels.",
    },
    caveats={Feature.PORTS: "All local nodes share this machine's ports."},
)
TEMPLATE = Path(str(resources.files("sky_ext.templates") / "local.yml.j2"))


@dataclass(frozen=True)
class Settings:
    """There are none."""


__all__ = [
    "CAPABILITIES",
    "TEMPLATE",
    "Settings",
    "bootstrap_instances",
    "check_credentials",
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
