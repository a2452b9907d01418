"""How the shared boot script behaves in a pod."""

from __future__ import annotations

import shlex
from importlib import resources

from sky_ext.provision.instances import NodeSetup
from sky_ext.provision.offers import Offer, OfferRequest
from sky_ext.provision.runpod.api import base_url
from sky_ext.provision.runpod.settings import Settings

_FALLBACK = """
u=$SKY_EXT_API/v2/pods/$SKY_EXT_POD
if [ "$1" = down ]; then set -- -XDELETE "$u"; else set -- -d '{"action": "stop"}' "$u/action"; fi
echo "Authorization: Bearer $RUNPOD_API_KEY" |
curl -fm 20 -A sky-ext -H @- -H "Content-Type: application/json" "$@"
"""


def node_setup(
    cluster_name_on_cloud: str, offer: Offer, request: OfferRequest, settings: Settings
) -> NodeSetup:
    # Sent without its docstring, since RunPod takes a start command of 4,000 characters.
    halt = (resources.files(__package__) / "halt.py").read_text(encoding="utf-8")
    return NodeSetup(
        storage=offer.details["lasting_path"],
        id_variable="RUNPOD_POD_ID" if request.volumes else None,
        # The halt script must work whatever becomes of a job's environment.
        prelude=f"SKY_EXT_POD=$RUNPOD_POD_ID SKY_EXT_API={shlex.quote(base_url())}",
        hidden_variables=("RUNPOD_API_KEY", "SKY_EXT_POD", "SKY_EXT_API"),
        halt_script=halt.rpartition('"""')[2] if request.num_nodes == 1 else "",
        halt_fallback=_FALLBACK,
    )
