"""How the shared boot script behaves on a Nebius VM."""

from __future__ import annotations

from sky_ext.provision import boot
from sky_ext.provision.instances import NodeSetup
from sky_ext.provision.nebius.settings import Settings, endpoint
from sky_ext.provision.offers import Offer, OfferRequest

USER = "ubuntu"  # Nebius lets neither root nor admin log in
REST_URL = "https://api.nebius.cloud"
METADATA_URL = "http://metadata.nebius.internal"


def node_setup(
    cluster_name_on_cloud: str, offer: Offer, request: OfferRequest, settings: Settings
) -> NodeSetup:
    halt = boot.halt_script(
        __package__,
        api=endpoint() or REST_URL,
        # Under another endpoint, the real metadata service would give a token that is no use.
        metadata=(settings.metadata_url or endpoint() or METADATA_URL).rstrip("/"),
        identity=bool(offer.details.get("identity")),
    )
    return NodeSetup(user=USER, start_sshd=False, halt_script=halt)
