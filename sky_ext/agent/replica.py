"""On a replica: probing its server, and telling the gateway, whose heartbeats keep the node alive.

The probe may hold the task's secrets, so it runs here and they never reach the gateway.
"""

from __future__ import annotations

import json
import os
import select
import threading
import time
from typing import Any

from . import jobs, limits, node

COMMAND = (
    ". ~/.sky_ext/memory/env >/dev/null 2>&1 </dev/null; "
    "exec ~/.sky_ext/memory/python -IS -X utf8 ~/.sky_ext/agent/main.py replica"
)
FINAL = ("restarted", "exited", "late", "failing")
HEALTHS = ("starting", "ready", "not ready", *FINAL)
_PROBE = f"{node.MEMORY}/probe.json"
_TICK = 0.25
_GATEWAY_SECONDS = 60
_SETUP_SECONDS = 7200  # for files and setup, unless the initial delay is longer


def equip(probe: dict[str, Any], public_key: str) -> None:
    """The gateway's key can reach the server's port and run `watch`, and nothing else."""
    if not os.path.exists(_PROBE):
        node.stamp("equipped")
    node.save(_PROBE, probe)
    if node.settings().get("local"):
        return
    options = f'restrict,port-forwarding,permitopen="localhost:{int(probe["port"])}"'
    line = f'{options},permitlisten="localhost:1",command="{COMMAND}" {public_key}\n'
    with open(f"{node.HOME}/.ssh/authorized_keys", "a+", encoding="utf-8") as file:
        file.seek(0)
        if line not in file:
            file.write(f"\n{line}")


def watch() -> None:
    """Until the gateway leaves. A failed replica counts no heartbeat, so it ends itself."""
    probe = node.load(_PROBE)
    prober = _Prober(probe or {})
    if probe:
        threading.Thread(target=prober.run, daemon=True).start()
    heard, told, said = time.monotonic(), 0.0, ("", "")
    while (now := time.monotonic()) - heard < _GATEWAY_SECONDS:
        verdict = prober.verdict() if probe else ("restarted", "its machine restarted")
        if select.select([0], [], [], 0)[0]:
            if not os.read(0, 4096):
                break
            heard = now
            if verdict[0] not in FINAL:
                node.stamp(limits.GATEWAY_HEARD)
        if verdict != said or now - told >= 1:
            print(json.dumps({"health": verdict[0], "detail": verdict[1]}), flush=True)
            told, said = now, verdict
        time.sleep(_TICK)
    os._exit(0)


class _Prober:
    def __init__(self, probe: dict[str, Any]) -> None:
        self._probe = probe
        self._complaint: str | None = None  # of the last probe; empty if it passed
        self._passed = time.monotonic()  # a silent gateway is not the server's failure

    def run(self) -> None:
        pause = 0.1
        while True:
            if _first_job().get("status") in ("RUNNING", "SUCCEEDED"):
                if not (complaint := self._ask()):
                    self._passed = time.monotonic()
                    node.stamp("was-ready")
                self._complaint = complaint
                pause = min(pause * 1.3, 2) if complaint else self._probe["interval"]
            time.sleep(min(pause, self._probe["interval"]))

    def verdict(self) -> tuple[str, str]:
        job, probe, complaint = _first_job(), self._probe, self._complaint
        status = job.get("status")
        if job.get("ended") and status != "SUCCEEDED":
            return "exited", job["reason"] or f"its job is {status}"
        if status not in ("RUNNING", "SUCCEEDED"):
            allowed = max(_SETUP_SECONDS, probe["initial_delay"])
            if node.age("equipped") > allowed:
                return "late", f"its setup took over {allowed:g} s"
            return "starting", "running setup" if job else "receiving files"
        if node.age("run-began") == float("inf"):
            node.stamp("run-began")
        if complaint == "":
            return "ready", ""
        if node.age("was-ready") < float("inf"):
            failing = complaint and time.monotonic() - self._passed > probe["failure_seconds"]
            return "failing" if failing else "not ready", complaint or ""
        if complaint and node.age("run-began") > probe["initial_delay"]:
            return "late", f"it was not ready after {probe['initial_delay']:g} s: {complaint}"
        ended = " `run` has ended, so only a server that it left running can still answer."
        return "starting", (complaint or "") + ended * (status == "SUCCEEDED")

    def _ask(self) -> str:
        """What is wrong, or nothing. It quotes no part of the probe."""
        import http.client

        probe, body = self._probe, self._probe["body"]
        headers = {} if body is None else {"content-type": "application/json"}
        headers.update({name.lower(): value for name, value in probe["headers"].items()})
        connection = http.client.HTTPConnection("localhost", probe["port"], probe["timeout"])
        try:
            data = None if body is None else body.encode()
            connection.request("GET" if body is None else "POST", probe["path"], data, headers)
            reply = connection.getresponse()
            reply.read(1 << 20)
            return "" if reply.status == 200 else f"the probe got status {reply.status}"
        except ConnectionRefusedError:
            return f"nothing listens on port {probe['port']}"
        except (OSError, ValueError, http.client.HTTPException) as error:
            return f"the probe got no answer ({type(error).__name__})"
        finally:
            connection.close()


def _first_job() -> dict[str, Any]:
    """The server. Later jobs are from `exec`."""
    return jobs.get(1) if os.path.exists(jobs.record_path(1)) else {}
