"""How the shared boot script behaves in a Vast container."""

from __future__ import annotations

import shlex

from sky_ext.provision.instances import NodeSetup
from sky_ext.provision.offers import Offer, OfferRequest
from sky_ext.provision.vast import api
from sky_ext.provision.vast.settings import Settings

# Vast's hook in .bashrc would put every login into tmux, and its images activate their Python only
# in an entrypoint that is skipped. That is a conda environment, which uv refuses as VIRTUAL_ENV.
_PRELUDE = """\
touch ~root/.no_auto_tmux
if [ -d /venv/main/bin ]; then
export PATH=/venv/main/bin:$PATH
[ -d /venv/main/conda-meta ] && export CONDA_PREFIX=/venv/main || export VIRTUAL_ENV=/venv/main
fi
"""

# Terse, since it counts towards the 4,000 characters. CONTAINER_API_KEY is Vast's key for this
# one instance. It may start, stop and destroy it, but not label it.
_HALT = """\
import json,os,sys,urllib.request as u
url=os.environ["VAST_SELF"]
key=os.environ.get("CONTAINER_API_KEY") or sys.exit("Vast.ai gave this instance no key")
def call(method,**body):
 head={"Authorization":"Bearer "+key,"Content-Type":"application/json","User-Agent":"sky-ext"}
 try:
  reply=json.load(u.urlopen(u.Request(url,json.dumps(body).encode(),head,method=method),timeout=30))
  return None if reply["success"] else "Vast.ai refused: %s"%reply.get("msg")
 except Exception as error:return "Vast.ai refused: %s"%error
if sys.argv[1]=="down":sys.exit(call("DELETE"))
sys.exit(call("PUT",state="stopped"))"""
_FALLBACK = """
if [ "$1" = down ]; then set -- -XDELETE -d {}; else set -- -XPUT -d '{"state":"stopped"}'; fi
echo "Authorization: Bearer $CONTAINER_API_KEY" |
curl -fm 20 -A sky-ext -H @- -H "Content-Type: application/json" "$@" "$VAST_SELF" |
grep '"success": *true'
"""


def node_setup(
    cluster_name_on_cloud: str, offer: Offer, request: OfferRequest, settings: Settings
) -> NodeSetup:
    url = shlex.quote(f"{api.endpoint_url()}/api/v0/instances/")
    return NodeSetup(
        hidden_variables=("CONTAINER_API_KEY", "VAST_SELF"),
        start_sshd=False,
        prelude=f"{_PRELUDE}VAST_SELF={url}$CONTAINER_ID/",
        halt_script=_HALT,
        halt_fallback=_FALLBACK,
    )
