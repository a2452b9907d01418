"""How a VM stops or deletes itself while the laptop is off."""

from __future__ import annotations

from sky_ext.provision.instances import NodeSetup
from sky_ext.provision.nebius.settings import Settings, endpoint
from sky_ext.provision.offers import Offer, OfferRequest

USER = "ubuntu"  # Nebius lets neither root nor admin log in
REST_URL = "https://api.nebius.cloud"
METADATA_URL = "http://metadata.nebius.internal"

# Nodes have no SDK, so this uses the REST face of the API, with the token of the cluster's own
# service account. Powering off is the last resort: the template's recovery policy should keep
# Nebius from starting the VM again, but its manual names no such exception. All tries fit in the
# two minutes that the agent allows.
HALT = """
import json, os, subprocess, sys, time, urllib.request

def call(method, url, headers, body=None):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    data = body and json.dumps(body).encode()
    with opener.open(urllib.request.Request(url, data, headers, method=method), None, 10) as reply:
        return json.load(reply)

def ask_nebius(action):
    vm = call("GET", METADATA + "/v1/instance-data", {"Metadata": "true"})["id"]
    token = call("GET", METADATA + "/v1/iam/sa/token", {"Metadata": "true"})["access_token"]
    headers = {"Authorization": "Bearer " + token, "Content-Type": "application/json"}
    if action == "down":
        operation = call("DELETE", API + "/compute/v1/instances/" + vm, headers)
    else:
        operation = call("POST", API + "/compute/v1/instances/stop", headers, {"id": vm})
    if (operation.get("status") or {}).get("code"):
        raise OSError(operation["status"].get("message"))

action = sys.argv[1]
pauses = [0, 2, 5] if action == "stop" else [0]  # the agent repeats a delete itself
for pause in pauses if IDENTITY else []:
    time.sleep(pause)
    try:
        ask_nebius(action)
        sys.exit(0)
    except Exception as error:
        print("Nebius did not accept the request:", error, file=sys.stderr)
if action == "down":
    sys.exit("This VM cannot delete itself.")
sys.exit(subprocess.call(["poweroff"] if os.geteuid() == 0 else ["sudo", "-n", "poweroff"]))
"""


def node_setup(
    cluster_name_on_cloud: str, offer: Offer, request: OfferRequest, settings: Settings
) -> NodeSetup:
    constants = {
        "API": endpoint() or REST_URL,
        # Under another endpoint, the real metadata service would give a token that is no use.
        "METADATA": (settings.metadata_url or endpoint() or METADATA_URL).rstrip("/"),
        "IDENTITY": bool(offer.details.get("identity")),
    }
    header = "".join(f"{name} = {value!r}\n" for name, value in constants.items())
    return NodeSetup(user=USER, start_sshd=False, halt_script=header + HALT)
