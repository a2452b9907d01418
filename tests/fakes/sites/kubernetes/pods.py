"""The pods of a namespace, seen from outside at far less cost than a run of kubectl."""

import contextlib
import http.client
import json
import shlex
import socket
import ssl
import threading
from pathlib import Path

from tests.fakes import network
from tests.fakes.sites.kubernetes import machines
from tests.fakes.waiting import eventually


class Pods:
    """One watch keeps them current, and remembers each pod that has ever been there."""

    def __init__(self, site):
        self.created = []  # These are the manifests, as the API first had them.
        self._site = site
        self._path = f"/api/v1/namespaces/{site.namespace}/pods"
        self._tls = ssl.create_default_context(cafile=site.control.certificate)
        self._by_name, self._by_address = {}, {}
        self._watch = self._request("GET", "?watch=1&resourceVersion=0")
        self._socket = self._watch.sock
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def close(self):
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._watch.close()

    def now(self):
        assert self._thread.is_alive(), "The watch has ended."
        return list(self._by_name.copy().values())

    def at(self, address):
        """Return the pod that has or had this address. None is given out twice in a test."""
        return self._by_address.get(address)

    def force_delete(self, pod):
        tail = f"/{pod.name}?gracePeriodSeconds=0"
        with contextlib.closing(self._request("DELETE", tail)) as connection:
            reply = connection.getresponse()
            assert reply.status in (200, 404), reply.read()
        eventually(lambda: pod.uid not in {each.uid for each in self.now()})

    def _follow(self):
        with contextlib.suppress(OSError, ValueError, http.client.HTTPException):
            for event in map(json.loads, self._watch.getresponse()):
                pod = Pod(self._site, event["object"])
                if event["type"] == "ADDED":
                    self.created.append(event["object"])
                if event["type"] == "DELETED":
                    del self._by_name[pod.name]
                else:
                    self._by_name[pod.name] = pod
                if pod.address:
                    self._by_address[pod.address] = pod

    def _request(self, method, tail):
        connection = http.client.HTTPSConnection(
            self._site.control.address, machines.API_PORT, context=self._tls
        )
        with network.inside():
            headers = {"Authorization": f"Bearer {machines.ADMIN_TOKEN}"}
            connection.request(method, self._path + tail, headers=headers)
        return connection


class Pod:
    """One pod as it was at some moment, with as much of a machine's interface as fits."""

    def __init__(self, site, manifest):
        self.name, self.uid = manifest["metadata"]["name"], manifest["metadata"]["uid"]
        spec, status = manifest["spec"], manifest["status"]
        self.address = status.get("podIP")
        self.host = next((e for e in site.nodes if e.hostname == spec.get("nodeName")), None)
        first = spec["containers"][0]
        self.gpu_count = int(first["resources"].get("limits", {}).get("nvidia.com/gpu", 0))
        own = next(
            (e for e in status.get("containerStatuses", ()) if e["name"] == first["name"]), {}
        )
        self._container = own.get("containerID", "").rpartition("/")[2]
        # A container that exits with 0 is not started again, and the phase soon follows.
        code = own.get("state", {}).get("terminated", {}).get("exitCode")
        self.has_ended = code == 0 or status["phase"] in ("Succeeded", "Failed")

    @property
    def running(self):
        """Whether the container that it had then is alive now."""
        with contextlib.suppress(OSError):
            return self.path("/proc/1").exists()
        return False

    def path(self, inside):
        return self.host.path(f"/proc/{self._pid()}/root") / str(inside).lstrip("/")

    def run(self, script):
        """Run a shell script as root in its container, and return the output."""
        enter = f"nsenter --target {self._pid()} --mount --net --pid --root --wd"
        return self.host.run(f"{enter} sh -c {shlex.quote(script)}")

    def kill(self):
        """End its container at once, as the kernel does when memory runs out."""
        with contextlib.suppress(OSError):
            self.host.run(f"kill -9 {self._pid()}", check=False)

    def _pid(self):
        if not self._container:
            raise FileNotFoundError(f"{self.name} has no container yet.")
        return self.host.path(Path(machines.TASKS, self._container, "init.pid")).read_text()
