"""Kubernetes: a node is one pod, made with the user's own kubectl. See docs/clouds/kubernetes.md.

The package `host` and templates/pod.sh run in pods, and the other files run on this computer.
"""

# ruff: noqa: F401 (the contract says what a cloud exports)

from sky_ext.provision.kubernetes.account import check_credentials, get_account, pinned_settings
from sky_ext.provision.kubernetes.lifecycle import (
    LIFECYCLE,
    bootstrap_instances,
    node_setup,
    open_ports,
    read_console,
    run_instances,
    wait_instances,
)
from sky_ext.provision.kubernetes.nodes import explain_loss, list_clusters
from sky_ext.provision.kubernetes.offers import list_offers
from sky_ext.provision.kubernetes.settings import Settings
from sky_ext.provision.kubernetes.volumes import create_volume, delete_volume, list_volumes
from sky_ext.provision.offers import Capabilities, Feature, NodeHome, Traits
from sky_ext.provision.template import bundled_template

CAPABILITIES = Capabilities(
    title="Kubernetes",
    traits=Traits(
        runs_image=True,
        may_install=True,
        may_power_off=True,
        is_free=True,
        node_home=NodeHome.MACHINE,
        queues=True,
        stages=False,
        keeps_deadline=True,
        keeps_records=True,
    ),
    lacks={
        Feature.SPOT: "Pods are not rented, so they have no spot price. Leave use_spot out.",
        Feature.FUSE: "Pods have no FUSE.",
    },
    caveats={
        Feature.STOP: "A stop gives the pods back and keeps the workdir on its "
        "`workdir_claim`. `start` waits for room again.",
        Feature.SELF_STOP: "A pod stops itself only with a `workdir_claim`.",
        Feature.PORTS: "A port is open to the other pods, and no Service is made. From this "
        "computer, use `sky-ext ssh -L`.",
    },
    stop_loses="all else in the container, such as installed packages",
    credential_settings=("kubeconfig", "pinned"),
)
TEMPLATE = bundled_template("kubernetes")
LIFECYCLE.export(globals())
