"""Ending a service. `serve down` does it by itself, and the controller finishes what is left."""

from __future__ import annotations

from contextlib import closing, suppress

from sky_ext import errors, parallel
from sky_ext.cluster.unattended import holding
from sky_ext.events import Notice, Report
from sky_ext.serve import files, replicas, stations
from sky_ext.state import keepers, services
from sky_ext.state.services import Fate, ServiceRecord, Stage


def begin(service: ServiceRecord) -> ServiceRecord:
    """Record that it is to go. A replica that the user has stopped keeps its disk."""
    stopped = {name for name, keeper in keepers.every().items() if keeper.disk_wanted}
    with services.changing(service) as fresh:
        fresh.ending, fresh.dormant = True, False
        for replica in fresh.live:
            replica.stage = Stage.ENDED if replica.cluster in stopped else Stage.ENDING
            replica.fate, replica.not_before = replica.fate or Fate.RETIRED, 0.0
    return fresh


def carry_out(service: ServiceRecord, purge: bool, report: Report) -> None:
    with suppress(services.ServiceNotFound):  # the controller was quicker
        service = begin(service)
        parallel.finish_all(
            lambda replica: replicas.end(service, replica.id, report, purge), service.live
        )
        finish(service, report)


def finish(service: ServiceRecord, report: Report) -> None:
    """Once its replicas are gone."""
    with stations.turn(service):
        service = services.current(service)
        try:
            remove_station(service)
        except errors.ClusterNotFound:
            pass  # it went with its gateway
        except (errors.NodeError, errors.CloudError, errors.ClusterError) as error:
            text = f"The gateway was not told, and will answer 503 for it. {error.message}"
            report(Notice(text, warning=True))
        for version in service.versions:
            holding.release(version.held)
        services.remove(service)
        files.remove(service)


def remove_station(service: ServiceRecord) -> None:
    with closing(stations.Station(service)) as station:
        station.remove()
