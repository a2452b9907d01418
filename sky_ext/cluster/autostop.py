"""`autostop`: changing the limits of a cluster that exists."""

from __future__ import annotations

from sky_ext import errors, names
from sky_ext.cluster import lookup
from sky_ext.cluster.limits import arm
from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.cluster.reach import reach
from sky_ext.config import reader
from sky_ext.events import Notice, Report, ignore
from sky_ext.state import rentals
from sky_ext.task.spec import Limits


def autostop(name: str, limits: Limits | None, *, report: Report = ignore) -> Limits:
    """Change the limits that `limits` names, or with None remove all. Returns those now armed."""
    config = reader.load(report)
    with lookup.locked(name, config, report), _answering(name, report) as nodes:
        if limits is not None:
            limits = arm.merged(nodes.rental, limits, config) or nodes.rental.limits
        arm.arm(nodes, limits or Limits(), config)
        ranks = set(range(nodes.rental.num_nodes)) - nodes.by_rank.keys()
        if silent := ", ".join(map(names.label, sorted(ranks))):
            text = f"No answer from {silent}, where the old limits still hold."
            report(Notice(f"{text} Run this again once the cluster is UP.", warning=True))
        return nodes.rental.limits


def _answering(name: str, report: Report) -> Fleet:
    """All nodes or, failing that, those that answer."""
    rental = lookup.find(name)
    try:
        return reach(rental, None, report)
    except errors.NodeUnreachable:
        with Fleet(rentals.current(rental)).closed_on_failure() as nodes:
            nodes.connect()
            if not nodes.by_rank:
                raise
        return nodes
