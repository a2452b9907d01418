"""How the shared boot script behaves on an Azure VM."""

from __future__ import annotations

from sky_ext.provision import boot
from sky_ext.provision.azure.settings import Settings, endpoint
from sky_ext.provision.instances import NodeSetup
from sky_ext.provision.offers import Feature, Offer, OfferRequest

USER = "azureuser"  # Azure refuses root


def node_setup(
    cluster_name_on_cloud: str, offer: Offer, request: OfferRequest, settings: Settings
) -> NodeSetup:
    if Feature.SELF_STOP in offer.lacks:
        return NodeSetup(user=USER, start_sshd=False)
    halt = boot.halt_script(
        __package__,
        api=endpoint(),
        metadata=(settings.metadata_url or endpoint("http://169.254.169.254")).rstrip("/"),
        identity=offer.details.get("identity") or "",
        cluster=cluster_name_on_cloud,
    )
    return NodeSetup(user=USER, start_sshd=False, halt_script=halt)
