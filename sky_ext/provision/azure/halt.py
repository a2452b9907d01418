"""Runs on a VM, to deallocate or delete it with its managed identity. A shutdown keeps billing.

Python 3.8 and the standard library only. `node_setup` appends the call to `main`.
"""

from __future__ import annotations

import contextlib
import json
import sys
import time
from typing import Any
from urllib import request
from urllib.parse import quote

COMPUTE = "api-version=2026-04-01"
RESOURCES = "api-version=2025-04-01"


def ask_metadata(url: str) -> Any:
    # The metadata service is local to the VM, so no proxy may carry the call.
    opener = request.build_opener(request.ProxyHandler({}))
    with opener.open(request.Request(url, headers={"Metadata": "true"}), timeout=20) as reply:
        return json.load(reply)


def halt(action: str, reason: str, api: str, metadata: str, identity: str, cluster: str) -> None:
    query = "api-version=2018-02-01&resource=https://management.azure.com/"
    query += f"&msi_res_id={quote(identity)}" if identity else ""
    token = ask_metadata(f"{metadata}/metadata/identity/oauth2/token?{query}")["access_token"]
    vm = ask_metadata(f"{metadata}/metadata/instance/compute?api-version=2021-02-01")["resourceId"]
    group = "/".join(vm.split("/")[:5])

    def call(method: str, path: str, query: str, body: Any = None) -> None:
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        data = json.dumps(body).encode() if body else b""
        url = f"{api}{quote(path)}?{query}"
        request.urlopen(request.Request(url, data, headers, method=method), timeout=30).close()

    if action == "stop":
        # The tag tells `status` why, and tells this stop from a spot eviction.
        why = f"{reason[:200]} at {time.time():.0f}"
        tag = {"operation": "Merge", "properties": {"tags": {"sky-ext-stopped": why}}}
        with contextlib.suppress(OSError):
            call("PATCH", f"{vm}/providers/Microsoft.Resources/tags/default", RESOURCES, tag)
        call("POST", f"{vm}/deallocate", COMPUTE)
        return
    # The head goes last, and takes the cluster's own group along where its role allows that.
    if group.lower().endswith(f"/{cluster}") and vm.lower().endswith("-head"):
        with contextlib.suppress(OSError):
            force = "forceDeletionTypes=Microsoft.Compute/virtualMachines"
            call("DELETE", group, f"{RESOURCES}&{force}")
            return
    call("DELETE", vm, f"{COMPUTE}&forceDeletion=true")


def main(**places: str) -> None:
    try:
        halt(sys.argv[1], " ".join(sys.argv[2:]) or "halted", **places)
    except OSError as error:
        # A new role takes minutes to work, and the caller tries again.
        sys.exit(f"Azure did not accept the {sys.argv[1]}: {error}")
