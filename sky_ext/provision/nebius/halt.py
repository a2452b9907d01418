"""Runs on a VM, to stop or delete it through the REST API with the cluster's service account.

Python 3.8 and the standard library only. `node_setup` appends the call to `main`.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from typing import Any
from urllib import request

# Before each try. The agent allows two minutes in all, and repeats a delete by itself.
PAUSES = {"stop": (0, 2, 5), "down": (0,)}


def call(method: str, url: str, headers: dict[str, str], body: Any = None) -> Any:
    opener = request.build_opener(request.ProxyHandler({}))
    data = body and json.dumps(body).encode()
    with opener.open(request.Request(url, data, headers, method=method), timeout=10) as reply:
        return json.load(reply)


def ask_nebius(action: str, api: str, metadata: str) -> None:
    vm = call("GET", f"{metadata}/v1/instance-data", {"Metadata": "true"})["id"]
    token = call("GET", f"{metadata}/v1/iam/sa/token", {"Metadata": "true"})["access_token"]
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    if action == "down":
        operation = call("DELETE", f"{api}/compute/v1/instances/{vm}", headers)
    else:
        operation = call("POST", f"{api}/compute/v1/instances/stop", headers, {"id": vm})
    if (operation.get("status") or {}).get("code"):
        raise OSError(operation["status"].get("message"))


def main(api: str, metadata: str, identity: bool) -> None:
    action = sys.argv[1]
    for pause in PAUSES[action] if identity else ():
        time.sleep(pause)
        try:
            return ask_nebius(action, api, metadata)
        except Exception as error:
            sys.stderr.write(f"Nebius did not accept the request: {error}\n")
    if action == "down":
        sys.exit("This VM cannot delete itself.")
    # The last resort. Our recovery policy should keep the VM off, but Nebius's manual denies that.
    sys.exit(subprocess.call(["poweroff"] if os.geteuid() == 0 else ["sudo", "-n", "poweroff"]))
