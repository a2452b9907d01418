"""Changing the limits of a cluster that exists."""

from __future__ import annotations

from dataclasses import asdict, replace

from sky_ext import errors, parallel
from sky_ext.cluster import access, guards, stored
from sky_ext.cluster.fleet import Fleet
from sky_ext.config import Config
from sky_ext.config import reader as config_file
from sky_ext.events import Report, ignore
from sky_ext.planner.limits import unenforceable
from sky_ext.state import database, locks
from sky_ext.state.records import Record
from sky_ext.task.model import Limits

_SHORTEST_IDLE = 60.0  # what --down means with no other limit


def autostop(name: str, limits: Limits | None, *, report: Report = ignore) -> Limits:
    """Change the limits that `limits` names, or with None remove all. Returns those now armed."""
    config = config_file.load()
    with stored.locked(name, config, report), locks.yields_to_down(name):
        with access.reach(stored.find(name), None, report) as nodes:
            if limits is None:
                nodes.record.limits = {}
            else:
                adopt(nodes.record, limits, config)
            arm(nodes, config)
        return Limits(**nodes.record.limits)


def adopt(record: Record, given: Limits, config: Config, accept_unenforced: bool = False) -> bool:
    """Lay the given limits over the record's. Returns whether there were any to arm."""
    if given == Limits():
        return False
    if given.idle_seconds is not None:  # as with `sky`, an idle time by itself means a stop
        given = replace(given, down=bool(given.down))
    limits = given.over(Limits(**record.limits))
    if given.down and not limits.any:
        limits = replace(limits, idle_seconds=_SHORTEST_IDLE)
    if reason := unenforceable(limits, stored.cloud_of(record, config), stored.offer_of(record)):
        if accept_unenforced:
            return False
        raise errors.Unsupported(
            f"Cluster {record.name!r} cannot enforce these limits. {reason}",
            f"Its limits are unchanged. `sky-ext down {record.name}` ends its bill.",
        )
    guards.check_not_used_up(record, limits)
    record.limits = asdict(limits)
    return True


def arm(nodes: Fleet, config: Config) -> None:
    arming = guards.arming(nodes.record, config)
    nodes.head.call("arm", **arming)  # first, since it may answer that it is too late
    parallel.map_all(lambda agent: agent.call("arm", **arming), nodes.agents[1:])
    nodes.record.reason = guards.read_back(nodes)
    database.save(nodes.record)
