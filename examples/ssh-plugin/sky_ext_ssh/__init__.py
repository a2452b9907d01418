"""A sky-ext provisioner for machines that you own, listed by SSH address."""

# ruff: noqa: F401 (the contract says what a cloud exports)

from pathlib import Path

from sky_ext.provision.instances import NodeSetup
from sky_ext.provision.offers import Capabilities, Feature, Offer, OfferRequest
from sky_ext_ssh.account import Settings, check_credentials, get_account, list_clusters
from sky_ext_ssh.lifecycle import LIFECYCLE, read_console
from sky_ext_ssh.offers import list_offers

_NO_IMAGES = "Tasks run as plain processes on your machines, with no image."
CAPABILITIES = Capabilities(
    title="Your machines",
    machines="own",
    lacks={
        Feature.SPOT: "Your machines are not rented, so they have no spot price.",
        Feature.VOLUMES: "Your machines have no volumes that sky-ext manages.",
        Feature.DOCKER_IMAGE: _NO_IMAGES,
        Feature.PRIVATE_IMAGE: _NO_IMAGES,
        Feature.PORTS_LATER: "sky-ext leaves your machines' firewalls alone.",
        Feature.FUSE: "sky-ext mounts nothing on your machines.",
        Feature.MOUNT_ANYWHERE: "On your machines sky-ext writes only inside the node's own "
        "home, so a mount's path must start with ~ or be relative.",
        Feature.LABELS: "Your machines have no labels.",
    },
    caveats={Feature.PORTS: "A port is reachable only if the machine's firewall allows it."},
)
TEMPLATE = Path(__file__).with_name("node.yml.j2")
LIFECYCLE.export(globals())


def node_setup(
    cluster_name_on_cloud: str, offer: Offer, request: OfferRequest, settings: Settings
) -> NodeSetup:
    return NodeSetup()  # The boot script takes a machine over, so machine.py does its work.
