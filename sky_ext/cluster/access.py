"""Getting to a running cluster: for commands, downloads and shells."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from sky_ext import errors, names
from sky_ext.cluster import fleet, stored
from sky_ext.cluster.fleet import Fleet
from sky_ext.config import reader as config_file
from sky_ext.events import Report, ignore
from sky_ext.remote import pipe, ssh_config
from sky_ext.state import database
from sky_ext.state.records import Record, Status


def reach(record: Record, ranks: Sequence[int] | None, report: Report) -> Fleet:
    """Connect to these nodes, or all. The cloud is asked only if that fails."""
    if nodes := try_recorded(record, ranks):
        return nodes
    from sky_ext.cluster import refresh

    config = config_file.load()
    with stored.locked(record.name, config, report):
        now = stored.find(record.name)
        if now.name_on_cloud != record.name_on_cloud:
            raise errors.ClusterNotFound(f"Cluster {record.name!r} was deleted and launched anew.")
        if refresh.one(now, config, report) is None:
            raise stored.not_found(record.name)
    if now.status not in (Status.UP, Status.DEGRADED) or not now.meter.running:
        raise not_up(now)
    nodes = Fleet(now)
    if failures := nodes.connect(ranks):
        nodes.close()
        raise errors.NodeUnreachable(
            f"Cluster {now.name!r} is {now.status}: {now.reason or fleet.describe(failures)}.",
            f"Try again, or run `sky-ext start {now.name}` to start what is stopped.",
        )
    return nodes


def try_recorded(record: Record, ranks: Sequence[int] | None) -> Fleet | None:
    """The connected nodes, if they are where and as the record says."""
    if record.status is not Status.UP:
        return None
    nodes = Fleet(record)
    try:
        if not nodes.connect(ranks) and not nodes.restarted:
            return nodes
    except BaseException:
        nodes.close()
        raise
    nodes.close()
    return None


def not_up(record: Record) -> errors.ClusterError:
    verb = {Status.DELETING: "down", Status.INIT: "launch -c"}.get(record.status, "start")
    why = f": {record.reason}" if record.reason else ""
    return errors.ClusterError(
        f"Cluster {record.name!r} is {record.status}{why}.", f"Run `sky-ext {verb} {record.name}`."
    )


def download(
    name: str,
    remote: str,
    local: str | os.PathLike[str] = ".",
    *,
    report: Report = ignore,
) -> Path:
    """Copy a file or folder from a node, named as for ssh. Returns the path of the copy."""
    from sky_ext.remote import transfer

    record, rank = _find_node(name)
    with reach(record, [rank], report) as nodes:
        return transfer.download(nodes.by_rank[rank], remote, Path(local), report)


def shell_command(
    name: str, arguments: Sequence[str], report: Report = ignore
) -> tuple[list[str], dict[str, str]]:
    """The program and environment that log in to a node."""
    record, rank = _find_node(name)
    with reach(record, [rank], report) as nodes:
        record = nodes.record
    if folder := record.nodes[rank].login.folder:
        script = '. ~/.sky_ext/memory/env; exec "$0" -IS ~/.sky_ext/agent/main.py shell "$@"'
        return ["sh", "-c", script, sys.executable, *arguments], pipe.local_environment(folder)
    ssh_config.write(record)
    alias = ssh_config.alias(record.name, rank)
    return ["ssh", "-F", str(ssh_config.path(record.name_on_cloud)), alias, *arguments], dict(
        os.environ
    )


def _find_node(name: str) -> tuple[Record, int]:
    """A cluster's name means its head, and NAME-worker1 its first worker."""
    if not name.isprintable():
        raise stored.not_found(name)
    cluster, _, label = name.rpartition("-")
    if database.cluster(name) or not (record := database.cluster(cluster)):
        return stored.find(name), 0
    labels = [names.label(rank) for rank in range(record.num_nodes)]
    if label not in labels:
        hint = f"The nodes of {cluster} are: {', '.join(labels)}."
        raise errors.ClusterNotFound(f"There is no cluster or node named {name!r}.", hint)
    return record, labels.index(label)
