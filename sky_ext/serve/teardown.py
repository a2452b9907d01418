"""Ending a service. `serve down` does it by itself, and the controller finishes what is left."""

from __future__ import annotations

from contextlib import closing, suppress

from sky_ext import errors, parallel
from sky_ext.cluster.unattended import holding
from sky_ext.events import Notice, Report
from sky_ext.serve import files, replicas, rollout, stations
from sky_ext.state import keepers, services
from sky_ext.state.services import Fate, ServiceRecord


def begin(service: ServiceRecord) -> ServiceRecord:
    """Record that it is to go. A replica that the user has stopped keeps its disk."""
    stopped = {name for name, keeper in keepers.every().items() if keeper.disk_wanted}
    with services.changing(service) as fresh:
        fresh.ending, fresh.dormant = True, False
        for replica in fresh.live:
            replica.fate, replica.not_before = replica.fate or Fate.RETIRED, 0.0
            if replica.cluster in stopped:
                replicas.close(fresh, replica)
            else:
                rollout.end(replica)
    return fresh


def carry_out(service: ServiceRecord, purge: bool, force: bool, report: Report) -> None:
    with suppress(services.ServiceNotFound):  # the controller was quicker
        service = begin(service)
        try:
            parallel.finish_all(
                lambda replica: replicas.end(service, replica.id, report, purge, force),
                service.live + service.kept,
            )
        finally:
            if not services.current(service).live:
                finish(service, report)


def finish(service: ServiceRecord, report: Report) -> None:
    """Once no replica runs. The record stays for as long as one is kept for its files."""
    with stations.turn(service):
        service = services.current(service)
        try:
            with closing(stations.Station(service)) as station:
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
            holding.release(held)
        services.remove(service)
        files.remove(service)
