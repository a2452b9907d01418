"""How the shared boot script behaves on an Azure VM."""

from __future__ import annotations

from dataclasses import replace
from urllib.parse import quote

from sky_ext.provision import boot
from sky_ext.provision.azure import credentials, halt
from sky_ext.provision.azure.settings import Settings, endpoint
from sky_ext.provision.instances import NodeSetup
from sky_ext.provision.offers import Feature, Offer, OfferRequest

USER = "azureuser"  # Azure refuses root
_FALLBACK = r"""
field() { curl -fm 20 --noproxy '*' -H Metadata:true "$metadata/metadata/$2" |
  sed -n "s/.*\"$1\": *\"\([^\"]*\).*/\1/p"; }
query="api-version=2018-02-01&resource=https://management.azure.com/$identity"
token=$(field access_token "identity/oauth2/token?$query")
vm=$(field resourceId "instance/compute?api-version=2021-02-01")
if [ "$1" = down ]
then set -- -XDELETE "$api$vm?$version&forceDeletion=true"
else set -- -d "" "$api$vm/deallocate?$version"
fi
echo "Authorization: Bearer $token" | curl -fm 20 -H @- -H "Content-Type: application/json" "$@"
"""


def node_setup(
    cluster_name_on_cloud: str, offer: Offer, request: OfferRequest, settings: Settings
) -> NodeSetup:
    metadata = _metadata_url(settings)
    notice = boot.notice_script(__package__, metadata=metadata) if offer.spot else ""
    plain = NodeSetup(user=USER, start_sshd=False, notice_script=notice)
    if Feature.SELF_STOP in offer.lacks:
        return plain
    api, identity = endpoint(), offer.details.get("identity") or ""
    script = boot.halt_script(
        __package__, api=api, metadata=metadata, identity=identity, cluster=cluster_name_on_cloud
    )
    fallback = boot.halt_fallback(
        _FALLBACK,
        api=api,
        metadata=metadata,
        identity=f"&msi_res_id={quote(identity)}" if identity else "",
        version=halt.COMPUTE,
    )
    return replace(plain, halt_script=script, halt_fallback=fallback)


def identity_variables(account: str, offer: Offer, settings: Settings) -> dict[str, str]:
    query = "api-version=2018-02-01&resource=https://management.azure.com/"
    query += f"&msi_res_id={quote(offer.details['identity'])}"
    url = f"{_metadata_url(settings)}/metadata/identity/oauth2/token?{query}"
    return {credentials.IDENTITY: url, "AZURE_SUBSCRIPTION_ID": account}


def _metadata_url(settings: Settings) -> str:
    return (settings.metadata_url or endpoint("http://169.254.169.254")).rstrip("/")
