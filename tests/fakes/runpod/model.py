"""What the fake RunPod holds, and how its API shows each thing."""

import json
import secrets
from dataclasses import dataclass, field
from datetime import datetime, timezone
from http import HTTPStatus

from tests.fakes.cloud import Node
from tests.fakes.machine import Disk
from tests.fakes.web import HttpError

ACTIONS = {
    "PROVISIONING": ["stop", "terminate"],
    "STARTING": ["stop", "terminate"],
    "RUNNING": ["stop", "restart", "terminate"],
    "EXITED": ["start", "terminate"],
    "ERROR": ["start", "terminate"],
    "TERMINATED": [],
}


def new_id():
    return secrets.token_hex(7)


def now():
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def problem(status, detail, errors=None):
    body = {"title": HTTPStatus(status).phrase, "status": status, "detail": detail}
    body |= {"errors": errors} if errors else {}
    return HttpError(status, body, {"Content-Type": "application/problem+json"})


def stored_command(body):
    words = {key: body[key] for key in ("entrypoint", "cmd") if key in body}
    return json.dumps(words) if words else body.get("args", "")


@dataclass(eq=False)
class Account:
    """Each table is by id, oldest first."""

    pods: dict = field(default_factory=dict)
    clusters: dict = field(default_factory=dict)
    templates: dict = field(default_factory=dict)
    registries: dict = field(default_factory=dict)
    volumes: dict = field(default_factory=dict)
    public_keys: str | None = None


@dataclass(eq=False)
class Registry:
    name: str
    login: tuple[str, str]
    id: str = field(default_factory=new_id)

    def view(self):
        return {"id": self.id, "name": self.name}


@dataclass(eq=False)
class Template:
    name: str
    body: dict
    id: str = field(default_factory=new_id)

    def view(self):
        empty = {"args": "", "disk": 20, "mounts": {}, "ports": [], "env": {}, "registry": None}
        flags = {"serverless": False, "public": False, "startSsh": True, "startJupyter": True}
        usual = {**empty, **flags, "category": "NVIDIA", "allowedCudaVersions": []}
        return {**usual, **self.body, "id": self.id}


@dataclass(eq=False)
class Volume:
    name: str
    data_center: str
    disk: Disk
    id: str = field(default_factory=new_id)

    def view(self):
        place = {"dataCenter": self.data_center, "type": "STANDARD"}
        return {"id": self.id, "name": self.name, "size": self.disk.size_gb, **place}


@dataclass(eq=False)
class Cluster:
    name: str
    body: dict
    data_center: str
    pods: list = field(default_factory=list)  # by rank
    id: str = field(default_factory=new_id)
    created_at: str = field(default_factory=now)

    def view(self):
        statuses = [pod.status for pod in self.pods]
        return {
            "id": self.id,
            "name": self.name,
            "type": self.body["type"],
            "compute": self.body["compute"],
            "dataCenterId": self.data_center,
            "pods": {"total": len(statuses), "byStatus": {s: statuses.count(s) for s in statuses}},
            "createdAt": self.created_at,
        }


@dataclass(eq=False, kw_only=True)
class Pod(Node):
    account: Account
    body: dict  # as created, with its template's values filled in
    data_center: str | None
    cost: float
    key: str  # the one that RunPod scopes to this pod
    public_ip: bool = True
    cluster: Cluster | None = None
    rank: int = 0
    status: str = "PROVISIONING"
    placed: bool = False  # a member has its rank and address only once it has started
    locked: bool = False
    deleting: bool = False
    ports: dict = field(default_factory=dict)  # as reported, which may be stale
    system_log: list = field(default_factory=list)
    created_at: str = field(default_factory=now)
    started_at: str | None = None

    @property
    def name(self):
        return self.body["name"]

    @property
    def cluster_ip(self):
        return f"10.65.0.{self.rank + 2}"

    def view(self, listed=False):
        body = self.body
        view = {
            "id": self.id,
            "name": self.name,
            "status": self.unknown_state or self.status,
            "actions": ACTIONS[self.status],
            "image": body["image"],
            "args": stored_command(body),
            "disk": body.get("disk", 20),
            "mounts": body.get("mounts", {}),
            "ports": body.get("ports", []),
            "env": body.get("env", {}),
            "registry": body.get("registry"),
            "template": body.get("templateId"),
            "cloud": body.get("cloud", "SECURE"),
            "dataCenterId": self.data_center,
            "cudaVersion": self.machine.gpus and self.machine.gpus.cuda,
            "cost": 0.0 if self.status in ("EXITED", "TERMINATED") else self.cost,
            "locked": self.locked,
            "globalNetworking": {"enabled": False},
            "createdAt": self.created_at,
            "startedAt": self.started_at,
            **self._reachability(listed),
        }
        if "gpu" in body:
            view["gpu"] = {"id": body["gpu"]["id"], "count": body["gpu"]["count"]}
        else:
            view["cpu"] = {**body["cpu"], "memory": self.machine.memory_gb}
        if self.cluster:
            place = {"rank": self.rank, "ip": self.cluster_ip} if self.placed else {"rank": None}
            view["cluster"] = {"id": self.cluster.id, **place}
        return view

    def _reachability(self, listed):
        """Listings carry no addresses, and nor does a pod that has only just said RUNNING."""
        proxy = _ssh("ssh.runpod.io", 22, f"{self.id}-64410f2b")
        if listed or self.status != "RUNNING" or not (self.ports or self.machine.running):
            return {"runtime": None, "ssh": {"direct": None, "proxy": proxy}}
        http = [int(port.split("/")[0]) for port in self.body.get("ports", []) if "http" in port]
        ports = [
            {"ip": "100.65.0.9", "private": private, "public": 60000 + index, "type": "http"}
            for index, private in enumerate([19123, *http])  # the first comes unasked
        ]
        ports += [
            {"ip": host, "private": private, "public": public, "type": "tcp"}
            for private, (host, public) in reversed(self.ports.items())
        ]
        direct = _ssh(*self.ports[22], "root") if 22 in self.ports else None
        return {"runtime": {"uptime": 3, "ports": ports}, "ssh": {"direct": direct, "proxy": proxy}}


def _ssh(host, port, user):
    return {"host": host, "port": port, "username": user, "command": f"ssh {user}@{host} -p {port}"}
