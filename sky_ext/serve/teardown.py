"""Ending a service. `serve down` does it by itself, and the controller finishes what is left."""

from __future__ import annotations

from contextlib import closing, suppress

from sky_ext import errors, parallel
from sky_ext.cluster.buckets import AtRisk
from sky_ext.controller import machine, snapshot
from sky_ext.controller.host import Host
from sky_ext.events import Notice, Report
from sky_ext.serve import files, proxy, rollout, views
from sky_ext.serve.replicas import Replica
from sky_ext.state import machines, services
from sky_ext.state.machines import MachinePhase, OwnerGone
from sky_ext.state.services import ReplicaRecord, ServiceRecord


def carry_out(service: ServiceRecord, purge: bool, force: bool, report: Report) -> None:
    with suppress(services.ServiceNotFound):  # the controller was quicker
        service = rollout.end_service(service)
        try:
            parallel.finish_all(
                lambda replica: _release(service, replica, purge, force, report),
                service.live + service.kept,
            )
        finally:
            if not services.current(service).live:
                finish(service, report)


def _release(
    service: ServiceRecord, replica: ReplicaRecord, purge: bool, force: bool, report: Report
) -> None:
    """Delete a replica, and raise unless its cloud confirms that it is gone."""
    name = replica.cluster
    with suppress(OwnerGone), machine.lock(name), closing(Host(replica.machine)) as host:
        if machines.find(name).phase is MachinePhase.GONE:  # The controller was quicker.
            return
        try:
            machine.release(name, host, Replica(replica.machine, host), report, force, purge)
        except AtRisk as error:
            replica.machine = machines.find(name)
            error.hint = views.about_unsaved(service.name, replica)
            raise


def finish(service: ServiceRecord, report: Report) -> None:
    """Remove a service that has no running replica. Its record stays while one is kept."""
    with proxy.lock(service):
        service = services.current(service)
        try:
            with closing(proxy.Proxy(service)) as station:
                station.remove()
        except errors.ClusterNotFound:
            pass  # it went with its gateway
        except (errors.NodeError, errors.CloudError, errors.ClusterError) as error:
            text = f"The gateway was not told, and will answer 503 for it. {error.message}"
            report(Notice(text, warning=True))
        if service.kept:
            with services.changing(service) as fresh:
                fresh.dormant = True
            return
        for held in service.held:
            snapshot.release(held)
        services.remove(service)
        files.remove(service)
