"""The records of rented gateways. Each has a machine, which a command rents and deletes."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass

from sky_ext.errors import ClusterNotFound
from sky_ext.state import database, locks, machines, rentals
from sky_ext.state.machines import Machine, MachinePhase, Owner

_LOCK_SECONDS = 900  # The holder may be fetching Caddy.


@dataclass(frozen=True)
class GatewayRecord:
    """A rented gateway, which services use as their public address."""

    name: str
    domain: str | None = None
    email: str | None = None  # This is given to the certificate authority.
    address: str = ""  # This is known once its public Caddy has been set up.
    certified: bool = False

    @property
    def cluster(self) -> str:
        return f"gateway-{self.name}"

    @property
    def host(self) -> str:
        return self.domain or self.address


_TABLE = database.Table("gateways", GatewayRecord, lambda each: (each.name,))


def lock() -> AbstractContextManager[None]:
    """Return the lock under which a service takes its address, or a gateway is found unused."""
    return locks.exclusive("the gateways", _LOCK_SECONDS)


def every() -> list[GatewayRecord]:
    return _TABLE.select("1 ORDER BY name")


def present() -> list[GatewayRecord]:
    """Return all but those whose machine a plain `down` has deleted."""
    return [each for each in every() if rentals.named(each.cluster) or not is_cancelled(each)]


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
    """Store the gateway, and take its machine back from any earlier `down` or `stop`."""
    owner = Owner("gateway", gateway.name, "every service on that gateway")
    with database.transaction():
        machines.put(Machine(gateway.cluster, owner, phase=MachinePhase.READY))
        return _TABLE.put(gateway)


def is_cancelled(gateway: GatewayRecord) -> bool:
    """Return whether a plain `down` or `stop` has ended its machine."""
    machine = machines.named(gateway.cluster)
    return bool(machine and machine.cancel_requested)


def remove(gateway: GatewayRecord) -> None:
    with database.transaction():
        _TABLE.delete("name = ?", gateway.name)
        machines.remove(gateway.cluster)
