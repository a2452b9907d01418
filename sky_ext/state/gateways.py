"""The records of rented gateways. The machine itself is a rental like any other."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass

from sky_ext.errors import ClusterNotFound
from sky_ext.state import database, keepers, locks, rentals

_TURN_SECONDS = 900  # the holder may be fetching Caddy


@dataclass(frozen=True)
class GatewayRecord:
    name: str
    domain: str | None = None
    email: str | None = None  # for the certificate authority
    address: str = ""  # known once its front door has been set up
    certified: bool = False

    @property
    def cluster(self) -> str:
        return f"gateway-{self.name}"

    @property
    def host(self) -> str:
        return self.domain or self.address


def turn() -> AbstractContextManager[None]:
    """Held while a service takes its name and address, and while a gateway is found unused."""
    return locks.cluster("the gateways", _TURN_SECONDS)


def every() -> list[GatewayRecord]:
    return database.read(GatewayRecord, "SELECT data FROM gateways ORDER BY name")


def present() -> list[GatewayRecord]:
    """Without those whose machine a plain `down` has deleted."""
    return [each for each in every() if rentals.named(each.cluster) or not is_dismissed(each)]


def named(name: str) -> GatewayRecord | None:
    return next((each for each in every() if each.name == name), None)


def find(name: str) -> GatewayRecord:
    if gateway := named(name):
        return gateway
    raise ClusterNotFound(
        f"There is no gateway named {name!r}.",
        "`sky-ext gateway status` lists them, and `sky-ext gateway up` rents one.",
    )


def put(gateway: GatewayRecord) -> GatewayRecord:
    with database.transaction() as state:
        state.execute("REPLACE INTO gateways VALUES (?, ?)", (gateway.name, database.dump(gateway)))
        keepers.put(state, keepers.Keeper(gateway.cluster, "every service on that gateway"))
    return gateway


def is_dismissed(gateway: GatewayRecord) -> bool:
    """By a plain `down` or `stop` of its machine."""
    keeper = keepers.of(gateway.cluster)
    return bool(keeper and keeper.dismissed)


def remove(gateway: GatewayRecord) -> None:
    with database.transaction() as state:
        state.execute("DELETE FROM gateways WHERE name = ?", (gateway.name,))
        keepers.forget(state, gateway.cluster)
