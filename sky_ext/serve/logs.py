"""A replica's output, from the copy that the controller keeps of it."""

from __future__ import annotations

from contextlib import suppress

from sky_ext import errors
from sky_ext.cluster import collect, logcopy, reach
from sky_ext.events import ignore
from sky_ext.serve.views import LogPiece
from sky_ext.state import rentals
from sky_ext.state.machines import MachinePhase
from sky_ext.state.services import ServiceRecord

_SERVER_JOB = 1


def of_replica(
    service: ServiceRecord, replica_id: int | None, position: int, tail: int
) -> LogPiece:
    """By default of the newest one that has got as far as its job."""
    begun = [
        each.id
        for each in service.replicas
        if each.port and each.phase is not MachinePhase.PREPARING
    ]
    chosen = max(begun, default=0) if replica_id is None else replica_id
    rental = rentals.cluster(name := service.cluster(chosen)) or rentals.last_closed(name)
    if not rental or not 0 < chosen <= service.last_replica:
        which = "no replica" if replica_id is None else f"no replica {replica_id}"
        raise errors.ClusterNotFound(
            f"The service {service.name!r} has {which} that has started.",
            f"See `sky-ext serve logs {service.name} --controller`.",
        )
    # The controller's copy may be a moment behind, and it keeps none for a machine with no limits.
    if not rental.ended and not (position and rental.armed):
        with suppress(errors.NodeError):
            if nodes := reach.try_recorded(rental, [0]):
                with nodes:
                    collect.awaited(nodes, ignore)
    data, position = logcopy.read_on(logcopy.path(rental, _SERVER_JOB), position, tail)
    return LogPiece(chosen, data.decode("latin-1"), position, not rental.ended)
