"""Reads a row of Vast's instance list: whose it is, what it is doing, and how to reach it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from sky_ext import names
from sky_ext.errors import BadHost, CloudError, InvalidRequest
from sky_ext.provision.instances import Endpoint, InstanceInfo, InstanceState, InstanceStatus
from sky_ext.provision.vast.api import Row, VastApi

# A label can be edited in the console, but not the environment, so that carries the name too.
NAME_VARIABLE = "SKY_EXT_NODE_NAME"
# An outbid instance reads just like a stopped one, so our own stops add this to a bid's label.
STOPPED_MARK = "-stopped"

_STARTING = (None, "created", "loading", "rebooting")
EXITED = ("exited", "stopped")
_SILENT = ("offline", "unknown")
_BAD_IMAGE = re.compile(
    r"pull access denied|manifest unknown|manifest for \S+ not found|invalid reference format"
)
# Never a bare "error": build progress names packages such as liberror-perl.
_BAD_HOST = re.compile(
    r"Error response from daemon|OCI runtime create failed|docker_build\(\) error"
)


@dataclass(frozen=True)
class Node:
    id: int
    cluster: str  # the cluster's name on the cloud
    rank: int
    row: Row

    @property
    def name(self) -> str:
        return names.node(self.cluster, self.rank)

    @property
    def title(self) -> str:
        return f"{names.label(self.rank)} (instance {self.id})"

    @property
    def is_bid(self) -> bool:
        return bool(self.row.get("is_bid"))

    @property
    def marked_stopped(self) -> bool:
        return self.row.get("label") == self.name + STOPPED_MARK

    @property
    def message(self) -> str:
        return " ".join(str(self.row.get("status_msg") or "").split())

    @property
    def state(self) -> InstanceState:
        actual, current = self.row.get("actual_status"), self.row.get("cur_state")
        told_to_stop = self.row.get("intended_status") == self.row.get("next_state") == "stopped"
        if current == "unloaded":
            return InstanceState.DELETING
        if actual == "frozen":
            return InstanceState.HALTED
        if actual == "running":
            stopping = self.row.get("intended_status") == "stopped"
            return InstanceState.STOPPING if stopping else InstanceState.RUNNING
        if actual not in (*_STARTING, *EXITED, *_SILENT):
            return InstanceState.UNKNOWN
        if told_to_stop and current == "stopped":
            outbid = self.is_bid and not self.marked_stopped
            return InstanceState.PREEMPTED if outbid else InstanceState.STOPPED
        if actual in _SILENT:
            return InstanceState.FAILED
        if told_to_stop:
            return InstanceState.STOPPING
        if actual in _STARTING:
            return InstanceState.FAILED if self.failure else InstanceState.PENDING
        return InstanceState.PENDING if self.start_is_queued else InstanceState.HALTED

    @property
    def start_is_queued(self) -> bool:
        wanted = "running" in (self.row.get("intended_status"), self.row.get("next_state"))
        at_rest = self.row.get("actual_status") in EXITED
        return wanted and at_rest and self.row.get("cur_state") == "stopped"

    @property
    def failure(self) -> CloudError | None:
        """What the host's message says went wrong. The status itself stays `loading` for ever."""
        text = f"Vast.ai could not start {self.title}: {self.message}"
        if _BAD_IMAGE.search(self.message):
            return InvalidRequest(
                text, "Check the image's name and tag, and for a private image the registry login."
            )
        return BadHost(text) if _BAD_HOST.search(self.message) else None

    @property
    def reason(self) -> str:
        if self.state is InstanceState.PREEMPTED:
            return "outbid; it may resume by itself and bill again, unless you `stop` or `down` it"
        if self.start_is_queued:
            return "start queued; it bills as soon as its GPU is free, unless you `stop` it"
        word = str(self.row.get("actual_status") or "scheduling")
        # The last success stays in the message even after a stop.
        stale = not self.message or self.message.startswith("success")
        return word if stale else f"{word}: {self.message}"

    @property
    def hourly_cost(self) -> float | None:
        """As of now. `dph_total` is the running price, whatever the state."""
        now = self.row.get("instance")
        if isinstance(now, dict) and (total := _price(now.get("totalHour"))) is not None:
            return total
        at_rest = self.state in (InstanceState.STOPPED, InstanceState.PREEMPTED)
        return _price(self.row.get("storage_total_cost" if at_rest else "dph_total"))

    @property
    def status(self) -> InstanceStatus:
        return InstanceStatus(self.state, self.reason, self.rank, self.hourly_cost)

    @property
    def info(self) -> InstanceInfo:
        address = str(self.row.get("public_ipaddr") or "").strip()
        ports = _published(address, self.row.get("ports"))
        direct = ports.pop(22, None)
        proxy = _endpoint(self.row.get("ssh_host"), self.row.get("ssh_port"))
        return InstanceInfo(
            instance_id=str(self.id),
            internal_ip=address,  # `local_ipaddrs` has no route from any other machine
            ssh=tuple(endpoint for endpoint in (direct, proxy) if endpoint),
            ports=ports,
            hourly_cost=_price(self.row.get("dph_total")),
            # Vast reports no boot time, but draws the outside ports anew at each start.
            started=f"{self.row.get('start_date')} {direct}",
        )


def on_account(api: VastApi) -> list[Node]:
    """The instances that any user of this program launched, by rank."""
    nodes = [node for row in api.instances() if (node := _recognise(row))]
    return sorted(nodes, key=lambda node: (node.rank, node.id))


def of_cluster(api: VastApi, name_on_cloud: str, worker_only: bool = False) -> list[Node]:
    nodes = [node for node in on_account(api) if node.cluster == name_on_cloud]
    return [node for node in nodes if node.rank or not worker_only]


def _recognise(row: Row) -> Node | None:
    pairs = row.get("extra_env") or ()
    from_env = [
        pair[-1] for pair in pairs if isinstance(pair, list) and pair[:1] == [NAME_VARIABLE]
    ]
    for name in map(str, (str(row.get("label")).removesuffix(STOPPED_MARK), *from_env)):
        parsed = names.parse(name)
        if parsed and (rank := names.rank_of(parsed.name_on_cloud, name)) is not None:
            return Node(row["id"], parsed.name_on_cloud, rank, row)
    return None


def _published(address: str, ports: Any) -> dict[int, Endpoint]:
    found = {}
    for inside, bindings in ports.items() if isinstance(ports, dict) else ():
        match = re.fullmatch(r"([0-9]+)/tcp", inside)
        if match and bindings and (outside := _endpoint(address, bindings[0].get("HostPort"))):
            found[int(match[1])] = outside
    return found


def _endpoint(host: Any, port: Any) -> Endpoint | None:
    return Endpoint(str(host).strip(), int(port)) if host and str(port).isdecimal() else None


def _price(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) else None
