"""`autostop`: changing the limits of a cluster that exists."""

from __future__ import annotations

from sky_ext.cluster import lookup
from sky_ext.cluster.limits import arm
from sky_ext.cluster.reach import reach
from sky_ext.config import reader
from sky_ext.events import Report, ignore
from sky_ext.task.model import Limits


def autostop(name: str, limits: Limits | None, *, report: Report = ignore) -> Limits:
    """Change the limits that `limits` names, or with None remove all. Returns those now armed."""
    config = reader.load(report)
    with lookup.locked(name, config, report), reach(lookup.find(name), None, report) as nodes:
        if limits is not None:
            limits = arm.merged(nodes.rental, limits, config) or nodes.rental.limits
        arm.arm(nodes, limits or Limits(), config)
        return nodes.rental.limits
