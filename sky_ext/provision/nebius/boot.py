"""How the shared boot script behaves on a Nebius VM."""

from __future__ import annotations

from sky_ext.provision import boot
from sky_ext.provision.instances import NodeSetup
from sky_ext.provision.nebius.settings import Settings, endpoint
from sky_ext.provision.offers import Offer, OfferRequest

USER = "ubuntu"  # Nebius lets neither root nor admin log in
REST_URL = "https://api.nebius.cloud"
METADATA_URL = "http://metadata.nebius.internal"
# Nebius signals a preemption a minute ahead, which we take to be an ordinary shutdown.
_NOTICE = '[ "$(systemctl is-system-running)" = stopping ] && echo 60'
_FALLBACK = r"""
field() { curl -fm 10 --noproxy '*' -H Metadata:true "$metadata/v1/$2" |
  grep -o "\"$1\": *\"$3[^\"]*" | head -n 1 | cut -d '"' -f 4; }
ask() {
  [ "$identity" ] && vm=$(field id instance-data computeinstance-) || return
  if [ "$1" = down ]
  then set -- -XDELETE "$api/compute/v1/instances/$vm"
  else set -- -d "{\"id\": \"$vm\"}" "$api/compute/v1/instances/stop"
  fi
  reply=$(echo "Authorization: Bearer $(field access_token iam/sa/token)" |
    curl -fm 10 --noproxy '*' -H @- -H "Content-Type: application/json" "$@") &&
    ! echo "$reply" | grep '"code": *[1-9]'
}
ask "$1" || { [ "$1" = stop ] && { poweroff || sudo -n poweroff; }; }
"""


def node_setup(
    cluster_name_on_cloud: str, offer: Offer, request: OfferRequest, settings: Settings
) -> NodeSetup:
    places = {
        "api": endpoint() or REST_URL,
        # Under another endpoint, the real metadata service would give a token that is no use.
        "metadata": (settings.metadata_url or endpoint() or METADATA_URL).rstrip("/"),
    }
    identity = bool(offer.details.get("identity"))
    return NodeSetup(
        user=USER,
        start_sshd=False,
        halt_script=boot.halt_script(__package__, **places, identity=identity),
        halt_fallback=boot.halt_fallback(_FALLBACK, **places, identity="1" if identity else ""),
        notice_script=_NOTICE if offer.spot else "",
    )
