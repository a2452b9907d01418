"""The way to a service's station, on this computer or on a rented gateway, and its orders."""

from __future__ import annotations

import math
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from sky_ext import errors, home, waiting
from sky_ext.agent import caddy, station
from sky_ext.agent.wire import Refusal
from sky_ext.cluster import lookup, reach
from sky_ext.cluster.nodes import fleet
from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.config import Config, reader
from sky_ext.events import ignore
from sky_ext.remote.proxy import PLAIN
from sky_ext.serve import files
from sky_ext.state import gateways, locks, rentals, services
from sky_ext.state.services import ReplicaRecord, ServiceRecord, Stage

_TURN_SECONDS = 180
_START_SECONDS = 10  # for Caddy
_SLOTS_AT_A_TIME = 8
_HERE: dict[str, Callable[..., Any]] = {
    "sync_station": station.sync,
    "remove_station": station.remove,
    "station_log": station.read_log,
}


class Station:
    """Keeps its connection to a rented gateway open between calls."""

    def __init__(self, service: ServiceRecord) -> None:
        self._service = service
        self._nodes: Fleet | None = None

    def sync(self) -> dict[str, Any]:
        """Give it its orders, from the records as they are now, and return its report."""
        with turn(self._service):
            orders = _orders(services.current(self._service))
            for _ in waiting.poll(_START_SECONDS, 0.2, 1):
                if (report := self._call("sync_station", orders=orders)) and not report["problem"]:
                    return dict(report)
        cause = report["problem"] if report else "The gateway's station does not answer."
        raise errors.NodeError(cause, f"See `sky-ext serve logs {self._name} --load-balancer`.")

    def remove(self) -> None:
        self._call("remove_station")

    def log(self, offset: int, tail: int) -> tuple[str, int]:
        text, offset = self._call("station_log", offset=offset, tail=tail)
        return text, offset

    def close(self) -> None:
        if self._nodes:
            self._nodes.close()
        self._nodes = None

    @property
    def _name(self) -> str:
        return self._service.name

    def _call(self, operation: str, **arguments: Any) -> Any:
        if not self._service.gateway:
            try:
                return _HERE[operation](self._name, root=_root(), **arguments)
            except OSError as error:
                raise home.unwritable(home.path() / "stations", error) from error
        if not self._nodes:
            cluster = gateways.find(self._service.gateway).cluster
            self._nodes = reach.reach(lookup.find(cluster), [0], ignore)
        try:
            return self._nodes.head.call(operation, name=self._name, **arguments)
        except errors.NodeUnreachable:
            self.close()
            raise


def turn(service: ServiceRecord) -> AbstractContextManager[None]:
    """Or older orders could overtake newer ones, and bring back a token or a removed station."""
    return locks.cluster(f"station {service.name}", _TURN_SECONDS)


def check_programs(config: Config, needs_ssh: bool) -> None:
    """For a station on this computer, before anything is rented."""
    if needs_ssh and not shutil.which("ssh"):
        raise errors.UsageError("The gateway needs OpenSSH's `ssh`.", "Install its client.")
    try:
        caddy.program(_root(), [config.caddy_url, config.caddy_sha256])
    except Refusal as refusal:
        raise errors.SkyExtError(*refusal.args) from None


def slots_for(service: ServiceRecord) -> int:
    """Enough for a blue-green update, so that scaling and updates need no reload."""
    scaling = service.versions[-1].spec.scaling
    count = max(2 * (scaling.most + scaling.spare), len(service.live), 1)
    return max(service.slots, math.ceil(count / _SLOTS_AT_A_TIME) * _SLOTS_AT_A_TIME)


def _root() -> str:
    return str(home.folder("stations"))


def _orders(service: ServiceRecord) -> dict[str, Any]:
    config, spec = reader.load(lenient=True), service.in_force.spec
    routing = spec.routing
    connected = (Stage.PREPARING, Stage.RUNNING, Stage.DRAINING)
    ways = {each.id: _way(service, each) for each in service.live if each.stage in connected}
    return {
        "token": files.token(service),
        "key": files.private_key(service),
        "closed": not (service.current and service.current.spec.scaling.most) and not ways,
        "caddy": [config.caddy_url, config.caddy_sha256],
        "window": spec.scaling.window,
        "settings": {
            "port": service.port,
            "socket": service.gateway and f"{caddy.SOCKETS}/{service.name}",
            "tls": routing.tls and files.tls(service),
            "slots": service.slots,
            "auth": routing.auth,
            "round_robin": routing.round_robin,
            "cookie": f"sky-ext-{service.id}" if routing.sticky else None,
            "stream_timeout": routing.stream_timeout,
            "hold": routing.hold,
        },
        "replicas": {
            str(each.id): {"way": ways[each.id], "serving": service.serves(each)}
            for each in service.live
            if each.id in ways
        },
    }


def _way(service: ServiceRecord, replica: ReplicaRecord) -> dict[str, Any] | None:
    """None once its machine is known to be gone."""
    if not (rental := rentals.cluster(replica.cluster)) or not rental.nodes:
        return None
    login = rental.nodes[0].login
    if login.folder:
        return {"folder": login.folder, "port": replica.port}
    host, port = login.addresses[0] if login.addresses else ("", 0)
    if not (login.host_key and PLAIN.fullmatch(host) and PLAIN.fullmatch(login.user)):
        return None
    return {
        "folder": None,
        "port": replica.port,
        "host": host,
        "ssh_port": int(port),
        "user": login.user,
        "host_key": login.host_key,
        "proxy": None if service.gateway else fleet.proxy(rental),
    }
